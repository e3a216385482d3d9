//! The settings of linear layers.

use flatshard_kernels::{Result, ensure};

use crate::builder::{Builder, check_size};

/// Transformers' usual `initializer_range`.
pub(crate) const INIT_STD: f32 = 0.02;

/// PyTorch's `nn.Linear`, or several on one input whose outputs lie side by side.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinearConfig {
    /// The width of `x`.
    pub in_features: usize,
    /// Each module's name, and the width of its part of `y`.
    pub parts: Vec<(String, usize)>,
    /// Whether they add a bias.
    pub bias: bool,
    /// Whether the weight is stored as `[in_features, out_features]`, as Transformers' `Conv1D` does. It then has one part.
    pub transposed: bool,
    /// The standard deviation of the weight's initialisation.
    pub init_std: f32,
    /// Whether it follows [`ModelOptions::fp8`](crate::ModelOptions::fp8).
    pub allow_fp8: bool,
    /// Whether it may get an [adapter](crate::ModelOptions::lora).
    pub(crate) allows_lora: bool,
}

impl LinearConfig {
    /// With a bias of zeros, and a weight that starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, in_features: usize, out_features: usize) -> Self {
        Self::merged(in_features, [(name, out_features)])
    }

    /// Several of them, each with its name and `out_features`, which are multiplied as one. Each keeps its own weight in checkpoints.
    pub fn merged<S: Into<String>>(in_features: usize, parts: impl IntoIterator<Item = (S, usize)>) -> Self {
        let parts = parts.into_iter().map(|(name, outputs)| (name.into(), outputs)).collect();
        Self {
            in_features,
            parts,
            bias: true,
            transposed: false,
            init_std: INIT_STD,
            allow_fp8: true,
            allows_lora: true,
        }
    }

    /// Sets whether it adds a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the standard deviation of the weight's initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// Sets whether the weight is stored as `[in_features, out_features]`.
    #[must_use]
    pub fn transposed(self, transposed: bool) -> Self {
        Self { transposed, ..self }
    }

    /// Sets whether it may multiply in FP8, as it does by default in a model that does.
    #[must_use]
    pub fn allow_fp8(self, allow_fp8: bool) -> Self {
        Self { allow_fp8, ..self }
    }

    /// The width of `y`.
    pub fn out_features(&self) -> usize {
        self.parts.iter().fold(0, |sum, &(_, outputs)| sum.saturating_add(outputs))
    }

    /// Its first module's name.
    pub(crate) fn name(&self) -> &str {
        self.parts.first().map_or("a linear layer", |(name, _)| name)
    }

    pub(crate) fn uses_fp8(&self, builder: &Builder) -> bool {
        self.allow_fp8 && builder.trains_in_fp8()
    }

    /// `cols` is the width of the `x` that it is given.
    pub(crate) fn check(&self, cols: usize) -> Result<()> {
        let name = self.name();
        ensure!(self.in_features == cols, "{name} takes {} columns, and is given {cols}", self.in_features);
        check_size(&format!("the outputs of {name}"), self.out_features())?;
        ensure!(!self.transposed || self.parts.len() == 1, "{name} is transposed, so it cannot be merged");
        Ok(())
    }
}
