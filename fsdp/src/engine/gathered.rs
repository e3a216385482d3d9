//! Generation: many small forward passes on weights that are gathered once, in the memory of the training activations.
//!
//! It is in no schedule, since data-parallel ranks need nothing of each other meanwhile. See Note [Between passes].

use easy_ext::ext;
use flatshard_collectives::World;
use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{Result, Stream, ensure, ops};

use super::executor::Executor;
use super::memory::Views;
use super::{Fsdp, Unit};
use crate::plan::VisitPlan;
use crate::spec::Lifetime;
use crate::{ActivationId, DeviceMesh, Lane, ModelSpec, Plan, UnitId, Visit};

/// All of an engine's weights, whole but for a tensor rank's or an expert group's share.
pub struct Gathered<'a> {
    executor: &'a Executor,
    views: Views<'a>,
    /// It has every bucket open.
    planned: VisitPlan,
}

impl Gathered<'_> {
    /// Runs `work` as a forward visit of `unit`. The ranks along the axes of its collectives must make the same visits.
    pub fn forward(&mut self, unit: UnitId, work: impl FnOnce(&Unit<'_>) -> Result<()>) -> Result<()> {
        let Self { executor, views, .. } = *self;
        executor.plan.spec.unit_spec(unit)?;
        self.planned.visit = Visit::Forward(unit);
        if let Some(peers) = views.peers {
            peers.report_progress(views.stream)?;
        }
        work(&Unit { executor, views, planned: &self.planned })?;
        executor.transfers.end_visit(views.stream)
    }

    /// The compute stream.
    pub fn stream(&self) -> &Stream {
        self.views.stream
    }

    /// This rank's place among all.
    pub fn mesh(&self) -> DeviceMesh {
        DeviceMesh(self.executor.plan.mesh)
    }

    /// The ranks, for exchanges that meet those of no other engine.
    pub fn own_world(&self) -> &World {
        &self.executor.own_world
    }
}

/// What the stock models need of an engine to generate, and to learn from that.
#[ext(FsdpGeneration)]
pub impl Fsdp {
    /// Gathers all weights, and runs `work` on them. Its error ends every rank. Collective.
    fn with_gathered<T>(&mut self, work: impl FnOnce(&mut Gathered<'_>) -> Result<T>) -> Result<T> {
        ensure!(self.spec().generates(), "the engine has no memory for generation; see `ModelOptions::generation`");
        self.guarded(|fsdp| {
            let executor = &fsdp.executor;
            let plan = &executor.plan;
            let views = executor.begin_gathering("generation")?;
            let shared = views.write(plan.activations.shared_with_generation)?;
            ops::fill(views.stream, shared, 0.0)?;
            for used in &plan.activations.gathered {
                executor.gather_whole(used, views)?;
            }
            executor.choose_matmuls(false);
            let weights = plan.activations.gathered.clone();
            let visit = Visit::Forward(plan.spec.units[0].id);
            let planned = VisitPlan { visit, weights, grads: Vec::new(), activations: Vec::new() };
            let output = work(&mut Gathered { executor, views, planned })?;
            ops::fill(views.stream, shared, 0.0)?;
            executor.between_passes(Lane::Compute)?.stream.synchronize()?;
            fsdp.executor.stale = false;
            Ok(output)
        })
    }

    /// Has the next update count as part of the step before it, so that a step may have several.
    fn continue_step(&mut self) {
        self.steps = self.steps.saturating_sub(1);
    }

    /// Whether it was built with [`Options::deterministic`](crate::Options::deterministic).
    fn is_deterministic(&self) -> bool {
        self.plan().options.deterministic
    }

    /// Whether a row's product has the same bits in any batch. See Note [Batch invariance].
    fn has_batch_invariant_matmuls(&self) -> bool {
        let is_16_bit = matches!(self.plan().precision(), crate::Precision::Bf16 | crate::Precision::Fp16);
        match self.device().stream().cuda() {
            Some(gpu) => is_16_bit && self.is_deterministic() && gpu.context().architecture() == 90,
            None => self.plan().layout.scales == 0,
        }
    }
}

/// The same of a spec.
#[ext(SpecGeneration)]
pub impl ModelSpec {
    /// Says when an activation holds its values. If any is for generation, the plan has room to gather all weights too.
    fn set_lifetime(&mut self, activation: ActivationId, lifetime: Lifetime) {
        match self.activation_spec(activation) {
            Ok(_) => self.activations[activation.0].lifetime = lifetime,
            Err(error) => _ = self.mistake.get_or_insert(error),
        }
    }
}

/// The same of a plan.
#[ext(PlanGeneration)]
pub impl Plan {
    /// What generation uses: for gathered weights, and for its own activations. Only what passes the training
    /// activations counts as [`MemoryKind::Generation`](crate::MemoryKind::Generation).
    fn generation_bytes(&self) -> [usize; 2] {
        let pooled = self.activations.gathered.iter().filter(|used| used.pooled.is_some());
        let weights: usize = pooled.map(|used| self.weights(used).bytes().len()).sum();
        [weights, self.activations.shared_with_generation.len - weights]
    }
}
