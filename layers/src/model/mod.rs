//! A graph on an engine, and what can be done with one micro-batch of it.

mod adapter;
mod backward;
mod begin;
mod decoder;
mod experts;
mod forward;
mod gradients;

use std::fmt;
use std::sync::Arc;

use flatshard_fsdp::generation::FsdpGeneration;
use flatshard_fsdp::{Fsdp, MeshAxis, MicroBatch, Precision};
use flatshard_kernels::{Device, Error, Result, View, ensure};
use parking_lot::Mutex;

use self::backward::BackwardPass;
use self::begin::{Latest, begin};
pub use self::decoder::{Decoder, DecoderBlueprint, Decoding, NextToken, TokenRun};
pub use self::experts::RoutingReport;
use self::forward::{ForwardPass, Losses};
pub use self::gradients::Gradients;
use crate::batch::Batch;
use crate::buffer::Buffers;
use crate::context::Context;
use crate::graph::Blueprint;
use crate::graph::node::Work;
use crate::handles::{Loss, Value};
use crate::host::read_f32;
use crate::layers::head::Logits;
use crate::layers::loss::LossLayer;

/// A model on the engine. It holds the activations of one micro-batch at a time.
///
/// Under tensor or context parallelism, all ranks that work on a micro-batch are given the whole of it, and each gets all
/// of its outputs and losses.
pub struct Model {
    blueprint: Arc<Blueprint>,
    buffers: Arc<Buffers>,
    device: Device,
    latest: Mutex<Option<Latest>>,
    /// The counted tokens that the history of the routing covers.
    routed_tokens: Mutex<u64>,
    /// Whether it uses generation's attention, to get its bits. See Note [Batch invariance].
    attends_by_spans: bool,
}

