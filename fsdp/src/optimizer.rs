//! Optimizers, which see one shard of one parameter at a time.

use std::cell::Cell;
use std::fmt;
use std::ops::Range;

use flatshard_kernels::ops::{self, AdamWStep, SgdStep};
use flatshard_kernels::{Error, Result, Stream, View, ensure};

use crate::ParamSpec;

/// An update rule whose state the engine allocates, shards and saves.
///
/// Its `Debug` text stands for its settings: ranks compare it at start.
pub trait Optimizer: fmt::Debug + Send {
    /// The names of its fp32 values per element, which start as zeros. They must differ, and hold no `/`.
    fn state_names(&self) -> Vec<String>;

    /// The rate until [`Fsdp::set_learning_rate`](crate::Fsdp::set_learning_rate) sets another.
    fn learning_rate(&self) -> f64;

    /// Refuses settings that cannot work, before anything is allocated.
    fn validate(&self) -> Result<()> {
        Ok(())
    }

    /// Queues the update of [`Shard::weights`] on [`Shard::stream`].
    ///
    /// Only the ranks that keep a part of the parameter are called for it, so this must not communicate. What it keeps
    /// in `self` is not saved.
    fn update(&mut self, shard: &Shard<'_>) -> Result<()>;
}

/// For an optimizer that is chosen at run time.
impl<T: Optimizer + ?Sized> Optimizer for Box<T> {
    fn state_names(&self) -> Vec<String> {
        (**self).state_names()
    }

    fn learning_rate(&self) -> f64 {
        (**self).learning_rate()
    }

    fn validate(&self) -> Result<()> {
        (**self).validate()
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        (**self).update(shard)
    }
}

/// This rank's part of one parameter that got a gradient in this step. All its views are one row of equal length.
#[derive(Debug)]
pub struct Shard<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) param: &'a ParamSpec,
    pub(crate) range: Range<usize>,
    pub(crate) weights: View<'a>,
    pub(crate) grad: View<'a>,
    pub(crate) states: Vec<View<'a>>,
    pub(crate) compute_weights: Cell<Option<View<'a>>>,
    pub(crate) grad_scale: f64,
    pub(crate) learning_rate: f64,
    pub(crate) step: u64,
}

impl Shard<'_> {
    /// The stream to work on. It runs beside [`Device::stream`](flatshard_kernels::Device::stream), so each of the two
    /// refuses what the other works on: the shard's views, and tensors of one's own.
    pub fn stream(&self) -> &Stream {
        self.stream
    }

    /// The parameter.
    pub fn param(&self) -> &ParamSpec {
        self.param
    }

    /// Which of its elements these are, counted row by row through the whole tensor.
    pub fn range(&self) -> Range<usize> {
        self.range.clone()
    }

    /// The fp32 main weights.
    pub fn weights(&self) -> View<'_> {
        self.weights
    }

    /// The summed `main_grad`. Multiply it by [`grad_scale`](Self::grad_scale).
    pub fn grad(&self) -> View<'_> {
        self.grad
    }

    /// The factor that divides by the token count and the loss scale, and clips.
    pub fn grad_scale(&self) -> f64 {
        self.grad_scale
    }

    /// The state at this index of [`Optimizer::state_names`].
    pub fn state(&self, index: usize) -> Result<View<'_>> {
        let state = self.states.get(index).copied();
        state.ok_or_else(|| Error::invalid(format_args!("the optimizer named no state with the index {index}")))
    }

    /// The current rate, times the parameter's factor.
    pub fn learning_rate(&self) -> f64 {
        self.learning_rate * self.param.rate_factor
    }

    /// The parameter's own decay if it has one; otherwise `default` with two or more dimensions, and 0 with fewer.
    pub fn weight_decay(&self, default: f64) -> f64 {
        self.param.weight_decay.unwrap_or(if self.param.shape.len() >= 2 { default } else { 0.0 })
    }

    /// How many updates the parameter has had, this one included.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The 16-bit compute weights, for a kernel that writes them in the same pass; `None` in fp32. Unless they are
    /// taken, the engine converts the main weights afterwards.
    pub fn take_compute_weights(&self) -> Option<View<'_>> {
        self.compute_weights.take()
    }
}

