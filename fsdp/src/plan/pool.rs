//! Which buckets each visit needs, and where in the pool they lie.
//!
//! Time here is the position on the route, which repeats every round. Two buckets share pool memory only if they are
//! never alive at one position, so the pool's size does not depend on the number of rounds.

use std::cmp::Reverse;

use super::activations::ActivationUse;
use super::arena::ALIGNMENT;
use super::placement::{Placements, Reduction};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::{Keep, ModelSpec, Offload, Options, Visit};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum PassKind {
    Training,
    Evaluation,
}

/// One visit's use of a bucket's weights or gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketUse {
    pub(crate) bucket: usize,
    /// The byte offset in the pool, unless the rank keeps the whole bucket for good.
    pub(crate) pooled: Option<usize>,
    /// The same for the rank's part of an offloaded `main_grad`.
    pub(crate) staged: Option<usize>,
    /// Weights: they are gathered for this use, not kept from the one before. Gradient: the round's first use.
    pub(crate) acquires: bool,
    /// The last use before they are given up, or reduced.
    pub(crate) releases: bool,
}

impl BucketUse {
    /// One outside any route.
    pub(crate) fn of_weights(bucket: usize, pooled: Option<usize>) -> Self {
        Self { bucket, pooled, staged: None, acquires: true, releases: true }
    }
}

/// A visit, and the buckets that are open during it.
#[derive(Clone, Debug)]
pub(crate) struct VisitPlan {
    pub(crate) visit: Visit,
    pub(crate) weights: Vec<BucketUse>,
    pub(crate) grads: Vec<BucketUse>,
    pub(crate) activations: Vec<ActivationUse>,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) visits: Vec<VisitPlan>,
    pub(crate) prefetch: usize,
    pub(crate) pool_bytes: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Content {
    Weights,
    Grad,
    StagedMainGrad,
}

/// The positions from a bucket's acquisition to its release.
struct LiveRange {
    bucket: usize,
    content: Content,
    bytes: usize,
    /// The positions that use it, in the order of time, which may wrap into the next round.
    uses: Vec<usize>,
    /// Whether it is never given up within a step.
    endless: bool,
    /// Positions before its first use at which it is alive too.
    lead: usize,
    /// The same after its last.
    lag: usize,
    pooled: bool,
}

impl LiveRange {
    fn alive(&self, period: usize) -> impl Iterator<Item = usize> + Clone {
        let first = self.uses[0];
        let last = self.uses[self.uses.len() - 1];
        let span = self.lead + (last + period - first) % period + 1 + self.lag;
        let start = first + period - self.lead;
        let length = if self.endless { period } else { span.min(period) };
        (start..start + length).map(move |time| time % period)
    }
}

impl Route {
    pub(super) fn new(
        spec: &ModelSpec,
        options: &Options,
        mesh: &Mesh,
        layout: &Layout,
        placements: &[Placements],
        pass: PassKind,
    ) -> Self {
        let mut visits = spec.visits();
        visits.retain(|visit| pass == PassKind::Training || matches!(visit, Visit::Forward(_)));
        let period = visits.len();
        // A gradient stays one visit longer, so that its reduction overlaps the next backward visit.
        let lag = usize::from(options.overlap);
        let prefetch = if options.overlap { options.prefetch.min(period) } else { 0 };

        let mut live_ranges = Vec::new();
        for (bucket, (reads, writes)) in positions(spec, layout, &visits).into_iter().enumerate() {
            let len = layout.buckets[bucket].len;
            let pooled = placements[bucket].pools_weights();
            let keep = if pooled { options.keep } else { Keep::Step };
            let (runs, endless) = runs_of_uses(&reads, period, prefetch, keep);
            let bytes = layout.buckets[bucket].bytes();
            let live = |uses| LiveRange {
                bucket,
                content: Content::Weights,
                bytes,
                uses,
                endless,
                lead: prefetch,
                lag: 0,
                pooled,
            };
            live_ranges.extend(runs.into_iter().map(live));
            if !writes.is_empty() {
                let pooled = matches!(placements[bucket].reduction, Reduction::ReduceScatter | Reduction::AllToAll(_));
                live_ranges.push(LiveRange {
                    bucket,
                    content: Content::Grad,
                    bytes: len * size_of::<f32>(),
                    uses: writes.clone(),
                    endless: false,
                    lead: 0,
                    lag,
                    pooled,
                });
            }
            if !writes.is_empty() && options.offloads(Offload::Grads) {
                live_ranges.push(LiveRange {
                    bucket,
                    content: Content::StagedMainGrad,
                    bytes: mesh.range(placements[bucket].grad, layout.buckets[bucket].kind, len).len()
                        * size_of::<f32>(),
                    uses: writes,
                    endless: false,
                    lead: lag,
                    lag,
                    pooled: true,
                });
            }
        }

        let (offsets, pool_bytes) = pack(&live_ranges, period);
        let mut visits: Vec<_> = visits
            .into_iter()
            .map(|visit| VisitPlan { visit, weights: vec![], grads: vec![], activations: vec![] })
            .collect();
        for (live, pooled) in live_ranges.iter().zip(offsets) {
            for (index, &position) in live.uses.iter().enumerate() {
                let acquires = !live.endless && index == 0;
                let releases = !live.endless && index == live.uses.len() - 1;
                let VisitPlan { weights, grads, .. } = &mut visits[position];
                let used = BucketUse { bucket: live.bucket, pooled, staged: None, acquires, releases };
                match (live.content, grads.last_mut()) {
                    (Content::Weights, _) => weights.push(used),
                    (Content::StagedMainGrad, Some(of_bucket)) => of_bucket.staged = pooled,
                    _ => grads.push(used),
                }
            }
        }
        Self { visits, prefetch, pool_bytes }
    }
}

