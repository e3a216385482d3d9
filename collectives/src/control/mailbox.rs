//! One rank's view of the job: what the hub has told it, and what it is waiting for.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result, cuda};
use parking_lot::{Condvar, Mutex};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::message::{CauseKind, Contribution, ExchangeId, FromHub, Issued, RootCause, Status, Waiting};

/// Something that sleeps elsewhere than on the mailbox, and must look again when a rank fails or leaves.
pub(crate) trait Waiter: Send + Sync {
    fn wake(&self);
}

/// Runs once, with the root cause, before any wait returns it. The flag says that the hub was out of reach.
pub(crate) type FailureHook = Box<dyn FnOnce(&RootCause, bool) + Send>;

/// What ends a wait in an exchange.
pub(super) enum Delivery {
    /// For rank 0: those of all ranks, in order.
    Contributions(Vec<Contribution>),
    Answer(Arc<Vec<u8>>),
}

pub(crate) struct Mailbox {
    rank: usize,
    fault: OnceLock<Error>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    own_cause: Option<Error>,
    root_cause: Option<(RootCause, bool)>,
    on_failure: Option<FailureHook>,
    left: BTreeSet<usize>,
    all_left: bool,
    hub_is_gone: bool,
    deliveries: HashMap<ExchangeId, Delivery>,
    issued: BTreeMap<u64, Issued>,
    waiters: Vec<Weak<dyn Waiter>>,
    step: Option<u64>,
    last_collective: Option<Arc<str>>,
    waits: Vec<Wait>,
    next_wait: u64,
    busy: usize,
    /// Many short spells of work would slip between heartbeats, so each is reported at least once.
    was_busy: bool,
    /// How many kernels the process had compiled at the last heartbeat. Compiling counts as busy.
    compilations: u64,
}

struct Wait {
    id: u64,
    what: Arc<str>,
    since: Instant,
    background: bool,
}

/// While it lives, the rank counts as waiting, and the timeout runs.
pub(crate) struct WaitGuard {
    mailbox: Arc<Mailbox>,
    id: u64,
}

impl Drop for WaitGuard {
    fn drop(&mut self) {
        self.mailbox.state.lock().waits.retain(|wait| wait.id != self.id);
    }
}

impl Mailbox {
    pub fn new(rank: usize) -> Arc<Self> {
        Arc::new(Self { rank, fault: OnceLock::new(), state: Mutex::default(), changed: Condvar::new() })
    }

    pub fn deliver(&self, message: FromHub) {
        match message {
            FromHub::Heartbeat => {}
            FromHub::Answer { exchange_id, bytes } => self.put(exchange_id, Delivery::Answer(bytes)),
            FromHub::Fail(root_cause) => self.fail(root_cause, false),
            FromHub::Left(rank) => {
                self.state.lock().left.insert(rank);
                self.wake_all();
            }
            FromHub::AllLeft => {
                self.state.lock().all_left = true;
                self.changed.notify_all();
            }
        }
    }

    pub(super) fn deliver_contributions(&self, exchange_id: ExchangeId, contributions: Vec<Contribution>) {
        self.put(exchange_id, Delivery::Contributions(contributions));
    }

    fn put(&self, exchange_id: ExchangeId, delivery: Delivery) {
        self.state.lock().deliveries.insert(exchange_id, delivery);
        self.changed.notify_all();
    }

    /// From now on, exchanges compare this communicator's collectives, even before it has any.
    pub fn add_communicator(&self, communicator: u64) {
        self.state.lock().issued.entry(communicator).or_insert(Issued { communicator, count: 0, hash: 0 });
    }

    pub fn note_collective(&self, communicator: u64, description: &str) {
        if let Some(issued) = self.state.lock().issued.get_mut(&communicator) {
            issued.count += 1;
            issued.hash = xxh3_64_with_seed(description.as_bytes(), issued.hash);
        }
    }

    pub fn issued(&self) -> Vec<Issued> {
        self.state.lock().issued.values().copied().collect()
    }

    /// Ends this rank's waits, unless an earlier cause has.
    pub fn fail(&self, root_cause: RootCause, without_hub: bool) {
        let mut state = self.state.lock();
        if state.root_cause.is_some() {
            return;
        }
        if let Some(hook) = state.on_failure.take() {
            hook(&root_cause, without_hub);
        }
        let error = match (root_cause.kind, state.own_cause.take()) {
            (cause_kind, Some(own)) if cause_kind.is_error_of(self.rank) => own,
            (CauseKind::Stalled, _) => Error::new(ErrorKind::Timeout, &root_cause.message),
            (CauseKind::Disagreement, _) => Error::new(ErrorKind::Mismatch, &root_cause.message),
            _ => Error::new(ErrorKind::Peer, &root_cause.message),
        };
        self.fault.get_or_init(|| error);
        state.root_cause = Some((root_cause, without_hub));
        drop(state);
        self.wake_all();
    }

