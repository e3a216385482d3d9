//! An action, with its stream and its place among the others.

use super::access::Access;
use super::action::Action;
use crate::plan::Region;

/// One of the engine's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// The model's own work.
    Compute,
    /// All-gathers of weights.
    Gather,
    /// Gradient reduction, and the norm.
    Reduce,
    /// The optimizer.
    Update,
    /// The collectives that visits run themselves.
    Activations,
    /// Copies of what is [offloaded](crate::Offload), to the device.
    Upload,
    /// The same back to the host.
    Download,
}

impl Lane {
    /// Every stream.
    pub const ALL: &[Self] =
        &[Self::Compute, Self::Gather, Self::Reduce, Self::Update, Self::Activations, Self::Upload, Self::Download];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Compute => "compute",
            Self::Gather => "gather",
            Self::Reduce => "reduce",
            Self::Update => "update",
            Self::Activations => "activations",
            Self::Upload => "upload",
            Self::Download => "download",
        }
    }
}

pub(crate) const LANES: usize = Lane::ALL.len();

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub(crate) lane: Lane,
    pub(crate) action: Action,
    pub(crate) access: Access,
    /// Earlier operations on other lanes. None is implied by the rest.
    pub(crate) waits: Vec<usize>,
    /// The event to record after it, if a later operation waits for it.
    pub(crate) event: Option<usize>,
    /// Pool memory that holds nothing of use after it.
    pub(crate) releases: Vec<Region>,
}

impl Op {
    /// A release counts as a write, since it may poison.
    pub(super) fn release(&mut self, region: Region) {
        self.releases.push(region);
        self.access.writes.push(region);
    }
}
