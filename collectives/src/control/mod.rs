//! The control plane: exchanges, heartbeats and failures, all through one hub. No tensor travels here.

mod connection;
mod hub;
mod mailbox;
pub(crate) mod message;
mod order;
mod stall;
mod wiring;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flatshard_kernels::{Error, ErrorKind, Result};

pub(crate) use self::connection::spawn;
use self::connection::{CLOSE_TIMEOUT, Connections, Outbox};
use self::hub::Hub;
use self::mailbox::Delivery;
pub(crate) use self::mailbox::{Mailbox, WaitGuard, Waiter};
use self::message::{CauseKind, Contribution, ExchangeId, RootCause, ToHub, frame};
use crate::identity::RankTable;

/// Longer timeouts act as this one, so that no deadline overflows.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Makes a team's answer of its members' ranks and bytes, which come in the order of ranks.
pub(crate) type Combine<'a> = &'a mut dyn FnMut(Vec<(usize, Vec<u8>)>) -> Vec<u8>;

/// One rank's end of the control plane. Dropping it leaves the job.
pub(crate) struct Control {
    pub rank: usize,
    pub rank_table: Arc<RankTable>,
    pub timeout: Duration,
    pub mailbox: Arc<Mailbox>,
    link: Link,
    connections: Option<Connections>,
    left: AtomicBool,
}

enum Link {
    Local(Arc<Hub>),
    Remote(Outbox),
}

impl Control {
    fn send(&self, message: ToHub) {
        match &self.link {
            Link::Local(hub) => hub.handle(self.rank, message),
            Link::Remote(outbox) => outbox.send(Arc::new(frame(&message))),
        }
    }

    /// Contributions go to rank 0, and only its answer comes back, so the traffic grows no faster than the ranks.
    pub fn exchange(&self, contribution: Contribution, combine: Combine) -> Result<Vec<u8>> {
        self.mailbox.check()?;
        let exchange_id = contribution.exchange_id.clone();
        let what: Arc<str> = contribution.what.as_str().into();
        let _waiting = self.mailbox.waiting(&what, !exchange_id.channel.is_empty());
        self.send(ToHub::Contribution(contribution));
        loop {
            let hub_is_gone = self.mailbox.hub_is_gone();
            match self.mailbox.wait_for_delivery(&exchange_id, self.tick())? {
                Some(Delivery::Answer(bytes)) => return Ok(Arc::unwrap_or_clone(bytes)),
                Some(Delivery::Contributions(contributions)) => self.answer(&exchange_id, contributions, combine),
                None if hub_is_gone => return Err(self.missed(0, &what)),
                None => self.still_waiting(),
            }
        }
    }

    fn answer(&self, exchange_id: &ExchangeId, contributions: Vec<Contribution>, combine: Combine) {
        let Link::Local(hub) = &self.link else { return };
        let mut teams: BTreeMap<u128, Vec<_>> = BTreeMap::new();
        for (rank, contribution) in contributions.into_iter().enumerate() {
            teams.entry(contribution.team).or_default().push((rank, contribution.bytes));
        }
        for team in teams.into_values() {
            let ranks: Vec<usize> = team.iter().map(|(rank, _)| *rank).collect();
            hub.answer(exchange_id, ranks, combine(team));
        }
    }

    /// How long a wait may sleep between calls of [`Self::still_waiting`].
    pub fn tick(&self) -> Duration {
        stall::tick(self.timeout)
    }

    /// Thread ranks have no thread that watches for stalls: those that wait take turns at it.
    pub fn still_waiting(&self) {
        if self.connections.is_none()
            && let Link::Local(hub) = &self.link
        {
            hub.watch();
        }
    }

    /// Ends the job with this rank's own error. Returns the job's root cause, which may be another.
    pub fn abort(&self, cause: &Error) -> Error {
        self.mailbox.set_own_cause(cause);
        let message = match self.rank_table.size() {
            1 => cause.to_string(),
            _ => format!("{} failed{}: {cause}", self.rank_table.get(self.rank), self.mailbox.status().at_step()),
        };
        let is_bad_input =
            matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Mismatch | ErrorKind::DamagedCheckpoint);
        let is_refusal = is_bad_input && self.mailbox.status().step.is_none();
        let cause_kind = if is_refusal { CauseKind::Refused(self.rank) } else { CauseKind::Failed(self.rank) };
        self.fail(RootCause { kind: cause_kind, message })
    }

    /// Ends the job because `rank` has left, and `what` needs it.
    pub fn missed(&self, rank: usize, what: &str) -> Error {
        self.fail(stall::left_early(&self.rank_table.get(rank), what, &self.mailbox.status()))
    }

    /// Ends the job because its ranks do not do the same thing.
    pub fn disagree(&self, message: String) -> Error {
        self.fail(RootCause { kind: CauseKind::Disagreement, message })
    }

    /// Proposes a root cause, and returns the one that the hub picked.
    pub fn fail(&self, root_cause: RootCause) -> Error {
        if let Err(first) = self.mailbox.check() {
            return first;
        }
        self.send(ToHub::Fail(root_cause.clone()));
        loop {
            match self.mailbox.sleep(CLOSE_TIMEOUT) {
                Err(first) => return first,
                Ok(()) => self.mailbox.fail(root_cause.clone(), true),
            }
        }
    }

    /// Tells the others that this rank joins nothing more. What it has already joined still completes.
    pub fn leave(&self) {
        if !self.left.swap(true, Ordering::Relaxed) {
            self.send(ToHub::Leave(self.mailbox.issued()));
        }
    }
}

impl Drop for Control {
    fn drop(&mut self) {
        self.leave();
        // Rank 0 hears everything first, and must not close the connections before the others are told too.
        if let Link::Local(hub) = &self.link {
            hub.finish_broadcast();
        }
    }
}
