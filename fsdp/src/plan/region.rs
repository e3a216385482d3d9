//! Places in a rank's memory.

use std::ops::Range;

use flatshard_kernels::DType;

/// Elements in the one range of addresses that holds all of a rank's buffers.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Region {
    /// In bytes.
    pub(crate) offset: usize,
    pub(crate) len: usize,
    pub(crate) dtype: DType,
}

impl Region {
    pub(crate) fn bytes(self) -> Range<usize> {
        self.offset..self.offset + self.len * self.dtype.size()
    }

    pub(crate) fn contains(self, other: Self) -> bool {
        self.offset <= other.offset && other.bytes().end <= self.bytes().end
    }

    pub(crate) fn slice(self, range: Range<usize>) -> Self {
        debug_assert!(range.start <= range.end && range.end <= self.len);
        Self { offset: self.offset + range.start * self.dtype.size(), len: range.len(), ..self }
    }
}

/// A region that holds a range of a bucket.
#[derive(Clone, Copy, Debug)]
pub(crate) struct BucketSlice {
    pub(crate) region: Region,
    pub(super) first: usize,
}

impl BucketSlice {
    pub(crate) fn whole(region: Region) -> Self {
        Self { region, first: 0 }
    }

    pub(crate) fn range(self) -> Range<usize> {
        self.first..self.first + self.region.len
    }

    /// The place of some of the bucket's elements.
    pub(crate) fn at(self, in_bucket: &Range<usize>) -> Region {
        self.region.slice(in_bucket.start - self.first..in_bucket.end - self.first)
    }
}

/// What a rank keeps of one bucket from step to step.
#[derive(Clone, Debug)]
pub(crate) struct Buffers {
    pub(crate) weights: BucketSlice,
    /// The most exact copy: the optimizer's, or for a frozen bucket the compute weights.
    pub(crate) main: BucketSlice,
    pub(crate) grad: Option<BucketSlice>,
    pub(crate) states: Vec<BucketSlice>,
}

impl Buffers {
    /// The compute weights into which a change of these main weights must be rounded. There are none if both are the
    /// same memory, and FP8 weights wait for their scales, at the start of the next pass.
    pub(crate) fn rounded(&self, in_bucket: &Range<usize>) -> Option<Region> {
        let weights = self.weights.at(in_bucket);
        (weights != self.main.at(in_bucket) && weights.dtype != DType::F8E4M3).then_some(weights)
    }
}
