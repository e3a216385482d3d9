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
    pub inputs: usize,
    /// Each module's name, and the width of its part of `y`.
    pub parts: Vec<(String, usize)>,
    /// Whether they add a bias.
    pub bias: bool,
    /// Whether the weight is stored as `[inputs, outputs]`, as Transformers' `Conv1D` does. It then has one part.
    pub is_transposed: bool,
    /// The standard deviation of the weight's initialisation.
    pub init_std: f32,
    /// Whether it follows [`ModelOptions::fp8`](crate::ModelOptions::fp8).
    pub allows_fp8: bool,
    /// Whether it may get an [adapter](crate::ModelOptions::lora).
    pub allows_lora: bool,
}

impl LinearConfig {
    /// With a bias of zeros, and a weight that starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self::merged(inputs, [(name, outputs)])
    }

    /// Several of them, by name and outputs, which are multiplied as one. Each keeps its own weight in checkpoints.
    pub fn merged<S: Into<String>>(inputs: usize, parts: impl IntoIterator<Item = (S, usize)>) -> Self {
        let parts = parts.into_iter().map(|(name, outputs)| (name.into(), outputs)).collect();
        Self {
            inputs,
            parts,
            bias: true,
            is_transposed: false,
            init_std: INIT_STD,
            allows_fp8: true,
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

    /// The width of `y`.
    pub fn outputs(&self) -> usize {
        self.parts.iter().fold(0, |sum, &(_, outputs)| sum.saturating_add(outputs))
    }

    /// Its first module's name.
    pub(crate) fn name(&self) -> &str {
        self.parts.first().map_or("a linear layer", |(name, _)| name)
    }

    pub(crate) fn uses_fp8(&self, builder: &Builder) -> bool {
        self.allows_fp8 && builder.trains_in_fp8()
    }

    /// `cols` is the width of the `x` that it is given.
    pub(crate) fn check(&self, cols: usize) -> Result<()> {
        let name = self.name();
        ensure!(self.inputs == cols, "{name} takes {} columns, and is given {cols}", self.inputs);
        check_size(&format!("the outputs of {name}"), self.outputs())?;
        ensure!(!self.is_transposed || self.parts.len() == 1, "{name} is transposed, so it cannot be merged");
        Ok(())
    }
}

/// Megatron's layer of this name: each tensor-parallel rank has some of the outputs. See
/// [`Graph::column_parallel_linear`](crate::Graph::column_parallel_linear).
#[derive(Clone, Debug, PartialEq)]
pub struct ColumnParallelLinear(pub(crate) LinearConfig);

impl ColumnParallelLinear {
    /// As [`LinearConfig::new`], with the widths of the whole layer. They need not divide by the number of ranks.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self(LinearConfig::new(name, inputs, outputs))
    }

    /// Sets whether it adds a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self(self.0.bias(bias))
    }

    /// Sets the standard deviation of the weight's initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self(self.0.init_std(init_std))
    }
}

/// Megatron's layer of this name: each tensor-parallel rank has some of the inputs. See
/// [`Graph::row_parallel_linear`](crate::Graph::row_parallel_linear).
#[derive(Clone, Debug, PartialEq)]
pub struct RowParallelLinear(pub(crate) LinearConfig);

impl RowParallelLinear {
    /// As [`LinearConfig::new`], with the widths of the whole layer. They need not divide by the number of ranks.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self(LinearConfig::new(name, inputs, outputs))
    }

    /// Sets whether it adds a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self(self.0.bias(bias))
    }

    /// Sets the standard deviation of the weight's initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self(self.0.init_std(init_std))
    }
}
