//! A memory-mapped array of token ids.

use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use flatshard_kernels::{Result, ensure};
use memmap2::Mmap;

use crate::files::IoContext;

/// How an id is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Integer {
    /// 1, 2, 4 or 8.
    pub bytes: usize,
    pub signed: bool,
    pub big_endian: bool,
}

impl Integer {
    pub const fn new(bytes: usize, signed: bool) -> Self {
        Self { bytes, signed, big_endian: false }
    }

    fn read(self, stored: &[u8]) -> i64 {
        let append = |value: u64, &byte: &u8| value << 8 | u64::from(byte);
        let value = if self.big_endian { stored.iter().fold(0, append) } else { stored.iter().rfold(0, append) };
        let unused = 64 - 8 * self.bytes;
        if self.signed { (value << unused) as i64 >> unused } else { value as i64 }
    }
}

pub(super) fn map(file: &File, path: &Path) -> Result<Mmap> {
    // SAFETY: the map is only read, and every value from it is checked. The cache never changes a file that it has
    // published; a user's token file must not change during a run, as the manual says.
    unsafe { Mmap::map(file) }.to("map", path)
}

pub(super) fn open(path: &Path) -> Result<Mmap> {
    map(&File::open(path).to("open", path)?, path)
}

#[derive(Debug)]
pub(super) struct Tokens {
    /// What messages call it.
    pub name: PathBuf,
    map: Mmap,
    start: usize,
    integer: Integer,
}

impl Tokens {
    /// The ids in `map` from byte `start` to its end.
    pub fn new(name: &Path, map: Mmap, start: usize, integer: Integer) -> Self {
        Self { name: name.to_owned(), map, start, integer }
    }

    pub fn len(&self) -> usize {
        (self.map.len() - self.start) / self.integer.bytes
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map[self.start..]
    }

    pub fn stored(&self, range: Range<usize>) -> impl Iterator<Item = i64> {
        let size = self.integer.bytes;
        self.bytes()[range.start * size..range.end * size].chunks_exact(size).map(|stored| self.integer.read(stored))
    }

    /// `id`, which lies at `index`, if the model has such a token.
    pub fn checked(&self, id: i64, index: usize, vocab_size: usize) -> Result<u32> {
        ensure!(
            (0..vocab_size as i64).contains(&id),
            "{}: token {id} at index {index} is outside the model's vocabulary of {vocab_size}; \
             tokenise the data with this model's tokenizer",
            self.name.display()
        );
        Ok(id as u32)
    }

    pub fn read(&self, range: Range<usize>, vocab_size: usize) -> impl Iterator<Item = Result<u32>> {
        self.stored(range.clone()).zip(range).map(move |(id, index)| self.checked(id, index, vocab_size))
    }
}
