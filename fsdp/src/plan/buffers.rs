//! What a rank keeps of each bucket from step to step, on the device or on the host.

use std::ops::Range;

use flatshard_kernels::DType;
use flatshard_kernels::ops::BLOCK;

use super::arena::{Arena, MemoryKind, Space};
use super::placement::Placements;
use super::region::{BucketSlice, Region};
use crate::layout::{Layout, Piece};
use crate::mesh::Mesh;
use crate::optimizer::OptimizerNeeds;
use crate::{ModelSpec, Offload, Options};

#[derive(Clone, Debug)]
pub(crate) struct Buffers {
    pub(crate) weights: BucketSlice,
    /// The most exact copy: the optimizer's, or for a frozen bucket the compute weights.
    pub(crate) main: BucketSlice,
    pub(crate) grad: Option<BucketSlice>,
    /// For the range of `main`.
    pub(crate) states: Vec<StateSlices>,
}

/// One of the optimizer's states: a slice of the bucket, or if only some parameters have it, one for each of those.
#[derive(Clone, Debug)]
pub(crate) struct StateSlices(Vec<BucketSlice>);

impl StateSlices {
    /// The place of some of a parameter's elements, if it has this state.
    pub(crate) fn at(&self, piece: &Piece) -> Option<Region> {
        self.within(&piece.in_bucket)
    }

    /// From the first to the last of those elements of a range that have this state.
    pub(crate) fn within(&self, in_bucket: &Range<usize>) -> Option<Region> {
        let mut parts = self.0.iter().filter_map(|slice| {
            let shared = slice.range().start.max(in_bucket.start)..slice.range().end.min(in_bucket.end);
            (!shared.is_empty()).then(|| slice.at(&shared))
        });
        let first = parts.next()?;
        let end = parts.next_back().unwrap_or(first).bytes().end;
        Some(Region { len: (end - first.offset) / first.dtype.size(), ..first })
    }
}

/// All that decides a rank's buffers.
pub(super) struct BufferPlanner<'a> {
    pub spec: &'a ModelSpec,
    pub options: &'a Options,
    pub mesh: &'a Mesh,
    pub layout: &'a Layout,
    /// That of the rank with the largest boxes.
    pub largest: &'a Layout,
    pub optimizer: &'a OptimizerNeeds,
}

impl BufferPlanner<'_> {
    pub(super) fn take(&self, arena: &mut Arena, index: usize, placements: Placements) -> Buffers {
        let bucket = &self.layout.buckets[index];
        let [weights, grad, state] = [placements.weights, placements.grad, placements.state]
            .map(|placement| self.mesh.range(placement, bucket.kind, bucket.len));
        let mut take = |offload, kind, dtype, range| arena.take_slice(self.space(offload), kind, dtype, range);
        let weights = take(Offload::Weights, MemoryKind::ComputeWeights, bucket.dtype, &weights);
        if !bucket.trained {
            return Buffers { weights, main: weights, grad: None, states: Vec::new() };
        }
        let main = match bucket.dtype {
            DType::F32 => BucketSlice { region: weights.at(&state), first: state.start },
            _ => take(Offload::Optimizer, MemoryKind::MainWeights, DType::F32, &state),
        };
        let grad = Some(take(Offload::Grads, MemoryKind::MainGrad, DType::F32, &grad));
        let states = (0..self.optimizer.states.len()).map(|number| self.take_state(arena, index, number, &state));
        Buffers { weights, main, grad, states: states.collect() }
    }

    fn take_state(&self, arena: &mut Arena, bucket: usize, number: usize, kept: &Range<usize>) -> StateSlices {
        let state = &self.optimizer.states[number];
        let params = &self.layout.buckets[bucket].params;
        let mut take =
            |len| arena.take_in(self.space(Offload::Optimizer), MemoryKind::OptimizerState, state.dtype, len);
        if params.iter().all(|&param| state.is_of(param)) {
            return StateSlices(vec![BucketSlice { region: take(kept.len()), first: kept.start }]);
        }
        // Room for any rank's pieces, so that memory lies alike on all. Each piece starts at a whole block.
        let holders = params.iter().copied().filter(|&param| state.is_of(param) && !self.spec.params[param].frozen);
        let of_all: usize = holders.clone().map(|param| self.largest.params[param].range().len()).sum();
        let room = take(of_all.min(kept.len()) + BLOCK * holders.clone().count());
        let mut end = 0usize;
        let place = |piece: Piece| {
            let start = end.next_multiple_of(BLOCK);
            end = start + piece.in_bucket.len();
            BucketSlice { region: room.slice(start..end), first: piece.in_bucket.start }
        };
        StateSlices(holders.filter_map(|param| self.layout.piece(param, kept)).map(place).collect())
    }

    fn space(&self, kind: Offload) -> Space {
        if self.options.offloads(kind) { Space::Host } else { Space::Device }
    }
}

impl Buffers {
    /// The compute weights into which a change of these main weights must be rounded. There are none if both are the
    /// same memory, and FP8 weights wait for their scales, at the start of the next pass.
    pub(crate) fn rounded(&self, in_bucket: &Range<usize>) -> Option<Region> {
        let weights = self.weights.at(in_bucket);
        (weights != self.main.at(in_bucket) && weights.dtype != DType::F8E4M3).then_some(weights)
    }
}
