//! Rotary position embeddings.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::fp8::Fit;
use super::launch::{Matrix, Source, address, source};
use super::rows::{Rows, on_cpu};
use super::simd::vectorised;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("rope");

/// The heads that one GPU thread turns; the same as in kernel.cu.
const HEADS: usize = 4;

/// Where each token stands in its sequence.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub enum Positions<'a> {
    /// The rows are sequences of this length, each starting at position 0.
    Sequences(usize),
    /// One `U32` position for each row. One beyond the table is an error on a CPU and gives NaN on a GPU.
    PerToken(View<'a>),
}

/// Rotates every head in the rows of `x` in place, pairing element `i` with element `i + head_dim / 2`.
///
/// Row `p` of `table` (fp32, `head_dim` columns) holds the cosines of position `p`'s angles, then their sines.
pub fn rope(stream: &Stream, x: View, table: View, positions: Positions) -> Result<()> {
    rotate(stream, x, table, positions, 1.0)
}

/// Turns the gradient of the output of [`rope`] into that of its input, in place.
pub fn rope_backward(stream: &Stream, dx: View, table: View, positions: Positions) -> Result<()> {
    rotate(stream, dx, table, positions, -1.0)
}

fn rotate(stream: &Stream, mut x: View, table: View, positions: Positions, direction: f32) -> Result<()> {
    let (check, fit) = (&Check::new("rope", stream), Fit::take(stream, &mut x)?);
    let (known, head_dim) = (table.rows(), table.cols());
    check.elementwise(&[], &[("x", Some(x))])?;
    check.matrix("table", table, DType::F32, [known, head_dim])?;
    check.apart(&[("x", x), ("table", table)])?;
    ensure!(
        head_dim > 0 && head_dim.is_multiple_of(2),
        "rope: the head size must be even and positive, not {head_dim}"
    );
    ensure!(x.cols().is_multiple_of(head_dim), "rope: {} columns are not whole heads of {head_dim}", x.cols());
    let (seq_len, positions) = match positions {
        Positions::Sequences(len) => {
            ensure!((1..=known).contains(&len), "rope: the table has {known} positions, and a sequence has {len}");
            (len, None)
        }
        Positions::PerToken(view) => (1, Some(check.flat("positions", view, DType::U32, x.rows())?)),
    };
    if let Some(cuda) = stream.cuda() {
        let (tokens, heads, half) = (x.rows(), x.cols() / head_dim, head_dim / 2);
        let (kernel, blocks) = (
            SOURCE.kernel("rope", x.dtype()).whole_packs(half, [Some(x), Some(table)]),
            (tokens * heads.div_ceil(HEADS) * half.div_ceil(8)).div_ceil(256),
        );
        let (x, table, positions) = (Matrix::of(x), Matrix::of(table), address(positions));
        return kernel.launch(
            cuda,
            [blocks, 1],
            256,
            &[&x, &table, &positions, &known, &seq_len, &tokens, &heads, &half, &direction, &fit.address()],
        );
    }
    let (width, [x, table], positions) = (x.cols(), Rows::all([x, table]), Rows::optional(positions));
    on_cpu(stream, move |pool| {
        let positions = positions.as_ref().map(|all| all.indices("rope: position", known, None)).transpose()?;
        pool.for_pieces(x.shape(), width, |row, cols, [buffer]| {
            let position = positions.map_or(row % seq_len, |positions| positions[row] as usize);
            x.update(row, cols, buffer, |heads| rotate_heads(heads, table.slice(position, 0..head_dim), direction));
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

vectorised! {
    fn rotate_heads(heads: &mut [f32], angles: &[f32], direction: f32) {
        let (cos, sin) = angles.split_at(angles.len() / 2);
        for head in heads.chunks_exact_mut(angles.len()) {
            let (first, second) = head.split_at_mut(cos.len());
            for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                let sin = sin * direction;
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}
