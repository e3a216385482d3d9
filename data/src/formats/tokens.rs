//! An array of token ids on the disk.

use std::borrow::Cow;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};

use flatshard_base::{IoContext, Result, ensure};
use memmap2::Mmap;

use crate::hashes::Stamp;

/// Well under the usual limit of 1,024 open files. Further token files are opened for each read.
const MAX_OPEN_FILES: usize = 256;
static OPEN_FILES: AtomicUsize = AtomicUsize::new(0);

/// How an id is stored.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Integer {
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

pub(crate) fn map(path: &Path) -> Result<Mmap> {
    let file = File::open(path).to("open", path)?;
    // SAFETY: the map is only read, and every value from it is checked. The cache never changes a file that it has
    // published, and a user's file is mapped only while the data is opened.
    unsafe { Mmap::map(&file) }.to("map", path)
}

#[derive(Debug)]
enum Storage {
    Cached(Mmap),
    /// A user's file is read, not mapped, so that one which is cut short is an error and no crash.
    Users {
        stamp: Stamp,
        start: u64,
        kept_open: Option<File>,
    },
}

impl Drop for Storage {
    fn drop(&mut self) {
        if matches!(self, Self::Users { kept_open: Some(_), .. }) {
            OPEN_FILES.fetch_sub(1, Ordering::Relaxed);
        }
    }
}

#[derive(Debug)]
pub(crate) struct Tokens {
    /// What messages call it.
    pub name: PathBuf,
    storage: Storage,
    integer: Integer,
}

impl Tokens {
    /// The ids in a file of the cache.
    pub fn cached(name: &Path, map: Mmap, integer: Integer) -> Self {
        Self { name: name.to_owned(), storage: Storage::Cached(map), integer }
    }

    /// The ids in a user's file, from byte `start` to its end. Reads fail once the file no longer has `stamp`.
    pub fn in_file(path: &Path, stamp: Stamp, start: u64, integer: Integer) -> Result<Self> {
        let file = File::open(path).to("open", path)?;
        stamp.check(path, &file.metadata().to("read", path)?)?;
        let one_more = |open| (open < MAX_OPEN_FILES).then_some(open + 1);
        let kept_open = OPEN_FILES.fetch_update(Ordering::Relaxed, Ordering::Relaxed, one_more).is_ok().then_some(file);
        Ok(Self { name: path.to_owned(), storage: Storage::Users { stamp, start, kept_open }, integer })
    }

    pub fn len(&self) -> u64 {
        self.byte_len() / self.integer.bytes as u64
    }

    pub fn byte_len(&self) -> u64 {
        match &self.storage {
            Storage::Cached(map) => map.len() as u64,
            Storage::Users { stamp, start, .. } => stamp.bytes - start,
        }
    }

    pub fn bytes(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let (stamp, start, kept_open) = match &self.storage {
            Storage::Cached(map) => return Ok(Cow::Borrowed(&map[range.start as usize..range.end as usize])),
            Storage::Users { stamp, start, kept_open } => (stamp, start, kept_open),
        };
        let file = match kept_open {
            Some(file) => file,
            None => &File::open(&self.name).to("open", &self.name)?,
        };
        let mut bytes = vec![0; (range.end - range.start) as usize];
        let read = file.read_exact_at(&mut bytes, start + range.start);
        // Afterwards, so that no byte of a later write gets through; and first, as it explains a failed read.
        stamp.check(&self.name, &file.metadata().to("read", &self.name)?)?;
        read.to("read", &self.name)?;
        Ok(Cow::Owned(bytes))
    }

    /// The bytes of a range of tokens.
    pub fn stored_bytes(&self, range: Range<u64>) -> Result<Cow<'_, [u8]>> {
        let size = self.integer.bytes as u64;
        self.bytes(range.start * size..range.end * size)
    }

    pub fn stored(&self, range: Range<u64>) -> Result<Vec<i64>> {
        let bytes = self.stored_bytes(range)?;
        Ok(bytes.chunks_exact(self.integer.bytes).map(|stored| self.integer.read(stored)).collect())
    }

    /// `id`, which lies at `index`, if the model has such a token.
    pub fn checked(&self, id: i64, index: u64, vocab_size: usize) -> Result<u32> {
        ensure!(
            (0..vocab_size as i64).contains(&id),
            "{}: token {id} at index {index} is outside the model's vocabulary of {vocab_size}; \
             tokenise the data with this model's tokenizer",
            self.name.display()
        );
        Ok(id as u32)
    }

    pub fn read(&self, range: Range<u64>, vocab_size: usize) -> Result<Vec<u32>> {
        let stored = self.stored(range.clone())?;
        stored.into_iter().zip(range).map(|(id, index)| self.checked(id, index, vocab_size)).collect()
    }
}
