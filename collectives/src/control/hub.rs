//! The meeting point of a job: it completes exchanges, watches heartbeats, and picks the root cause of a failure.
//!
//! Rank 0's process runs it; thread ranks share one. It never blocks, and knows no sockets.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::Outbox;
use super::mailbox::Mailbox;
use super::message::{
    CauseKind, Contribution, ExchangeId, FromHub, Issued, MAX_EXCHANGE, RootCause, Status, ToHub, frame,
};
use super::order::{self, Positions};
use super::stall::{self, RankState};
use crate::identity::{Identity, RankTable};

/// How the hub reaches a rank.
pub(super) enum Route {
    Local(Arc<Mailbox>),
    Remote(Outbox),
}

pub(super) struct Hub {
    rank_table: Arc<RankTable>,
    identities: Vec<Identity>,
    /// For each rank, those of its machine.
    neighbours: HashMap<usize, Arc<[usize]>>,
    routes: Vec<Route>,
    timeout: Duration,
    state: Mutex<State>,
}

struct State {
    failed: bool,
    open: HashMap<ExchangeId, Exchange>,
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
    contributions: BTreeMap<usize, Contribution>,
    positions: Positions,
    bytes: usize,
}

impl Hub {
    pub fn new(rank_table: Arc<RankTable>, routes: Vec<Route>, timeout: Duration) -> Arc<Self> {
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
        for machine in rank_table.machines().into_iter().map(Arc::<[usize]>::from) {
            neighbours.extend(machine.iter().map(|&rank| (rank, machine.clone())));
        }
        let identities = (0..rank_table.size()).map(|rank| rank_table.get(rank)).collect();
        Arc::new(Self { rank_table, identities, neighbours, routes, timeout, state: Mutex::new(state) })
    }

    pub fn handle(&self, from: usize, message: ToHub) {
        let state = &mut *self.state.lock();
        state.members[from].heard = Instant::now();
        let outcome = match message {
            ToHub::Heartbeat(status) => {
                state.members[from].status = status;
                Ok(())
            }
            ToHub::Contribution(contribution) => self.contribution(state, from, contribution),
            ToHub::Fail(root_cause) => Err(root_cause),
            ToHub::Leave(issued) => self.leave(state, from, &issued),
        };
        if let Err(root_cause) = outcome {
            self.fail(state, root_cause);
        }
    }

    fn contribution(&self, state: &mut State, from: usize, contribution: Contribution) -> Result<(), RootCause> {
        let Contribution { exchange_id, what, .. } = &contribution;
        if state.remaining < self.routes.len()
            && !state.open.contains_key(exchange_id)
            && let Some(gone) = state.members.iter().position(|member| member.left)
        {
            return Err(self.left_early(state, gone, what));
        }
        let exchange = state.open.entry(exchange_id.clone()).or_insert_with(|| Exchange {
            first: from,
            what: what.clone(),
            contributions: BTreeMap::new(),
            positions: Positions::default(),
            bytes: 0,
        });
        if exchange.what != *what {
            return Err(order::out_of_step(format!(
                "{} is in {}, but {} in {what}",
                self.identities[exchange.first], exchange.what, self.identities[from]
            )));
        }
        exchange.positions.arrive(from, &contribution.issued, what, &self.rank_table)?;
        exchange.bytes += contribution.bytes.len();
        if exchange.bytes > MAX_EXCHANGE {
            let message = format!("the ranks put more than the limit of {MAX_EXCHANGE} bytes into {what}");
            return Err(RootCause { kind: CauseKind::Disagreement, message });
        }
        let exchange_id = exchange_id.clone();
        exchange.contributions.insert(from, contribution);
        if exchange.contributions.len() == self.routes.len()
            && let Some(exchange) = state.open.remove(&exchange_id)
            && let Route::Local(first) = &self.routes[0]
        {
            first.deliver_contributions(exchange_id, exchange.contributions.into_values().collect());
        }
        Ok(())
    }