/// For each bucket, the positions that read its weights, and those that write its gradient.
fn positions(spec: &ModelSpec, layout: &Layout, visits: &[Visit]) -> Vec<(Vec<usize>, Vec<usize>)> {
    let mut positions = vec![(Vec::new(), Vec::new()); layout.buckets.len()];
    for (position, &visit) in visits.iter().enumerate() {
        let unit = &spec.units[visit.unit().0];
        let backward = matches!(visit, Visit::Backward(_));
        let mut opened = [&unit.opens[..], &[visit.unit()]].concat();
        opened.sort();
        opened.dedup();
        for bucket in opened.into_iter().flat_map(|unit| layout.unit_buckets[unit.0].clone()) {
            let (reads, writes) = &mut positions[bucket];
            if !(backward && unit.backward_without_weights) {
                reads.push(position);
            }
            if backward && layout.buckets[bucket].trained {
                writes.push(position);
            }
        }
    }
    positions
}

/// Groups the uses that one gather serves, and says whether that is all of a step's.
fn runs_of_uses(uses: &[usize], period: usize, prefetch: usize, keep: Keep) -> (Vec<Vec<usize>>, bool) {
    // Giving weights up saves nothing if their next gather would start at once.
    let near = |earlier: usize, later: usize| later - earlier <= prefetch + 1;
    let runs = uses.chunk_by(|&earlier, &later| keep != Keep::Never || near(earlier, later));
    let mut runs: Vec<_> = runs.map(<[usize]>::to_vec).collect();
    let wraps =
        uses.first().zip(uses.last()).is_some_and(|(&first, &last)| keep == Keep::Step || near(last, first + period));
    let endless = wraps && runs.len() == 1;
    if wraps && !endless {
        let head = runs.remove(0);
        if let Some(tail) = runs.last_mut() {
            tail.extend(head);
        }
    }
    (runs, endless)
}

/// Largest first. Returns each pooled range's offset, and the pool's size.
fn pack(live_ranges: &[LiveRange], period: usize) -> (Vec<Option<usize>>, usize) {
    let mut order: Vec<_> = (0..live_ranges.len()).filter(|&live| live_ranges[live].pooled).collect();
    order.sort_by_key(|&live| (Reverse(live_ranges[live].bytes), live_ranges[live].uses[0]));
    let mut offsets = vec![None; live_ranges.len()];
    let mut pool = FirstFit::new(period);
    for index in order {
        let live = &live_ranges[index];
        offsets[index] = Some(pool.place(live.bytes, live.alive(period)));
    }
    (offsets, pool.bytes)
}

/// Memory that is shared by what is never alive at one position of the route.
pub(super) struct FirstFit {
    /// By position.
    taken: Vec<Vec<(usize, usize)>>,
    pub(super) bytes: usize,
}

impl FirstFit {
    pub(super) fn new(period: usize) -> Self {
        Self { taken: vec![Vec::new(); period], bytes: 0 }
    }

    /// Returns the lowest offset that is free at all of the positions `alive`.
    pub(super) fn place(&mut self, bytes: usize, alive: impl Iterator<Item = usize> + Clone) -> usize {
        let bytes = bytes.next_multiple_of(ALIGNMENT);
        let mut busy: Vec<_> = alive.clone().flat_map(|time| self.taken[time].iter().copied()).collect();
        busy.sort_unstable();
        let mut offset = 0;
        for (start, end) in busy {
            if start < offset + bytes {
                offset = offset.max(end);
            }
        }
        for time in alive {
            take(&mut self.taken[time], offset, offset + bytes);
        }
        self.bytes = self.bytes.max(offset + bytes);
        offset
    }
}

/// Joins touching ranges, which keeps the lists short when many units stay gathered.
fn take(taken: &mut Vec<(usize, usize)>, start: usize, end: usize) {
    match taken.iter_mut().find(|range| range.1 == start) {
        Some(range) => range.1 = end,
        None => taken.push((start, end)),
    }
}
