//! The math. Every operation checks its shapes, then only enqueues work on a stream, and allocates no device memory.
//!
//! Each folder holds one family of operations: its checks and CPU code, its CUDA kernels (`kernel.cu`) and its tests.
//! All arithmetic is in fp32. Neither the thread count nor the timing changes a bit of any result, but for
//! the order of the adds into a [`ShardedMatrix`], and [`Attention`] that is told that it need not be deterministic.

mod activation;
mod arithmetic;
pub(crate) mod attention;
mod bias;
mod blocks;
mod cached_attention;
mod check;
mod convert;
mod cross_entropy;
mod dropout;
mod embedding;
mod exact_sum;
mod fill;
mod fp8;
mod hopper;
mod launch;
mod linear_cross_entropy;
mod matmul;
mod newton_schulz;
mod norm;
mod optimizer;
mod pad;
mod permute;
mod pooling;
mod rope;
mod routing;
mod rows;
mod sample;
mod sharded;
pub(crate) mod simd;
mod softmax;
mod squared_error;
mod sum;
#[cfg(test)]
mod testing;
mod vocab_shard;

pub use activation::{
    Activation, activation, activation_backward, gelu, gelu_backward, glu, glu_backward, swiglu, swiglu_backward,
};
pub use arithmetic::{add, multiply};
pub use attention::Attention;
pub use bias::add_bias;
pub use blocks::{Block, place_blocks};
pub use cached_attention::{CachedAttention, TokenSpan};
pub use convert::{convert, scale};
pub use cross_entropy::{IGNORED, cross_entropy};
pub use dropout::Dropout;
pub use embedding::{embedding, embedding_backward};
pub use exact_sum::{BLOCK, ExactSum, add_squares, add_values};
pub use fill::{fill, fill_normal};
pub use fp8::{
    FP8_MULTIPLE, Quantized, QuantizedRows, dequantize, fit_row_scales, fit_scale, largest_scales, quantize,
    quantize_rows, transpose,
};
pub use linear_cross_entropy::{Fp8Operands, LinearCrossEntropy};
pub use matmul::{Groups, QuantizedGlu, matmul, matmul_glu, matmul_glu_backward};
pub use newton_schulz::{NewtonSchulz, Stacked};
pub use norm::{Norm, NormGrads};
pub use optimizer::{AdamWStep, MomentumStep, Rounding, SgdStep, adamw, descend, momentum, sgd};
pub use pad::pad;
pub use permute::{permute, row_dots, unpermute};
pub use pooling::{mean_rows, mean_rows_backward};
pub use rope::{Positions, rope, rope_backward};
pub use routing::{Routing, Sorted};
pub use sample::{Draw, Sampler};
pub use sharded::{LOCKS, MAX_OWNERS, Owner, STAGED_ROWS, ShardedMatrix};
pub use simd::add_to;
pub use softmax::{log_softmax, log_softmax_backward, softmax, softmax_backward};
pub use squared_error::squared_error;
pub use sum::{sum_parts, sum_rows, sum_slices};
pub use vocab_shard::VocabShard;

use crate::{Result, View};

/// The views as single rows if all are contiguous, which spares an element-wise operation its ragged row ends.
fn flatten<const N: usize>(mut views: [View<'_>; N]) -> Result<[View<'_>; N]> {
    if views.iter().all(|view| view.is_contiguous()) {
        for view in &mut views {
            *view = view.reshape(1, view.len())?;
        }
    }
    Ok(views)
}