    /// Passes on what rank 0 has made of the contributions of these ranks.
    pub fn answer(&self, exchange_id: &ExchangeId, ranks: impl IntoIterator<Item = usize>, bytes: Vec<u8>) {
        let _in_one_order_with_failures = self.state.lock();
        self.send(ranks, FromHub::Answer { exchange_id: exchange_id.clone(), bytes: Arc::new(bytes) });
    }

    fn leave(&self, state: &mut State, rank: usize, issued: &[Issued]) -> Result<(), RootCause> {
        if std::mem::replace(&mut state.members[rank].left, true) {
            return Ok(());
        }
        state.departed.leave(rank, issued);
        state.remaining -= 1;
        match rank {
            0 => self.broadcast(FromHub::Left(rank)),
            _ => self.send(self.neighbours[&rank].iter().copied(), FromHub::Left(rank)),
        }
        if state.remaining == 0 {
            self.broadcast(FromHub::AllLeft);
        }
        let needed = state.open.values().find(|exchange| !exchange.contributions.contains_key(&rank));
        needed.map_or(Ok(()), |exchange| Err(self.left_early(state, rank, &exchange.what)))
    }

    pub fn finish_broadcast(&self) {
        drop(self.state.lock());
    }

    /// The connection to `rank` has ended.
    pub fn lost(&self, rank: usize) {
        let state = &mut *self.state.lock();
        if !state.members[rank].left {
            let root_cause = stall::died(&self.identities[rank], &self.witness(state));
            self.fail(state, root_cause);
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
        self.broadcast(FromHub::Heartbeat);
        let seen: Vec<_> = (state.members.iter().zip(&self.identities))
            .filter(|(member, _)| !member.left)
            .map(|(member, identity)| RankState { identity, status: &member.status, silent: now - member.heard })
            .collect();
        let hopeless = seen.iter().find_map(|rank| self.hopeless_wait(state, rank));
        if let Some(root_cause) = hopeless.or_else(|| stall::diagnose(&seen, now - state.last_busy, self.timeout)) {
            self.fail(state, root_cause);
        }
    }

    /// Finds a collective of this rank's that another member will never join. See Note [One order of collectives].
    fn hopeless_wait(&self, state: &State, rank: &RankState) -> Option<RootCause> {
        let issued = &rank.status.issued;
        if let Some((gone, wait)) = state.departed.overtaken_by(issued).zip(rank.status.waiting.as_ref()) {
            return Some(self.left_early(state, gone, &wait.what));
        }
        state.open.values().find_map(|exchange| {
            let behind = exchange.positions.overtaken_by(issued)?;
            Some(order::owes(behind, rank.identity.rank, &exchange.what, &self.rank_table))
        })
    }

    fn left_early(&self, state: &State, rank: usize, what: &str) -> RootCause {
        stall::left_early(&self.identities[rank], what, &self.witness(state))
    }

    fn witness(&self, state: &State) -> Status {
        match &self.routes[0] {
            Route::Local(mailbox) => mailbox.status(),
            Route::Remote(_) => state.members[0].status.clone(),
        }
    }

    fn fail(&self, state: &mut State, root_cause: RootCause) {
        if !std::mem::replace(&mut state.failed, true) {
            self.broadcast(FromHub::Fail(root_cause));
        }
    }

    /// Rank 0 comes first, so it has printed a failure before another rank can exit and have it killed.
    fn broadcast(&self, message: FromHub) {
        self.send(0..self.routes.len(), message);
    }

    fn send(&self, ranks: impl IntoIterator<Item = usize>, message: FromHub) {
        let mut framed = None;
        for rank in ranks {
            match &self.routes[rank] {
                Route::Local(mailbox) => mailbox.deliver(message.clone()),
                Route::Remote(outbox) => outbox.send(framed.get_or_insert_with(|| Arc::new(frame(&message))).clone()),
            }
        }
    }
}
