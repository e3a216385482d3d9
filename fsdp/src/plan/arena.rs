//! The growth of a rank's memory, counted by what it is for.

use std::ops::Range;

use flatshard_kernels::DType;

use super::region::{BucketSlice, HOST_START, Region};

/// Of every buffer, in bytes: what tensor cores and the widest loads want.
pub(super) const ALIGNMENT: usize = 256;

/// What a rank's memory is used for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum MemoryKind {
    /// The weights that the model computes with, or this rank's shard of them.
    ComputeWeights,
    /// The optimizer's fp32 copy of them. In fp32 there is none.
    MainWeights,
    /// The fp32 gradient.
    MainGrad,
    /// Such as AdamW's moments.
    OptimizerState,
    /// Gathered weights, gradients on their way to be reduced, and what passes to and from the host.
    Buckets,
    /// What the model declared.
    Activations,
    /// The step's totals, an optimizer's whole matrices, and the temporary gradient when fusion is off.
    Scratch,
    /// What the gathered weights and the key-value cache of generation need beyond the memory of the activations.
    Generation,
}

impl MemoryKind {
    /// Every kind.
    pub const ALL: &[Self] = &[
        Self::ComputeWeights,
        Self::MainWeights,
        Self::MainGrad,
        Self::OptimizerState,
        Self::Buckets,
        Self::Activations,
        Self::Scratch,
        Self::Generation,
    ];

    /// Its name in lower case, with underscores.
    pub fn name(self) -> &'static str {
        match self {
            Self::ComputeWeights => "compute_weights",
            Self::MainWeights => "main_weights",
            Self::MainGrad => "main_grad",
            Self::OptimizerState => "optimizer_state",
            Self::Buckets => "buckets",
            Self::Activations => "activations",
            Self::Scratch => "scratch",
            Self::Generation => "generation",
        }
    }
}

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Space {
    Device,
    Host,
}

/// Hands out regions one after the other.
#[derive(Clone, Debug, Default)]
pub(super) struct Arena {
    /// By space.
    ends: [usize; 2],
    by_kind: [[usize; MemoryKind::ALL.len()]; 2],
}

impl Arena {
    pub(super) fn end(&self, space: Space) -> usize {
        self.ends[space as usize]
    }

    pub(super) fn bytes(&self, space: Space, kind: MemoryKind) -> usize {
        self.by_kind[space as usize][kind as usize]
    }

    /// On the device.
    pub(super) fn take(&mut self, kind: MemoryKind, dtype: DType, len: usize) -> Region {
        self.take_in(Space::Device, kind, dtype, len)
    }

    pub(super) fn take_in(&mut self, space: Space, kind: MemoryKind, dtype: DType, len: usize) -> Region {
        let offset = self.end(space) + if space == Space::Host { HOST_START } else { 0 };
        let bytes = (len * dtype.size()).next_multiple_of(ALIGNMENT);
        self.ends[space as usize] += bytes;
        self.by_kind[space as usize][kind as usize] += bytes;
        Region { offset, len, dtype }
    }

    pub(super) fn take_slice(
        &mut self,
        space: Space,
        kind: MemoryKind,
        dtype: DType,
        range: &Range<usize>,
    ) -> BucketSlice {
        BucketSlice { region: self.take_in(space, kind, dtype, range.len()), first: range.start }
    }
}
