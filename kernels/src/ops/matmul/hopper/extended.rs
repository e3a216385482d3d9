//! A low-rank update within the same sums: the k-tiles of a second pair of operands follow those of the first.

use bytemuck::{Pod, Zeroable};

use super::{Gemm, K_TILE_BYTES, Params, suits_tma, tensor_map};
use crate::cuda::CudaStream;
use crate::ops::hopper::TensorMap;
use crate::{Operand, Result, View};

/// Mirrors `Params` in params.cuh, with its extension.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct ExtendedParams {
    params: Params,
    a: TensorMap,
    b: TensorMap,
    first_k_tile: u32,
    padding: [u32; 15],
}

/// Whether the kernel can load an operand's extension, if it has one, as it loads the operand.
pub(super) fn can_extend(operand: Operand) -> bool {
    operand.extension.is_none_or(|(view, transposed)| {
        transposed == operand.transposed && view.dtype() == operand.view.dtype() && suits_tma(view)
    })
}

impl Gemm<'_> {
    pub(super) fn launch_extended(&self, gpu: &CudaStream, [a, b]: [View; 2]) -> Result<()> {
        let mut params = self.params(gpu)?;
        let first_k_tile = params.k_tiles;
        let terms = if self.a.transposed { a.rows() } else { a.cols() };
        params.k_tiles += (terms * a.dtype().size()).div_ceil(K_TILE_BYTES) as u32;
        let a = tensor_map(gpu, a, 64)?;
        let b = tensor_map(gpu, b, 32)?;
        self.launch_with(gpu, &ExtendedParams { params, a, b, first_k_tile, padding: [0; 15] })
    }
}
