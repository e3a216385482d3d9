//! The collectives that the engine itself runs.

use crate::mesh::{Axis, CollectiveKind, ParamKind, Placement};
use crate::plan::{BucketSlice, Plan, Region};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective {
    pub(crate) kind: CollectiveKind,
    pub(crate) axis: Axis,
    pub(crate) send: Region,
    pub(crate) receive: Region,
    /// None for the step's totals and the FP8 scales.
    pub(crate) bucket: Option<usize>,
}

impl Collective {
    /// The all-gather of every rank's candidate FP8 scales, unless this rank is alone.
    pub(crate) fn of_scales(plan: &Plan) -> Option<Self> {
        let axis = plan.mesh.sharded_over(Placement::FullShard, ParamKind::Dense)?;
        let send = plan.own_candidate_scales();
        let receive = plan.candidate_scales;
        Some(Self { kind: CollectiveKind::AllGather, axis, send, receive, bucket: None })
    }

    /// What it carries, in words.
    pub(crate) fn subject(self, plan: &Plan) -> &str {
        match self.bucket {
            Some(bucket) => plan.unit_name(bucket),
            None if self.receive == plan.totals => "the step's totals",
            None => "the FP8 scales",
        }
    }

    /// Moves a bucket from one [`Placement`] to another, unless they are the same on this mesh.
    pub(crate) fn redistribute(
        plan: &Plan,
        bucket: usize,
        (source, from): (BucketSlice, Placement),
        (target, to): (BucketSlice, Placement),
    ) -> Option<Self> {
        let (kind, axis) = plan.mesh.redistribute(from, to, plan.layout.buckets[bucket].kind)?;
        let send = source.at(&plan.range(bucket, from));
        let receive = target.at(&plan.range(bucket, to));
        Some(Self { kind, axis, send, receive, bucket: Some(bucket) })
    }

    /// Gathers a bucket's compute weights into `whole`, unless the rank keeps all of them. Offloaded ones must have been
    /// uploaded to their place in it.
    pub(crate) fn unshard(plan: &Plan, bucket: usize, whole: Region) -> Option<Self> {
        let placements = plan.placements[bucket];
        let whole = BucketSlice::whole(whole);
        let kept = if placements.has_weights_on_host { whole } else { plan.buffers[bucket].weights };
        Self::redistribute(plan, bucket, (kept, placements.weights), (whole, Placement::Replicate))
    }

    /// Spreads updated compute weights to the ranks that keep them but do not update them, if there are any.
    pub(crate) fn refresh(plan: &Plan, bucket: usize) -> Option<Self> {
        if !plan.layout.buckets[bucket].trained {
            return None;
        }
        let weights = plan.buffers[bucket].weights;
        let placements = plan.placements[bucket];
        Self::redistribute(plan, bucket, (weights, placements.state), (weights, placements.weights))
    }

    pub(crate) fn bytes(&self) -> usize {
        self.send.bytes().len().max(self.receive.bytes().len())
    }
}
