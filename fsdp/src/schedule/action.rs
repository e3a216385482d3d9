//! What an operation does.

use flatshard_kernels::Write;

use super::collective::Collective;
use super::peer::{Flag, Pull};
use crate::plan::{Plan, Region};
use crate::{Offload, UnitId};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum UpdatePart {
    Upload,
    Work,
    Download,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct HostCopy {
    pub(crate) from: Region,
    pub(crate) to: Region,
    pub(crate) of: Offload,
    pub(crate) unit: UnitId,
}

impl HostCopy {
    /// Of this rank's part of a bucket's weights into `whole`, if they are offloaded.
    pub(crate) fn of_weights(plan: &Plan, bucket: usize, whole: Region) -> Option<Self> {
        let kept = plan.buffers[bucket].weights;
        let unit = plan.layout.buckets[bucket].unit;
        kept.region.is_on_host().then(|| Self {
            from: kept.region,
            to: whole.slice(kept.range()),
            of: Offload::Weights,
            unit,
        })
    }

    pub(crate) fn describe(self, plan: &Plan) -> String {
        let way = if self.to.is_on_host() { "download" } else { "upload" };
        format!("the {way} of the {} of {}", self.of, plan.spec.units[self.unit.0].name)
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// A part of one of the update's stages, by that one's index. See Note [Updates overlap the next pass].
    Update(usize, UpdatePart),
    /// Between the host and the device.
    Copy(HostCopy),
    ZeroTotals,
    /// After main weights have changed: finds the FP8 scales that this rank's part of them needs.
    FitScales,
    /// Then, with every rank's scales: rounds them to FP8.
    Quantize,
    /// The caller's code, or nothing if this rank skips the visit.
    Visit {
        /// Counted from the segment's start.
        round: usize,
        position: usize,
    },
    /// Zeroes what no visit wrote of a gradient bucket.
    FinalizeGrad {
        bucket: usize,
        grad: Region,
    },
    Collective(Collective),
    /// An all-gather of updated weights, left out when they have not changed.
    Refresh(Collective),
    Pull(Pull),
    /// See Note [Flags].
    Signal(Flag),
    Await(Flag),
    /// Of `main_grad`, or of a frozen parameter's place in it.
    Zero(Region),
    Convert {
        from: Region,
        to: Region,
        write: Write,
    },
    /// Adds equal slices in rank order; `dp_shard` undoes the order in which the `Dp` axis lists its ranks.
    SumSlices {
        from: Region,
        to: Region,
        write: Write,
        dp_shard: usize,
    },
    /// Adds the squares of `grad` to its unit's sum among the totals.
    Norm {
        grad: Region,
        squares: Region,
    },
    /// Writes the token count and the touched flags into the totals.
    WriteTotals,
    /// Ends a segment that is not the step's last: the host waits for all streams. An evaluation's ranks then vote on
    /// cancelling it.
    Synchronize,
}
