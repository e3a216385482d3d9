//! The signals that ask a run to stop.
//!
//! | when one comes | what happens |
//! |---|---|
//! | before the ranks have met | the process exits |
//! | while there is nothing to save | an [`ExitOnSignal`] stops the job |
//! | otherwise | the training loop finishes its step, saves, and stops the job |
//!
//! A second SIGINT or SIGTERM ends the process at once. The status is always 128 + the signal.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, AtomicI32, Ordering};
use std::sync::{Mutex, Once, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use flatshard_collectives::World;
use flatshard_collectives::signals::{self, Listener, signal_name};
use flatshard_kernels::{Error, ErrorKind, Result, explain_limit};
use signal_hook::consts::{SIGINT, SIGTERM};
use signal_hook::iterator::exfiltrator::WithOrigin;

/// One request can arrive twice: `timeout` signals a process and then its group, and Slurm or systemd signal a rank and
/// also its launcher, which passes that on. So a repeat counts only after these times.
const SAME_SENDER_ECHO: Duration = Duration::from_millis(50);
const OTHER_SENDER_ECHO: Duration = Duration::from_secs(2);

static ARE_CAUGHT: AtomicBool = AtomicBool::new(false);
static SPEAKS: AtomicBool = AtomicBool::new(false);
/// The first signal, or 0.
static FIRST: AtomicI32 = AtomicI32::new(0);
/// The job that a signal stops without waiting for anything.
static WORLD_TO_STOP: Mutex<Option<World>> = Mutex::new(None);

/// Catches the signals that ask a run to stop, for the rest of the process's life. Call it before the ranks meet.
pub fn catch_signals() {
    signals::exit_on_stop_signals();
    ARE_CAUGHT.store(true, Ordering::Relaxed);
}

pub(crate) fn caught() -> Option<c_int> {
    Some(FIRST.load(Ordering::Relaxed)).filter(|&signal| signal != 0)
}

/// For long work that has files to remove if it is cut short.
pub(crate) fn check() -> Result<()> {
    caught().map_or(Ok(()), |signal| Err(Error::caller(format_args!("stopped by {}", signal_name(signal)))))
}

/// Lets this rank say at once that it got a signal, and will save.
pub(crate) fn acknowledge() {
    SPEAKS.store(true, Ordering::Relaxed);
}

/// Until it is dropped, a signal stops the job without waiting for anything.
pub(crate) struct ExitOnSignal;

impl ExitOnSignal {
    pub fn start(world: &World) -> Result<Self> {
        static LISTENING: Once = Once::new();
        let mut started = Ok(Self);
        if ARE_CAUGHT.load(Ordering::Relaxed) {
            set_world_to_stop(Some(world.clone()));
            LISTENING.call_once(|| {
                if let Err(error) = start_listening() {
                    started = Err(error);
                }
            });
        }
        started
    }
}

impl Drop for ExitOnSignal {
    fn drop(&mut self) {
        set_world_to_stop(None);
    }
}

fn set_world_to_stop(world: Option<World>) {
    *WORLD_TO_STOP.lock().unwrap_or_else(PoisonError::into_inner) = world;
}

fn start_listening() -> Result<()> {
    let listener = Listener::new()?;
    let thread = thread::Builder::new().name("signals".into()).spawn(|| listen(listener));
    thread.map(drop).map_err(|cause| Error::new(ErrorKind::Io, explain_limit(&cause)).context("cannot start a thread"))
}

fn listen(mut listener: Listener<WithOrigin>) {
    let mut first_urgent = None;
    for origin in listener.signals.forever() {
        let signal = origin.signal;
        let sender = origin.process.map(|process| process.pid);
        let is_first = FIRST.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed).is_ok();
        match first_urgent {
            _ if signal != SIGINT && signal != SIGTERM => {
                if is_first {
                    say("\nfinishing this step, then saving\n");
                }
            }
            None => {
                first_urgent = Some((sender, Instant::now()));
                say("\nfinishing this step, then saving; a second signal exits at once\n");
            }
            Some((first_sender, time)) => {
                if time.elapsed() > if sender == first_sender { SAME_SENDER_ECHO } else { OTHER_SENDER_ECHO } {
                    say("\nexiting at once; the checkpoints that are saved stay\n");
                    signal_hook::low_level::exit(128 + signal);
                }
            }
        }
        if let Some(world) = &*WORLD_TO_STOP.lock().unwrap_or_else(PoisonError::into_inner) {
            world.stop(signal);
        }
    }
}

/// Only if it can be written at once. The log's lock, or a pipe that nobody reads, must not keep the job from stopping.
fn say(text: &str) {
    use rustix::event::{PollFd, PollFlags, Timespec, poll};
    let stderr = rustix::stdio::stderr();
    let is_ready = || poll(&mut [PollFd::new(&stderr, PollFlags::OUT)], Some(&Timespec::default())) == Ok(1);
    if SPEAKS.load(Ordering::Relaxed) && is_ready() {
        let _ = rustix::io::write(stderr, text.as_bytes());
    }
}
