//! The matmuls of all experts in one launch. schedule.cuh says how their tiles are found.

use bytemuck::{Pod, Zeroable};

use super::{Epilogue, Gemm, Grouped, PIECE_ROWS, Params, Variant};
use crate::cuda::CudaStream;
use crate::ops::Groups;
use crate::{Operand, Result, View, Write};

/// The rows of a 16-bit k-tile, so that a weight gradient's sums end with one.
pub(in crate::ops) const GROUP_ALIGNMENT: usize = 64;

/// Mirrors `Params` in params.cuh, with its groups.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct GroupedParams {
    params: Params,
    offsets: u64,
    count: u32,
    matrix_rows: u32,
    matrix_cols: u32,
    rows: u32,
    scale_stride: u32,
    padding: [u32; 9],
}

pub(in crate::ops) struct GroupedGemm<'a> {
    gemm: Gemm<'a>,
    groups: Groups<'a>,
}

impl<'a> GroupedGemm<'a> {
    /// Runs of the rows of `a`, each times its own matrix in `b`. `None` if the kernel cannot take these operands.
    pub(in crate::ops::matmul) fn by_rows(
        gpu: &CudaStream,
        epilogue: Epilogue,
        groups: Groups<'a>,
        [a, b]: [Operand<'a>; 2],
        out: View<'a>,
        gate_up: Option<View<'a>>,
    ) -> Option<Self> {
        Some(Self::new(Gemm::new(gpu, epilogue, a, b, out, gate_up)?, Grouped::Rows, groups))
    }

    /// Each run's `dyᵀ · x`.
    pub(in crate::ops::matmul) fn by_sums(
        gpu: &CudaStream,
        groups: Groups<'a>,
        dy: View<'a>,
        x: View<'a>,
        out: View<'a>,
        write: Write,
    ) -> Option<Self> {
        let gemm = Gemm::new(gpu, Epilogue::StoreF32(write), dy.t(), x.into(), out, None)?;
        // A warp's rows may not reach into the next expert's.
        dy.cols().is_multiple_of(PIECE_ROWS).then(|| Self::new(gemm, Grouped::Sums, groups))
    }

    fn new(gemm: Gemm<'a>, grouped: Grouped, groups: Groups<'a>) -> Self {
        // There are many waves, so only the columns that a tile wastes matter.
        let variants =
            gemm.variant.epilogue.panel_counts().iter().map(|&panels| Variant { panels, grouped, ..gemm.variant });
        let variant = variants.min_by_key(|variant| gemm.shape()[1].div_ceil(variant.columns()) * variant.cost());
        Self { gemm: Gemm { variant: variant.unwrap_or(gemm.variant), ..gemm }, groups }
    }

    /// The views must have passed the operation's checks.
    pub(in crate::ops::matmul) fn launch(&self, gpu: &CudaStream) -> Result<()> {
        let Self { gemm, groups } = self;
        let sum_len = gemm.a.shape().1;
        let [matrix_rows, matrix_cols] = match gemm.variant.grouped {
            Grouped::Sums => [gemm.shape()[0], 0],
            _ if gemm.variant.fp8 && gemm.b.view.cols() > sum_len => [0, sum_len],
            _ => [gemm.b.view.rows() / groups.count(), 0],
        };
        let all = GroupedParams {
            params: gemm.params(gpu)?,
            offsets: groups.offsets.address(),
            count: groups.count() as u32,
            matrix_rows: matrix_rows as u32,
            matrix_cols: matrix_cols as u32,
            rows: gemm.a.view.rows() as u32,
            scale_stride: gemm.b.scale.map_or(0, View::stride) as u32,
            padding: [0; 9],
        };
        gemm.launch_with(gpu, &all)
    }
}
