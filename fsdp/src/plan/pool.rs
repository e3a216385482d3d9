//! Which buckets each visit needs, and where in the pool they lie.
//!
//! Time here is the position on the route, which repeats every round. Two buckets share pool memory only if they are
//! never alive at one position, so the pool's size does not depend on the number of rounds.

use std::cmp::Reverse;

use super::Pass;
use super::arena::ALIGNMENT;
use super::placement::{Cuts, Path};
use crate::layout::Layout;
use crate::mesh::Cut;
use crate::{Keep, ModelSpec, Options, Visit};

/// One visit's use of a bucket's weights or gradient.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Use {
    pub(crate) bucket: usize,
    /// The byte offset in the pool, unless the rank keeps the whole bucket for good.
    pub(crate) pooled: Option<usize>,
    /// Weights: they are gathered for this use, not kept from the one before. Gradient: the round's first use.
    pub(crate) acquires: bool,
    /// The last use before they are given up, or reduced.
    pub(crate) releases: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Stop {
    pub(crate) visit: Visit,
    pub(crate) weights: Vec<Use>,
    pub(crate) grads: Vec<Use>,
}

#[derive(Clone, Debug)]
pub(crate) struct Route {
    pub(crate) stops: Vec<Stop>,
    pub(crate) prefetch: usize,
    pub(crate) pool_bytes: usize,
}

/// A bucket's stay in the pool.
struct Stay {
    bucket: usize,
    is_grad: bool,
    bytes: usize,
    /// The positions that use it, in the order of time, which may wrap into the next round.
    uses: Vec<usize>,
    /// Whether it is never given up within a step.
    endless: bool,
    /// Positions before its first use and after its last at which it is alive too.
    margins: (usize, usize),
    pooled: bool,
}

impl Stay {
    fn alive(&self, period: usize) -> impl Iterator<Item = usize> {
        let (first, last) = (self.uses[0], self.uses[self.uses.len() - 1]);
        let span = self.margins.0 + (last + period - first) % period + 1 + self.margins.1;
        let start = first + period - self.margins.0;
        (start..start + if self.endless { period } else { span.min(period) }).map(move |time| time % period)
    }
}

impl Route {
    pub(super) fn new(spec: &ModelSpec, options: &Options, layout: &Layout, cuts: &[Cuts], pass: Pass) -> Self {
        let mut visits = spec.visits();
        visits.retain(|visit| pass == Pass::Training || matches!(visit, Visit::Forward(_)));
        let period = visits.len();
        // A gradient stays one visit longer, so that its reduction overlaps the next backward visit.
        let (prefetch, lag) = if options.overlap { (options.prefetch.min(period), 1) } else { (0, 0) };

        let mut stays = Vec::new();
        for (bucket, (reads, writes)) in positions(spec, layout, &visits).into_iter().enumerate() {
            let (len, dtype) = (layout.buckets[bucket].len, layout.buckets[bucket].dtype);
            let pooled = cuts[bucket].weights != Cut::Whole;
            let keep = if pooled { options.keep } else { Keep::Step };
            let (runs, endless) = runs_of_uses(&reads, period, prefetch, keep);
            let (bytes, margins) = (len * dtype.size(), (prefetch, 0));
            let stay = |uses| Stay { bucket, is_grad: false, bytes, uses, endless, margins, pooled };
            stays.extend(runs.into_iter().map(stay));
            if !writes.is_empty() {
                let (pooled, margins) = (cuts[bucket].path != Path::Direct, (0, lag));
                stays.push(Stay {
                    bucket,
                    is_grad: true,
                    bytes: len * 4,
                    uses: writes,
                    endless: false,
                    margins,
                    pooled,
                });
            }
        }

        let (offsets, pool_bytes) = pack(&stays, period);
        let mut stops: Vec<_> =
            visits.into_iter().map(|visit| Stop { visit, weights: vec![], grads: vec![] }).collect();
        for (stay, pooled) in stays.iter().zip(offsets) {
            for (index, &position) in stay.uses.iter().enumerate() {
                let (acquires, releases) = (!stay.endless && index == 0, !stay.endless && index == stay.uses.len() - 1);
                let Stop { weights, grads, .. } = &mut stops[position];
                if stay.is_grad { grads } else { weights }.push(Use {
                    bucket: stay.bucket,
                    pooled,
                    acquires,
                    releases,
                });
            }
        }
        Self { stops, prefetch, pool_bytes }
    }
}

/// For each bucket, the positions that read its weights, and those that write its gradient.
fn positions(spec: &ModelSpec, layout: &Layout, visits: &[Visit]) -> Vec<(Vec<usize>, Vec<usize>)> {
    let mut positions = vec![(Vec::new(), Vec::new()); layout.buckets.len()];
    for (position, &visit) in visits.iter().enumerate() {
        let (unit, backward) = (&spec.units[visit.unit().0], matches!(visit, Visit::Backward(_)));
        let mut opened = [&unit.opens[..], &[visit.unit()]].concat();
        opened.sort();
        opened.dedup();
        for bucket in opened.into_iter().flat_map(|unit| layout.unit_buckets[unit.0].clone()) {
            let (reads, writes) = &mut positions[bucket];
            reads.extend((!backward || !unit.backward_without_weights).then_some(position));
            writes.extend((backward && layout.buckets[bucket].trained).then_some(position));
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
        runs.last_mut().into_iter().for_each(|tail| tail.extend(&head));
    }
    (runs, endless)
}

/// First fit, largest first. Returns each pooled stay's offset, and the pool's size.
fn pack(stays: &[Stay], period: usize) -> (Vec<Option<usize>>, usize) {
    let mut order: Vec<_> = (0..stays.len()).filter(|&stay| stays[stay].pooled).collect();
    order.sort_by_key(|&stay| (Reverse(stays[stay].bytes), stays[stay].uses[0]));
    let (mut offsets, mut size) = (vec![None; stays.len()], 0);
    let mut taken: Vec<Vec<(usize, usize)>> = vec![Vec::new(); period];
    for index in order {
        let (stay, bytes) = (&stays[index], stays[index].bytes.next_multiple_of(ALIGNMENT));
        let mut busy: Vec<_> = stay.alive(period).flat_map(|time| taken[time].iter().copied()).collect();
        busy.sort_unstable();
        let offset =
            busy.iter().fold(0, |offset, &(start, end)| if start < offset + bytes { end.max(offset) } else { offset });
        stay.alive(period).for_each(|time| take(&mut taken[time], offset, offset + bytes));
        (offsets[index], size) = (Some(offset), size.max(offset + bytes));
    }
    (offsets, size)
}

/// Joins touching ranges, which keeps the lists short when many units stay gathered.
fn take(taken: &mut Vec<(usize, usize)>, start: usize, end: usize) {
    match taken.iter_mut().find(|range| range.1 == start) {
        Some(range) => range.1 = end,
        None => taken.push((start, end)),
    }
}
