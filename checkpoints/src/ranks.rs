//! How the ranks that share a checkpoint talk.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};

/// One rank's connection to all ranks.
pub trait Ranks {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// Sends `bytes` to all ranks, and returns what each sent, in rank order. `what` is for error messages.
    fn exchange(&self, what: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>>;
}

/// A rank without others.
#[derive(Clone, Copy, Debug)]
pub struct Alone;

impl Ranks for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn exchange(&self, _: &str, bytes: &[u8]) -> Result<Vec<Vec<u8>>> {
        Ok(vec![bytes.to_vec()])
    }
}

/// Gives every rank all ranks' values, or else the same error: that of the first rank that has one.
pub fn settle<T: Serialize + DeserializeOwned>(ranks: &dyn Ranks, what: &str, mine: Result<T>) -> Result<Vec<T>> {
    let garbled = |cause| Error::new(ErrorKind::Peer, format_args!("ranks disagree about {what}: {cause}"));
    let all = ranks.exchange(what, &serde_json::to_vec(&mine).map_err(garbled)?)?;
    let each = all.iter().enumerate().map(|(rank, bytes)| {
        serde_json::from_slice::<Result<T>>(bytes).map_err(garbled)?.map_err(|error| match rank {
            0 => error,
            _ => Error::new(error.kind(), format_args!("rank {rank}: {error}")),
        })
    });
    each.collect()
}

/// Gives each rank its own value if all have one, or else all the same error.
pub fn together<T>(ranks: &dyn Ranks, what: &str, mine: Result<T>) -> Result<T> {
    settle(ranks, what, mine.as_ref().map(drop).map_err(Clone::clone)).and(mine)
}

/// Runs `act` on rank 0, and gives every rank its result.
pub fn on_first<T: Serialize + DeserializeOwned>(
    ranks: &dyn Ranks,
    what: &str,
    act: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // In a list, because JSON cannot tell `Some(())` from `None`.
    let mine = if ranks.rank() == 0 { act().map(|value| vec![value]) } else { Ok(Vec::new()) };
    let first = settle(ranks, what, mine)?.into_iter().flatten().next();
    first.ok_or_else(|| Error::new(ErrorKind::Peer, format_args!("rank 0 took no part in {what}")))
}
