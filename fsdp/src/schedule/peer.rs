//! The peer transport's flags and copies.
//!
//! # Note [Flags]
//!
//! A rank reads the others' weights and adds into their gradients, with no part played by them. Three flags order that.
//! Each rank sets its own to the number of the pass, and waits for that number in the others'.
//!
//! | a rank signals | after | the others wait for it before |
//! |---|---|---|
//! | [`Flag::Updated`] | its update of a bucket's weights | their first copy of them in the pass |
//! | [`Flag::Zeroed`] | zeroing its `main_grad`, at the start of a step | their first add into it |
//! | [`Flag::Added`] | its last add into a bucket's shards | taking the norm of their own |
//!
//! No other wait of the engine crosses ranks, so one with shorter samples never waits for another between layers. A pass ends with an
//! all-reduce that follows all of a rank's work. That keeps the next update from weights that another still copies.
//!
//! In the list of operations, which is the same on all ranks, every signal comes before the waits for it. So no wait
//! can hold up its own signal, even if the driver puts all of a rank's streams into one queue.

use super::collective::Collective;
use crate::Transport;
use crate::mesh::{Axis, CollectiveKind, ParamKind, Placement};
use crate::plan::{PassKind, Plan, Region};

/// See Note [Flags].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Flag {
    Updated(usize),
    Zeroed,
    Added(usize),
}

impl Flag {
    /// The index of one more flag, which is in no schedule. See Note [Activations between peers].
    pub(crate) fn of_exchanges(plan: &Plan) -> usize {
        2 * plan.layout.buckets.len() + 1
    }

    pub(crate) fn count(plan: &Plan) -> usize {
        Self::of_exchanges(plan) + 1
    }

    pub(crate) fn index(self) -> usize {
        match self {
            Self::Zeroed => 0,
            Self::Updated(bucket) => 2 * bucket + 1,
            Self::Added(bucket) => 2 * bucket + 2,
        }
    }

    /// The peers whose signal a wait is for, and this rank.
    pub(crate) fn peers(self, plan: &Plan) -> Vec<usize> {
        plan.mesh.peers(Axis::DpShard(match self {
            Self::Zeroed => ParamKind::Dense,
            Self::Updated(bucket) | Self::Added(bucket) => plan.layout.buckets[bucket].kind,
        }))
    }

    /// The memory whose writers a signal must follow.
    pub(super) fn vouches_for(self, plan: &Plan) -> Vec<Region> {
        match self {
            Self::Updated(bucket) => {
                let buffers = &plan.buffers[bucket];
                vec![buffers.weights.at(&plan.range(bucket, Placement::Shard))]
            }
            Self::Zeroed => added_buckets(plan).map(|bucket| plan.main_grad(bucket).region).collect(),
            Self::Added(bucket) => vec![plan.main_grad(bucket).region],
        }
    }

    pub(crate) fn describe(self, plan: &Plan) -> String {
        match self {
            Self::Updated(bucket) => format!("the update of {}", plan.unit_name(bucket)),
            Self::Zeroed => "the zeroing of main_grad".into(),
            Self::Added(bucket) => format!("the gradient of {}", plan.unit_name(bucket)),
        }
    }
}

/// The buckets whose gradients visits add into their owners.
pub(super) fn added_buckets(plan: &Plan) -> impl Iterator<Item = usize> {
    let written = plan.route(PassKind::Training).visits.iter().flat_map(|planned| &planned.grads);
    written.filter(|used| used.acquires && plan.goes_to_owners(used.bucket)).map(|used| used.bucket)
}

/// An all-gather of weights that this rank does alone, by copying from its peers.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Pull {
    pub(crate) bucket: usize,
    /// This rank's slice.
    own: Region,
    pub(crate) whole: Region,
}

/// One slice's copy.
pub(crate) struct PeerCopy {
    pub(crate) peer: usize,
    /// In that peer's memory.
    pub(crate) from: Region,
    pub(crate) to: Region,
}

impl Pull {
    /// In place of `call`, if that is an all-gather among peers.
    pub(super) fn instead_of(plan: &Plan, call: Collective) -> Option<Self> {
        let is_among_peers = plan.options.transport == Transport::Peer && matches!(call.axis, Axis::DpShard(_));
        let bucket = call.bucket.filter(|_| is_among_peers && call.kind == CollectiveKind::AllGather)?;
        (!plan.placements[bucket].has_weights_on_host).then_some(Self { bucket, own: call.send, whole: call.receive })
    }

    /// Whether it spreads updated weights that every rank keeps whole, which is left out when they have not changed.
    pub(crate) fn is_refresh(self) -> bool {
        self.whole.contains(self.own)
    }

    /// It starts after this rank, so that all ranks read from different ones.
    pub(crate) fn copies(self, plan: &Plan) -> impl Iterator<Item = PeerCopy> {
        let kind = plan.layout.buckets[self.bucket].kind;
        let peers = plan.mesh.peers(Axis::DpShard(kind));
        let own_slice = plan.mesh.shard_index(kind);
        let count = peers.len() - usize::from(self.is_refresh());
        (1..=count).map(move |distance| {
            let slice = (own_slice + distance) % peers.len();
            let to = self.whole.slice(slice * self.own.len..(slice + 1) * self.own.len);
            PeerCopy { peer: peers[slice], from: if self.is_refresh() { to } else { self.own }, to }
        })
    }

    /// This rank's slice, which is all that a pretended peer has.
    pub(crate) fn own(self) -> Region {
        self.own
    }

    pub(crate) fn remote_bytes(self) -> usize {
        self.whole.bytes().len() - self.own.bytes().len()
    }
}
