//! The backward visits of a model's units: each layer that a gradient reaches, from the last to the first.

use flatshard_fsdp::{BackwardUnit, MicroBatch};
use flatshard_kernels::internal::ViewInternals;
use flatshard_kernels::{DType, Result, Stream, View, Write, ops};

use super::begin::Latest;
use super::forward::{Run, run_layer};
use super::gradients::{LossSeed, Seeds, ValueSeed};
use crate::context::Context;
use crate::graph::Blueprint;
use crate::graph::node::{Op, Work};
use crate::host::{convert_own_rows, write_own_rows};
use crate::layers::loss::{LossKind, LossLayer};
use crate::layers::operation::Backward;

/// What the memory of a value's gradient holds.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Gradient {
    Nothing,
    Written,
    /// Its writer has also fitted its FP8 scale. See Note [The writer fits the FP8 scale].
    Fitted,
}

/// Where a node writes the gradients of its inputs.
struct InputGrads<'a> {
    views: Vec<View<'a>>,
    /// Those that must then be added to a gradient that is there already, each with that gradient.
    addends: Vec<[View<'a>; 2]>,
}

impl InputGrads<'_> {
    fn add_up(self, stream: &Stream) -> Result<()> {
        self.addends.into_iter().try_for_each(|[addend, sum]| ops::add(stream, sum, addend, sum))
    }
}

pub(super) struct BackwardPass<'a, 's> {
    blueprint: &'a Blueprint,
    cx: Context<'a>,
    latest: &'a Latest,
    seeds: Seeds<'s>,
    loss_scale: f32,
    /// By value.
    gradients: Vec<Gradient>,
}

impl<'a, 's> BackwardPass<'a, 's> {
    pub fn new(
        blueprint: &'a Blueprint,
        cx: Context<'a>,
        latest: &'a Latest,
        seeds: Seeds<'s>,
        loss_scale: f32,
    ) -> Self {
        Self { blueprint, cx, latest, seeds, loss_scale, gradients: vec![Gradient::Nothing; blueprint.values.len()] }
    }

    pub fn run(mut self, pass: &mut MicroBatch) -> Result<()> {
        let blueprint = self.blueprint;
        let balance_weight = self.seeds.balance_weight * self.loss_scale;
        blueprint.layout.balance.begin_backward(
            pass.stream(),
            self.cx,
            self.latest.counts.real_tokens,
            balance_weight,
        )?;
        for (number, planned) in blueprint.units.iter().enumerate().rev().filter(|(_, unit)| unit.has_backward) {
            pass.backward(planned.id, |unit| {
                if blueprint.placement.is_recomputed[number] {
                    planned
                        .nodes
                        .clone()
                        .try_for_each(|index| run_layer(blueprint, unit, self.cx, index, Run::Again))?;
                }
                for index in planned.nodes.clone().rev().filter(|&index| blueprint.nodes[index].has_backward) {
                    match &blueprint.nodes[index].work {
                        Work::Layer { op, output } => self.run_layer(unit, index, op, *output)?,
                        Work::Loss { loss, index: loss_index } => self.run_loss(unit, index, loss, *loss_index)?,
                    }
                }
                Ok(())
            })?;
        }
        // Losses that no trained parameter leads to were computed in the forward pass.
        for (index, loss, _) in blueprint.losses().filter(|&(.., has_backward)| !has_backward) {
            if let Some(LossSeed::Counted) = self.seeds.losses.get(&index) {
                pass.add_partial_loss(loss.own_losses(self.cx)?)?;
            }
        }
        Ok(())
    }

    fn run_layer(&mut self, unit: &BackwardUnit, index: usize, op: &Op, output: usize) -> Result<()> {
        let Self { blueprint, cx, .. } = *self;
        let dy = cx.view(blueprint.placement.gradients[&output])?;
        self.add_seed(unit.stream(), output, dy)?;
        if self.gradients[output] == Gradient::Nothing {
            // Other ranks' tokens may have one.
            return op.dispatcher().map_or(Ok(()), |dispatcher| dispatcher.backward(unit, cx.buffers, None));
        }
        if self.gradients[output] != Gradient::Fitted
            && let Some(scale) = op.operation().dy_scale(cx)?
        {
            ops::fit_scale(unit.stream(), dy, DType::F8E4M3, scale)?;
        }

        let inputs = &blueprint.nodes[index].inputs;
        let x = blueprint.views(cx, inputs)?;
        let dx = self.input_grads(index)?;
        let needs_dx = inputs.iter().any(|&input| blueprint.values[input].needs_grad);
        op.operation().backward(unit, cx, Backward { x: &x, dy, dx: &dx.views, needs_dx })?;
        dx.add_up(unit.stream())
    }

