//! What a model does for its mixtures of experts beyond their layers: serving other ranks, and reporting the routing.

use std::sync::Arc;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldExchange;
use flatshard_fsdp::{BackwardUnit, Fsdp, IdleVisits, Unit};
use flatshard_kernels::Result;

use super::Model;
use crate::batch::{Batch, Data, Padding};
use crate::buffer::Buffers;
use crate::context::Context;
use crate::graph::Blueprint;
use crate::graph::node::Node;
use crate::handles::Rows;
use crate::layers::experts::Dispatcher;

/// What the balance loss needs to know of a micro-batch. A model without experts leaves it at zero.
#[derive(Clone, Copy, Default)]
pub(super) struct BalanceCounts {
    pub real_tokens: usize,
    /// The balance loss's weight: the rows that the first loss counts, or without one the real tokens.
    pub counted: usize,
}

impl BalanceCounts {
    /// `data` holds what the batch has for each input.
    pub fn of(blueprint: &Blueprint, cx: Context, padding: &Padding, data: &[Option<Data>]) -> Self {
        let real_tokens = padding.count_real(cx, Rows::Tokens, |_| true);
        let Some((_, loss, _)) = blueprint.losses().next() else { return Self { real_tokens, counted: real_tokens } };
        let labels = match data[loss.input] {
            Some(Data::Ids(labels)) => labels,
            _ => &[],
        };
        let counted = padding.count_real(cx, loss.rows(), |row| labels.get(row) != Some(&Batch::IGNORED));
        Self { real_tokens, counted }
    }
}

/// How the routers have spread the tokens of some training micro-batches, on all ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct RoutingReport {
    picks: Vec<Vec<f64>>,
    balance_loss: f64,
}

impl RoutingReport {
    /// The mean of the micro-batches' balance losses, weighted by their counted tokens, before any coefficient. It is k if
    /// all experts are equally likely.
    pub fn balance_loss(&self) -> f64 {
        self.balance_loss
    }

    /// For each layer, how often each expert was picked. Layers with equally many experts stand together.
    pub fn picks(&self) -> &[Vec<f64>] {
        &self.picks
    }

    /// The largest share of a layer's picks that one expert got: 1 / experts if all are even, and 1 / k at most.
    pub fn busiest_share(&self) -> f64 {
        let share = |picks: &Vec<f64>| picks.iter().copied().fold(0.0, f64::max) / picks.iter().sum::<f64>().max(1.0);
        self.picks.iter().map(share).fold(0.0, f64::max)
    }
}

impl Model {
    /// That of the training micro-batches since the last call, or `None` for a model without experts. Call it between
    /// steps. Collective.
    pub fn take_routing(&self, world: &World) -> Result<Option<RoutingReport>> {
        let balance = &self.blueprint.layout.balance;
        if !balance.has_layers() {
            return Ok(None);
        }
        let (picks, loss) = balance.take_history(self.device.stream(), &self.buffers)?;
        let tokens = std::mem::take(&mut *self.routed_tokens.lock());
        let own = (picks, loss, tokens);
        let together = self.blueprint.options.model_parallel_size();
        let (picks, loss) = world.reduce("the routing of tokens", &own, |all| {
            let mut picks = Vec::from_iter(own.0.iter().map(|layer| vec![0.0; layer.len()]));
            let mut loss = 0.0;
            let mut tokens = 0;
            // Ranks that share their micro-batches have pooled their sums already.
            for (of_rank, rank_loss, rank_tokens) in all.into_iter().step_by(together) {
                for (sum, count) in picks.iter_mut().flatten().zip(of_rank.into_iter().flatten()) {
                    *sum += count;
                }
                loss += rank_loss;
                tokens += rank_tokens;
            }
            (picks, loss / tokens.max(1) as f64)
        })?;
        Ok(Some(RoutingReport { picks, balance_loss: loss }))
    }

    /// Has this rank's experts take the others' tokens in the rounds in which it has no micro-batch.
    pub(super) fn serve_when_idle(&self, fsdp: &Fsdp) -> Result<()> {
        for (unit, planned) in self.blueprint.units.iter().enumerate() {
            let server = Server { blueprint: self.blueprint.clone(), buffers: self.buffers.clone(), unit };
            if server.dispatchers().next().is_some() {
                fsdp.when_idle(planned.id, server)?;
            }
        }
        Ok(())
    }
}

struct Server {
    blueprint: Arc<Blueprint>,
    buffers: Arc<Buffers>,
    unit: usize,
}

impl Server {
    fn dispatchers(&self) -> impl DoubleEndedIterator<Item = (&Node, &Dispatcher)> {
        let nodes = &self.blueprint.nodes[self.blueprint.units[self.unit].nodes.clone()];
        nodes.iter().filter_map(|node| Some((node, node.op()?.dispatcher()?)))
    }
}

impl IdleVisits for Server {
    fn forward(&self, unit: &Unit) -> Result<()> {
        self.dispatchers().try_for_each(|(_, dispatcher)| dispatcher.forward(unit, &self.buffers, None, None))
    }

    fn backward(&self, unit: &BackwardUnit) -> Result<()> {
        if self.blueprint.placement.is_recomputed[self.unit] {
            self.forward(unit)?;
        }
        let mut going_backward = self.dispatchers().rev().filter(|(node, _)| node.has_backward);
        going_backward.try_for_each(|(_, dispatcher)| dispatcher.backward(unit, &self.buffers, None))
    }
}
