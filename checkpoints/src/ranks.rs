//! How the ranks that share a checkpoint talk.

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::error::{Error, ErrorKind, Result};

/// One rank's connection to all ranks.
pub trait Ranks {
    /// This rank's number, from 0.
    fn rank(&self) -> usize;

    /// Gives every rank what `combine`, on rank 0, makes of all ranks' bytes. `what` is for error messages.
    fn reduce(&self, what: &str, bytes: Vec<u8>, combine: Combine<'_>) -> Result<Vec<u8>>;
}

/// Gets each rank's bytes, in rank order.
pub type Combine<'a> = &'a mut dyn FnMut(Vec<Vec<u8>>) -> Vec<u8>;

/// A rank without others.
#[derive(Clone, Copy, Debug)]
pub struct Alone;

impl Ranks for Alone {
    fn rank(&self) -> usize {
        0
    }

    fn reduce(&self, _: &str, bytes: Vec<u8>, combine: Combine<'_>) -> Result<Vec<u8>> {
        Ok(combine(vec![bytes]))
    }
}

/// Gives every rank what `combine`, on rank 0, makes of all ranks' values. If a rank has an error instead, all get that
/// of the first.
pub fn reduce_results<T: Serialize + DeserializeOwned, R: Serialize + DeserializeOwned>(
    ranks: &dyn Ranks,
    what: &str,
    mine: Result<T>,
    mut combine: impl FnMut(Vec<T>) -> R,
) -> Result<R> {
    let garbled = |cause| Error::new(ErrorKind::Peer, format_args!("ranks disagree about {what}: {cause}"));
    let read = |(rank, bytes): (usize, &Vec<u8>)| {
        serde_json::from_slice::<Result<T>>(bytes).map_err(garbled)?.map_err(|error| match rank {
            0 => error,
            _ => error.context(format_args!("rank {rank}")),
        })
    };
    let answer = ranks.reduce(what, serde_json::to_vec(&mine).map_err(garbled)?, &mut |all| {
        let values: Result<Vec<T>> = all.iter().enumerate().map(read).collect();
        serde_json::to_vec(&values.map(&mut combine)).unwrap_or_default()
    })?;
    serde_json::from_slice(&answer).map_err(garbled)?
}

/// Gives each rank its own value if all have one, or else all the same error.
pub fn all_or_error<T>(ranks: &dyn Ranks, what: &str, mine: Result<T>) -> Result<T> {
    reduce_results(ranks, what, mine.as_ref().map(drop).map_err(Clone::clone), drop).and(mine)
}

/// Runs `act` on rank 0, and gives every rank its result.
pub fn on_rank_zero<T: Serialize + DeserializeOwned>(
    ranks: &dyn Ranks,
    what: &str,
    act: impl FnOnce() -> Result<T>,
) -> Result<T> {
    // In a list, because JSON cannot tell `Some(())` from `None`.
    let mine = if ranks.rank() == 0 { act().map(|value| vec![value]) } else { Ok(Vec::new()) };
    let mut first: Vec<T> = reduce_results(ranks, what, mine, |mut all| all.swap_remove(0))?;
    first.pop().ok_or_else(|| Error::new(ErrorKind::Peer, format_args!("rank 0 took no part in {what}")))
}
