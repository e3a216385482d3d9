//! Why a loss or a gradient is not finite.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::Result;
use serde::{Deserialize, Serialize};

use super::weights::CHUNK;
use super::{Fsdp, Report};
use crate::mesh::Placement;
use crate::plan::{PassKind, Region};
use crate::{Lane, Precision};

/// No trained network has a weight of this size, and fp16 ends just above it.
const HUGE_WEIGHT: f32 = 6e4;
/// A block of larger values overflows the fp32 sum of its squares.
const HUGE_GRADIENT: f32 = 1e18;

/// What is wrong in the elements that some ranks own. Parameters go by their index.
#[derive(Default, Serialize, Deserialize)]
struct Findings {
    non_finite_weights: BTreeSet<usize>,
    largest_weight: Option<(usize, f32)>,
    bad_gradients: BTreeSet<usize>,
}

impl Fsdp {
    /// Says why the last step's loss or gradient was not finite, and what to do about it. `report` is that step's.
    /// It reads every weight and gradient, which takes as long as a save. Collective.
    pub fn diagnose(&self, report: &Report) -> Result<String> {
        let findings = self.findings_of_all_ranks()?;
        let name = |param: usize| &self.spec().params[param].name;
        let lower_the_rate = "go back to an earlier checkpoint, and lower the learning rate";

        let non_finite = Vec::from_iter(findings.non_finite_weights);
        let was_updated = self.updates.iter().any(|&updates| updates > 0);
        let remedy = if was_updated { lower_the_rate } else { "check the weights that the run starts from" };
        match non_finite[..] {
            [] => {}
            [param] => return Ok(format!("{} holds a weight that is not finite; {remedy}", name(param))),
            _ => return Ok(format!("{} parameters hold weights that are not finite; {remedy}", non_finite.len())),
        }

        if let Some((param, size)) = findings.largest_weight.filter(|&(_, size)| size > HUGE_WEIGHT) {
            return Ok(format!("the weights have diverged, to {size:.1e} in {}; {remedy}", name(param)));
        }

        let remedy = match self.plan().options.precision {
            Precision::Fp16 => "use bf16, whose range is wider than fp16's, or lower the learning rate",
            _ => "lower the learning rate, or check the data",
        };
        if !report.loss().is_finite() {
            return Ok(format!("the weights are finite, but the forward pass overflows; {remedy}"));
        }
        // A bad value spreads to all that the backward pass reaches later.
        let completed = self.backward_order();
        let order = |&param: &usize| (completed[self.plan().layout.params[param].bucket], Reverse(param));
        Ok(match findings.bad_gradients.into_iter().min_by_key(order) {
            Some(param) => format!("the loss is finite, and the backward pass fails at {}; {remedy}", name(param)),
            None => "no weight or gradient is at fault".to_owned(),
        })
    }

    /// For each bucket, the position on the route after which its gradient is complete.
    fn backward_order(&self) -> Vec<usize> {
        let mut completed = vec![usize::MAX; self.plan().layout.buckets.len()];
        for (position, planned) in self.plan().route(PassKind::Training).visits.iter().enumerate() {
            for used in &planned.grads {
                completed[used.bucket] = position;
            }
        }
        completed
    }

    fn findings_of_all_ranks(&self) -> Result<Findings> {
        self.executor.check()?;
        let busy = self.world().busy("looking for values that are not finite");
        let own = self.own_findings()?;
        drop(busy);
        self.own_world().reduce("the search for values that are not finite", &own, |all| Findings {
            non_finite_weights: all.iter().flat_map(|rank| &rank.non_finite_weights).copied().collect(),
            largest_weight: all.iter().filter_map(|rank| rank.largest_weight).max_by(|a, b| a.1.total_cmp(&b.1)),
            bad_gradients: all.iter().flat_map(|rank| &rank.bad_gradients).copied().collect(),
        })
    }

    fn own_findings(&self) -> Result<Findings> {
        let plan = self.plan();
        let mut findings = Findings::default();
        for (bucket, buffers) in plan.buffers.iter().enumerate() {
            for piece in plan.pieces(bucket, plan.range(bucket, Placement::FullShard)) {
                let weight = self.largest_magnitude(buffers.main.at(&piece.in_bucket))?;
                if !weight.is_finite() {
                    findings.non_finite_weights.insert(piece.param);
                } else if findings.largest_weight.is_none_or(|(_, largest)| weight > largest) {
                    findings.largest_weight = Some((piece.param, weight));
                }
                if let Some(grad) = buffers.grad
                    && self.largest_magnitude(grad.at(&piece.in_bucket))? >= HUGE_GRADIENT
                {
                    findings.bad_gradients.insert(piece.param);
                }
            }
        }
        Ok(findings)
    }

    /// A NaN counts as infinity.
    fn largest_magnitude(&self, region: Region) -> Result<f32> {
        let views = self.executor.between_passes(Lane::Update)?;
        let mut largest = 0.0f32;
        for first in (0..region.len).step_by(CHUNK) {
            for value in views.read_floats(region.slice(first..region.len.min(first + CHUNK)))? {
                largest = largest.max(if value.is_nan() { f32::INFINITY } else { value.abs() });
            }
        }
        Ok(largest)
    }
}
