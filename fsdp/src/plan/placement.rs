//! A strategy is a table: how much of each bucket a rank keeps, and which way its gradient takes.

use crate::layout::Bucket;
use crate::mesh::{Axis, Mesh, Placement};
use crate::{Offload, Options, OuterStrategy, Strategy, Transport, Wire};

/// How a micro-batch's gradient reaches `main_grad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Reduction {
    /// The rank has all of `main_grad`: matmuls write it, and it is reduced once a step.
    OncePerStep,
    /// Matmuls write a pooled bucket, which is reduce-scattered every round.
    ReduceScatter,
    /// Matmuls write a pooled bucket. Every round its slices go all-to-all, and the rank that has each `Placement` sums them.
    AllToAll(Placement),
    /// There is no whole gradient: matmuls add into the shards of their owners. See Note [Flags].
    IntoOwners,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Placements {
    pub(crate) weights: Placement,
    pub(crate) grad: Placement,
    /// Main weights and optimizer state.
    pub(crate) state: Placement,
    pub(crate) reduction: Reduction,
    pub(crate) has_weights_on_host: bool,
}

impl Placements {
    pub(crate) fn new(bucket: &Bucket, options: &Options, mesh: &Mesh) -> Self {
        use Placement::{FullShard, Replicate, Shard};
        let alone = mesh.size(Axis::DpShard(bucket.kind)) == 1;
        let (weights, grad, state) = match options.strategy {
            _ if alone => (Replicate, Replicate, Replicate),
            Strategy::NoShard => (Replicate, Replicate, Replicate),
            Strategy::Optim => (Replicate, Replicate, Shard),
            Strategy::OptimGrads => (Replicate, Shard, Shard),
            Strategy::OptimGradsParams => (Shard, Shard, Shard),
        };
        let shards_across_replicas = options.outer_strategy == OuterStrategy::Optim && mesh.replicas > 1;
        let state = if shards_across_replicas { FullShard } else { state };
        let (reduction, grad) = if options.deterministic {
            (Reduction::AllToAll(FullShard), state)
        } else if options.wire == Wire::Bf16 && !alone {
            (Reduction::AllToAll(Shard), state.min(Shard))
        } else if grad == Replicate {
            (Reduction::OncePerStep, Replicate)
        } else if options.transport == Transport::Peer && !options.offloads(Offload::Grads) {
            (Reduction::IntoOwners, Shard)
        } else {
            (Reduction::ReduceScatter, Shard)
        };
        // No collective reaches the host's memory, so a rank keeps there only the weights that it updates itself.
        let has_weights_on_host = options.offloads(Offload::Weights);
        let weights = if has_weights_on_host { state } else { weights };
        Self { weights, grad, state, reduction, has_weights_on_host }
    }

    /// Whether visits find the weights in the pool, and not where the rank keeps them.
    pub(crate) fn pools_weights(&self) -> bool {
        self.weights != Placement::Replicate || self.has_weights_on_host
    }
}
