//! A rank's connection, as the commit protocol uses it.

use std::cell::Cell;

use flatshard_checkpoints::{self as format, Combine, Ranks};
use flatshard_collectives::{Busy, Channel};
use flatshard_kernels::{Error, ErrorKind, Result};

/// Between two exchanges the rank counts as busy, so that no other takes its slow disk for a stall.
pub struct Peers {
    channel: Channel,
    busy: Cell<Option<Busy>>,
}

const DOING: &str = "reading or writing a checkpoint";

impl Peers {
    /// Only one thread at a time may use the channel.
    pub fn new(channel: &Channel) -> Self {
        Self { channel: channel.clone(), busy: Cell::new(Some(channel.busy(DOING))) }
    }

    /// Gives each rank its own value if all have one, or else all the same error.
    pub fn all_or_error<T>(&self, what: &str, mine: Result<T>) -> Result<T> {
        format::all_or_error(self, what, mine)
    }
}

impl Ranks for Peers {
    fn rank(&self) -> usize {
        self.channel.rank()
    }

    fn reduce(&self, what: &str, bytes: Vec<u8>, combine: Combine<'_>) -> Result<Vec<u8>> {
        self.busy.set(None);
        let answer = self.channel.reduce(what, bytes, combine).map_err(|error| Error::new(ErrorKind::Peer, error))?;
        self.busy.set(Some(self.channel.busy(DOING)));
        Ok(answer)
    }
}
