//! A stream waits on a flag for ever. So a thread watches the waits, reports them to the hub, and ends them if the job fails.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, Flags, Result};
use parking_lot::Mutex;

use super::PROGRESS;
use crate::control::{Control, WaitGuard};
use crate::error::system_error;

const POLL: Duration = Duration::from_millis(20);

/// A queued wait for one flag of several ranks.
pub(super) struct Wait {
    pub what: Arc<str>,
    pub flag: usize,
    pub value: u32,
    /// Each rank, and its flags.
    pub writers: Vec<(usize, Flags)>,
}

impl Wait {
    fn late_writers(&self) -> impl Iterator<Item = &(usize, Flags)> {
        self.writers.iter().filter(|(_, flags)| !flags.has_reached(self.flag, self.value))
    }
}

pub(super) struct Watchdog {
    control: Arc<Control>,
    device: Device,
    own_flags: Flags,
    state: Mutex<State>,
}

struct State {
    waits: VecDeque<Wait>,
    /// Of the oldest wait: the timeout is for each, not for the queue.
    waiting: Option<WaitGuard>,
    progress: u32,
    last_watch: Instant,
}

impl Watchdog {
    pub fn start(control: &Arc<Control>, device: &Device, own_flags: &Flags) -> Result<Arc<Self>> {
        let state = State { waits: VecDeque::new(), waiting: None, progress: 0, last_watch: Instant::now() };
        let watchdog = Arc::new(Self {
            control: control.clone(),
            device: device.clone(),
            own_flags: own_flags.clone(),
            state: Mutex::new(state),
        });
        let weak = Arc::downgrade(&watchdog);
        let started = thread::Builder::new().name("flatshard-peers".into()).spawn(move || watch(&weak));
        started.map(|_| watchdog).map_err(|cause| system_error("start a thread", cause))
    }

    /// Must come before the wait is queued. If the job has failed already, nothing would end it, so that is an error.
    pub fn add(&self, wait: Wait) -> Result<()> {
        self.state.lock().waits.push_back(wait);
        self.control.mailbox.check()
    }

    /// Forgets the waits that are over, and looks at the oldest that is not.
    fn look(&self) -> Result<()> {
        let mailbox = &self.control.mailbox;
        mailbox.check()?;
        let mut state = self.state.lock();
        // Ranks meet only once a step, so one may wait for a whole step. While any gets on, no wait counts as a stall.
        let progress = self.own_flags.load(PROGRESS);
        if std::mem::replace(&mut state.progress, progress) != progress {
            mailbox.change_busy(0);
        }
        while state.waits.front().is_some_and(|wait| wait.late_writers().next().is_none()) {
            state.waits.pop_front();
            state.waiting = None;
        }
        let State { waits, waiting, last_watch, .. } = &mut *state;
        let Some(oldest) = waits.front() else { return Ok(()) };
        mailbox.set_last_collective(&oldest.what);
        waiting.get_or_insert_with(|| mailbox.waiting(&oldest.what, false));

        // Asked again after it is known to have left, since it may have set its flag and left in between.
        let is_gone =
            |(rank, flags): &&(usize, Flags)| mailbox.has_left(*rank) && !flags.has_reached(oldest.flag, oldest.value);
        let gone = oldest.late_writers().find(is_gone).map(|(rank, _)| (*rank, oldest.what.clone()));
        let is_due = last_watch.elapsed() >= self.control.tick();
        if is_due {
            *last_watch = Instant::now();
        }
        drop(state);
        if let Some((rank, what)) = gone {
            return Err(self.control.missed(rank, &what));
        }
        if is_due {
            self.control.still_waiting();
        }
        Ok(())
    }

    pub fn has_waits(&self) -> bool {
        self.state.lock().waits.iter().any(|wait| wait.late_writers().next().is_some())
    }

    /// Fails the device, and ends its waits. In that order, so that no host takes what follows them for a result.
    pub fn release(&self, cause: Error) {
        self.device.fail(cause);
        let mut state = self.state.lock();
        state.waiting = None;
        for wait in state.waits.drain(..) {
            for (_, flags) in wait.late_writers() {
                flags.store(wait.flag, wait.value);
            }
        }
    }
}

fn watch(watchdog: &Weak<Watchdog>) {
    while let Some(watchdog) = watchdog.upgrade() {
        if let Err(cause) = watchdog.look() {
            return watchdog.release(cause);
        }
        drop(watchdog);
        thread::sleep(POLL);
    }
}
