//! The stages of a step's update, and the memory that they need.
//!
//! | stage | runs | for |
//! |---|---|---|
//! | `Prepare` | `Optimizer::prepare` | each chunk of a wave's buckets |
//! | `Exchange` | the sums, and `Optimizer::transform` between two all-to-alls | a wave |
//! | `Update` | `Optimizer::update` | each chunk of any bucket |
//!
//! A **chunk** is all that a rank updates of a bucket, unless some of that is offloaded. Then it is a small part, which
//! passes through one of three slots on the device: one is being filled, one worked on, and one emptied.

use std::ops::Range;

use flatshard_kernels::DType;
use flatshard_kernels::ops::{BLOCK, ExactSum};

use super::arena::{ALIGNMENT, Arena, MemoryKind};
use super::buffers::{BufferPlanner, Buffers};
use super::region::{BucketSlice, Region};
use super::waves::{Job, assign};
use crate::Offload;
use crate::mesh::Axis;

const SLOTS: usize = 3;
/// So that the slots take little beside what is offloaded.
const FEWEST_CHUNKS: usize = 128;
/// Copies of so many elements are at the bus's full speed.
const LARGEST_CHUNK: usize = 1 << 24;

#[derive(Clone, Debug)]
pub(crate) enum Stage {
    Prepare(Chunk),
    /// The index of a wave.
    Exchange(usize),
    Update(Chunk),
}

#[derive(Clone, Debug)]
pub(crate) struct Chunk {
    pub(crate) bucket: usize,
    pub(crate) range: Range<usize>,
    /// The one that its bucket is in, if any.
    pub(crate) wave: Option<usize>,
    /// From the host to a slot, before the stage.
    pub(crate) uploads: Vec<[Region; 2]>,
    /// The reverse, after it.
    pub(crate) downloads: Vec<[Region; 2]>,
}

impl Chunk {
    /// Where the stage finds some of its elements.
    pub(crate) fn on_device(&self, region: Region) -> Region {
        let mut staged = self.uploads.iter().copied().chain(self.downloads.iter().map(|&[slot, host]| [host, slot]));
        match staged.find(|[host, _]| host.contains(region)) {
            Some([host, slot]) => Region { offset: slot.offset + region.offset - host.offset, ..region },
            None => region,
        }
    }
}

/// Buckets whose needs are met together. See `waves`.
#[derive(Clone, Debug, Default)]
pub(crate) struct Wave {
    /// Each with its direction, for the range that this rank updates.
    pub(crate) buckets: Vec<(usize, BucketSlice)>,
    pub(crate) jobs: Vec<Job>,
    /// Each parameter that has sums, and their rows among the wave's.
    pub(crate) sums: Vec<(usize, Range<usize>)>,
}

impl Wave {
    pub(crate) fn direction(&self, bucket: usize) -> Option<BucketSlice> {
        self.buckets.iter().find(|&&(own, _)| own == bucket).map(|&(_, direction)| direction)
    }

    pub(crate) fn sums_of(&self, param: usize) -> Range<usize> {
        self.sums.iter().find(|(own, _)| *own == param).map_or(0..0, |(_, rows)| rows.clone())
    }

