//! Megatron's indexed datasets: tokens in a `.bin` file, described by an `.idx` file.

use std::ops::Range;
use std::path::Path;

use flatshard_base::{Error, IoContext, Result, ensure};
use memmap2::Mmap;
use xxhash_rust::xxh3::xxh3_64;

use super::tokens::{self, Integer, Tokens};
use crate::hashes::{Stamp, digest};
use crate::{files, memo};

/// The magic string, and version 1.
const START: &[u8] = b"MMIDIDX\0\0\x01\0\0\0\0\0\0\0";

/// `stamp` is that of the `.bin` file.
pub(crate) fn open(index: &Path, stamp: Stamp) -> Result<Tokens> {
    let integer = read_index(&tokens::map(index)?, stamp.bytes).map_err(|error| error.context(index.display()))?;
    Tokens::in_file(&index.with_extension("bin"), stamp, 0, integer)
}

/// Where a token file's documents lie, which Megatron calls sequences.
pub(crate) struct Documents {
    index: Mmap,
    count: u64,
    token_bytes: u64,
    /// Tells their lengths from any others.
    id: u64,
}

impl Documents {
    /// Where the lengths start: after the type and the two counts.
    const HEADER: usize = START.len() + 17;

    /// Reads the whole index only if the `cache` does not know it yet, since it may have billions of documents.
    pub fn open(name: &Path, cache: &Path) -> Result<Self> {
        let data = name.with_extension("bin");
        let data_bytes = std::fs::metadata(&data).to("open", &data)?.len();
        let stamp = Stamp::of(name)?;
        let is_settled = stamp.time_to_settle().is_zero();
        let index = tokens::map(name)?;
        let integer = read_index(&index, data_bytes).map_err(|error| error.context(name.display()))?;
        let count = bytemuck::pod_read_unaligned(&index[START.len() + 1..][..8]);
        let mut documents = Self { index, count, token_bytes: integer.bytes as u64, id: 0 };

        let memo = cache.join(format!("index-{}", digest(&(files::absolute(name), stamp))));
        if let Some(id) = memo::read(&memo) {
            return Ok(Self { id, ..documents });
        }
        documents.check_offsets().map_err(|error| error.context(name.display()))?;
        documents.id = xxh3_64(&documents.index[Self::HEADER..][..4 * count as usize]);
        if is_settled {
            memo::write(&memo, &documents.id);
        }
        Ok(documents)
    }

    fn check_offsets(&self) -> Result<()> {
        let mut end = 0;
        for number in 0..self.count {
            let (offset, length) = self.offset_and_length(number);
            ensure!(offset == end, "document {number} does not follow the one before it");
            end = offset.saturating_add(length * self.token_bytes);
        }
        Ok(())
    }

    pub fn count(&self) -> u64 {
        self.count
    }

    pub fn id(&self) -> u64 {
        self.id
    }

    fn offset_and_length(&self, number: u64) -> (u64, u64) {
        let (lengths, offsets) = self.index[Self::HEADER..].split_at(4 * self.count as usize);
        let length: u32 = bytemuck::pod_read_unaligned(&lengths[4 * number as usize..][..4]);
        (bytemuck::pod_read_unaligned(&offsets[8 * number as usize..][..8]), length.into())
    }

    /// Those of some neighbouring documents.
    pub fn tokens(&self, documents: Range<u64>) -> Range<u64> {
        let end_of_first = |count: u64| {
            let last = count.checked_sub(1).map(|last| self.offset_and_length(last));
            last.map_or(0, |(offset, length)| offset / self.token_bytes + length)
        };
        end_of_first(documents.start)..end_of_first(documents.end)
    }
}

/// The type of the tokens, after checking that the sequences end where the `.bin` file does.
fn read_index(index: &[u8], data_bytes: u64) -> Result<Integer> {
    let malformed = || Error::invalid("this is not a whole Megatron index of version 1");
    let (&code, rest) = index.strip_prefix(START).and_then(<[u8]>::split_first).ok_or_else(malformed)?;
    let integer = match code {
        1 => Integer::new(1, false),
        2 => Integer::new(1, true),
        3 => Integer::new(2, true),
        4 => Integer::new(4, true),
        5 => Integer::new(8, true),
        8 => Integer::new(2, false),
        _ => return Err(Error::invalid(format_args!("tokens must be integers, and type code {code} is none"))),
    };
    // Two counts, of sequences and documents; then each sequence's length; then each sequence's offset.
    let end = || -> Option<u64> {
        let sequences = usize::try_from(u64::from_le_bytes(*rest.first_chunk()?)).ok()?;
        let (lengths, offsets) = rest.get(16..)?.split_at_checked(sequences.checked_mul(4)?)?;
        let Some(&length) = lengths.last_chunk() else { return Some(0) };
        let offset = u64::from_le_bytes(*offsets.get(..8 * sequences)?.last_chunk()?);
        offset.checked_add(u64::from(u32::from_le_bytes(length)) * integer.bytes as u64)
    };
    let end = end().ok_or_else(malformed)?;
    ensure!(
        end == data_bytes,
        "it describes {end} bytes, but its .bin file has {data_bytes}; one of them is cut short or from other data"
    );
    Ok(integer)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn an_index_is_read_whole_only_once_until_it_is_written() {
        let folder = tempfile::tempdir().unwrap();
        let name = folder.path().join("a.idx");
        let cache = folder.path().join("cache");
        let write = |lengths: [u32; 2], offsets: [u64; 2]| {
            let counts = [2_u64, 3].map(u64::to_le_bytes).concat();
            let lengths = lengths.map(u32::to_le_bytes).concat();
            let offsets = offsets.map(u64::to_le_bytes).concat();
            std::fs::write(&name, [START, &[8], &counts, &lengths, &offsets].concat()).unwrap();
            std::thread::sleep(Stamp::of(&name).unwrap().time_to_settle());
        };
        let id = || Documents::open(&name, &cache).map(|documents| documents.id());
        std::fs::write(name.with_extension("bin"), [0; 10]).unwrap();

        write([2, 3], [0, 4]);
        assert_eq!(id().unwrap(), xxh3_64(&[2, 0, 0, 0, 3, 0, 0, 0]));
        let kept = std::fs::read_dir(&cache).unwrap().next().unwrap().unwrap().path();
        memo::write(&kept, &7);
        assert_eq!(id().unwrap(), 7);

        write([1, 3], [0, 4]);
        assert!(id().unwrap_err().to_string().ends_with("a.idx: document 1 does not follow the one before it"));
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn a_damaged_index_never_fits_two_sizes(edits in prop::collection::vec((0..62_usize, any::<u8>()), 0..3), cut in 0..100_usize) {
            let mut index = [START, &[8], &1_u64.to_le_bytes(), &2_u64.to_le_bytes(), &[5, 0, 0, 0], &[0; 24]].concat();
            prop_assert_eq!(read_index(&index, 10).unwrap(), Integer::new(2, false));
            for (at, byte) in edits {
                index[at] = byte;
            }
            index.truncate(cut);
            prop_assert!(read_index(&index, 10).is_err() || read_index(&index, 12).is_err());
        }
    }
}
