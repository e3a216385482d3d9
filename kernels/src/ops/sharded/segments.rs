//! Cuts a sharded matrix into runs of rows that the Hopper matmul's epilogue can add with one tensor map each.
//!
//! A warp sends [`PIECE_ROWS`] rows at a time, and TMA cannot cut a piece off at its top. Shards are flat, so they end
//! anywhere. A piece in which one ends is a seam: the warp adds it element by element.

use std::ops::Range;

use super::ShardedMatrix;
use crate::operand::OperandInternals;
use crate::ops::check::Check;
use crate::ops::matmul::hopper::{Gemm, MAX_SEGMENTS, PIECE_ROWS, Segment};
use crate::stream::StreamInternals;
use crate::{Operand, Result, Stream};

/// Adds `dyᵀ · x` and returns true, unless this GPU or these operands do not suit the epilogue.
pub(super) fn add_in_epilogue(matrix: &ShardedMatrix, stream: &Stream, dy: Operand, x: Operand) -> Result<bool> {
    let Some(cuda) = stream.cuda() else { return Ok(false) };
    let is_aligned = [matrix.first, matrix.cols, matrix.shard_len()].iter().all(|elements| elements.is_multiple_of(4));
    let seams_have_two_owners = matrix.shard_len() >= PIECE_ROWS * matrix.cols;
    let is_faster = || Gemm::for_segments(cuda, dy.t(), x).is_some_and(|gemm| gemm.beats_staging());
    if !is_aligned || !seams_have_two_owners || !is_faster() {
        return Ok(false);
    }
    for runs in runs_of_rows(matrix).chunks(MAX_SEGMENTS) {
        let segments: Vec<_> = runs.iter().map(|run| segment(matrix, run)).collect::<Result<_>>()?;
        multiply(matrix, stream, dy.slice_cols(runs[0].start..runs[runs.len() - 1].end)?, x, &segments)?;
    }
    Ok(true)
}

fn segment<'a>(matrix: &ShardedMatrix<'a>, rows: &Range<usize>) -> Result<Segment<'a>> {
    let shard_len = matrix.shard_len();
    let first = matrix.first + rows.start * matrix.cols;
    let owner = first / shard_len;
    let start = first % shard_len;
    let end = start + rows.len() * matrix.cols;
    let top = matrix.owners[owner].shard.slice(start..end.min(shard_len))?;
    if end <= shard_len {
        return Ok(Segment::Matrix(top.reshape(rows.len(), matrix.cols)?));
    }
    Ok(Segment::Seam([top, matrix.owners[owner + 1].shard.slice(0..end - shard_len)?]))
}

fn multiply(matrix: &ShardedMatrix, stream: &Stream, dy: Operand, x: Operand, segments: &[Segment]) -> Result<()> {
    let (tokens, rows) = dy.shape();
    let check = &Check::with_sizes("matmul_to_owners", stream, &[rows, tokens, matrix.cols]);
    check.float("dy", dy.view)?;
    check.matrix("x", x.view, dy.dtype(), [x.view.rows(), x.view.cols()])?;
    let gemm = stream.cuda().and_then(|cuda| Some((cuda, Gemm::for_segments(cuda, dy.t(), x)?)));
    let (cuda, gemm) = gemm.ok_or_else(|| crate::Error::invalid("a part of a product does not suit the epilogue"))?;
    // Each rank starts at another owner's tiles.
    gemm.launch_to_segments(cuda, segments, matrix.own as f64 / matrix.owners.len() as f64)
}

/// All rows in order. Each run has its one owner, or is a seam. All but the last are whole pieces.
pub(super) fn runs_of_rows(matrix: &ShardedMatrix) -> Vec<Range<usize>> {
    let &ShardedMatrix { first, rows, cols, .. } = matrix;
    let mut runs = Vec::new();
    let mut start = 0;
    while start < rows {
        let owner = (first + start * cols) / matrix.shard_len();
        let owned_end = ((owner + 1) * matrix.shard_len() - first) / cols;
        let end = if owned_end >= rows { rows } else { owned_end / PIECE_ROWS * PIECE_ROWS };
        let end = if end > start { end } else { rows.min(start + PIECE_ROWS) };
        runs.push(start..end);
        start = end;
    }
    runs
}
