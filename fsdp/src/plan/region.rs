//! Places in a rank's memory.

use std::ops::Range;

use flatshard_kernels::DType;

/// Where the host's memory begins among a rank's addresses, far beyond any device's.
pub(crate) const HOST_START: usize = 1 << 60;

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

    pub(crate) fn is_on_host(self) -> bool {
        self.offset >= HOST_START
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
