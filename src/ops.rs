//! Math for hand-written layers and models, the same on both devices. [`nn`](crate::nn) is made of it.
//!
//! Each operation checks its shapes and then only queues work on the stream. Inputs come before outputs, and all
//! arithmetic is in fp32.

pub use flatshard_kernels::ops::{
    Activation, Attention, Dropout, FP8_MULTIPLE, Groups, IGNORED, Norm, NormGrads, Positions, QuantizedRows,
    activation, activation_backward, add, add_bias, convert, cross_entropy, dequantize, embedding, embedding_backward,
    fill, fill_normal, fit_scale, gelu, gelu_backward, glu, glu_backward, log_softmax, log_softmax_backward, matmul,
    mean_rows, mean_rows_backward, multiply, quantize, rope, rope_backward, scale, softmax, softmax_backward,
    squared_error, sum_rows, swiglu, swiglu_backward,
};
