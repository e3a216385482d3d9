//! The language-model loss, whose gradient takes the place of the logits.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::rows::{Rows, on_cpu};
use super::simd::{self, vectorised};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("cross_entropy", "../softmax/normalizer.cuh");

/// The target of a token that does not count: its loss and gradient are zero.
pub const IGNORED: u32 = u32::MAX;

const MAX_VOCABULARY: usize = 1 << 30;

/// Writes each token's cross-entropy, times its fp32 weight if there are `weights`, to `losses` (fp32).
///
/// `logits` has a row for each token. `targets` (u32), `weights` and `losses` are contiguous, with an element for each.
/// With a `gradient_scale`, the logits are overwritten with that multiple of the summed losses' gradient.
/// A target beyond the vocabulary, other than [`IGNORED`], is an error on a CPU and gives NaN on a GPU.
pub fn cross_entropy(
    stream: &Stream,
    logits: View,
    targets: View,
    weights: Option<View>,
    losses: View,
    gradient_scale: Option<f32>,
) -> Result<()> {
    let check = &Check::new("cross_entropy", stream);
    let tokens = logits.rows();
    let vocab = logits.cols();
    check.float("logits", logits)?;
    ensure!((1..=MAX_VOCABULARY).contains(&vocab), "cross_entropy: {vocab} logits a token, not 1 to {MAX_VOCABULARY}");
    if gradient_scale.is_some() {
        check.output("logits", logits)?;
    }
    check.output("losses", losses)?;
    check.apart(&[("logits", logits), ("losses", losses), ("targets", targets)])?;
    if let Some(weights) = weights {
        check.apart(&[("logits", logits), ("losses", losses), ("weights", weights)])?;
    }
    let targets = check.flat("targets", targets, DType::U32, tokens)?;
    let weights = weights.map(|view| check.flat("weights", view, DType::F32, tokens)).transpose()?;
    let losses = check.flat("losses", losses, DType::F32, tokens)?;
    if let Some(cuda) = stream.cuda() {
        let threads = vocab.div_ceil(32).next_multiple_of(32).min(512);
        let round_bytes = threads * 32 * logits.dtype().size();
        // Two blocks share a multiprocessor, so that one reads while the other writes.
        let room = if gradient_scale.is_some() { cuda.context().max_shared_bytes() / 2 - 1024 } else { 0 };
        let kept_rounds = (room / round_bytes).min(vocab.div_ceil(threads * 32));
        let kernel = SOURCE.kernel("cross_entropy", logits.dtype()).whole_packs(vocab, [Some(logits)]);
        let kernel = kernel.shared_bytes(kept_rounds * round_bytes);
        let [targets, weights, losses] = [Some(targets), weights, Some(losses)].map(address);
        let vocab = vocab as u32;
        let scale = gradient_scale.unwrap_or(0.0);
        let with_gradient = u32::from(gradient_scale.is_some());
        return kernel.launch(
            cuda,
            [tokens, 1],
            threads,
            &[&Matrix::of(logits), &targets, &weights, &losses, &vocab, &scale, &with_gradient, &(kept_rounds as u32)],
        );
    }
    let [logits, targets, losses] = Rows::all([logits, targets, losses]);
    let weights = Rows::optional(weights);
    on_cpu(stream, move |pool| {
        let targets = targets.indices("cross_entropy: target", vocab, Some(IGNORED))?;
        pool.for_pieces(logits.shape(), vocab, |token, cols, [buffer]| {
            let weight = weights.as_ref().map_or(1.0, |weights| weights.get(0, token));
            let target = targets[token] as usize;
            let loss = match (targets[token], gradient_scale) {
                (IGNORED, None) => 0.0,
                (IGNORED, Some(_)) => {
                    logits.overwrite(token, cols, buffer, |row| row.fill(0.0));
                    0.0
                }
                (_, None) => {
                    logits.load(token, 0, buffer);
                    weight * loss_and_gradient(buffer, target, None)
                }
                (_, Some(scale)) => {
                    let scale = Some(scale * weight);
                    weight * logits.update(token, cols, buffer, |row| loss_and_gradient(row, target, scale))
                }
            };
            losses.store(0, token, &[loss]);
        });
        Ok(())
    })
}

vectorised! {
    /// Returns the loss. `row` becomes `scale` times its gradient, or is used up if there is no scale.
    fn loss_and_gradient(row: &mut [f32], target: usize, scale: Option<f32>) -> f32 {
        let top = simd::max(row);
        let target_logit = row[target] - top;
        let sum = simd::exponentiate(row, top);
        if let Some(scale) = scale {
            let factor = scale / sum as f32;
            row.iter_mut().for_each(|value| *value *= factor);
            row[target] -= scale;
        }
        sum.ln() as f32 - target_logit
    }
}
