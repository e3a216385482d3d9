//! The matmul of a head's logits that stores their exponentials. See Note [The loss in the epilogue].

use bytemuck::{Pod, Zeroable};

use super::variant::PANEL;
use super::{Epilogue, Gemm, Params};
use crate::cuda::CudaStream;
use crate::{DType, Operand, Result, View};

/// What the epilogue reads and writes for each row, all in fp32.
#[derive(Clone, Copy)]
pub(in crate::ops) struct RowSums<'a> {
    /// `[rows]`: what the first pass takes off each logit.
    pub shifts: View<'a>,
    /// `[rows]`, zeros at first: how far the largest logit is above that, if that is too far. The second pass takes it
    /// off too.
    pub excess: View<'a>,
    /// One element, zero at first: whether any row has an excess. If not, the second pass ends at once.
    pub needs_second_pass: View<'a>,
    /// `[rows, at least the tiles of a row]`: the sums of the exponentials.
    pub sums: View<'a>,
}

impl RowSums<'_> {
    /// The most tiles in a row of so many logits.
    pub fn most_tiles(vocab: usize) -> usize {
        vocab.div_ceil(3 * PANEL)
    }
}

/// Mirrors `RowSums` in params.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct RowSumParams {
    params: Params,
    shifts: u64,
    excess: u64,
    sums: u64,
    needs_second_pass: u64,
    rows: u32,
    vocab: u32,
    stride: u32,
    is_second_pass: u32,
    padding: [u32; 4],
}

impl<'a> Gemm<'a> {
    /// `out` may have a few more columns than `b`, which get zeros. Only bf16 has the range for it.
    pub(in crate::ops) fn for_exponentials(
        gpu: &CudaStream,
        a: Operand<'a>,
        b: Operand<'a>,
        out: View<'a>,
    ) -> Option<Self> {
        let suits = |gemm: &Self| gemm.variant.dtype == DType::BF16 && gemm.fills(70);
        Self::new(gpu, Epilogue::Exponentials, a, b, out, None).filter(suits)
    }

    /// Queues both passes, and returns how many sums each row gets.
    pub(in crate::ops) fn launch_for_exponentials(&self, gpu: &CudaStream, row_sums: RowSums) -> Result<usize> {
        for is_second_pass in [0, 1] {
            let params = RowSumParams {
                params: self.params(gpu)?,
                shifts: row_sums.shifts.address(),
                excess: row_sums.excess.address(),
                sums: row_sums.sums.address(),
                needs_second_pass: row_sums.needs_second_pass.address(),
                rows: self.shape()[0] as u32,
                vocab: self.b.shape().1 as u32,
                stride: row_sums.sums.stride() as u32,
                is_second_pass,
                padding: [0; 4],
            };
            self.launch_with(gpu, &params)?;
        }
        Ok(self.tiles()[1])
    }
}
