//! Token files that do not say the type of their tokens, and those of llm.c, which do.

use std::path::Path;

use flatshard_base::{Error, Result, ensure};

use super::tokens::{self, Integer, Tokens};
use crate::hashes::Stamp;
use crate::settings::TokenType;

/// llm.c's header is 256 numbers of 32 bits: one of these, a version, and the count of tokens.
const LLMC_HEADER_BYTES: usize = 1024;
const LLMC_TYPES: [(u32, Integer); 2] = [(20_240_520, Integer::new(2, false)), (20_240_801, Integer::new(4, false))];

pub(crate) fn open(path: &Path, stamp: Stamp, given: Option<TokenType>) -> Result<Tokens> {
    let (start, integer) = layout(&tokens::map(path)?, given).map_err(|error| error.context(path.display()))?;
    Tokens::in_file(path, stamp, start as u64, integer)
}

/// Where the tokens start, and their type.
fn layout(file: &[u8], given: Option<TokenType>) -> Result<(usize, Integer)> {
    let number = |index: usize| Some(u32::from_le_bytes(*file.get(4 * index..)?.first_chunk()?));
    if let Some(&(_, integer)) = LLMC_TYPES.iter().find(|&&(magic, _)| number(0) == Some(magic)) {
        let count = number(2).unwrap_or_default() as usize;
        ensure!(
            file.len() == LLMC_HEADER_BYTES + count * integer.bytes,
            "its header promises {count} tokens, but it has {} bytes; it is damaged or cut short",
            file.len()
        );
        return Ok((LLMC_HEADER_BYTES, integer));
    }
    let integer = match given {
        Some(TokenType::Uint16) => Integer::new(2, false),
        Some(TokenType::Uint32) => Integer::new(4, false),
        Some(TokenType::Int32) => Integer::new(4, true),
        None => {
            return Err(Error::invalid(
                "no header or .idx file says the type of its tokens; name it with --token-dtype uint16, uint32 or int32",
            ));
        }
    };
    ensure!(file.len().is_multiple_of(integer.bytes), "{} bytes are no whole tokens of that --token-dtype", file.len());
    // Small ids of 32 bits would pass for twice as many valid ones of 16.
    let pairs = file.as_chunks::<4>().0;
    let is_wider =
        integer.bytes == 2 && pairs.len() >= 64 && pairs.iter().take(4096).all(|pair| pair[2] < 4 && pair[3] == 0);
    ensure!(!is_wider, "every second token is below 4, so they have 32 bits; give --token-dtype uint32");
    Ok((0, integer))
}
