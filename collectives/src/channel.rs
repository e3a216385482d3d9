//! Exchanges from background threads, and the guard that excuses a slow rank.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_kernels::{Error, Result};

use crate::control::message::{Contribution, ExchangeId, MAX_EXCHANGE};
use crate::control::{Combine, Control, Mailbox};

/// A sequence of host exchanges with an order of its own, for a background thread. Clones share the sequence.
#[derive(Clone)]
pub struct Channel {
    control: Arc<Control>,
    /// Empty for the world's own sequence.
    name: Arc<str>,
    turns: Arc<AtomicU64>,
}

impl Channel {
    pub(crate) fn new(control: &Arc<Control>, name: &str) -> Self {
        Self { control: control.clone(), name: name.into(), turns: Arc::default() }
    }

    /// This rank's number.
    pub fn rank(&self) -> usize {
        self.control.rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.control.rank_table.size()
    }

    /// Gives every rank what `combine`, on rank 0, makes of all ranks' bytes.
    pub fn reduce(
        &self,
        what: &str,
        bytes: Vec<u8>,
        combine: &mut dyn FnMut(Vec<Vec<u8>>) -> Vec<u8>,
    ) -> Result<Vec<u8>> {
        self.exchange(what, 0, bytes, &mut |all| combine(all.into_iter().map(|(_, bytes)| bytes).collect()))
    }

    pub(crate) fn exchange(&self, what: &str, team: u128, bytes: Vec<u8>, combine: Combine) -> Result<Vec<u8>> {
        let what = format!("the exchange of {what}");
        if bytes.len() > MAX_EXCHANGE {
            let limit = format!("{what} has {} bytes, and the limit is {MAX_EXCHANGE}", bytes.len());
            return Err(self.control.abort(&Error::invalid(limit)));
        }
        let exchange_id =
            ExchangeId { channel: self.name.to_string(), number: self.turns.fetch_add(1, Ordering::Relaxed) };
        let issued = if self.name.is_empty() { self.control.mailbox.issued() } else { Vec::new() };
        self.control.exchange(Contribution { exchange_id, what, team, issued, bytes }, combine)
    }

    /// As [`World::busy`](crate::World::busy).
    pub fn busy(&self, doing: &str) -> Busy {
        tracing::trace!("rank {} is {doing}; no wait times out meanwhile", self.rank());
        self.control.mailbox.change_busy(1);
        Busy(self.control.mailbox.clone())
    }

    /// As [`World::abort`](crate::World::abort).
    pub fn abort(&self, cause: &Error) {
        self.control.abort(cause);
    }
}

/// Until this is dropped, no rank's wait times out. A rank that dies or stops is still noticed.
#[must_use = "the rank is busy only until this is dropped"]
pub struct Busy(Arc<Mailbox>);

impl std::fmt::Debug for Busy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Busy")
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.change_busy(-1);
    }
}
