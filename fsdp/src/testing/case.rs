//! One test of the engine against the reference.

use std::fmt;

use super::recorder::Recorder;
use crate::{MeshAxis, ModelSpec, Options, Perturbation};

/// A model, a mesh, options and delays, which [`run`](Self::run) tests against an unsharded reference.
///
/// The model's own kernels and activations take no part. Its units, shapes and route are driven with matmuls,
/// scatters and collectives on small integers. Every rank holds the reference's whole model, so scale large models down.
#[derive(Clone)]
#[must_use]
pub struct Case {
    pub(super) spec: ModelSpec,
    pub(super) options: Options,
    pub(super) ranks: usize,
    pub(super) micro_batches: usize,
    pub(super) ragged: bool,
    /// Whether each pass trains or evaluates.
    pub(super) passes: Vec<bool>,
    /// Whether the last rank declines the first step's update.
    pub(super) declines: bool,
    /// Whether all weights are gathered, as for generation, before each pass and after the last.
    pub(super) generates: bool,
    /// Whether the optimizer needs whole matrices, as Muon does.
    pub(super) whole_matrices: bool,
    /// Rank r takes entry r, wrapping around.
    pub(super) perturbations: Vec<Perturbation>,
    pub(super) seed: u64,
    /// Whether the workload is that of [`Sizes::Large`](super::Sizes::Large).
    pub(super) large: bool,
}

impl Case {
    /// Two steps of two micro-batches a rank, which use every parameter at every visit, with released buckets poisoned.
    pub fn new(spec: &ModelSpec, options: &Options, ranks: usize) -> Self {
        let mut spec = spec.clone();
        let options = options.clone();
        spec.activations.clear();
        // Its own collectives are small, and should not always fit the slots between peers.
        for collective in spec.units.iter_mut().flat_map(|unit| &mut unit.collectives) {
            collective.len = 0;
        }
        let perturbations = vec![Perturbation::new(0).poison(true)];
        Self {
            spec,
            options,
            ranks,
            micro_batches: 2,
            ragged: false,
            passes: vec![true; 2],
            declines: false,
            generates: false,
            whole_matrices: false,
            perturbations,
            seed: 0,
            large: false,
        }
    }

    /// The micro-batches of each rank in a step.
    pub fn micro_batches(self, micro_batches: usize) -> Self {
        Self { micro_batches, ..self }
    }

    /// Lets each rank skip visits, parameters and whole micro-batches at random, and write gradients in every way.
    pub fn ragged(self, ragged: bool) -> Self {
        Self { ragged, ..self }
    }

    /// Puts an evaluation between the steps.
    pub fn evaluates(self, evaluates: bool) -> Self {
        Self { passes: if evaluates { vec![true, false, true] } else { vec![true; 2] }, ..self }
    }

    /// Lets one rank decline the first step's update, which must then happen on none.
    pub fn declines(self, declines: bool) -> Self {
        Self { declines, ..self }
    }

    /// Gathers all weights around every pass, as generation does, and overwrites the memory that the two share.
    pub fn generates(self, generates: bool) -> Self {
        Self { generates, ..self }
    }

    /// Has the optimizer change each matrix whole, in bf16 on the rank that owns it, as [`Muon`](crate::Muon) does.
    pub fn whole_matrices(self, whole_matrices: bool) -> Self {
        Self { whole_matrices, ..self }
    }

    /// Rank r takes entry r, wrapping around.
    pub fn perturbations(self, perturbations: Vec<Perturbation>) -> Self {
        Self { perturbations, ..self }
    }

    /// The seed of the data and of what is skipped.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// How far apart the ranks along an axis are, and their number. The reference does not ask the engine's mesh.
    pub(super) fn line(&self, axis: MeshAxis) -> (usize, usize) {
        let Options { replicas, context_parallel, tensor_parallel, expert_groups, .. } = self.options;
        let per_replica = self.ranks / replicas;
        match axis {
            MeshAxis::Replica => (per_replica, replicas),
            MeshAxis::Shard => (context_parallel * tensor_parallel, per_replica / (context_parallel * tensor_parallel)),
            MeshAxis::Context => (tensor_parallel, context_parallel),
            MeshAxis::Tensor => (1, tensor_parallel),
            MeshAxis::Expert => (per_replica / expert_groups, expert_groups),
        }
    }

    pub(super) fn index(&self, axis: MeshAxis, rank: usize) -> usize {
        let (stride, size) = self.line(axis);
        rank / stride % size
    }

    pub(super) fn optimizer(&self) -> Recorder {
        Recorder { passes: self.passes.len(), whole_matrices: self.whole_matrices }
    }

    pub(super) fn is_declined(&self, pass: usize) -> bool {
        self.declines && pass == 0
    }
}

/// Short enough to read after shrinking: only what differs from the defaults.
impl fmt::Debug for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { spec, ranks, micro_batches, ragged, passes, seed, .. } = self;
        writeln!(f, "{ranks} ranks, {micro_batches} micro-batches, ragged {ragged}, training {passes:?}, seed {seed}")?;
        if self.declines {
            writeln!(f, "the first update is declined")?;
        }
        if self.generates {
            writeln!(f, "it generates between the passes")?;
        }
        if self.whole_matrices {
            writeln!(f, "the optimizer needs whole matrices")?;
        }
        let changed = self.options.changed_settings().into_iter();
        changed.chain(spec.settings()).try_for_each(|(name, value)| writeln!(f, "{name}: {value}"))?;
        self.perturbations.iter().try_for_each(|perturbation| writeln!(f, "{perturbation:?}"))
    }
}
