//! The one order of a rank's exchanges and collectives.

use flatshard_kernels::Event;

/// Collectives that run one at a time, in the order of issue. Those of different chains have their own communicators,
/// and may run at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub enum Chain {
    /// Weights, gradients and totals.
    Sharding,
    /// What a model sends within its visits.
    Activations,
}

/// Where a rank is in its one sequence of exchanges and collectives. Locked for the whole of each.
#[derive(Default)]
pub(crate) struct Sequence {
    /// The engine that all ranks have last turned to. See Note [One order of collectives].
    pub engine: u64,
    /// Of each [`Chain`].
    pub latest: [Option<LatestCollective>; 2],
    /// The code that runs now, if the ranks do not all run it.
    pub private_code: Option<&'static str>,
}

/// The first collective of another engine waits for it.
pub(crate) struct LatestCollective {
    pub engine: u64,
    pub gpu: Option<usize>,
    pub done: Event,
}
