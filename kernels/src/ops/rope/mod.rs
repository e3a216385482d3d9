//! Rotary position embeddings.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::fp8::Fit;
use super::launch::{Matrix, Source, address, source};
use super::rows::{Rows, on_cpu};
use super::simd::vectorised;
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("rope", "angles.cuh");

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

/// Rotates every head in the rows of `x` in place.
///
/// Row `p` of `table` (fp32) holds the cosines of position `p`'s angles, then their sines. Its width is the rotary
/// dimension: of a head's first that many elements, element `i` pairs with the one half of them further on. The rest of
/// the head stays as it is.
pub fn rope(stream: &Stream, x: View, head_dim: usize, table: View, positions: Positions) -> Result<()> {
    rotate(stream, x, Rotation { head_dim, table, positions }, 1.0)
}

/// Turns the gradient of the output of [`rope`] into that of its input, in place.
pub fn rope_backward(stream: &Stream, dx: View, head_dim: usize, table: View, positions: Positions) -> Result<()> {
    rotate(stream, dx, Rotation { head_dim, table, positions }, -1.0)
}

/// The arguments of [`rope`].
#[derive(Clone, Copy, Debug)]
pub(super) struct Rotation<'a> {
    pub head_dim: usize,
    pub table: View<'a>,
    pub positions: Positions<'a>,
}

/// Mirrors `Angles` in angles.cuh.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub(super) struct Angles {
    table: Matrix,
    positions: u64,
    table_rows: usize,
    seq_len: usize,
}

impl Angles {
    /// Of a rotation that has been checked, if there is one.
    pub fn of(rotation: Option<Rotation>) -> Self {
        let table = rotation.map(|rotation| rotation.table);
        let (seq_len, positions) = rotation.map_or((1, None), Rotation::seq_len_or_positions);
        Self {
            table: Matrix::of(table),
            positions: address(positions),
            table_rows: table.map_or(0, View::rows),
            seq_len,
        }
    }
}

impl<'a> Rotation<'a> {
    fn seq_len_or_positions(self) -> (usize, Option<View<'a>>) {
        match self.positions {
            Positions::Sequences(len) => (len, None),
            Positions::PerToken(positions) => (1, Some(positions)),
        }
    }

    /// The same, with its positions as one row, if it suits `x`.
    pub fn checked(mut self, check: &Check, x: View) -> Result<Self> {
        let Self { head_dim, table, .. } = self;
        let known = table.rows();
        let rotary_dim = table.cols();
        check.matrix("table", table, DType::F32, [known, rotary_dim])?;
        check.apart(&[("x", x), ("table", table)])?;
        ensure!(
            (2..=head_dim).contains(&rotary_dim) && rotary_dim.is_multiple_of(2),
            "rope: the table's width must be even, and from 2 to the head size of {head_dim}, not {rotary_dim}"
        );
        ensure!(x.cols().is_multiple_of(head_dim), "rope: {} columns are not whole heads of {head_dim}", x.cols());
        match &mut self.positions {
            Positions::Sequences(len) => {
                ensure!((1..=known).contains(len), "rope: the table has {known} positions, and a sequence has {len}");
            }
            Positions::PerToken(view) => *view = check.flat("positions", *view, DType::U32, x.rows())?,
        }
        Ok(self)
    }
}

/// `direction` is 1 forward and -1 backward.
pub(super) fn rotate(stream: &Stream, mut x: View, rotation: Rotation, direction: f32) -> Result<()> {
    let check = &Check::new("rope", stream);
    let fit = Fit::take(stream, &mut x)?;
    check.elementwise(&[], &[("x", Some(x))])?;
    let rotation = rotation.checked(check, x)?;
    let Rotation { head_dim, table, .. } = rotation;
    let known = table.rows();
    let rotary_dim = table.cols();
    if let Some(cuda) = stream.cuda() {
        let tokens = x.rows();
        let heads = x.cols() / head_dim;
        let half = rotary_dim / 2;
        // Packs are whole only if both the halves and the heads are made of them.
        let ragged_width = if half.is_multiple_of(8) { head_dim } else { half };
        let kernel = SOURCE.kernel("rope", x.dtype()).whole_packs(ragged_width, [Some(x), Some(table)]);
        let blocks = (tokens * heads.div_ceil(HEADS) * half.div_ceil(8)).div_ceil(256);
        let angles = Angles::of(Some(rotation));
        let scale = fit.address();
        return kernel.launch(
            cuda,
            [blocks, 1],
            256,
            &[&Matrix::of(x), &angles, &tokens, &heads, &head_dim, &half, &direction, &scale],
        );
    }
    let width = x.cols();
    let (seq_len, positions) = rotation.seq_len_or_positions();
    let [x, table] = Rows::all([x, table]);
    let positions = Rows::optional(positions);
    on_cpu(stream, move |pool| {
        let positions = positions.as_ref().map(|all| all.indices("rope: position", known, None)).transpose()?;
        pool.for_pieces(x.shape(), width, |row, cols, [buffer]| {
            let position = positions.map_or(row % seq_len, |positions| positions[row] as usize);
            let angles = table.slice(position, 0..rotary_dim);
            x.update(row, cols, buffer, |heads| rotate_heads(heads, head_dim, angles, direction));
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

vectorised! {
    fn rotate_heads(heads: &mut [f32], head_dim: usize, angles: &[f32], direction: f32) {
        let (cos, sin) = angles.split_at(angles.len() / 2);
        for head in heads.chunks_exact_mut(head_dim) {
            let (first, second) = head.split_at_mut(cos.len());
            for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
                let sin = sin * direction;
                (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
            }
        }
    }
}
