//! The forward visits of a model's units, and their repetition in the backward pass.

use flatshard_fsdp::{MicroBatch, Unit};
use flatshard_kernels::{Result, View, ops};

use super::begin::Latest;
use crate::context::Context;
use crate::graph::Blueprint;
use crate::graph::node::{Node, Op, Work};
use crate::layers::head::Logits;
use crate::layers::loss::{LossKind, LossLayer};
use crate::layers::operation::Forward;

/// What a forward pass does about the losses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Losses {
    /// It computes those whose labels or targets were given.
    Computed,
    /// It computes all, and adds them to the step's.
    Added,
    /// It computes only those that the backward pass will not.
    LeftToBackward,
}

/// The index of a head's loss, and what to do with its logits.
pub(super) type AtHead<'a> = (usize, &'a mut dyn FnMut(&Logits) -> Result<()>);

pub(super) struct ForwardPass<'a, 'h> {
    pub blueprint: &'a Blueprint,
    pub cx: Context<'a>,
    pub latest: &'a Latest,
    pub losses: Losses,
    pub at_head: Option<AtHead<'h>>,
}

impl ForwardPass<'_, '_> {
    pub fn run(mut self, pass: &mut MicroBatch) -> Result<()> {
        let blueprint = self.blueprint;
        for (planned, is_recomputed) in blueprint.units.iter().zip(&blueprint.placement.is_recomputed) {
            let cx = Context { saves: self.cx.saves && !is_recomputed, ..self.cx };
            pass.forward(planned.id, |unit| {
                for index in planned.nodes.clone() {
                    let node = &blueprint.nodes[index];
                    match &node.work {
                        Work::Layer { .. } => run_layer(blueprint, unit, cx, index, Run::First)?,
                        Work::Loss { loss, index } => self.run_loss(unit, node, loss, *index)?,
                    }
                }
                // By now no residual add is pending.
                if blueprint.units.last().is_some_and(|last| last.id == planned.id) {
                    for (&value, all) in &blueprint.placement.gathered_outputs {
                        all.gather(unit, cx, blueprint.view(cx, value)?)?;
                    }
                    if cx.is_training() {
                        cx.layout.balance.pool(
                            unit,
                            cx,
                            self.latest.counts.real_tokens,
                            self.latest.counts.counted as f32,
                        )?;
                    }
                }
                Ok(())
            })?;
        }
        Ok(())
    }

    fn run_loss(&mut self, unit: &Unit, node: &Node, loss: &LossLayer, index: usize) -> Result<()> {
        let cx = self.cx;
        let x = self.blueprint.view(cx, node.inputs[0])?;
        if let (LossKind::Head(head), Some((wanted, work))) = (&loss.kind, &mut self.at_head)
            && *wanted == index
        {
            work(&head.logits(unit, cx, x)?)?;
        }
        let is_left = self.losses == Losses::LeftToBackward && node.has_backward;
        if is_left || !self.latest.is_given[loss.input] {
            return Ok(());
        }
        let weights = loss.weights(unit.stream(), cx, &self.latest.padding, None)?;
        loss.forward(unit, cx, x, weights)?;
        if self.losses == Losses::Added {
            unit.add_partial_loss(loss.own_losses(cx)?)?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Run {
    First,
    /// In the backward visit, when only the values that were not kept must be made again.
    Again,
}

/// Runs node `index` forward, if it is a layer.
pub(super) fn run_layer(blueprint: &Blueprint, unit: &Unit, cx: Context, index: usize, run: Run) -> Result<()> {
    let nodes = &blueprint.nodes;
    let node = &nodes[index];
    let Work::Layer { op, output } = &node.work else { return Ok(()) };
    let is_written = |value: usize| run == Run::First || blueprint.placement.is_pooled[value];

    // See Note [The next norm does the residual add].
    let previous = nodes[..index].last().filter(|previous| previous.leaves_add_to(node) && is_written(node.inputs[0]));
    let pending = previous.map(|previous| blueprint.view(cx, previous.inputs[0])).transpose()?;
    let x = blueprint.views(cx, &node.inputs)?;
    let y = blueprint.view(cx, *output)?;
    let io = Forward { x: &x, pending, y };
    if !is_written(*output) {
        return op.operation().recompute(unit, cx, io);
    }
    op.operation().forward(unit, cx, io)?;

    let next_adds = nodes.get(index + 1).is_some_and(|next| node.leaves_add_to(next));
    if matches!(op, Op::Residual(_)) && !next_adds {
        ops::add(unit.stream(), y, x[0], y)?;
    }
    Ok(())
}

impl Blueprint {
    pub(super) fn view<'a>(&self, cx: Context<'a>, value: usize) -> Result<View<'a>> {
        cx.view(self.placement.values[&value])
    }

    pub(super) fn views<'a>(&self, cx: Context<'a>, values: &[usize]) -> Result<Vec<View<'a>>> {
        values.iter().map(|&value| self.view(cx, value)).collect()
    }
}
