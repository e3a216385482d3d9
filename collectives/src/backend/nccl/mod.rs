//! Collectives between GPU processes. NCCL waits for ever, so a thread watches what is queued and aborts it.

mod communicator;
mod guarded;
mod sys;

use std::collections::VecDeque;
use std::sync::{Arc, Weak, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::cuda::driver::Handle;
use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{Device, Error, Event, Result, Stream};
use parking_lot::Mutex;

pub(crate) use self::communicator::Communicator;
use self::sys::{Api, UniqueId};
use crate::collective::Call;
use crate::control::{Control, WaitGuard};
use crate::error::system_error;
use crate::tuning;

/// 2.26.0
const FIRST_WITH_LAUNCH_ORDER: i32 = 22600;

const POLL: Duration = Duration::from_millis(20);
/// NCCL's error about a dead rank can come before the hub's word, which names that rank. It waits this long, since
/// a dying process may give back its GPU's memory between closing the one socket and the other.
const ECHO: Duration = Duration::from_secs(3);
/// A collective that a member has finished ends soon for all. If it outlasts a member by this much, that one never came.
const PEER_EXIT_GRACE: Duration = Duration::from_secs(10);
/// How long the end of the communicators may take, whoever began it, before they are left to the process's exit.
const TEARDOWN: Duration = Duration::from_secs(10);

/// One rank's communicators and queued collectives.
pub(crate) struct Nccl {
    api: &'static Api,
    /// Whether NCCL starts all communicators' kernels in the order of issue, so that they cannot block each other.
    pub overlaps_chains: bool,
    watchdog: Arc<Watchdog>,
}

struct Watchdog {
    control: Arc<Control>,
    /// What to change if NCCL fails, where the job's set-up is known to upset it.
    advice: &'static str,
    communicators: Mutex<Vec<Arc<Communicator>>>,
    queue: Mutex<Queue>,
}

#[derive(Default)]
struct Queue {
    pending: VecDeque<Pending>,
    spare_events: Vec<(usize, Event)>,
}

struct Pending {
    label: Arc<str>,
    communicator: Arc<Communicator>,
    stream: Stream,
    gpu: usize,
    done: Event,
    /// Set when it becomes the oldest: the timeout is for each collective, not for the queue.
    waiting: Option<WaitGuard>,
    peer_left_at: Option<Instant>,
}

impl Nccl {
    pub fn start(control: &Arc<Control>, advice: &'static str) -> Result<Arc<Self>> {
        let api = Api::get()?;
        let watchdog = Arc::new(Watchdog {
            control: control.clone(),
            advice,
            communicators: Mutex::default(),
            queue: Mutex::default(),
        });
        let weak = Arc::downgrade(&watchdog);
        background("flatshard-nccl", move || watch(&weak))?;
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        api.check("asking for its version", unsafe { (api.ncclGetVersion)(&mut version) })?;
        let overlaps_chains = version >= FIRST_WITH_LAUNCH_ORDER && tuning::asks_for_launch_order();
        Ok(Arc::new(Self { api, overlaps_chains, watchdog }))
    }

    /// What the first member of a new group sends to the others.
    pub fn unique_id(&self) -> Result<Vec<u8>> {
        let mut id = UniqueId([0; _]);
        // SAFETY: the pointer is to a live id.
        self.api.check("opening a group", unsafe { (self.api.ncclGetUniqueId)(&mut id) })?;
        Ok(id.0.into())
    }

    pub fn join(
        &self,
        device: &Device,
        unique_id: &[u8],
        members: &[usize],
        index: usize,
    ) -> Result<Arc<Communicator>> {
        let (Ok(id), Some(context)) = (unique_id.try_into().map(UniqueId), device.context().cloned()) else {
            return Err(Error::invalid("a GPU group's first member sent no NCCL address"));
        };
        // On another thread, because nothing can interrupt the call if a member dies meanwhile.
        let api = self.api;
        let members = members.to_vec();
        let mailbox = &self.watchdog.control.mailbox;
        let joined = background("flatshard-nccl-init", move || Communicator::new(api, context, id, members, index))?;
        let _waiting = mailbox.waiting(&"NCCL's start".into(), false);
        let communicator = loop {
            match joined.recv_timeout(POLL) {
                Ok(outcome) => break Arc::new(outcome.map_err(|error| self.watchdog.fail(&error))?),
                Err(mpsc::RecvTimeoutError::Timeout) => mailbox.check()?,
                Err(mpsc::RecvTimeoutError::Disconnected) => return Err(Error::caller("NCCL's start panicked")),
            }
        };
        self.watchdog.communicators.lock().push(communicator.clone());
        Ok(communicator)
    }

    pub fn enqueue(&self, communicator: &Arc<Communicator>, stream: &Stream, call: &Call) -> Result<()> {
        if call.part_bytes() == 0 {
            return Ok(());
        }
        let queued = self.try_enqueue(communicator, stream, call).map_err(|error| self.watchdog.fail(&error));
        // A failure that came before the collective was listed has not reached its device.
        queued.and_then(|()| self.watchdog.control.mailbox.check()).inspect_err(|error| stream.fail(error.clone()))
    }

    fn try_enqueue(&self, communicator: &Arc<Communicator>, stream: &Stream, call: &Call) -> Result<()> {
        let Watchdog { control, queue, .. } = &*self.watchdog;
        let cuda = stream.cuda().ok_or_else(|| Error::invalid("a GPU group was given a CPU stream"))?;
        let gpu = cuda.context().ordinal();
        let spare = {
            let mut queue = queue.lock();
            if queue.pending.is_empty() {
                control.mailbox.set_last_collective(&call.label);
            }
            queue.spare_events.pop().filter(|(of, _)| *of == gpu)
        };
        let done = spare.map_or_else(|| stream.new_event(), |(_, event)| Ok(event))?;
        let waiting = control.mailbox.waiting(&call.label, false);
        communicator.launch(Handle(cuda.handle()), call)?;
        drop(waiting);
        stream.record(&done)?;
        let label = call.label.clone();
        let communicator = communicator.clone();
        let stream = stream.clone();
        queue.lock().pending.push_back(Pending {
            label,
            communicator,
            stream,
            gpu,
            done,
            waiting: None,
            peer_left_at: None,
        });
        Ok(())
    }

    /// Waits for every queued collective.
    pub fn drain(&self) -> Result<()> {
        while !self.watchdog.queue.lock().pending.is_empty() {
            self.watchdog.control.mailbox.sleep(POLL)?;
        }
        self.watchdog.control.mailbox.check()
    }
}

impl Drop for Nccl {
    fn drop(&mut self) {
        let ended = match self.drain() {
            Ok(()) => self.watchdog.end_all(Communicator::destroy),
            Err(cause) => self.watchdog.abort_all(&cause),
        };
        let deadline = Instant::now() + TEARDOWN;
        for one in ended {
            let _ = one.recv_timeout(deadline.saturating_duration_since(Instant::now()));
        }
    }
}

fn watch(watchdog: &Weak<Watchdog>) {
    while let Some(watchdog) = watchdog.upgrade() {
        if let Err(cause) = watchdog.control.mailbox.check().and_then(|()| watchdog.look()) {
            watchdog.abort_all(&watchdog.fail(&cause));
            return;
        }
        drop(watchdog);
        thread::sleep(POLL);
    }
}

impl Watchdog {
    /// Forgets the collectives that have finished, and looks at the oldest that has not.
    fn look(&self) -> Result<()> {
        let mailbox = &self.control.mailbox;
        let mut queue = self.queue.lock();
        while let Some(oldest) = queue.pending.front_mut() {
            mailbox.set_last_collective(&oldest.label);
            if oldest.done.is_done().map_err(|error| error.context(&oldest.label))? {
                let finished = queue.pending.pop_front();
                queue.spare_events.extend(finished.map(|finished| (finished.gpu, finished.done)));
                continue;
            }
            oldest.waiting.get_or_insert_with(|| mailbox.waiting(&oldest.label, false));
            let gone = oldest.communicator.members.iter().copied().find(|member| mailbox.has_left(*member));
            let is_overdue =
                gone.is_some() && oldest.peer_left_at.get_or_insert_with(Instant::now).elapsed() > PEER_EXIT_GRACE;
            let label = oldest.label.clone();
            let communicator = oldest.communicator.clone();
            drop(queue);
            if is_overdue && let Some(rank) = gone {
                return Err(self.control.missed(rank, &label));
            }
            return communicator.check(&label);
        }
        Ok(())
    }

    /// Ends the job with an error of NCCL's, unless it turns out to be an echo. Returns the root cause.
    fn fail(&self, error: &Error) -> Error {
        let advised = Error::new(error.kind(), format_args!("{error}; {}", self.advice));
        self.control.mailbox.sleep(ECHO).err().unwrap_or_else(|| self.control.abort(&advised))
    }

    fn abort_all(&self, cause: &Error) -> Vec<mpsc::Receiver<()>> {
        // The devices first: once the kernels return, no wait may take their garbage for a result.
        for pending in self.queue.lock().pending.iter() {
            pending.stream.fail(cause.clone());
        }
        self.end_all(Communicator::abort)
    }

    /// All at once, since the end of one can wait for a kernel of another.
    fn end_all(&self, end: fn(&Communicator)) -> Vec<mpsc::Receiver<()>> {
        let communicators = self.communicators.lock().clone();
        communicators.into_iter().filter_map(|one| background("flatshard-nccl-end", move || end(&one)).ok()).collect()
    }
}

/// Runs `body` on a thread that nobody has to wait for.
fn background<T: Send + 'static>(name: &str, body: impl FnOnce() -> T + Send + 'static) -> Result<mpsc::Receiver<T>> {
    let (sender, result) = mpsc::channel();
    // NCCL keeps large structures on the stack, and expects the 8 MiB that C threads get.
    let started =
        thread::Builder::new().name(name.into()).stack_size(16 << 20).spawn(move || drop(sender.send(body())));
    started.map(|_| result).map_err(|error| system_error("start a thread", error))
}
