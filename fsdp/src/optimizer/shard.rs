//! What an optimizer is given to update.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;

use flatshard_kernels::{Error, Result, Stream, View};

use crate::ParamSpec;
use crate::boxes::Boxes;

/// This rank's part of one trained parameter. All its views are one row of equal length.
#[derive(Debug)]
pub struct Shard<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) param: &'a ParamSpec,
    pub(crate) boxes: &'a Boxes,
    pub(crate) local: Range<usize>,
    pub(crate) weights: View<'a>,
    pub(crate) grad: View<'a>,
    pub(crate) states: Vec<View<'a>>,
    pub(crate) state_names: &'a [String],
    pub(crate) new_states: &'a BTreeSet<String>,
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

    /// Which of its elements these are, in order, counted row by row through the whole tensor. It is one range, unless
    /// the parameter is [split](crate::ModelSpec::split).
    pub fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.boxes.runs(self.local.clone()).map(|run| run.in_tensor)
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

    /// The state at this index of [`Optimizer::state_names`](super::Optimizer::state_names).
    pub fn state(&self, index: usize) -> Result<View<'_>> {
        let state = self.states.get(index).copied();
        state.ok_or_else(|| Error::invalid(format_args!("the optimizer named no state with the index {index}")))
    }

    /// The state of this name, which finds an optimizer's own also when another wraps it and adds some.
    pub fn state_named(&self, name: &str) -> Result<View<'_>> {
        let Some(index) = self.state_names.iter().position(|known| known == name) else {
            let remedy = "one that wraps another must list that one's `state_names` among its own";
            return Err(Error::invalid(format_args!("the optimizer named no state {name:?}: {remedy}")));
        };
        self.state(index)
    }

    /// Whether this is the first step, skipped ones aside, since the state of this name was started: in a new run, or by
    /// loading a checkpoint that lacks it. It is not so after the caller has written that state for any parameter.
    pub fn is_new_state(&self, name: &str) -> bool {
        self.new_states.contains(name)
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

    /// The 16-bit compute weights, for a kernel that writes them in the same pass; `None` in fp32. The engine still
    /// converts the main weights afterwards, unless they are taken and the optimizer
    /// [says that it writes them](super::Optimizer::writes_compute_weights).
    pub fn take_compute_weights(&self) -> Option<View<'_>> {
        self.compute_weights.take()
    }
}
