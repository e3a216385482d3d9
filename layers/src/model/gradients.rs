//! Where a backward pass starts.

use std::collections::BTreeMap;
use std::fmt;
use std::ops::Range;

use flatshard_fsdp::{MicroBatch, Unit};
use flatshard_kernels::{Error, Result, View, ensure};

use super::begin::Latest;
use crate::context::Context;
use crate::graph::Blueprint;
use crate::handles::{Handle, Loss, Value};
use crate::layers::loss::LossKind;

#[derive(Clone, Copy)]
pub(super) enum ValueSeed<'a> {
    OnHost(&'a [f32]),
    Scaled(View<'a>),
}

type ToGradient<'a> = dyn FnMut(&Unit, Range<usize>, View) -> Result<()> + 'a;

pub(super) enum LossSeed<'a> {
    /// It counts in the step's loss.
    Counted,
    Weighted(&'a [f32]),
    Logits(Box<ToGradient<'a>>),
}

/// [`Gradients`] that fit a model, by the indices of its values and losses.
#[derive(Default)]
pub(super) struct Seeds<'a> {
    pub values: BTreeMap<usize, ValueSeed<'a>>,
    pub losses: BTreeMap<usize, LossSeed<'a>>,
    pub balance_weight: f32,
}

impl Seeds<'_> {
    /// Has the step fail if another rank of the micro-batch starts from other numbers.
    pub fn compare_across_ranks(&self, pass: &MicroBatch) {
        for seed in self.values.values() {
            if let ValueSeed::OnHost(gradient) = seed {
                pass.compare_inputs(bytemuck::cast_slice::<f32, u32>(gradient));
            }
        }
        for seed in self.losses.values() {
            if let LossSeed::Weighted(gradient) = seed {
                pass.compare_inputs(bytemuck::cast_slice::<f32, u32>(gradient));
            }
        }
    }
}

/// What [`Model::backward`](crate::Model::backward) starts from. All of it adds up.
///
/// Gradients are those of the summed loss. The step divides by the count that its `finish` is given.
#[derive(Default)]
#[must_use]
pub struct Gradients<'a> {
    values: Vec<(Handle, ValueSeed<'a>)>,
    losses: Vec<(Handle, LossSeed<'a>)>,
    balance_weight: f32,
}

impl<'a> Gradients<'a> {
    /// None yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// One of the graph's losses, as [`Model::train`](crate::Model::train) takes it. It is added to the step's loss.
    pub fn loss(mut self, loss: Loss) -> Self {
        self.losses.push((loss.handle, LossSeed::Counted));
        self
    }

    /// The derivative of one's own loss by each element of an output, row by row. The model applies the loss scale.
    pub fn of_output(mut self, output: Value, gradient: &'a [f32]) -> Self {
        self.values.push((output.handle, ValueSeed::OnHost(gradient)));
        self
    }

    /// The same on the device, in any float type. As all gradients there, it must be multiplied by
    /// [`MicroBatch::loss_scale`](flatshard_fsdp::MicroBatch::loss_scale) already.
    pub fn of_output_on_device(mut self, output: Value, scaled_gradient: View<'a>) -> Self {
        self.values.push((output.handle, ValueSeed::Scaled(scaled_gradient)));
        self
    }

    /// The derivative of one's own loss by each row of one of the graph's. The model applies the loss scale.
    pub fn of_losses(mut self, loss: Loss, gradient: &'a [f32]) -> Self {
        self.losses.push((loss.handle, LossSeed::Weighted(gradient)));
        self
    }

    /// For a [`Graph::lm_head`](crate::Graph::lm_head): `to_gradient` is given each chunk's rows and logits, and
    /// overwrites the logits with their gradient, times the loss scale.
    pub fn of_logits(
        mut self,
        head: Loss,
        to_gradient: impl FnMut(&Unit, Range<usize>, View) -> Result<()> + 'a,
    ) -> Self {
        self.losses.push((head.handle, LossSeed::Logits(Box::new(to_gradient))));
        self
    }

    /// The balance loss of the [experts](crate::Graph::experts), times their coefficient and `weight`: usually what this
    /// micro-batch adds to the count that `finish` is given. It acts in those layers that another gradient reaches.
    pub fn balance_loss(self, weight: f32) -> Self {
        Self { balance_weight: weight, ..self }
    }

    pub(super) fn of_all_losses(blueprint: &Blueprint, latest: &Latest) -> Self {
        let seed = |(index, _, _)| (Handle { graph: blueprint.id, index }, LossSeed::Counted);
        Self {
            values: Vec::new(),
            losses: blueprint.losses().map(seed).collect(),
            balance_weight: latest.counts.counted as f32,
        }
    }

    pub(super) fn check(self, blueprint: &Blueprint, cx: Context, latest: &Latest) -> Result<Seeds<'a>> {
        ensure!(
            !self.values.is_empty() || !self.losses.is_empty(),
            "the backward pass is given no gradient; if that is meant, call `MicroBatch::skip_backward` in its place"
        );
        let mut seeds = Seeds { balance_weight: self.balance_weight, ..Seeds::default() };
        for (handle, seed) in self.values {
            let index = blueprint.id.index_of(handle)?;
            let value = &blueprint.values[index];
            ensure!(value.is_output, "only an output takes a gradient; mark the value with `Graph::output`");
            ensure!(value.needs_grad, "an output is given a gradient, and no trained parameter leads to it");
            let rows = cx.rows(value.shape.rows);
            let len = match seed {
                ValueSeed::OnHost(gradient) => gradient.len(),
                ValueSeed::Scaled(gradient) => gradient.len(),
            };
            let cols = value.shape.cols;
            ensure!(len == rows * cols, "an output has {rows} x {cols} elements, and there are {len} gradients");
            ensure!(seeds.values.insert(index, seed).is_none(), "an output is given two gradients; give their sum");
        }
        for (handle, seed) in self.losses {
            let index = blueprint.id.index_of(handle)?;
            let loss = blueprint.loss(index)?;
            match seed {
                LossSeed::Logits(_) if matches!(loss.kind, LossKind::Head(_)) => {}
                LossSeed::Logits(_) => return Err(has_no_logits()),
                _ => latest.check_given(blueprint, loss.input)?,
            }
            if let LossSeed::Weighted(gradient) = seed {
                let rows = cx.rows(loss.rows());
                ensure!(gradient.len() == rows, "a loss has {rows} rows, and there are {} gradients", gradient.len());
            }
            ensure!(seeds.losses.insert(index, seed).is_none(), "a loss is given two gradients; give their sum");
        }
        Ok(seeds)
    }
}

pub(super) fn has_no_logits() -> Error {
    Error::invalid("only the loss of a `Graph::lm_head` has logits in chunks; mark other logits with `Graph::output`")
}

impl fmt::Debug for Gradients<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Gradients").field("outputs", &self.values.len()).field("losses", &self.losses.len()).finish()
    }
}
