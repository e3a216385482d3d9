//! The ranks, arranged on the axes replica × expert × shard, and the groups that they form.

use std::ops::Range;

use flatshard_kernels::{Result, ensure};

use crate::Options;

/// What a parameter is along the expert axis.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Placement {
    /// The same tensor in every expert group, and so cut across them too.
    Dense,
    /// Other experts in every expert group.
    Distinct,
}

/// A set of ranks that run collectives together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Axis {
    /// The holders of a bucket within one replica.
    Inner(Placement),
    /// The ranks at one place of every replica.
    Outer,
    /// All holders of a bucket, in the order of their [`Cut::Owned`] slices.
    Holders(Placement),
    /// The ranks at one place of every expert group.
    Expert,
}

/// How much of a bucket a rank has. Each lies inside the one before.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Cut {
    Whole,
    /// Its equal slice within the replica.
    Shard,
    /// Its equal slice of that among the replicas. Every element is owned by exactly one rank.
    Owned,
}

/// The mesh as one rank sees it. Shard is the fastest axis, so that the busiest groups lie within a node.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Mesh {
    pub(crate) replicas: usize,
    pub(crate) expert_groups: usize,
    shards: usize,
    rank: usize,
}

impl Mesh {
    pub(crate) fn new(options: &Options, ranks: usize, rank: usize) -> Result<Self> {
        let Options { replicas, expert_groups, .. } = *options;
        ensure!(ranks > 0, "there are no ranks: give at least one");
        ensure!(
            ranks.is_multiple_of(replicas),
            "{ranks} ranks cannot form {replicas} equal replicas: choose a number of replicas that divides {ranks}"
        );
        let inner = ranks / replicas;
        ensure!(
            inner.is_multiple_of(expert_groups),
            "a replica's {inner} ranks cannot form {expert_groups} equal expert groups: choose a number that divides {inner}"
        );
        Ok(Self { replicas, expert_groups, shards: inner / expert_groups, rank })
    }

    pub(crate) fn expert_group(&self) -> usize {
        self.rank / self.shards % self.expert_groups
    }

    pub(crate) fn size(&self, axis: Axis) -> usize {
        match axis {
            Axis::Inner(Placement::Dense) => self.expert_groups * self.shards,
            Axis::Inner(Placement::Distinct) => self.shards,
            Axis::Outer => self.replicas,
            Axis::Holders(placement) => self.size(Axis::Inner(placement)) * self.replicas,
            Axis::Expert => self.expert_groups,
        }
    }

    /// This rank's group on an axis.
    pub(crate) fn members(&self, axis: Axis) -> Vec<usize> {
        let line = |through: usize, stride: usize, size: usize| {
            let first = through - through / stride % size * stride;
            (0..size).map(move |index| first + index * stride)
        };
        let outer = |through| line(through, self.size(Axis::Inner(Placement::Dense)), self.replicas);
        match axis {
            Axis::Inner(_) => line(self.rank, 1, self.size(axis)).collect(),
            Axis::Outer => outer(self.rank).collect(),
            Axis::Holders(placement) => self.members(Axis::Inner(placement)).into_iter().flat_map(outer).collect(),
            Axis::Expert => line(self.rank, self.shards, self.expert_groups).collect(),
        }
    }

    /// This rank's part of a bucket of `len` elements.
    pub(crate) fn range(&self, cut: Cut, placement: Placement, len: usize) -> Range<usize> {
        let inner = self.size(Axis::Inner(placement));
        let (index, replica) = (self.rank % inner, self.rank / self.size(Axis::Inner(Placement::Dense)));
        let (slice, slices) = match cut {
            Cut::Whole => (0, 1),
            Cut::Shard => (index, inner),
            Cut::Owned => (index * self.replicas + replica, inner * self.replicas),
        };
        len / slices * slice..len / slices * (slice + 1)
    }

    /// The group whose `narrow` parts make up one `wide` part, unless this rank has all of it already.
    pub(crate) fn between(&self, narrow: Cut, wide: Cut, placement: Placement) -> Option<Axis> {
        let axis = match (narrow, wide) {
            (Cut::Shard, Cut::Whole) => Axis::Inner(placement),
            (Cut::Owned, Cut::Shard) => Axis::Outer,
            (Cut::Owned, Cut::Whole) => Axis::Holders(placement),
            _ => return None,
        };
        (self.size(axis) > 1).then_some(axis)
    }
}