    fn wake_all(&self) {
        self.changed.notify_all();
        let waiters: Vec<_> = self.state.lock().waiters.iter().filter_map(Weak::upgrade).collect();
        for waiter in waiters.iter() {
            waiter.wake();
        }
    }

    pub fn check(&self) -> Result<()> {
        self.fault.get().cloned().map_or(Ok(()), Err)
    }

    /// Why the job has ended, if it has.
    pub fn cause_kind(&self) -> Option<CauseKind> {
        self.state.lock().root_cause.as_ref().map(|(root_cause, _)| root_cause.kind)
    }

    /// Keeps the error with its kind, for this rank's own waits to return.
    pub fn set_own_cause(&self, cause: &Error) {
        self.state.lock().own_cause.get_or_insert_with(|| cause.clone());
    }

    pub fn on_failure(&self, hook: FailureHook) {
        let mut state = self.state.lock();
        match &state.root_cause {
            Some((root_cause, without_hub)) => hook(root_cause, *without_hub),
            None => state.on_failure = Some(hook),
        }
    }

    pub fn add_waiter(&self, waiter: Weak<dyn Waiter>) {
        self.state.lock().waiters.push(waiter);
    }

    /// Nothing more will be delivered.
    pub fn lose_hub(&self) {
        self.state.lock().hub_is_gone = true;
        self.changed.notify_all();
    }

    pub fn hub_is_gone(&self) -> bool {
        self.state.lock().hub_is_gone
    }

    pub fn has_left(&self, rank: usize) -> bool {
        self.state.lock().left.contains(&rank)
    }

    /// The answer to an exchange, if it comes within `time`. One that has arrived wins over a later failure.
    pub(super) fn wait_for_delivery(&self, exchange_id: &ExchangeId, time: Duration) -> Result<Option<Delivery>> {
        let mut state = self.state.lock();
        self.changed.wait_while_for(
            &mut state,
            |s| s.root_cause.is_none() && !s.deliveries.contains_key(exchange_id),
            time,
        );
        match state.deliveries.remove(exchange_id) {
            Some(delivery) => Ok(Some(delivery)),
            None => self.check().map(|()| None),
        }
    }

    /// Sleeps for `time`, or until the job fails.
    pub fn sleep(&self, time: Duration) -> Result<()> {
        self.changed.wait_while_for(&mut self.state.lock(), |state| state.root_cause.is_none(), time);
        self.check()
    }

    pub fn wait_until_all_left(&self) -> Result<()> {
        self.changed.wait_while(&mut self.state.lock(), |s| s.root_cause.is_none() && !s.all_left && !s.hub_is_gone);
        self.check()
    }

    pub fn waiting(self: &Arc<Self>, what: &Arc<str>, background: bool) -> WaitGuard {
        let mut state = self.state.lock();
        state.next_wait += 1;
        let id = state.next_wait;
        state.waits.push(Wait { id, what: what.clone(), since: Instant::now(), background });
        WaitGuard { mailbox: self.clone(), id }
    }

    pub fn set_step(&self, step: u64) {
        self.state.lock().step = Some(step);
    }

    pub fn set_last_collective(&self, what: &Arc<str>) {
        self.state.lock().last_collective = Some(what.clone());
    }

    pub fn change_busy(&self, by: isize) {
        let mut state = self.state.lock();
        state.busy = state.busy.saturating_add_signed(by);
        state.was_busy = true;
    }

    /// The status, for the one who watches for stalls.
    pub fn heartbeat(&self) -> Status {
        let status = self.status();
        let mut state = self.state.lock();
        let was_busy = std::mem::take(&mut state.was_busy);
        let compilations = cuda::compilations();
        let seen_finished = std::mem::replace(&mut state.compilations, compilations.finished);
        Status { busy: status.busy || was_busy || compilations.begun > seen_finished, ..status }
    }

    pub fn status(&self) -> Status {
        let state = self.state.lock();
        let oldest = state.waits.iter().min_by_key(|wait| (wait.background, wait.since));
        Status {
            step: state.step,
            last_collective: state.last_collective.as_deref().map(str::to_owned),
            waiting: oldest.map(|wait| Waiting {
                what: wait.what.to_string(),
                time: wait.since.elapsed(),
                background: wait.background,
            }),
            busy: state.busy > 0,
            issued: state.issued.values().copied().collect(),
        }
    }
}