impl Model {
    /// Joins a model to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: Blueprint, fsdp: &Fsdp) -> Result<Self> {
        let options = &blueprint.options;
        let is_in_fp8 = fsdp.plan().precision() == Precision::Fp8 && options.has_backward();
        ensure!(
            !is_in_fp8 || options.fp8.is_some(),
            "the engine's precision is FP8, and the model would stay in bf16; call `ModelOptions::fp8`, with false if that \
             is meant"
        );
        for (axis, declared) in
            [(MeshAxis::Tensor, options.tensor_parallel), (MeshAxis::Context, options.context_parallel)]
        {
            let ranks = fsdp.mesh().size(axis);
            ensure!(
                ranks == declared,
                "the engine's {axis}-parallel size is {ranks}, and the model's {declared}; give `Options::{axis}_parallel` \
                 and `ModelOptions::{axis}_parallel` the same"
            );
        }
        let groups = fsdp.mesh().size(MeshAxis::Expert);
        ensure!(
            groups == options.expert_groups || !blueprint.layout.balance.has_layers(),
            "the engine has {groups} expert groups, and the model's expert-parallel size is {}; give \
             `Options::expert_groups` and `ModelOptions::expert_groups` the same",
            options.expert_groups
        );
        let buffers = Buffers::new(&blueprint.activations, fsdp)?;
        blueprint.ropes.initialise(fsdp.device().stream(), &buffers)?;
        let model = Self {
            attends_by_spans: options.generation.is_some() && fsdp.is_deterministic(),
            blueprint: Arc::new(blueprint),
            buffers: Arc::new(buffers),
            device: fsdp.device().clone(),
            latest: Mutex::new(None),
            routed_tokens: Mutex::new(0),
        };
        model.serve_when_idle(fsdp)?;
        Ok(model)
    }

    /// Runs the forward and backward pass of the sum of all its losses, and adds that to the step's loss. The gradient
    /// includes that of any balance loss, and the step's loss does not.
    pub fn train(&self, pass: &mut MicroBatch, batch: &Batch) -> Result<()> {
        self.run_forward(pass, batch, Losses::LeftToBackward, None)?;
        self.backward(pass, Gradients::of_all_losses(&self.blueprint, &self.latest()?))
    }

    /// Runs the forward pass, and adds all its losses to that of the evaluation.
    pub fn evaluate(&self, pass: &mut MicroBatch, batch: &Batch) -> Result<()> {
        self.run_forward(pass, batch, Losses::Added, None)
    }

    /// Runs the forward pass, with those losses whose labels or targets the batch has. It adds none to the step's.
    /// In a training step, follow it with [`backward`](Self::backward).
    pub fn forward(&self, pass: &mut MicroBatch, batch: &Batch) -> Result<()> {
        self.run_forward(pass, batch, Losses::Computed, None)
    }

    /// As [`forward`](Self::forward), and runs `work` while the logits of a [`Graph::lm_head`](crate::Graph::lm_head)
    /// can be computed.
    pub fn forward_with_logits<T>(
        &self,
        pass: &mut MicroBatch,
        batch: &Batch,
        head: Loss,
        work: impl FnOnce(&Logits) -> Result<T>,
    ) -> Result<T> {
        let index = self.blueprint.id.index_of(head.handle)?;
        let mut work = Some(work);
        let mut result = None;
        let mut at_head = |logits: &Logits| {
            result = work.take().map(|work| work(logits)).transpose()?;
            Ok(())
        };
        self.run_forward(pass, batch, Losses::Computed, Some((index, &mut at_head)))?;
        result.ok_or_else(gradients::has_no_logits)
    }

    /// Runs the backward pass that belongs to this micro-batch's [`forward`](Self::forward).
    pub fn backward(&self, pass: &mut MicroBatch, gradients: Gradients) -> Result<()> {
        let has_backward = self.blueprint.options.has_backward();
        ensure!(has_backward, "the model was declared as forward_only, so it has no backward pass");
        ensure!(pass.is_training(), "an evaluation has only forward visits; use `Fsdp::step` for a backward pass");
        let latest = self.latest.lock().clone().filter(|latest| latest.awaits_backward && latest.pass == pass.id());
        let mut latest =
            latest.ok_or_else(|| Error::invalid("backward must follow forward, once in each micro-batch"))?;
        let cx = self.context(&latest);
        let seeds = gradients.check(&self.blueprint, cx, &latest)?;
        seeds.compare_across_ranks(pass);
        BackwardPass::new(&self.blueprint, cx, &latest, seeds, pass.loss_scale()).run(pass)?;
        latest.awaits_backward = false;
        *self.latest.lock() = Some(latest);
        Ok(())
    }

    /// A [`Graph::output`](crate::Graph::output) of the latest forward pass, until the next one overwrites it.
    pub fn output(&self, value: Value) -> Result<View<'_>> {
        let index = self.blueprint.id.index_of(value.handle)?;
        ensure!(self.blueprint.values[index].is_output, "this value is not kept; mark it with `Graph::output`");
        let cx = self.context(&self.latest()?);
        let placement = &self.blueprint.placement;
        let buffer = placement.gathered_outputs.get(&index).map_or(placement.values[&index], |all| all.buffer);
        Ok(cx.view(buffer)?.read_only())
    }

    /// The same on the host, row by row. It waits for it.
    pub fn read(&self, value: Value) -> Result<Vec<f32>> {
        read_f32(self.device.stream(), self.output(value)?)
    }

    /// Each row's loss in the latest pass: 0 for one that does not count. It waits for them.
    pub fn losses(&self, loss: Loss) -> Result<Vec<f32>> {
        let layer = self.blueprint.loss(self.blueprint.id.index_of(loss.handle)?)?;
        let latest = self.latest()?;
        latest.check_given(&self.blueprint, layer.input)?;
        self.device.stream().read(self.context(&latest).view(layer.losses.buffer)?)
    }

    fn latest(&self) -> Result<Latest> {
        self.latest.lock().clone().ok_or_else(|| Error::invalid("the model has no results before a forward pass"))
    }

    fn context(&self, latest: &Latest) -> Context<'_> {
        let extent = latest.extent;
        Context { buffers: &self.buffers, layout: &self.blueprint.layout, extent, saves: extent.is_training }
    }

    fn run_forward(
        &self,
        pass: &mut MicroBatch,
        batch: &Batch,
        losses: Losses,
        at_head: Option<forward::AtHead>,
    ) -> Result<()> {
        let is_second = self.latest.lock().take().is_some_and(|latest| latest.pass == pass.id());
        ensure!(!is_second, "a model runs forward once in a micro-batch; call `Step::micro_batch` for each batch");
        let latest =
            begin(&self.blueprint, &self.buffers, pass, batch, losses != Losses::Computed, self.attends_by_spans)?;
        let cx = self.context(&latest);
        ForwardPass { blueprint: &self.blueprint, cx, latest: &latest, losses, at_head }.run(pass)?;
        if cx.is_training() {
            *self.routed_tokens.lock() += latest.counts.counted as u64;
        }
        *self.latest.lock() = Some(latest);
        Ok(())
    }
}

impl Blueprint {
    /// Each loss with its index, and whether its backward pass runs.
    fn losses(&self) -> impl Iterator<Item = (usize, &LossLayer, bool)> {
        self.nodes.iter().filter_map(|node| match &node.work {
            Work::Loss { loss, index } => Some((*index, loss, node.has_backward)),
            Work::Layer { .. } => None,
        })
    }

    fn loss(&self, index: usize) -> Result<&LossLayer> {
        let found = self.losses().nth(index).map(|(_, loss, _)| loss);
        found.ok_or_else(|| Error::invalid("the model has no such loss"))
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Model").field("blueprint", &self.blueprint).finish_non_exhaustive()
    }
}
