//! The ranks, arranged on the axes replica × shard × context × tensor, and the groups that they form.
//!
//! Experts cut the ranks of a replica a second way, into equal runs.

use std::ops::Range;

use flatshard_kernels::{Result, ensure};

use crate::{MeshAxis, Options};

/// Which ranks of a replica hold the same elements of a parameter, and so shard them.
///
/// | kind | a rank holds | sharded over |
/// |---|---|---|
/// | `Dense` | the whole tensor | shard × context × tensor |
/// | `Split` | its boxes along the tensor axis | shard × context |
/// | `Expert` | its group's experts | that group |
///
/// So the reduce-scatter that sums a norm's gradient over the data sums it over the sequence too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum ParamKind {
    Dense,
    Split,
    Expert,
}

/// A set of ranks that run collectives together, named as in torchtitan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) enum Axis {
    /// The ranks that shard a bucket within one replica.
    DpShard(ParamKind),
    /// The ranks at one place of every replica.
    DpReplicate,
    /// Both of those, in the order of their [`Placement::FullShard`] slices.
    Dp(ParamKind),
    /// The ranks that differ only in their place on one axis of the mesh.
    Along(MeshAxis),
}

impl Axis {
    /// All ranks.
    pub(crate) const WORLD: Self = Self::Dp(ParamKind::Dense);
}

/// How much of a bucket a rank has. Each lies inside the one before, and compares as greater.
///
/// | from | to | collective | axis |
/// |---|---|---|---|
/// | `Shard` | `Replicate` | all-gather | `DpShard` |
/// | `FullShard` | `Shard` | all-gather | `DpReplicate` |
/// | `FullShard` | `Replicate` | all-gather | `Dp` |
/// | `Replicate` | `Shard` | reduce-scatter | `DpShard` |
/// | `Shard` | `FullShard` | reduce-scatter | `DpReplicate` |
/// | `Replicate` | `FullShard` | reduce-scatter | `Dp` |
///
/// What is reduce-scattered is a gradient, of which each rank has a partial sum. [`Mesh::redistribute`] is this table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Placement {
    /// All of it.
    Replicate,
    /// Its equal slice within the replica.
    Shard,
    /// Its equal slice of that among the replicas. Every element is owned by exactly one rank.
    FullShard,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CollectiveKind {
    AllGather,
    ReduceScatter,
    AllReduce,
    AllToAll,
}

impl CollectiveKind {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AllGather => "all-gather",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllReduce => "all-reduce",
            Self::AllToAll => "all-to-all",
        }
    }
}

/// The mesh as one rank sees it. The busiest axes are the fastest, so that their groups lie within a node.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Mesh {
    pub(crate) replicas: usize,
    pub(crate) expert_groups: usize,
    shards: usize,
    context: usize,
    tensor: usize,
    rank: usize,
}

/// `size` ranks that lie `stride` apart.
#[derive(Clone, Copy)]
struct Line {
    stride: usize,
    size: usize,
}

impl Line {
    fn index_of(self, rank: usize) -> usize {
        rank / self.stride % self.size
    }

    fn through(self, rank: usize) -> impl Iterator<Item = usize> {
        let first = rank - self.index_of(rank) * self.stride;
        (0..self.size).map(move |index| first + index * self.stride)
    }
}

impl Mesh {
    pub(crate) fn new(options: &Options, ranks: usize, rank: usize) -> Result<Self> {
        let Options { replicas, expert_groups, context_parallel: context, tensor_parallel: tensor, .. } = *options;
        ensure!(ranks > 0, "there are no ranks: give at least one");
        ensure!(
            ranks.is_multiple_of(replicas),
            "{ranks} ranks cannot form {replicas} equal replicas: choose a number of replicas that divides {ranks}"
        );
        let per_replica = ranks / replicas;
        let whose = if replicas > 1 { "a replica's " } else { "" };
        ensure!(
            per_replica.is_multiple_of(tensor.saturating_mul(context)),
            "{whose}{per_replica} rank(s) cannot have a tensor-parallel size of {tensor} and a context-parallel size of \
             {context}: their product must divide {per_replica}"
        );
        ensure!(
            per_replica.is_multiple_of(expert_groups),
            "a replica's {per_replica} ranks cannot form {expert_groups} equal expert groups: choose a number that divides {per_replica}"
        );
        Ok(Self { replicas, expert_groups, shards: per_replica / (tensor * context), context, tensor, rank })
    }

    pub(crate) fn rank(&self) -> usize {
        self.rank
    }

    pub(crate) fn world_size(&self) -> usize {
        self.size(Axis::WORLD)
    }

    /// The ranks that work on one micro-batch together. They follow each other.
    pub(crate) fn model_parallel_size(&self) -> usize {
        self.context * self.tensor
    }

    /// The mesh as the first rank of this one's tensor group sees it, whose boxes are the largest.
    pub(crate) fn first_along_tensor(&self) -> Self {
        Self { rank: self.rank - self.rank % self.tensor, ..*self }
    }

