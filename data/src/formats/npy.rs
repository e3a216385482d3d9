//! NumPy's `.npy` files.

use std::path::Path;

use flatshard_base::{Error, Result, ensure};

use super::tokens::{self, Integer, Tokens};
use crate::hashes::Stamp;

const MAGIC: &[u8] = b"\x93NUMPY";

pub(crate) fn has_header(path: &Path) -> Result<bool> {
    Ok(tokens::map(path)?.starts_with(MAGIC))
}

pub(crate) fn open(path: &Path, stamp: Stamp) -> Result<Tokens> {
    let (start, integer) = read_header(&tokens::map(path)?).map_err(|error| error.context(path.display()))?;
    Tokens::in_file(path, stamp, start as u64, integer)
}

/// Where the data starts, and its type.
fn read_header(file: &[u8]) -> Result<(usize, Integer)> {
    let malformed = || Error::invalid("this is not a NumPy array file; write it with numpy.save");
    let (first, length) = match *file.strip_prefix(MAGIC).ok_or_else(malformed)? {
        [1, _, a, b, ..] => (10, usize::from(u16::from_le_bytes([a, b]))),
        [2 | 3, _, a, b, c, d, ..] => (12, u32::from_le_bytes([a, b, c, d]) as usize),
        _ => return Err(malformed()),
    };
    let header = file.get(first..first + length).and_then(|bytes| str::from_utf8(bytes).ok()).ok_or_else(malformed)?;
    let header = header.replace('"', "'").replace(' ', "");
    let between = |open: &str, close: char| Some(header.split_once(open)?.1.split_once(close)?.0);

    let kind = between("'descr':'", '\'').unwrap_or("a record type");
    let integer = match *kind.as_bytes() {
        [order @ (b'<' | b'>' | b'|' | b'='), sign @ (b'i' | b'u'), size @ (b'1' | b'2' | b'4' | b'8')] => {
            Integer { bytes: usize::from(size - b'0'), signed: sign == b'i', big_endian: order == b'>' }
        }
        _ => {
            return Err(Error::invalid(format_args!(
                "tokens must be integers, not {kind}; save array.astype('int32')"
            )));
        }
    };
    let shape = between("'shape':(", ')').ok_or_else(malformed)?;
    let count: usize = shape.trim_end_matches(',').parse().map_err(|_| {
        Error::invalid(format_args!("tokens must have one dimension, not the shape ({shape}); save array.reshape(-1)"))
    })?;
    let found = file.len() - first - length;
    ensure!(
        count.checked_mul(integer.bytes) == Some(found),
        "the header promises {count} tokens, but {found} bytes follow it; the file is damaged or cut short"
    );
    Ok((first + length, integer))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded_cases(2000))]

        #[test]
        fn a_damaged_header_is_refused_or_fits_the_file(edits in prop::collection::vec((0..70_usize, any::<u8>()), 0..3), cut in 0..120_usize) {
            let header = b"{'descr': '<u2', 'fortran_order': False, 'shape': (4,), }\n";
            let mut file = [&b"\x93NUMPY\x01\0"[..], &[header.len() as u8, 0], header, &[7; 8]].concat();
            prop_assert_eq!(read_header(&file).unwrap(), (file.len() - 8, Integer::new(2, false)));
            for (at, byte) in edits {
                file[at] = byte;
            }
            file.truncate(cut);
            if let Ok((start, integer)) = read_header(&file) {
                prop_assert!(start <= file.len() && (file.len() - start) % integer.bytes == 0);
            }
        }
    }
}
