//! AdamW's settings. Its arithmetic is a kernel.

use flatshard_kernels::ops::{self, AdamWStep};
use flatshard_kernels::{DType, Result, ensure};

use super::{Optimizer, Shard, check_non_negative};

const AVERAGE: &str = "exp_avg";
const SQUARES: &str = "exp_avg_sq";

/// Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamW {
    learning_rate: f64,
    betas: (f64, f64),
    eps: f64,
    pub(super) weight_decay: f64,
    state_dtype: DType,
}

impl AdamW {
    /// With betas of 0.9 and 0.95, an epsilon of 1e-8 and a weight decay of 0.1.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, betas: (0.9, 0.95), eps: 1e-8, weight_decay: 0.1, state_dtype: DType::F32 }
    }

    /// The decay rates of the two moments.
    pub fn betas(self, beta1: f64, beta2: f64) -> Self {
        Self { betas: (beta1, beta2), ..self }
    }

    /// What is added to the denominator.
    pub fn eps(self, eps: f64) -> Self {
        Self { eps, ..self }
    }

    /// The decay of parameters with two or more dimensions.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }

    /// The type of the moments: fp32, or bf16, which is rounded stochastically.
    pub fn moments(self, state_dtype: DType) -> Self {
        Self { state_dtype, ..self }
    }
}

impl Optimizer for AdamW {
    fn state_names(&self) -> Vec<String> {
        vec![AVERAGE.into(), SQUARES.into()]
    }

    fn state_dtype(&self, _: &str) -> DType {
        self.state_dtype
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let Self { learning_rate: _, betas: (beta1, beta2), eps, weight_decay, state_dtype: _ } = self;
        vec![
            ("betas", format!("({beta1}, {beta2})")),
            ("eps", eps.to_string()),
            ("weight_decay", weight_decay.to_string()),
        ]
    }

    fn validate(&self) -> Result<()> {
        let (beta1, beta2) = self.betas;
        let fractions = (0.0..1.0).contains(&beta1) && (0.0..1.0).contains(&beta2);
        ensure!(fractions, "Adam's betas are {beta1} and {beta2}: each must be at least 0 and under 1");
        ensure!(self.eps > 0.0 && self.eps.is_finite(), "Adam's epsilon is {}: give a positive one", self.eps);
        check_non_negative("weight decay", self.weight_decay)
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        // An optimizer that wraps this one may not have asked.
        self.validate()?;
        let step = AdamWStep {
            lr: shard.learning_rate(),
            beta1: self.betas.0,
            beta2: self.betas.1,
            eps: self.eps,
            weight_decay: shard.weight_decay(self.weight_decay),
            step: shard.step(),
            grad_scale: shard.grad_scale(),
            rounding: shard.rounding(),
        };
        let average = shard.state_named(AVERAGE)?;
        let squares = shard.state_named(SQUARES)?;
        ops::adamw(shard.stream(), shard.grad(), shard.weights(), average, squares, shard.take_compute_weights(), step)
    }

    fn writes_compute_weights(&self) -> bool {
        true
    }
}
