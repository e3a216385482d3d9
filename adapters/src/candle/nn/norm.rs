//! Normalisation layers. candle's own take a kernel without a backward pass whenever their input is contiguous.

use candle_core::{Module, Result, Tensor};
use candle_nn::{LayerNormConfig, VarBuilder};

use super::ops::normalise;

/// Layer normalisation over the last dimension, with a gradient.
#[derive(Clone, Debug)]
pub struct LayerNorm(candle_nn::LayerNorm);

impl LayerNorm {
    /// From its parameters.
    pub fn new(weight: Tensor, bias: Tensor, eps: f64) -> Self {
        Self(candle_nn::LayerNorm::new(weight, bias, eps))
    }
}

impl Module for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        normalise(x, self.0.remove_mean(), self.0.weight(), self.0.bias(), self.0.eps())
    }
}

/// A layer with `weight` and, if the configuration is affine, `bias`. An `f64` as the configuration is the epsilon.
pub fn layer_norm(size: usize, config: impl Into<LayerNormConfig>, vb: VarBuilder<'_>) -> Result<LayerNorm> {
    candle_nn::layer_norm(size, config, vb).map(LayerNorm)
}

/// Root-mean-square normalisation over the last dimension, with a gradient.
#[derive(Clone, Debug)]
pub struct RmsNorm(LayerNorm);

impl RmsNorm {
    /// From its weight.
    pub fn new(weight: Tensor, eps: f64) -> Self {
        Self(LayerNorm(candle_nn::LayerNorm::rms_norm(weight, eps)))
    }
}

impl Module for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        self.0.forward(x)
    }
}

/// A layer with `weight`.
pub fn rms_norm(size: usize, eps: f64, vb: VarBuilder<'_>) -> Result<RmsNorm> {
    Ok(RmsNorm(LayerNorm(candle_nn::rms_norm(size, eps, vb)?.into_inner())))
}