    fn run_loss(&mut self, unit: &BackwardUnit, index: usize, loss: &LossLayer, loss_index: usize) -> Result<()> {
        let Self { blueprint, cx, loss_scale, .. } = *self;
        let Some(seed) = self.seeds.losses.remove(&loss_index) else { return Ok(()) };
        let x = blueprint.view(cx, blueprint.nodes[index].inputs[0])?;
        let dx = self.input_grads(index)?;
        let with_weights = |own: Option<&[f32]>| {
            let weights = loss.weights(unit.stream(), cx, &self.latest.padding, own)?;
            loss.backward(unit, cx, x, dx.views[0], weights, loss_scale)
        };
        match (seed, &loss.kind) {
            (LossSeed::Logits(mut to_gradient), LossKind::Head(head)) => {
                head.backward(unit, cx, x, dx.views[0], |rows, logits| {
                    to_gradient(unit, rows.clone(), logits)?;
                    self.latest.padding.zero(unit.stream(), loss.rows(), logits, rows.start)
                })?;
            }
            (LossSeed::Weighted(own), _) => with_weights(Some(own))?,
            _ => {
                with_weights(None)?;
                unit.add_partial_loss(loss.own_losses(cx)?)?;
            }
        }
        dx.add_up(unit.stream())
    }

    /// Adds the caller's gradient of an output to `dy`, now that all layers that read the output have added theirs.
    fn add_seed(&mut self, stream: &Stream, value: usize, dy: View) -> Result<()> {
        let Some(&seed) = self.seeds.values.get(&value) else { return Ok(()) };
        let cx = self.cx;
        let buffer = self.blueprint.placement.seeds[&value];
        match seed {
            ValueSeed::Scaled(given) => convert_own_rows(stream, cx, buffer, given)?,
            ValueSeed::OnHost(given) => {
                write_own_rows(stream, cx, buffer, &Vec::from_iter(given.iter().map(|part| part * self.loss_scale)))?;
            }
        }
        let gradient = cx.view(buffer)?;
        self.latest.padding.zero(stream, buffer.per, gradient, cx.rows_in(buffer.scope, buffer.per).start)?;
        let write = if self.gradients[value] == Gradient::Nothing { Write::Set } else { Write::Add };
        self.gradients[value] = Gradient::Written;
        ops::convert(stream, gradient, dy, write)
    }

    fn input_grads(&mut self, index: usize) -> Result<InputGrads<'a>> {
        let Self { blueprint, cx, .. } = *self;
        let placement = &blueprint.placement;
        let node = &blueprint.nodes[index];
        let mut grads = InputGrads { views: Vec::new(), addends: Vec::new() };
        for (number, &input) in node.inputs.iter().enumerate() {
            let addend = || cx.view(placement.addends[&(index, number)]);
            let Some(&buffer) = placement.gradients.get(&input) else {
                // Nothing will read it.
                grads.views.push(addend()?);
                continue;
            };
            let gradient = cx.view(buffer)?;
            if self.gradients[input] != Gradient::Nothing {
                grads.views.push(addend()?);
                grads.addends.push([addend()?, gradient]);
                continue;
            }
            let is_only_writer = blueprint.readers[input].len() == 1 && !self.seeds.values.contains_key(&input);
            match self.dy_scale_of_writer(input)?.filter(|_| is_only_writer && node.needs().fits_dx) {
                Some(scale) => {
                    grads.views.push(gradient.fitting(scale)?);
                    self.gradients[input] = Gradient::Fitted;
                }
                None => {
                    grads.views.push(gradient);
                    self.gradients[input] = Gradient::Written;
                }
            }
        }
        Ok(grads)
    }

    /// The FP8 scale that the layer which wrote `value` wants fitted to its gradient.
    fn dy_scale_of_writer(&self, value: usize) -> Result<Option<View<'a>>> {
        let op = self.blueprint.writers[value].and_then(|writer| self.blueprint.nodes[writer].op());
        op.map_or(Ok(None), |op| op.operation().dy_scale(self.cx))
    }
}