/// Adam with decoupled weight decay, as `torch.optim.AdamW` computes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct AdamW {
    learning_rate: f64,
    betas: (f64, f64),
    eps: f64,
    weight_decay: f64,
}

impl AdamW {
    /// With betas of 0.9 and 0.95, an epsilon of 1e-8 and a weight decay of 0.1.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, betas: (0.9, 0.95), eps: 1e-8, weight_decay: 0.1 }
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
}

impl Optimizer for AdamW {
    fn state_names(&self) -> Vec<String> {
        vec!["exp_avg".into(), "exp_avg_sq".into()]
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn validate(&self) -> Result<()> {
        let (beta1, beta2) = self.betas;
        let fractions = (0.0..1.0).contains(&beta1) && (0.0..1.0).contains(&beta2);
        ensure!(fractions, "Adam's betas are {beta1} and {beta2}: each must be at least 0 and under 1");
        ensure!(self.eps > 0.0 && self.eps.is_finite(), "Adam's epsilon is {}: give a positive one", self.eps);
        check_non_negative("weight decay", self.weight_decay)
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        let step = AdamWStep {
            lr: shard.learning_rate(),
            beta1: self.betas.0,
            beta2: self.betas.1,
            eps: self.eps,
            weight_decay: shard.weight_decay(self.weight_decay),
            step: shard.step(),
            grad_scale: shard.grad_scale(),
        };
        let (average, squares, compute) = (shard.state(0)?, shard.state(1)?, shard.take_compute_weights());
        ops::adamw(shard.stream(), shard.grad(), shard.weights(), average, squares, compute, step)
    }
}

/// Stochastic gradient descent, as `torch.optim.SGD` computes it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Sgd {
    learning_rate: f64,
    momentum: f64,
    weight_decay: f64,
}

impl Sgd {
    /// Without momentum or weight decay.
    pub fn new(learning_rate: f64) -> Self {
        Self { learning_rate, momentum: 0.0, weight_decay: 0.0 }
    }

    /// The momentum. Any but 0 takes one fp32 value per element.
    pub fn momentum(self, momentum: f64) -> Self {
        Self { momentum, ..self }
    }

    /// The decay of parameters with two or more dimensions, which is added to their gradient.
    pub fn weight_decay(self, weight_decay: f64) -> Self {
        Self { weight_decay, ..self }
    }
}

impl Optimizer for Sgd {
    fn state_names(&self) -> Vec<String> {
        (self.momentum != 0.0).then(|| "momentum_buffer".into()).into_iter().collect()
    }

    fn learning_rate(&self) -> f64 {
        self.learning_rate
    }

    fn validate(&self) -> Result<()> {
        check_non_negative("momentum", self.momentum).and(check_non_negative("weight decay", self.weight_decay))
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        let step = SgdStep {
            lr: shard.learning_rate(),
            momentum: self.momentum,
            weight_decay: shard.weight_decay(self.weight_decay),
            grad_scale: shard.grad_scale(),
        };
        ops::sgd(shard.stream(), shard.grad(), shard.weights(), shard.state(0).ok(), shard.take_compute_weights(), step)
    }
}

pub(crate) fn check_non_negative(name: &str, value: f64) -> Result<()> {
    ensure!(value >= 0.0 && value.is_finite(), "the {name} is {value}: give a finite one of at least 0");
    Ok(())
}

/// A checkpoint's tensors are named `optimizer/STATE/PARAMETER`, and no two may get one name.
pub(crate) fn check_state_names(names: &[String]) -> Result<()> {
    for (index, name) in names.iter().enumerate() {
        ensure!(!name.contains('/'), "the optimizer's state {name:?} has a slash in its name: rename it");
        ensure!(!names[..index].contains(name), "the optimizer has two states named {name:?}: rename one");
    }
    Ok(())
}
