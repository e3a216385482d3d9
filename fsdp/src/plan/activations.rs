//! Where the caller's buffers lie.
//!
//! Each has memory of its own, unless it is a saved one and those are offloaded. It is then on the device only around its
//! forward visits and around its backward visits, both times in one place, which it shares with others.
//!
//! Generation never runs during a pass. So its buffers, and the weights that it gathers, lie over those of passes.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::ops::Range;

use flatshard_kernels::{DType, Result, ensure};

use super::arena::{ALIGNMENT, Arena, MemoryKind, Space};
use super::pool::{BucketUse, FirstFit, PassKind, Route};
use super::region::Region;
use crate::spec::{Lifetime, MAX_ELEMENTS};
use crate::{ModelSpec, Offload, Options, Visit};

/// One visit's use of an offloaded activation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ActivationUse {
    /// In bytes.
    pub(crate) on_device: Region,
    /// Where it comes from before the visit.
    pub(crate) upload: Option<Region>,
    /// Where it goes after.
    pub(crate) download: Option<Region>,
    /// Whether its memory on the device is then free.
    pub(crate) releases: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Activations {
    /// In the order of the spec.
    pub(crate) regions: Vec<Region>,
    /// Those that stay on the device, which any visit may touch.
    pub(crate) resident: Region,
    /// With those that do not. They come last, in an allocation of their own, since the caller may keep them.
    pub(crate) all: Region,
    /// All that generation writes.
    pub(crate) shared_with_generation: Region,
    /// Where it finds each bucket. It is empty if the model does not generate.
    pub(crate) gathered: Vec<BucketUse>,
}

/// A saved activation that is offloaded.
struct Saved<'a> {
    index: usize,
    bytes: usize,
    visits: &'a [Visit],
}

impl Activations {
    /// Also tells the `routes` which visits use which offloaded ones.
    pub(super) fn place(
        spec: &ModelSpec,
        options: &Options,
        arena: &mut Arena,
        routes: &mut [Route; 2],
    ) -> Result<Self> {
        let start = arena.end(Space::Device);
        let mut regions = vec![Region { offset: 0, len: 0, dtype: DType::U8 }; spec.activations.len()];
        let mut saved = Vec::new();
        let mut elements = 0usize;
        let of = |lifetime| spec.activations.iter().enumerate().filter(move |(_, one)| one.lifetime == lifetime);
        let mut shared_start = start;
        for (index, activation) in [Lifetime::Always, Lifetime::Pass, Lifetime::Generation].into_iter().flat_map(of) {
            let len = activation.rows.saturating_mul(activation.cols);
            elements = elements.saturating_add(len);
            ensure!(elements <= MAX_ELEMENTS, "with {} the activations pass 2^48 elements", activation.name);
            let dtype = activation.element.dtype(options.precision);
            regions[index] = Region { offset: 0, len, dtype };
            match activation.visits.as_deref().filter(|_| options.offloads(Offload::Activations) && len > 0) {
                Some(visits) => {
                    saved.push(Saved { index, bytes: (len * dtype.size()).next_multiple_of(ALIGNMENT), visits });
                }
                None if activation.lifetime == Lifetime::Generation => {}
                None => regions[index] = arena.take(MemoryKind::Activations, dtype, len),
            }
            if activation.lifetime == Lifetime::Always {
                shared_start = arena.end(Space::Device);
            }
        }
        let since_start =
            |arena: &Arena| Region { offset: start, len: arena.end(Space::Device) - start, dtype: DType::U8 };
        let resident = since_start(arena);
        let pool_bytes = pool(&mut saved, options, arena, routes, &mut regions);
        arena.take(MemoryKind::Activations, DType::U8, pool_bytes);
        let shared_with_generation = Region { offset: shared_start, len: 0, dtype: DType::U8 };
        Ok(Self { regions, resident, all: since_start(arena), shared_with_generation, gathered: Vec::new() })
    }

    /// Adds generation's buffers. `buckets` are the bytes of each that must be gathered, whose offsets count from `pool`.
    pub(super) fn place_generation(
        &mut self,
        spec: &ModelSpec,
        buckets: impl Iterator<Item = Option<usize>>,
        pool: Region,
        arena: &mut Arena,
    ) {
        let shared = &mut self.shared_with_generation;
        let mut take = |bytes: usize| {
            let offset = shared.bytes().end;
            shared.len += bytes.next_multiple_of(ALIGNMENT);
            offset
        };
        for (region, activation) in self.regions.iter_mut().zip(&spec.activations) {
            if activation.lifetime == Lifetime::Generation {
                region.offset = take(region.bytes().len());
            }
        }
        for (bucket, bytes) in buckets.enumerate() {
            self.gathered.push(BucketUse::of_weights(bucket, bytes.map(|bytes| take(bytes) - pool.offset)));
        }
        let beyond = shared.bytes().end.saturating_sub(arena.end(Space::Device));
        self.all.len += arena.take(MemoryKind::Generation, DType::U8, beyond).len;
    }
}

/// Places them from the device's present end on, and returns the bytes that they take there.
fn pool(
    saved: &mut [Saved],
    options: &Options,
    arena: &mut Arena,
    routes: &mut [Route; 2],
    regions: &mut [Region],
) -> usize {
    // A copy has the time of one visit.
    let margin = usize::from(options.overlap);
    let [in_training, in_evaluation] = routes.each_ref().map(Positions::of);
    let mut pool = FirstFit::new(routes[PassKind::Training as usize].visits.len());
    saved.sort_by_key(|activation| Reverse(activation.bytes));
    for &Saved { index, bytes, visits } in &*saved {
        let forward = in_training.span(visits.iter().filter(|visit| matches!(visit, Visit::Forward(_))));
        let backward = in_training.span(visits.iter().filter(|visit| matches!(visit, Visit::Backward(_))));
        let leaves = !forward.is_empty() && forward.end + 2 * margin < backward.start;
        let on_host = leaves.then(|| arena.take_in(Space::Host, MemoryKind::Activations, DType::U8, bytes));
        let whole = in_training.span(visits.iter());
        let offset = if leaves {
            pool.place(bytes, (forward.start..forward.end + margin).chain(backward.start - margin..backward.end))
        } else {
            pool.place(bytes, whole.clone())
        };
        regions[index].offset = arena.end(Space::Device) + offset;

        let on_device = Region { offset: regions[index].offset, len: bytes, dtype: DType::U8 };
        let [training, evaluation] = routes;
        let stay = |route: &mut Route, span: Range<usize>, upload: Option<Region>, download: Option<Region>| {
            for position in span.clone() {
                let releases = position + 1 == span.end;
                let upload = upload.filter(|_| position == span.start);
                let download = download.filter(|_| releases);
                route.visits[position].activations.push(ActivationUse { on_device, upload, download, releases });
            }
        };
        if leaves {
            stay(training, forward, None, on_host);
            stay(training, backward, on_host, None);
        } else {
            stay(training, whole, None, None);
        }
        stay(evaluation, in_evaluation.span(visits.iter()), None, None);
    }
    pool.bytes
}

/// From the first to the last position of each visit on a route.
struct Positions(HashMap<Visit, Range<usize>>);

impl Positions {
    fn of(route: &Route) -> Self {
        let mut spans = HashMap::new();
        for (position, planned) in route.visits.iter().enumerate() {
            spans.entry(planned.visit).or_insert(position..position).end = position + 1;
        }
        Self(spans)
    }

    fn span<'v>(&self, visits: impl Iterator<Item = &'v Visit>) -> Range<usize> {
        let spans = visits.filter_map(|visit| self.0.get(visit).cloned());
        spans.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }
}
