//! A strategy is a table: how much of each bucket a rank keeps, and which way its gradient takes.

use crate::layout::Bucket;
use crate::mesh::{Axis, Cut, Mesh};
use crate::{Options, OuterStrategy, Strategy, Wire};

/// How a micro-batch's gradient reaches `main_grad`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Path {
    /// The rank has all of `main_grad`: matmuls write it, and it is reduced once a step.
    Direct,
    /// Matmuls write a pooled bucket, which is reduce-scattered every round.
    Scatter,
    /// Matmuls write a pooled bucket. Every round its slices go all-to-all, and the rank that has each `Cut` sums them.
    Exchange(Cut),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cuts {
    pub(crate) weights: Cut,
    pub(crate) grad: Cut,
    /// Main weights and optimizer state.
    pub(crate) state: Cut,
    pub(crate) path: Path,
}

impl Cuts {
    pub(crate) fn new(bucket: &Bucket, options: &Options, mesh: &Mesh) -> Self {
        let (whole, shard) = (Cut::Whole, Cut::Shard);
        let alone = mesh.size(Axis::Inner(bucket.placement)) == 1;
        let (weights, grad, state) = match options.strategy {
            _ if alone => (whole, whole, whole),
            Strategy::NoShard => (whole, whole, whole),
            Strategy::Optim => (whole, whole, shard),
            Strategy::OptimGrads => (whole, shard, shard),
            Strategy::OptimGradsParams => (shard, shard, shard),
        };
        let outer = options.outer_strategy == OuterStrategy::Optim && mesh.replicas > 1;
        let state = if outer { Cut::Owned } else { state };
        let (path, grad) = if options.deterministic {
            (Path::Exchange(Cut::Owned), state)
        } else if options.wire == Wire::Bf16 && !alone {
            (Path::Exchange(shard), state.min(shard))
        } else if grad == whole {
            (Path::Direct, whole)
        } else {
            (Path::Scatter, shard)
        };
        Self { weights, grad, state, path }
    }
}
