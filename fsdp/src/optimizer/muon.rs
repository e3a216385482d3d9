//! Muon's settings, and which parameters it takes. Its arithmetic is kernels.

use flatshard_kernels::ops::{self, MomentumStep, NewtonSchulz, Stacked};
use flatshard_kernels::{DType, Result, ensure};

use super::{AdamW, Matrices, Needs, Optimizer, Shard};
use crate::ParamSpec;

const MOMENTUM: &str = "momentum_buffer";

/// PyTorch's.
const ITERATIONS: NewtonSchulz = NewtonSchulz { steps: 5, coefficients: [3.4445, -4.775, 2.0315], eps: 1e-7 };

/// `torch.optim.Muon` with `adjust_lr_fn="match_rms_adamw"` on matrices, and AdamW on all else.
///
/// A matrix is a parameter of two dimensions, or each expert's part of one of three, unless that is an
/// [embedding or a head](crate::ModelSpec::embedding_or_output). The ranks divide the matrices among them.
#[derive(Clone, Debug)]
#[must_use]
pub struct Muon {
    adamw: AdamW,
    momentum: f64,
    nesterov: bool,
}

impl Muon {
    /// With Nesterov momentum of 0.95. Its rate, its weight decay and the type of its state are those of `adamw`.
    pub fn new(adamw: AdamW) -> Self {
        Self { adamw, momentum: 0.95, nesterov: true }
    }

    /// How much of the gradients' average stays in each step.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// Whether the momentum looks one step ahead.
    pub fn nesterov(self, nesterov: bool) -> Self {
        Self { nesterov, ..self }
    }
}

/// So many of a parameter's matrices, if Muon takes those.
fn matrices_of(param: &ParamSpec, count: usize) -> Option<Stacked> {
    let (&[rows, cols] | &[_, rows, cols]) = param.shape() else { return None };
    let is_grouped = param.shape().len() == 3;
    (!param.is_embedding_or_output()).then_some(Stacked { count, rows, cols, is_grouped })
}

impl Optimizer for Muon {
    fn state_names(&self) -> Vec<String> {
        let mut names = self.adamw.state_names();
        names.push(MOMENTUM.into());
        names
    }

    fn state_dtype(&self, name: &str) -> DType {
        self.adamw.state_dtype(name)
    }

    fn has_state(&self, name: &str, param: &ParamSpec) -> bool {
        (name == MOMENTUM) == matrices_of(param, 1).is_some()
    }

    fn needs(&self, param: &ParamSpec) -> Needs {
        let needs = Needs::new().direction_dtype(DType::BF16);
        matrices_of(param, 1).map_or(needs, |matrix| needs.whole_matrices(matrix.workspace_bytes()))
    }

    fn learning_rate(&self) -> f64 {
        self.adamw.learning_rate()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let mut settings = self.adamw.settings();
        settings.extend([("momentum", self.momentum.to_string()), ("nesterov", self.nesterov.to_string())]);
        settings
    }

    fn validate(&self) -> Result<()> {
        ensure!(
            (0.0..1.0).contains(&self.momentum),
            "Muon's momentum is {}: give at least 0 and under 1",
            self.momentum
        );
        self.adamw.validate()
    }

    fn prepare(&mut self, shard: &Shard<'_>) -> Result<()> {
        let Self { momentum, nesterov, .. } = *self;
        if matrices_of(shard.param(), 1).is_none() {
            return Ok(());
        }
        let step = MomentumStep { momentum, nesterov, grad_scale: shard.grad_scale(), rounding: shard.rounding() };
        ops::momentum(shard.stream(), shard.grad(), shard.state_named(MOMENTUM)?, shard.direction()?, step)
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        let Some(shape) = matrices_of(matrices.param(), matrices.indices().len()) else { return Ok(()) };
        ITERATIONS.run(matrices.stream(), matrices.values(), shape, matrices.workspace())
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        let Some(Stacked { rows, cols, .. }) = matrices_of(shard.param(), 1) else { return self.adamw.update(shard) };
        let rate = shard.learning_rate();
        let decay = (1.0 - rate * shard.weight_decay(self.adamw.weight_decay)) as f32;
        // This gives the update about the size of AdamW's.
        let step = (rate * 0.2 * (rows.max(cols) as f64).sqrt()) as f32;
        ops::descend(shard.stream(), shard.direction()?, shard.weights(), shard.take_compute_weights(), decay, step)
    }

    fn writes_compute_weights(&self) -> bool {
        true
    }
}
