//! What an optimizer is given to update.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::ops::Range;

use flatshard_kernels::ops::{self, Rounding};
use flatshard_kernels::{Error, Result, Stream, View, ensure};

use crate::ParamSpec;
use crate::boxes::Boxes;
use crate::hash::mix;

/// This rank's part of one trained parameter. All its views are one row of equal length.
#[derive(Debug)]
pub struct Shard<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) param: &'a ParamSpec,
    pub(crate) boxes: &'a Boxes,
    pub(crate) local: Range<usize>,
    pub(crate) weights: View<'a>,
    pub(crate) grad: View<'a>,
    /// `None` for one that the parameter does not have.
    pub(crate) states: Vec<Option<View<'a>>>,
    pub(crate) state_names: &'a [String],
    pub(crate) new_states: &'a BTreeSet<String>,
    pub(crate) compute_weights: Cell<Option<View<'a>>>,
    pub(crate) grad_scale: f64,
    pub(crate) learning_rate: f64,
    pub(crate) step: u64,
    pub(crate) seed: u64,
    pub(crate) direction: Option<View<'a>>,
    pub(crate) sums: Sums<'a>,
}

/// A parameter's sums over the whole tensor.
#[derive(Debug)]
pub(crate) enum Sums<'a> {
    /// The accumulators, with a row for each, and those of the shard's elements that this rank counts.
    Open {
        words: View<'a>,
        counted: Range<usize>,
    },
    Closed(&'a [f64]),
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
        let state =
            state.ok_or_else(|| Error::invalid(format_args!("the optimizer named no state with the index {index}")))?;
        let name = &self.state_names[index];
        state.ok_or_else(|| Error::invalid(format_args!("`Optimizer::has_state` says that it has no {name}")))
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

    /// For a parameter with [needs](super::Optimizer::needs): a value for each element, which `prepare` writes,
    /// `transform` may change, and `update` reads.
    pub fn direction(&self) -> Result<View<'_>> {
        let remedy = "one that wraps another must pass on its `needs`, `prepare` and `transform`";
        self.direction.ok_or_else(|| Error::invalid(format_args!("the optimizer has no `needs` of it: {remedy}")))
    }

    /// In `prepare`: adds fp32 `values`, one for each element, to one of the [sums](super::Needs::sums) over the whole
    /// tensor. Each element counts once and the sum is exact, so it has the same bits on any number of ranks.
    pub fn add_to_sum(&self, index: usize, values: View<'_>) -> Result<()> {
        let Sums::Open { words, counted } = &self.sums else {
            return Err(Error::invalid("only `Optimizer::prepare` can add to a sum"));
        };
        ensure!(index < words.rows(), "the optimizer needs {} sums of it, so none has the index {index}", words.rows());
        ensure!(
            values.len() == self.local.len(),
            "{values:?} is not a value for each of {} elements",
            self.local.len()
        );
        ops::add_values(self.stream, values.slice(counted.clone())?, words.slice_rows(index..index + 1)?)
    }

    /// In `update`: one of those sums.
    pub fn sum(&self, index: usize) -> Result<f64> {
        let Sums::Closed(sums) = self.sums else {
            return Err(Error::invalid("only `Optimizer::update` can read a sum"));
        };
        let missing = || format!("the optimizer needs {} sums of it, so none has the index {index}", sums.len());
        sums.get(index).copied().ok_or_else(|| Error::invalid(missing()))
    }

    /// The noise for a state in bf16. It follows from the seed, the parameter's name, its step and each element's place.
    pub(crate) fn rounding(&self) -> Rounding {
        let start_of_part = self.boxes.runs(0..1).next().map_or(0, |run| run.in_tensor.start);
        Rounding { key: mix(self.param.key(self.seed) ^ self.step), first: (start_of_part + self.local.start) as u64 }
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
