//! One rank's membership in a job.

use std::collections::HashMap;
use std::panic::{self, AssertUnwindSafe};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::mpsc::Sender;
use std::time::Duration;
use std::{fmt, thread};

use easy_ext::ext;
use flatshard_kernels::{Device, Error, Result, cuda, ensure, panic_message};
use parking_lot::Mutex;

use crate::backend::{Backends, FakeWorld, ThreadStore};
use crate::background::{Awaited, Background};
use crate::control::{Control, LONGEST_TIMEOUT};
use crate::environment::Variables;
use crate::sequence::Sequence;
use crate::{Busy, Channel, Launcher, tuning};

const MOST_PRETENDED: usize = 1 << 16;

/// The ranks of a job, as one of them sees it. Clones are the same rank.
///
/// The rank leaves the job when its last clone, and every engine built on it, is dropped. Whoever still waits for it then gets an
/// error, as everybody does at once when a rank calls [`abort`](Self::abort), panics or dies.
///
/// ```
/// # use flatshard_collectives::*;
/// let means = World::run_threads(3, |world| {
///     let [sum, count] = world.sum([world.rank() as f64, 1.0])?;
///     Ok(sum / count)
/// });
/// assert_eq!(means, [Ok(1.0), Ok(1.0), Ok(1.0)]);
/// ```
#[derive(Clone)]
pub struct World {
    inner: Arc<Inner>,
    /// From 1 in the order in which engines are built; 0 for the program's own calls.
    engine: u64,
    fake: Option<FakeWorld>,
}

struct Inner {
    // Before `control`: queued GPU collectives finish before the rank leaves.
    backends: Backends,
    control: Arc<Control>,
    main: Channel,
    local_rank: usize,
    local_size: usize,
    channels: Mutex<HashMap<String, u64>>,
    engines: AtomicU64,
    /// Somebody will catch an error or a panic, and pass its message on.
    guarded: AtomicBool,
    /// Why the rank cannot go on, while a better explanation may be on its way up the stack.
    fatal: Mutex<Option<Error>>,
    sequence: Arc<Mutex<Sequence>>,
    background: Background,
}

impl World {
    /// How long a rank waits for another, unless told otherwise.
    pub const DEFAULT_TIMEOUT: Duration = Duration::from_secs(300);

    /// A job of one rank.
    pub fn alone() -> Self {
        Self::threads(1).remove(0)
    }

    /// Joins the job that a launcher's environment describes, or runs alone if there is none. `FLATSHARD_TIMEOUT` can
    /// give the timeout in seconds. Returns when every rank has joined.
    pub fn from_env() -> Result<Self> {
        Self::from_env_with_timeout(Variables::PROCESS.timeout()?.unwrap_or(Self::DEFAULT_TIMEOUT))
    }

    /// As [`from_env`](Self::from_env), with this timeout. Once the job runs, rank 0's timeout holds for all.
    pub fn from_env_with_timeout(timeout: Duration) -> Result<Self> {
        ensure!(!timeout.is_zero(), "the timeout must be more than 0 seconds");
        match Launcher::detect()? {
            Some(launcher) if launcher.size > 1 => {
                tuning::prepare_rank(&launcher);
                let joined = launcher.rendezvous(Variables::PROCESS)?.join(timeout)?;
                Ok(Self::new(joined.control, None, Some(&launcher)))
            }
            _ => Ok(Self::threads_with_timeout(1, timeout).remove(0)),
        }
    }

