//! The meeting point of a job: it completes exchanges, watches heartbeats, and picks the first cause of a failure.
//!
//! Rank 0's process runs it; thread ranks share one. It never blocks, and knows no sockets.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Outbox;
use super::mailbox::Mailbox;
use super::message::{Blame, Down, MAX_EXCHANGE, Status, Turn, Up, Verdict, frame};
use super::stall::{self, Seen};
use crate::identity::Identity;

/// How the hub reaches a rank.
pub(super) enum Route {
    Local(Arc<Mailbox>),
    Remote(Outbox),
}

pub(super) struct Hub {
    ranks: Arc<[Identity]>,
    routes: Vec<Route>,
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    failed: bool,
    open: HashMap<Turn, Exchange>,
    members: Vec<Member>,
    last_watch: Instant,
    last_busy: Instant,
}

struct Member {
    status: Status,
    heard: Instant,
    left: bool,
}

struct Exchange {
    first: usize,
    what: String,
    offers: Vec<Option<Vec<u8>>>,
    missing: usize,
    bytes: usize,
}

impl Hub {
    pub fn new(ranks: Arc<[Identity]>, routes: Vec<Route>, timeout: Duration) -> Arc<Self> {
        let now = Instant::now();
        let members = routes.iter().map(|_| Member { status: Status::default(), heard: now, left: false }).collect();
        let state = State { failed: false, open: HashMap::new(), members, last_watch: now, last_busy: now };
        Arc::new(Self { ranks, routes, timeout, state: Mutex::new(state) })
    }

    pub fn handle(&self, from: usize, message: Up) {
        let state = &mut *self.state.lock();
        state.members[from].heard = Instant::now();
        let outcome = match message {
            Up::Heartbeat(status) => {
                state.members[from].status = status;
                Ok(())
            }
            Up::Offer { turn, what, bytes } => self.offer(state, from, turn, what, bytes),
            Up::Fail(verdict) => Err(verdict),
            Up::Leave => {
                state.members[from].left = true;
                self.broadcast(Down::Left(from));
                let needed = state.open.values().find(|exchange| exchange.offers[from].is_none());
                needed.map_or(Ok(()), |exchange| Err(self.left_early(state, from, &exchange.what)))
            }
        };
        if let Err(verdict) = outcome {
            self.fail(state, verdict);
        }
    }

    fn offer(&self, state: &mut State, from: usize, turn: Turn, what: String, bytes: Vec<u8>) -> Result<(), Verdict> {
        let size = self.ranks.len();
        if !state.open.contains_key(&turn)
            && let Some(gone) = state.members.iter().position(|member| member.left)
        {
            return Err(self.left_early(state, gone, &what));
        }
        let new = || Exchange { first: from, what: what.clone(), offers: vec![None; size], missing: size, bytes: 0 };
        let exchange = state.open.entry(turn.clone()).or_insert_with(new);
        let disagreement = |message| Err(Verdict { blame: Blame::Disagreement, message });
        if exchange.what != what {
            let (first, second) = (&self.ranks[exchange.first], &self.ranks[from]);
            return disagreement(format!(
                "ranks are out of step: {first} is in {}, but {second} in {what}",
                exchange.what
            ));
        }
        exchange.bytes += bytes.len();
        if exchange.bytes > MAX_EXCHANGE {
            return disagreement(format!("the ranks put more than the limit of {MAX_EXCHANGE} bytes into {what}"));
        }
        if exchange.offers[from].replace(bytes).is_none() {
            exchange.missing -= 1;
        }
        if exchange.missing == 0 {
            let all = Arc::new(exchange.offers.drain(..).flatten().collect());
            state.open.remove(&turn);
            self.broadcast(Down::Offers { turn, all });
        }
        Ok(())
    }

    pub fn finish_broadcast(&self) {
        drop(self.state.lock());
    }

    /// The connection to `rank` has ended.
    pub fn lost(&self, rank: usize) {
        let state = &mut *self.state.lock();
        if !state.members[rank].left {
            let verdict = stall::died(&self.ranks[rank], &self.witness(state));
            self.fail(state, verdict);
        }
    }

    /// Sends heartbeats and looks for a stall. Called about once a tick, at least while a rank waits.
    pub fn watch(&self) {
        let state = &mut *self.state.lock();
        let now = Instant::now();
        let overslept = stall::overslept(now - state.last_watch, self.timeout);
        state.last_watch = now;
        for (member, route) in state.members.iter_mut().zip(&self.routes) {
            if let Route::Local(mailbox) = route {
                member.status = mailbox.heartbeat();
            }
            if overslept || matches!(route, Route::Local(_)) {
                member.heard = now;
            }
        }
        if overslept || state.members.iter().any(|member| member.status.busy && !member.left) {
            state.last_busy = now;
        }
        self.broadcast(Down::Heartbeat);
        let seen: Vec<_> = (state.members.iter().zip(&*self.ranks))
            .filter(|(member, _)| !member.left)
            .map(|(member, identity)| Seen { identity, status: &member.status, silent: now - member.heard })
            .collect();
        if let Some(verdict) = stall::diagnose(&seen, now - state.last_busy, self.timeout) {
            self.fail(state, verdict);
        }
    }

    fn left_early(&self, state: &State, rank: usize, what: &str) -> Verdict {
        stall::left_early(&self.ranks[rank], what, &self.witness(state))
    }

    fn witness(&self, state: &State) -> Status {
        match &self.routes[0] {
            Route::Local(mailbox) => mailbox.status(),
            Route::Remote(_) => state.members[0].status.clone(),
        }
    }

    fn fail(&self, state: &mut State, verdict: Verdict) {
        if !std::mem::replace(&mut state.failed, true) {
            self.broadcast(Down::Fail(verdict));
        }
    }

    /// Rank 0 comes first, so it has printed a failure before another rank can exit and have it killed.
    fn broadcast(&self, message: Down) {
        let mut framed = None;
        for route in &self.routes {
            match route {
                Route::Local(mailbox) => mailbox.deliver(message.clone()),
                Route::Remote(outbox) => outbox.send(framed.get_or_insert_with(|| Arc::new(frame(&message))).clone()),
            }
        }
    }
}
