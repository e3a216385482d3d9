//! The control plane: exchanges, heartbeats and failures, all through one hub. No tensor travels here.

mod connection;
mod hub;
mod mailbox;
pub(crate) mod message;
mod stall;
mod wiring;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use flatshard_kernels::{Error, ErrorKind, Result};

use self::connection::Outbox;
pub(crate) use self::connection::spawn;
use self::hub::Hub;
pub(crate) use self::mailbox::{Mailbox, Sleeper, WaitGuard};
use self::message::{Blame, Turn, Up, Verdict, frame};
use crate::identity::Identity;

/// How long a failing or leaving rank waits for the hub to answer.
const LAST_WORDS: Duration = Duration::from_secs(1);

/// One rank's end of the control plane. Dropping it leaves the job.
pub(crate) struct Control {
    pub rank: usize,
    pub ranks: Arc<[Identity]>,
    pub timeout: Duration,
    pub mailbox: Arc<Mailbox>,
    link: Link,
    connections: Option<wiring::Connections>,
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

    pub fn exchange(&self, turn: Turn, what: &str, bytes: &[u8], background: bool) -> Result<Vec<Vec<u8>>> {
        self.mailbox.check()?;
        let what: Arc<str> = format!("the exchange of {what}").into();
        let _waiting = self.mailbox.waiting(&what, background);
        self.send(Up::Offer { turn: turn.clone(), what: what.to_string(), bytes: bytes.to_vec() });
        loop {
            let hub_is_gone = self.mailbox.hub_is_gone();
            if let Some(all) = self.mailbox.wait_for_offers(&turn, self.tick())? {
                return Ok(Arc::unwrap_or_clone(all));
            }
            if hub_is_gone {
                return Err(self.missed(0, &what));
            }
            self.still_waiting();
        }
    }

    /// How long a wait may sleep between calls of [`Self::still_waiting`].
    pub fn tick(&self) -> Duration {
        stall::tick(self.timeout)
    }

    /// Thread ranks have no thread that watches for stalls: those that wait take turns at it.
    pub fn still_waiting(&self) {
        if let (Link::Local(hub), None) = (&self.link, &self.connections) {
            hub.watch();
        }
    }

    /// Ends the job with this rank's own error. Returns the job's first cause, which may be another.
    pub fn abort(&self, cause: &Error) -> Error {
        self.mailbox.set_own_cause(cause);
        let message = match self.ranks.len() {
            1 => cause.to_string(),
            _ => format!("{} failed{}: {cause}", self.ranks[self.rank], self.mailbox.status().at_step()),
        };
        let is_bad_input =
            matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Mismatch | ErrorKind::DamagedCheckpoint);
        let is_refusal = is_bad_input && self.mailbox.status().step.is_none();
        let blame = if is_refusal { Blame::Refused(self.rank) } else { Blame::Failed(self.rank) };
        self.fail(Verdict { blame, message })
    }

    /// Ends the job because `rank` has left, and `what` needs it.
    pub fn missed(&self, rank: usize, what: &str) -> Error {
        self.fail(stall::left_early(&self.ranks[rank], what, &self.mailbox.status()))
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
            self.send(Up::Leave);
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
