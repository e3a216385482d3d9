//! An exponential moving average of the weights, beside any optimizer.

use flatshard_kernels::ops::{self, SgdStep};
use flatshard_kernels::{DType, Result, Write, ensure};

use super::{Matrices, Needs, Optimizer, Shard, StateInit};
use crate::ParamSpec;

const AVERAGE: &str = "ema";

/// Wraps an optimizer, and keeps an average of the trained weights in the state `"ema"`.
///
/// It computes what `torch.optim.swa_utils.AveragedModel` does with `get_ema_multi_avg_fn(decay)`, if that is updated
/// after each step that is not skipped. So the first such step copies the weights, and later ones move the average of
/// every trained parameter, with or without a gradient. A checkpoint without the average loads, and starts a new one.
#[derive(Clone, Debug)]
#[must_use]
pub struct Ema<O> {
    optimizer: O,
    decay: f64,
}

impl<O: Optimizer> Ema<O> {
    /// Each step keeps `decay` of the average, such as 0.999, and takes the rest from the new weights.
    pub fn new(optimizer: O, decay: f64) -> Self {
        Self { optimizer, decay }
    }

    fn check_decay(&self) -> Result<()> {
        ensure!((0.0..=1.0).contains(&self.decay), "the average's decay is {}: give one from 0 to 1", self.decay);
        Ok(())
    }

    fn update_average(&self, shard: &Shard<'_>) -> Result<()> {
        // An optimizer that wraps this one may not have asked.
        self.check_decay()?;
        let average = shard.state_named(AVERAGE)?;
        if shard.is_new_state(AVERAGE) {
            return ops::convert(shard.stream(), shard.weights(), average, Write::Set);
        }
        // With the weights as its gradient, SGD's kernel is `lerp` in one pass: average -= lr * (average - weights).
        let lerp = SgdStep {
            lr: 1.0 - self.decay,
            momentum: 0.0,
            weight_decay: 1.0,
            grad_scale: -1.0,
            rounding: shard.rounding(),
        };
        ops::sgd(shard.stream(), shard.weights(), average, None, None, lerp)
    }
}

impl<O: Optimizer> Optimizer for Ema<O> {
    fn state_names(&self) -> Vec<String> {
        let mut names = self.optimizer.state_names();
        names.push(AVERAGE.into());
        names
    }

    fn state_dtype(&self, name: &str) -> DType {
        if name == AVERAGE { DType::F32 } else { self.optimizer.state_dtype(name) }
    }

    fn has_state(&self, name: &str, param: &ParamSpec) -> bool {
        name == AVERAGE || self.optimizer.has_state(name, param)
    }

    fn needs(&self, param: &ParamSpec) -> Needs {
        self.optimizer.needs(param)
    }

    fn prepare(&mut self, shard: &Shard<'_>) -> Result<()> {
        self.optimizer.prepare(shard)
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        self.optimizer.transform(matrices)
    }

    fn optional_states(&self) -> Vec<(String, StateInit)> {
        let mut states = self.optimizer.optional_states();
        states.push((AVERAGE.into(), StateInit::Weights));
        states
    }

    fn learning_rate(&self) -> f64 {
        self.optimizer.learning_rate()
    }

    fn settings(&self) -> Vec<(&'static str, String)> {
        let mut settings = self.optimizer.settings();
        settings.push(("ema_decay", self.decay.to_string()));
        settings
    }

    fn validate(&self) -> Result<()> {
        self.check_decay()?;
        self.optimizer.validate()
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        self.optimizer.update(shard)?;
        self.update_average(shard)
    }

    fn update_without_grad(&mut self, shard: &Shard<'_>) -> Result<()> {
        self.optimizer.update_without_grad(shard)?;
        self.update_average(shard)
    }

    fn writes_compute_weights(&self) -> bool {
        self.optimizer.writes_compute_weights()
    }
}
