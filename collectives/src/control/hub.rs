//! The meeting point of a job: it completes exchanges, watches heartbeats, and picks the first cause of a failure.
//!
//! Rank 0's process runs it; thread ranks share one. It never blocks, and knows no sockets.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Outbox;
use super::mailbox::Mailbox;
use super::message::{Blame, Down, Issued, MAX_EXCHANGE, Offer, Status, Turn, Up, Verdict, frame};
use super::order::{self, Positions};
use super::stall::{self, Seen};
use crate::identity::{Identity, Roster};

/// How the hub reaches a rank.
pub(super) enum Route {
    Local(Arc<Mailbox>),
    Remote(Outbox),
}

pub(super) struct Hub {
    roster: Arc<Roster>,
    identities: Vec<Identity>,
    /// For each rank, those of its machine.
    neighbours: HashMap<usize, Arc<[usize]>>,
    routes: Vec<Route>,
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    failed: bool,
    open: HashMap<Turn, Exchange>,
    members: Vec<Member>,
    /// Where the ranks that have left stopped.
    departed: Positions,
    remaining: usize,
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
    offers: BTreeMap<usize, Offer>,
    positions: Positions,
    bytes: usize,
}

impl Hub {
    pub fn new(roster: Arc<Roster>, routes: Vec<Route>, timeout: Duration) -> Arc<Self> {
        let now = Instant::now();
        let members = routes.iter().map(|_| Member { status: Status::default(), heard: now, left: false }).collect();
        let state = State {
            failed: false,
            open: HashMap::new(),
            members,
            departed: Positions::default(),
            remaining: routes.len(),
            last_watch: now,
            last_busy: now,
        };
        let mut neighbours = HashMap::new();
        for machine in roster.machines().into_iter().map(Arc::<[usize]>::from) {
            neighbours.extend(machine.iter().map(|&rank| (rank, machine.clone())));
        }
        let identities = (0..roster.size()).map(|rank| roster.get(rank)).collect();
        Arc::new(Self { roster, identities, neighbours, routes, timeout, state: Mutex::new(state) })
    }

    pub fn handle(&self, from: usize, message: Up) {
        let state = &mut *self.state.lock();
        state.members[from].heard = Instant::now();
        let outcome = match message {
            Up::Heartbeat(status) => {
                state.members[from].status = status;
                Ok(())
            }
            Up::Offer(offer) => self.offer(state, from, offer),
            Up::Fail(verdict) => Err(verdict),
            Up::Leave(issued) => self.leave(state, from, &issued),
        };
        if let Err(verdict) = outcome {
            self.fail(state, verdict);
        }
    }

    fn offer(&self, state: &mut State, from: usize, offer: Offer) -> Result<(), Verdict> {
        let Offer { turn, what, .. } = &offer;
        if state.remaining < self.routes.len()
            && !state.open.contains_key(turn)
            && let Some(gone) = state.members.iter().position(|member| member.left)
        {
            return Err(self.left_early(state, gone, what));
        }
        let exchange = state.open.entry(turn.clone()).or_insert_with(|| Exchange {
            first: from,
            what: what.clone(),
            offers: BTreeMap::new(),
            positions: Positions::default(),
            bytes: 0,
        });
        if exchange.what != *what {
            return Err(order::out_of_step(format!(
                "{} is in {}, but {} in {what}",
                self.identities[exchange.first], exchange.what, self.identities[from]
            )));
        }
        exchange.positions.arrive(from, &offer.issued, what, &self.roster)?;
        exchange.bytes += offer.bytes.len();
        if exchange.bytes > MAX_EXCHANGE {
            let message = format!("the ranks put more than the limit of {MAX_EXCHANGE} bytes into {what}");
            return Err(Verdict { blame: Blame::Disagreement, message });
        }
        let turn = turn.clone();
        exchange.offers.insert(from, offer);
        if exchange.offers.len() == self.routes.len()
            && let Some(exchange) = state.open.remove(&turn)
            && let Route::Local(first) = &self.routes[0]
        {
            first.deliver_offers(turn, exchange.offers.into_values().collect());
        }
        Ok(())
    }

    /// Passes on what rank 0 has made of the offers of these ranks.
    pub fn answer(&self, turn: &Turn, ranks: impl IntoIterator<Item = usize>, bytes: Vec<u8>) {
        let _in_one_order_with_failures = self.state.lock();
        self.send(ranks, Down::Answer { turn: turn.clone(), bytes: Arc::new(bytes) });
    }

    fn leave(&self, state: &mut State, rank: usize, issued: &[Issued]) -> Result<(), Verdict> {
        if std::mem::replace(&mut state.members[rank].left, true) {
            return Ok(());
        }
        state.departed.leave(rank, issued);
        state.remaining -= 1;
        match rank {
            0 => self.broadcast(Down::Left(rank)),
            _ => self.send(self.neighbours[&rank].iter().copied(), Down::Left(rank)),
        }
        if state.remaining == 0 {
            self.broadcast(Down::AllLeft);
        }
        let needed = state.open.values().find(|exchange| !exchange.offers.contains_key(&rank));
        needed.map_or(Ok(()), |exchange| Err(self.left_early(state, rank, &exchange.what)))
    }

    pub fn finish_broadcast(&self) {
        drop(self.state.lock());
    }

    /// The connection to `rank` has ended.
    pub fn lost(&self, rank: usize) {
        let state = &mut *self.state.lock();
        if !state.members[rank].left {
            let verdict = stall::died(&self.identities[rank], &self.witness(state));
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
        let seen: Vec<_> = (state.members.iter().zip(&self.identities))
            .filter(|(member, _)| !member.left)
            .map(|(member, identity)| Seen { identity, status: &member.status, silent: now - member.heard })
            .collect();
        let hopeless = seen.iter().find_map(|rank| self.hopeless_wait(state, rank));
        if let Some(verdict) = hopeless.or_else(|| stall::diagnose(&seen, now - state.last_busy, self.timeout)) {
            self.fail(state, verdict);
        }
    }

    /// Finds a collective of this rank's that another member will never join. See Note [One order of collectives].
    fn hopeless_wait(&self, state: &State, rank: &Seen) -> Option<Verdict> {
        let issued = &rank.status.issued;
        if let Some((gone, wait)) = state.departed.overtaken_by(issued).zip(rank.status.waiting.as_ref()) {
            return Some(self.left_early(state, gone, &wait.what));
        }
        state.open.values().find_map(|exchange| {
            let behind = exchange.positions.overtaken_by(issued)?;
            Some(order::owes(behind, rank.identity.rank, &exchange.what, &self.roster))
        })
    }

    fn left_early(&self, state: &State, rank: usize, what: &str) -> Verdict {
        stall::left_early(&self.identities[rank], what, &self.witness(state))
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
        self.send(0..self.routes.len(), message);
    }

    fn send(&self, ranks: impl IntoIterator<Item = usize>, message: Down) {
        let mut framed = None;
        for rank in ranks {
            match &self.routes[rank] {
                Route::Local(mailbox) => mailbox.deliver(message.clone()),
                Route::Remote(outbox) => outbox.send(framed.get_or_insert_with(|| Arc::new(frame(&message))).clone()),
            }
        }
    }
}