    pub(crate) fn new(control: Control, thread_store: Option<Arc<ThreadStore>>, launcher: Option<&Launcher>) -> Self {
        let control = Arc::new(control);
        let machines = control.rank_table.machines();
        let neighbours = machines.into_iter().find(|ranks| ranks.contains(&control.rank)).unwrap_or_default();
        let place = neighbours.partition_point(|&rank| rank < control.rank);
        let inner = Inner {
            backends: Backends::new(&control, thread_store),
            main: Channel::new(&control, ""),
            local_rank: launcher.and_then(|launcher| launcher.local_rank).unwrap_or(place),
            local_size: launcher.and_then(|launcher| launcher.local_size).unwrap_or(neighbours.len()),
            channels: Mutex::default(),
            engines: AtomicU64::new(1),
            guarded: AtomicBool::new(false),
            fatal: Mutex::default(),
            sequence: Arc::default(),
            background: Background::default(),
            control,
        };
        Self { inner: Arc::new(inner), engine: 0, fake: None }
    }

    /// This rank's number, from 0. Each node's ranks follow each other, also if the launcher dealt its numbers out in turn.
    pub fn rank(&self) -> usize {
        self.control().rank
    }

    /// The number of ranks.
    pub fn size(&self) -> usize {
        self.fake.map_or(self.control().rank_table.size(), |fake| fake.size)
    }

    /// This rank's number among those of its node.
    pub fn local_rank(&self) -> usize {
        self.inner.local_rank
    }

    /// The number of ranks on this node.
    pub fn local_size(&self) -> usize {
        self.inner.local_size
    }

    /// How long a rank waits for another.
    pub fn timeout(&self) -> Duration {
        self.control().timeout
    }

    /// This rank's GPU: that of its local rank, or the only one that it sees.
    pub fn gpu(&self) -> Result<Device> {
        Device::cuda(if self.has_thread_ranks() { 0 } else { self.local_rank() % cuda::gpu_count()?.max(1) })
    }

    /// Says that this rank does something slow, such as "writing a checkpoint", which is not to be taken for a stall.
    /// Do not wait for another rank meanwhile: nothing times out until the guard is dropped.
    pub fn busy(&self, doing: &str) -> Busy {
        self.inner.main.busy(doing)
    }

    /// Ends the job: every rank's waits, now and later, return this cause, unless an earlier one has ended it.
    pub fn abort(&self, cause: &Error) {
        self.control().abort(cause);
    }

    /// The root cause of the job's end, if it has ended.
    pub fn check(&self) -> Result<()> {
        let fatal = self.inner.fatal.lock().clone();
        if let Some(cause) = fatal {
            self.abort(&cause);
        }
        self.control().mailbox.check()
    }

    /// Leaves the job, and waits until every rank has. A rank that is still working may take as long as it needs.
    pub(crate) fn finish(&self) -> Result<()> {
        self.inner.backends.drain()?;
        self.control().leave();
        self.control().mailbox.wait_until_all_left()
    }

    /// Runs `body`, and ends the job with its error or panic.
    pub(crate) fn guard<T>(&self, body: impl FnOnce(&World) -> Result<T>) -> Result<T> {
        self.inner.guarded.store(true, Ordering::Relaxed);
        panic::catch_unwind(AssertUnwindSafe(|| body(self)))
            .unwrap_or_else(|panic| Err(Error::caller(format_args!("panicked: {}", panic_message(&*panic)))))
            .and_then(|value| self.inner.fatal.lock().clone().map_or(Ok(value), Err))
            .inspect_err(|error| self.abort(error))
    }

    pub(crate) fn has_thread_ranks(&self) -> bool {
        self.control().rank_table.get(0).process.is_none()
    }

    pub(crate) fn backends(&self) -> &Backends {
        &self.inner.backends
    }

    pub(crate) fn control(&self) -> &Arc<Control> {
        &self.inner.control
    }

    pub(crate) fn background(&self) -> &Background {
        &self.inner.background
    }

    pub(crate) fn fake(&self) -> Option<FakeWorld> {
        self.fake
    }

    pub(crate) fn engine(&self) -> u64 {
        self.engine
    }

    pub(crate) fn main_channel(&self) -> &Channel {
        &self.inner.main
    }

    pub(crate) fn sequence(&self) -> &Arc<Mutex<Sequence>> {
        &self.inner.sequence
    }
}

