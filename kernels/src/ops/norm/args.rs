//! What a norm's CPU code and CUDA code are given.

use crate::View;
use crate::ops::rope::Rotation;

/// A normalisation of each row, or of each group of `weight.len()` columns if a row holds several, as heads do.
///
/// The weight is fp32 or has the activations' type. Nothing is saved for the backward pass but the input.
#[derive(Clone, Copy, Debug)]
pub struct Norm<'a> {
    pub(super) weight: View<'a>,
    /// Present for LayerNorm.
    pub(super) bias: Option<View<'a>>,
    pub(super) eps: f32,
    /// Megatron's `layernorm_zero_centered_gamma`: the factor is `1 + weight`.
    pub(super) zero_centered: bool,
    pub(super) rotation: Option<Rotation<'a>>,
}

/// What [`Norm::backward`] adds in and writes.
#[derive(Clone, Copy, Debug)]
pub struct NormGrads<'a> {
    /// The gradient that reaches the input along the residual connection; it is added to `dx`.
    pub residual: Option<View<'a>>,
    /// Gets the input's gradient. It may be `dy` or `residual`.
    pub dx: View<'a>,
    /// Gets the forward pass's output again, which then need not be kept. It may be `dy`.
    pub output: Option<View<'a>>,
    /// Gets [`Norm::partial_rows`] fp32 rows whose [`sum_rows`](crate::ops::sum_rows) is the weight's gradient.
    pub partials: View<'a>,
}

/// A residual connection: its branch's output, and where the sum goes.
#[derive(Clone, Copy)]
pub(super) struct Residual<'a> {
    pub(super) other: View<'a>,
    pub(super) sum: View<'a>,
}

impl Norm<'_> {
    pub(super) fn width(self) -> usize {
        self.weight.len()
    }
}