    /// The mesh as another rank sees it.
    pub(crate) fn seen_by(&self, rank: usize) -> Self {
        Self { rank, ..*self }
    }

    /// Of the ranks that work on one micro-batch and hold the same elements, one counts what all of them compute alike.
    pub(crate) fn counts_replicated(&self, kind: ParamKind) -> bool {
        match kind {
            ParamKind::Dense => self.rank.is_multiple_of(self.model_parallel_size()),
            ParamKind::Split => self.index(MeshAxis::Context) == 0,
            ParamKind::Expert => true,
        }
    }

    fn per_replica(&self) -> usize {
        self.shards * self.model_parallel_size()
    }

    fn along(&self, axis: MeshAxis) -> Line {
        let (stride, size) = match axis {
            MeshAxis::Replica => (self.per_replica(), self.replicas),
            MeshAxis::Shard => (self.model_parallel_size(), self.shards),
            MeshAxis::Context => (self.tensor, self.context),
            MeshAxis::Tensor => (1, self.tensor),
            MeshAxis::Expert => (self.per_replica() / self.expert_groups, self.expert_groups),
        };
        Line { stride, size }
    }

    fn sharding(&self, kind: ParamKind) -> Line {
        match kind {
            ParamKind::Dense => Line { stride: 1, size: self.per_replica() },
            ParamKind::Split => Line { stride: self.tensor, size: self.shards * self.context },
            ParamKind::Expert => Line { stride: 1, size: self.per_replica() / self.expert_groups },
        }
    }

    pub(crate) fn index(&self, axis: MeshAxis) -> usize {
        self.along(axis).index_of(self.rank)
    }

    pub(crate) fn size(&self, axis: Axis) -> usize {
        match axis {
            Axis::DpShard(kind) => self.sharding(kind).size,
            Axis::DpReplicate => self.replicas,
            Axis::Dp(kind) => self.sharding(kind).size * self.replicas,
            Axis::Along(axis) => self.along(axis).size,
        }
    }

    /// This rank's group on an axis.
    pub(crate) fn members(&self, axis: Axis) -> Vec<usize> {
        let across_replicas = |rank| self.along(MeshAxis::Replica).through(rank);
        match axis {
            Axis::DpShard(kind) => self.sharding(kind).through(self.rank).collect(),
            Axis::DpReplicate => across_replicas(self.rank).collect(),
            Axis::Dp(kind) => self.sharding(kind).through(self.rank).flat_map(across_replicas).collect(),
            Axis::Along(axis) => self.along(axis).through(self.rank).collect(),
        }
    }

    /// The members of a group within the replica, by their places in that.
    pub(crate) fn peers(&self, axis: Axis) -> Vec<usize> {
        self.members(axis).into_iter().map(|rank| rank % self.per_replica()).collect()
    }

    /// This rank's place in its replica.
    pub(crate) fn peer_index(&self) -> usize {
        self.rank % self.per_replica()
    }

    /// Its place among the ranks that shard a bucket.
    pub(crate) fn shard_index(&self, kind: ParamKind) -> usize {
        self.sharding(kind).index_of(self.rank)
    }

    /// This rank's part of a bucket of `len` elements.
    pub(crate) fn range(&self, placement: Placement, kind: ParamKind, len: usize) -> Range<usize> {
        let dp_shard = self.sharding(kind).size;
        let index = self.shard_index(kind);
        let (slice, slices) = match placement {
            Placement::Replicate => (0, 1),
            Placement::Shard => (index, dp_shard),
            Placement::FullShard => (index * self.replicas + self.index(MeshAxis::Replica), dp_shard * self.replicas),
        };
        len / slices * slice..len / slices * (slice + 1)
    }

    /// The collective that changes one [`Placement`] into another, unless the two are the same on this mesh.
    pub(crate) fn redistribute(
        &self,
        from: Placement,
        to: Placement,
        kind: ParamKind,
    ) -> Option<(CollectiveKind, Axis)> {
        use CollectiveKind::{AllGather, ReduceScatter};
        use Placement::{FullShard, Replicate, Shard};
        let (collective, axis) = match (from, to) {
            (Shard, Replicate) => (AllGather, Axis::DpShard(kind)),
            (FullShard, Shard) => (AllGather, Axis::DpReplicate),
            (FullShard, Replicate) => (AllGather, Axis::Dp(kind)),
            (Replicate, Shard) => (ReduceScatter, Axis::DpShard(kind)),
            (Shard, FullShard) => (ReduceScatter, Axis::DpReplicate),
            (Replicate, FullShard) => (ReduceScatter, Axis::Dp(kind)),
            (Replicate, Replicate) | (Shard, Shard) | (FullShard, FullShard) => return None,
        };
        (self.size(axis) > 1).then_some((collective, axis))
    }

    /// The ranks whose parts make up a whole bucket, unless this rank has all of it.
    pub(crate) fn sharded_over(&self, placement: Placement, kind: ParamKind) -> Option<Axis> {
        self.redistribute(placement, Placement::Replicate, kind).map(|(_, axis)| axis)
    }
}
