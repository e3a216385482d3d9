//! SGD's settings. Its arithmetic is a kernel.

use flatshard_kernels::ops::{self, SgdStep};
use flatshard_kernels::{DType, Result};

use super::{Optimizer, Shard, check_non_negative};

const MOMENTUM: &str = "momentum_buffer";

/// Stochastic gradient descent, as `torch.optim.SGD` computes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    weight_decay: f64,
    state_dtype: DType,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, weight_decay: 0.0, state_dtype: DType::F32 }
    }

    /// The momentum. Any but 0 takes one value per element.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The decay of parameters with two or more dimensions, which is added to their gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The type of the momentum buffer: fp32, or bf16, which is rounded stochastically.
    pub fn moments(self, state_dtype: DType) -> Self {
        Self { state_dtype, ..self }
    }
}

impl Optimizer for Sgd {
    fn state_names(&self) -> Vec<String> {
        if self.momentum == 0.0 { Vec::new() } else { vec![MOMENTUM.into()] }
    }

    fn state_dtype(&self, _: &str) -> DType {
        self.state_dtype
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Self { learning_rate: _, momentum, weight_decay, state_dtype: _ } = self;
        vec![("momentum", momentum.to_string()), ("weight_decay", weight_decay.to_string())]
    }

    fn validate(&self) -> Result<()> {
        check_non_negative("momentum", self.momentum)?;
        check_non_negative("weight decay", self.weight_decay)
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        // An optimizer that wraps this one may not have asked.
        self.validate()?;
        let step = SgdStep {
            lr: shard.learning_rate(),
            momentum: self.momentum,
            weight_decay: shard.weight_decay(self.weight_decay),
            grad_scale: shard.grad_scale(),
            rounding: shard.rounding(),
        };
        let momentum = (self.momentum != 0.0).then(|| shard.state_named(MOMENTUM)).transpose()?;
        ops::sgd(shard.stream(), shard.grad(), shard.weights(), momentum, shard.take_compute_weights(), step)
    }

    fn writes_compute_weights(&self) -> bool {
        true
    }
}