    pub(crate) fn sum_count(&self) -> usize {
        self.sums.last().map_or(0, |(_, rows)| rows.end)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct UpdatePlan {
    /// The buckets come in the order in which the next step needs their weights.
    pub(crate) stages: Vec<Stage>,
    pub(crate) waves: Vec<Wave>,
    /// Whether chunks pass through slots.
    pub(crate) is_staged: bool,
    /// The exact accumulators of a wave's sums. They are zero between waves.
    pub(crate) sums: Region,
    /// This rank's parts of a wave's matrices, in the order of their owners.
    pub(crate) at_shards: Region,
    /// All ranks' parts of those that this one owns.
    pub(crate) at_owner: Region,
    /// One job's matrices.
    pub(crate) whole: Region,
    pub(crate) workspace: Region,
}

impl UpdatePlan {
    pub(super) fn new(planner: &BufferPlanner, buffers: &[Buffers], order: &[usize], arena: &mut Arena) -> Self {
        let BufferPlanner { layout, mesh, optimizer, .. } = planner;
        let ranks = mesh.world_size();
        let dtype = optimizer.direction_dtype();
        let waves = waves(planner, buffers, order, arena);
        let most = |of_wave: &dyn Fn(&Wave) -> usize| waves.iter().map(of_wave).max().unwrap_or(0);
        let owned = |bucket: usize| layout.buckets[bucket].len / mesh.size(Axis::Dp(layout.buckets[bucket].kind));
        let at_shards = most(&|wave| wave.buckets.iter().map(|&(bucket, _)| owned(bucket)).sum());
        let at_owner = most(&|wave| {
            let mut by_owner = vec![0; wave.jobs.len()];
            for job in &wave.jobs {
                by_owner[job.owner] += job.elements().len();
            }
            by_owner.into_iter().max().unwrap_or(0)
        });
        let jobs = || waves.iter().flat_map(|wave| &wave.jobs);
        // A lone rank transforms in place. Kernels choose by alignment, so only where that gives the same bits.
        let is_aligned = |job: &Job| {
            ((layout.params[job.param].offset + job.elements().start) * dtype.size()).is_multiple_of(ALIGNMENT)
        };
        let travels = ranks > 1 && jobs().next().is_some();
        let whole =
            if travels || !jobs().all(is_aligned) { jobs().map(|job| job.elements().len()).max() } else { None };
        let workspace =
            jobs().map(|job| job.matrices.len() * optimizer.of_param(job.param).workspace_bytes.unwrap_or(0));

        let mut plan = Self {
            stages: Vec::new(),
            is_staged: order
                .iter()
                .any(|&bucket| !offloaded(&buffers[bucket], &buffers[bucket].main.range()).is_empty()),
            sums: arena.take(MemoryKind::Scratch, DType::I64, most(&Wave::sum_count) * ExactSum::LEN),
            at_shards: arena.take(MemoryKind::Scratch, dtype, if travels { at_shards } else { 0 }),
            at_owner: arena.take(MemoryKind::Scratch, dtype, if travels { at_owner } else { 0 }),
            whole: arena.take(MemoryKind::Scratch, dtype, whole.unwrap_or(0)),
            workspace: arena.take(MemoryKind::Scratch, DType::U8, workspace.max().unwrap_or(0)),
            waves,
        };
        plan.list_stages(planner, buffers, order, arena);
        plan
    }

    fn list_stages(&mut self, planner: &BufferPlanner, buffers: &[Buffers], order: &[usize], arena: &mut Arena) {
        let lens = order.iter().map(|&bucket| buffers[bucket].main.region.len);
        let chunk_len = if self.is_staged {
            (lens.sum::<usize>() / FEWEST_CHUNKS).clamp(1, LARGEST_CHUNK).next_multiple_of(BLOCK)
        } else {
            lens.max().unwrap_or(1)
        };
        let slot_bytes = order.iter().map(|&bucket| slot_bytes(planner, bucket, &buffers[bucket], chunk_len));
        let slot_bytes = slot_bytes.max().unwrap_or(0);
        let slots = [(); SLOTS].map(|()| arena.take(MemoryKind::Buckets, DType::U8, slot_bytes));
        let mut slots = slots.into_iter().cycle();
        let mut chunks = |bucket: usize, wave: Option<usize>, changes_weights: bool| {
            let kept = buffers[bucket].main.range();
            let mut chunks = Vec::new();
            for (start, slot) in kept.clone().step_by(chunk_len).zip(&mut slots) {
                let range = start..kept.end.min(start + chunk_len);
                let chunk = Chunk { bucket, range, wave, uploads: Vec::new(), downloads: Vec::new() };
                chunks.push(stage(&buffers[bucket], chunk, slot, changes_weights));
            }
            chunks
        };

        let mut next_wave = 0;
        let mut is_listed = vec![false; buffers.len()];
        for &bucket in order {
            if is_listed[bucket] {
                continue;
            }
            let Some(wave) = self.waves.get(next_wave).filter(|wave| wave.direction(bucket).is_some()) else {
                self.stages.extend(chunks(bucket, None, true).into_iter().map(Stage::Update));
                continue;
            };
            for &(bucket, _) in &wave.buckets {
                self.stages.extend(chunks(bucket, Some(next_wave), false).into_iter().map(Stage::Prepare));
            }
            self.stages.push(Stage::Exchange(next_wave));
            for &(bucket, _) in &wave.buckets {
                self.stages.extend(chunks(bucket, Some(next_wave), true).into_iter().map(Stage::Update));
                is_listed[bucket] = true;
            }
            next_wave += 1;
        }
    }
}

/// The directions of all waves lie in the same memory.
fn waves(planner: &BufferPlanner, buffers: &[Buffers], order: &[usize], arena: &mut Arena) -> Vec<Wave> {
    let BufferPlanner { spec, layout, mesh, optimizer, .. } = planner;
    let ranks = mesh.world_size();
    let start = arena.take(MemoryKind::Scratch, optimizer.direction_dtype(), 0);
    let mut waves: Vec<Wave> = Vec::new();
    let mut is_full = true;
    let mut kept = 0;
    let mut most_kept = 0;
    for &bucket in order {
        let params = layout.buckets[bucket].params.iter().filter(|&&param| optimizer.of_param(param).is_any());
        if params.clone().next().is_none() {
            continue;
        }
        let mut wave = if is_full {
            kept = 0;
            Wave::default()
        } else {
            waves.pop().unwrap_or_default()
        };
        let main = buffers[bucket].main;
        let region = Region { offset: start.offset + kept * start.dtype.size(), len: main.region.len, ..start };
        wave.buckets.push((bucket, BucketSlice { region, ..main }));
        kept += region.len;
        most_kept = most_kept.max(kept);
        for &param in params {
            let needs = optimizer.of_param(param);
            if needs.sums > 0 {
                wave.sums.push((param, wave.sum_count()..wave.sum_count() + needs.sums));
            }
            if needs.workspace_bytes.is_some() {
                wave.jobs.extend(Job::all_of(&spec.params[param], ranks));
            }
        }
        is_full = assign(&mut wave.jobs, ranks, kept);
        waves.push(wave);
    }
    arena.take(MemoryKind::Scratch, start.dtype, most_kept);
    waves
}

#[derive(Clone, Copy, PartialEq)]
enum Part {
    Grad,
    Main,
    Rounded,
    State,
}

/// What lies on the host of a range that is updated.
fn offloaded(buffers: &Buffers, range: &Range<usize>) -> Vec<(Part, Region)> {
    let mut parts = vec![(Part::Main, buffers.main.at(range))];
    parts.extend(buffers.grad.map(|grad| (Part::Grad, grad.at(range))));
    parts.extend(buffers.rounded(range).map(|region| (Part::Rounded, region)));
    parts.extend(buffers.states.iter().filter_map(|state| state.within(range)).map(|region| (Part::State, region)));
    parts.retain(|(_, region)| region.is_on_host());
    parts
}

/// Enough for any rank's chunks, so that memory lies alike on all.
fn slot_bytes(planner: &BufferPlanner, bucket: usize, buffers: &Buffers, chunk_len: usize) -> usize {
    let kept = buffers.main.range();
    let len = chunk_len.min(kept.len());
    let others = offloaded(buffers, &kept).into_iter().filter(|&(part, _)| part != Part::State);
    let mut sizes = Vec::from_iter(others.map(|(_, region)| len * region.dtype.size()));
    if planner.options.offloads(Offload::Optimizer) {
        // A state that only some parameters have may have a gap before each.
        let gaps = BLOCK * planner.layout.buckets[bucket].params.len();
        sizes.extend(planner.optimizer.states.iter().map(|state| (len + gaps) * state.dtype.size()));
    }
    sizes.into_iter().map(|bytes| bytes.next_multiple_of(ALIGNMENT)).sum()
}

/// Gives a chunk its copies through `slot`.
fn stage(buffers: &Buffers, mut chunk: Chunk, slot: Region, changes_weights: bool) -> Chunk {
    let mut offset = slot.offset;
    for (part, host) in offloaded(buffers, &chunk.range) {
        let device = Region { offset, ..host };
        offset += device.bytes().len().next_multiple_of(ALIGNMENT);
        if part != Part::Rounded {
            chunk.uploads.push([host, device]);
        }
        if part == Part::State || (part != Part::Grad && changes_weights) {
            chunk.downloads.push([device, host]);
        }
    }
    chunk
}
