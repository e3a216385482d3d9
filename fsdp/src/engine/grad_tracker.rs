//! Which parts of the gradient buckets have been written.
//!
//! # Note [Gradient buckets are not zeroed]
//!
//! A bucket starts out with whatever was there before: another unit's gradient or weights, or the last step's. A pass
//! that zeroed it would cost as much traffic as fusion saves. Instead, the first dense write to a range sets it (β = 0),
//! and later ones add. What is still unwritten is zeroed just before a sparse or partial write, and before the reduction.

use std::ops::Range;

use flatshard_kernels::{Result, Stream, View, ops};

use crate::plan::Plan;

/// What has been written in this step.
pub(super) struct GradTracker {
    /// Of each gradient bucket since it was acquired: sorted and apart. The rest holds another unit's data.
    written: Vec<Vec<Range<usize>>>,
    /// The parameters that got a gradient on this rank.
    pub(super) touched: Vec<bool>,
}

impl GradTracker {
    pub(super) fn new(plan: &Plan) -> Self {
        Self { written: vec![Vec::new(); plan.layout.buckets.len()], touched: vec![false; plan.spec.params.len()] }
    }

    /// Marks a range as written, and returns its parts that were not.
    pub(super) fn claim(&mut self, bucket: usize, range: Range<usize>) -> Vec<Range<usize>> {
        let written = &mut self.written[bucket];
        let met =
            written.partition_point(|old| old.end < range.start)..written.partition_point(|old| old.start <= range.end);
        let mut gaps = Vec::new();
        let mut from = range.start;
        let mut joined = range.clone();
        for old in &written[met.clone()] {
            gaps.push(from..old.start);
            from = old.end;
            joined = joined.start.min(old.start)..joined.end.max(old.end);
        }
        gaps.push(from..range.end);
        gaps.retain(|gap| !gap.is_empty());
        written.splice(met, [joined]);
        gaps
    }

    /// Before a bucket is reduced: zeroes what nobody wrote, and frozen parameters that lie in it for being adjacent.
    pub(super) fn finalize(&mut self, plan: &Plan, bucket: usize, stream: &Stream, grad: View<'_>) -> Result<()> {
        let frozen = plan.layout.buckets[bucket].params.iter().filter(|&&param| plan.spec.params[param].frozen);
        let gaps = self.claim(bucket, 0..grad.len());
        self.written[bucket].clear();
        zero(stream, grad, gaps.into_iter().chain(frozen.map(|&param| plan.layout.params[param].range())))
    }
}

pub(super) fn zero(stream: &Stream, bucket: View<'_>, ranges: impl IntoIterator<Item = Range<usize>>) -> Result<()> {
    ranges.into_iter().try_for_each(|range| ops::fill(stream, bucket.slice(range)?, 0.0))
}
