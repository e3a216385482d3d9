//! The weight-gradient matmul whose rows are added to several places, such as the shards of their owners.

use bytemuck::{Pod, Zeroable};

use super::{Epilogue, Gemm, MAX_SEGMENTS, Params, suits_tma, tensor_map};
use crate::cuda::CudaStream;
use crate::ops::hopper::TensorMap;
use crate::{DType, Operand, Result, View, ensure};

/// The rows that a warp sends at once.
pub(in crate::ops) const PIECE_ROWS: usize = 16;

/// The fp32 memory into which a run of the product's rows is added. All but the last have a multiple of [`PIECE_ROWS`].
#[derive(Clone, Copy)]
pub(in crate::ops) enum Segment<'a> {
    Matrix(View<'a>),
    /// At most one piece, whose elements lie in two flat parts. The cut may be in the middle of a row.
    Seam([View<'a>; 2]),
}

/// Mirrors `Seam` in params.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SeamParams {
    top: u64,
    bottom: u64,
    top_len: i32,
    len: i32,
}

/// Mirrors `Params` in params.cuh, with its segments.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct SegmentParams {
    params: Params,
    maps: [TensorMap; MAX_SEGMENTS],
    seams: [SeamParams; MAX_SEGMENTS],
    first_rows: [i32; MAX_SEGMENTS],
}

impl<'a> Gemm<'a> {
    /// `None` if the kernel cannot take these operands. It counts the elements of a seam's tile in 32 bits.
    pub(in crate::ops) fn for_segments(gpu: &CudaStream, a: Operand<'a>, b: Operand<'a>) -> Option<Self> {
        Self::new(gpu, Epilogue::Segments, a, b, None, None).filter(|_| b.shape().1 < 1 << 22)
    }

    /// Whether it is faster than cuBLASLt with a second pass over the product.
    pub(in crate::ops) fn beats_staging(&self) -> bool {
        self.fills(60)
    }

    /// `start` is the share of the tiles, from the top, that are left until last.
    pub(in crate::ops) fn launch_to_segments(&self, gpu: &CudaStream, segments: &[Segment], start: f64) -> Result<()> {
        let [rows, cols] = self.shape();
        ensure!((1..=MAX_SEGMENTS).contains(&segments.len()), "a product has 1 to {MAX_SEGMENTS} segments");
        let mut all =
            SegmentParams { params: self.params(gpu)?, first_rows: [i32::MAX; MAX_SEGMENTS], ..Zeroable::zeroed() };
        let mut first_row = 0usize;
        for (index, &segment) in segments.iter().enumerate() {
            ensure!(first_row.is_multiple_of(PIECE_ROWS), "a segment starts inside a piece, at row {first_row}");
            all.first_rows[index] = first_row as i32;
            match segment {
                Segment::Matrix(out) => {
                    let fits = out.dtype() == DType::F32 && out.cols() == cols && suits_tma(out);
                    ensure!(fits, "{out:?} cannot take a product's rows of {cols}");
                    all.maps[index] = tensor_map(gpu, out, PIECE_ROWS as u32)?;
                    first_row += out.rows();
                }
                Segment::Seam(parts @ [top, bottom]) => {
                    let len = top.len() + bottom.len();
                    let is_flat = parts.iter().all(|part| part.dtype() == DType::F32 && part.is_contiguous());
                    let is_piece = len.is_multiple_of(cols) && (1..=PIECE_ROWS).contains(&(len / cols));
                    ensure!(is_flat && is_piece, "{parts:?} cannot take a piece with rows of {cols}");
                    let [top_len, len_in_all] = [top.len(), len].map(|len| len as i32);
                    all.seams[index] =
                        SeamParams { top: top.address(), bottom: bottom.address(), top_len, len: len_in_all };
                    first_row += len / cols;
                }
            }
        }
        ensure!(first_row == rows, "the segments have {first_row} rows, and the product has {rows}");
        // The kernel prefetches this map, so it must be one.
        all.params.out = all.params.a;
        all.params.first_tile = (start * self.tiles().iter().product::<usize>() as f64) as u32;
        self.launch_with(gpu, &all)
    }
}