/// What the engine, the trainer and tests need of a world.
#[ext(WorldInternals)]
pub impl World {
    /// A job of `size` ranks in this process, each to be moved to a thread of its own. On a GPU they must all use the
    /// same one, and a collective waits on the host until every member has issued it.
    fn threads(size: usize) -> Vec<World> {
        Self::threads_with_timeout(size, Self::DEFAULT_TIMEOUT)
    }

    /// As [`threads`](Self::threads), with another timeout.
    fn threads_with_timeout(size: usize, timeout: Duration) -> Vec<World> {
        let thread_store = Arc::new(ThreadStore::default());
        let controls = Control::of_threads(size, timeout.min(LONGEST_TIMEOUT));
        controls.into_iter().map(|control| Self::new(control, Some(thread_store.clone()), None)).collect()
    }

    /// This lone rank as the first of `size`, for benchmarks. It is a simulation: memory and local work are those of a
    /// real job, but what is computed means nothing, and cannot be saved. Collectives copy this rank's own data, as
    /// slowly as a link of `bytes_per_second` would carry it, if one is given.
    fn pretend(&self, size: usize, bytes_per_second: Option<f64>) -> Result<World> {
        ensure!(self.size() == 1, "only a lone rank can pretend to have company, and this job has {}", self.size());
        ensure!((1..=MOST_PRETENDED).contains(&size), "a pretended world has 1 to {MOST_PRETENDED} ranks, not {size}");
        ensure!(
            bytes_per_second.is_none_or(|speed| speed >= 1e3),
            "a pretended link carries at least 1000 bytes a second"
        );
        let mut world = self.clone();
        world.fake = Some(FakeWorld { size, bytes_per_second });
        Ok(world)
    }

    /// They do, unless they are pretended on a link with no limit.
    fn collectives_take_time(&self) -> bool {
        self.fake.is_none_or(|fake| fake.bytes_per_second.is_some())
    }

    /// Whether the other ranks are only [pretended](Self::pretend).
    fn is_pretended(&self) -> bool {
        self.fake.is_some()
    }

    /// A new sequence of exchanges. A rank's n-th channel of a name meets the other ranks' n-th of that name.
    fn channel(&self, name: &str) -> Result<Channel> {
        self.check()?;
        let mut channels = self.inner.channels.lock();
        let made = channels.entry(name.to_owned()).or_default();
        *made += 1;
        Ok(Channel::new(self.control(), &format!("{name}#{made}")))
    }

    /// The same rank, for a new engine. Each engine orders the collectives of its own groups, and the world orders one
    /// engine's after another's. See Note [One order of collectives].
    fn for_new_engine(&self) -> World {
        let mut world = self.clone();
        world.engine = self.inner.engines.fetch_add(1, Ordering::Relaxed);
        world
    }

    /// Announces work on another thread, which sends its failure, or ends by dropping the sender.
    fn begin_background_work(&self) -> (Sender<Error>, Awaited) {
        self.background().begin()
    }

    /// Notes the training step, for the messages about a fault.
    fn set_step(&self, step: u64) {
        self.control().mailbox.set_step(step);
    }

    /// For a destructor that finds work undone, often because an error is on its way up the stack. Under
    /// [`run`](World::run), that error then ends the job. If none comes, this `cause` does, at the rank's next call.
    ///
    /// Returns whether the caller of the rank is sure to hear of it.
    fn abort_unless_explained(&self, cause: &Error) -> bool {
        let is_guarded = self.inner.guarded.load(Ordering::Relaxed);
        if is_guarded {
            self.inner.fatal.lock().get_or_insert_with(|| cause.clone());
        } else {
            self.abort(cause);
        }
        is_guarded
    }
}

impl Drop for World {
    fn drop(&mut self) {
        if thread::panicking() && self.size() > 1 && !self.inner.guarded.load(Ordering::Relaxed) {
            self.abort(&Error::caller("it panicked"));
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "World(rank {} of {})", self.rank(), self.size())
    }
}
