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
use self::connection::{Connections, LAST_WORDS, Outbox};
use self::hub::Hub;
use self::mailbox::Delivery;
pub(crate) use self::mailbox::{Mailbox, Sleeper, WaitGuard};
use self::message::{Blame, Offer, Turn, Up, Verdict, frame};
use crate::identity::Roster;

/// Longer timeouts act as this one, so that no deadline overflows.
pub(crate) const LONGEST_TIMEOUT: Duration = Duration::from_secs(10 * 365 * 86_400);

/// Makes a team's answer of its members' ranks and bytes, which come in the order of ranks.
pub(crate) type Combine<'a> = &'a mut dyn FnMut(Vec<(usize, Vec<u8>)>) -> Vec<u8>;

/// One rank's end of the control plane. Dropping it leaves the job.
pub(crate) struct Control {
    pub rank: usize,
    pub roster: Arc<Roster>,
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
    fn send(&self, message: Up) {
        match &self.link {
            Link::Local(hub) => hub.handle(self.rank, message),
            Link::Remote(outbox) => outbox.send(Arc::new(frame(&message))),
        }
    }

    /// Offers go to rank 0, and only its answer comes back, so the traffic grows no faster than the ranks.
    pub fn exchange(&self, offer: Offer, combine: Combine) -> Result<Vec<u8>> {
        self.mailbox.check()?;
        let turn = offer.turn.clone();
        let what: Arc<str> = offer.what.as_str().into();
        let _waiting = self.mailbox.waiting(&what, !turn.channel.is_empty());
        self.send(Up::Offer(offer));
        loop {
            let hub_is_gone = self.mailbox.hub_is_gone();
            match self.mailbox.wait_for_delivery(&turn, self.tick())? {
                Some(Delivery::Answer(bytes)) => return Ok(Arc::unwrap_or_clone(bytes)),
                Some(Delivery::Offers(offers)) => self.answer(&turn, offers, combine),
                None if hub_is_gone => return Err(self.missed(0, &what)),
                None => self.still_waiting(),
            }
        }
    }

    fn answer(&self, turn: &Turn, offers: Vec<Offer>, combine: Combine) {
        let Link::Local(hub) = &self.link else { return };
        let mut teams: BTreeMap<u128, Vec<_>> = BTreeMap::new();
        for (rank, offer) in offers.into_iter().enumerate() {
            teams.entry(offer.team).or_default().push((rank, offer.bytes));
        }
        for team in teams.into_values() {
            let ranks: Vec<usize> = team.iter().map(|(rank, _)| *rank).collect();
            hub.answer(turn, ranks, combine(team));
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

    /// Ends the job with this rank's own error. Returns the job's first cause, which may be another.
    pub fn abort(&self, cause: &Error) -> Error {
        self.mailbox.set_own_cause(cause);
        let message = match self.roster.size() {
            1 => cause.to_string(),
            _ => format!("{} failed{}: {cause}", self.roster.get(self.rank), self.mailbox.status().at_step()),
        };
        let is_bad_input =
            matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Mismatch | ErrorKind::DamagedCheckpoint);
        let is_refusal = is_bad_input && self.mailbox.status().step.is_none();
        let blame = if is_refusal { Blame::Refused(self.rank) } else { Blame::Failed(self.rank) };
        self.fail(Verdict { blame, message })
    }

    /// Ends the job because `rank` has left, and `what` needs it.
    pub fn missed(&self, rank: usize, what: &str) -> Error {
        self.fail(stall::left_early(&self.roster.get(rank), what, &self.mailbox.status()))
    }

    /// Ends the job because its ranks do not do the same thing.
    pub fn disagree(&self, message: String) -> Error {
        self.fail(Verdict { blame: Blame::Disagreement, message })
    }

    /// Proposes a first cause, and returns the one that the hub picked.
    pub fn fail(&self, verdict: Verdict) -> Error {
        if let Err(first) = self.mailbox.check() {
            return first;
        }
        self.send(Up::Fail(verdict.clone()));
        loop {
            match self.mailbox.sleep(LAST_WORDS) {
                Err(first) => return first,
                Ok(()) => self.mailbox.fail(verdict.clone(), true),
            }
        }
    }

    /// Tells the others that this rank joins nothing more. What it has already joined still completes.
    pub fn leave(&self) {
        if !self.left.swap(true, Ordering::Relaxed) {
            self.send(Up::Leave(self.mailbox.issued()));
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
