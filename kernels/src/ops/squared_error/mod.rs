//! The loss of a regression, whose gradient takes the place of the predictions.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::simd::{self, vectorised};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("squared_error");

/// Writes each row's mean squared error, times its fp32 weight if there are `weights`, to `losses` (fp32). That is
/// `F.mse_loss(predictions, targets, reduction="none").mean(-1) * weights`.
///
/// `targets` is fp32, in the shape of `predictions`. `weights` and `losses` are contiguous, with an element for each row.
/// With a `gradient_scale`, the predictions are overwritten with that multiple of the summed losses' gradient.
/// A row of weight zero does not count: its loss and gradient are zero, even if it holds NaN.
pub fn squared_error(
    stream: &Stream,
    predictions: View,
    targets: View,
    weights: Option<View>,
    losses: View,
    gradient_scale: Option<f32>,
) -> Result<()> {
    let check = &Check::new("squared_error", stream);
    let rows = predictions.rows();
    let cols = predictions.cols();
    check.float("predictions", predictions)?;
    ensure!(cols > 0, "squared_error: predictions is {predictions:?}, but a mean needs at least one column");
    check.matrix("targets", targets, DType::F32, [rows, cols])?;
    if gradient_scale.is_some() {
        check.output("predictions", predictions)?;
    }
    check.output("losses", losses)?;
    check.apart(&[("predictions", predictions), ("losses", losses), ("targets", targets)])?;
    if let Some(weights) = weights {
        check.apart(&[("predictions", predictions), ("losses", losses), ("weights", weights)])?;
    }
    let weights = weights.map(|view| check.flat("weights", view, DType::F32, rows)).transpose()?;
    let losses = check.flat("losses", losses, DType::F32, rows)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("squared_error", predictions.dtype());
        let scale = gradient_scale.unwrap_or(0.0);
        let with_gradient = u32::from(gradient_scale.is_some());
        let [predicted, targets] = [predictions, targets].map(Matrix::of);
        let [weights, losses] = [weights, Some(losses)].map(address);
        return kernel.for_each_row(
            cuda,
            predictions,
            &[&predicted, &targets, &weights, &losses, &cols, &scale, &with_gradient],
        );
    }
    let [predictions, targets, losses] = Rows::all([predictions, targets, losses]);
    let weights = Rows::optional(weights);
    on_cpu(stream, move |pool| {
        pool.for_pieces(predictions.shape(), cols, |row, all, [values]| {
            let weight = weights.as_ref().map_or(1.0, |weights| weights.get(0, row));
            let loss = if weight == 0.0 {
                values.fill(0.0);
                0.0
            } else {
                predictions.load(row, 0, values);
                let scale = gradient_scale.unwrap_or(0.0) * weight;
                weight * loss_and_gradient(values, targets.slice(row, all), scale)
            };
            losses.store(0, row, &[loss]);
            if gradient_scale.is_some() {
                predictions.store(row, 0, values);
            }
        });
        Ok(())
    })
}

vectorised! {
    /// Returns the loss. `row` becomes `scale` times its gradient.
    fn loss_and_gradient(row: &mut [f32], targets: &[f32], scale: f32) -> f32 {
        let factor = 2.0 * scale / row.len() as f32;
        let mut sum = 0.0;
        for (piece, targets) in row.chunks_mut(PIECE).zip(targets.chunks(PIECE)) {
            for (value, target) in piece.iter_mut().zip(targets) {
                *value -= target;
            }
            sum += f64::from(simd::dot(piece, piece));
            for error in piece {
                *error *= factor;
            }
        }
        (sum / row.len() as f64) as f32
    }
}
