//! The signals that ask a run to stop.
//!
//! | when one comes | what happens |
//! |---|---|
//! | before the ranks have met | the process exits |
//! | while there is nothing to save | a [`Watcher`] stops the job |
//! | otherwise | the training loop finishes its step, saves, and stops the job |
//!
//! A second SIGINT or SIGTERM ends the process at once. The status is always 128 + the signal.

use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering};
use std::sync::{OnceLock, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use flatshard_collectives::{World, is_ignored, signal_name};
use flatshard_kernels::{Error, ErrorKind, Result};

/// A closed terminal sends SIGHUP. Schedulers warn of a job's end with the last three.
const CAUGHT: [c_int; 6] = [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU];

/// One request can arrive twice: `timeout` signals a process and then its group, and Slurm or systemd signal a rank and
/// also its launcher, which passes that on. So a repeat counts only after these times.
const SAME_SENDER_ECHO_MS: u32 = 50;
const OTHER_SENDER_ECHO_MS: u32 = 2000;

const POLL: Duration = Duration::from_millis(20);

static EPOCH: OnceLock<Instant> = OnceLock::new();
static HAS_JOINED: AtomicBool = AtomicBool::new(false);
static SPEAKS: AtomicBool = AtomicBool::new(false);
/// The first signal, or 0.
static FIRST: AtomicI32 = AtomicI32::new(0);
/// The sender of the first SIGINT or SIGTERM plus 1, above its time in milliseconds; 0 before there is one.
static FIRST_URGENT: AtomicU64 = AtomicU64::new(0);

/// Catches the signals that ask a run to stop, for the rest of the process's life. Call it before the ranks meet.
pub fn catch_signals() {
    EPOCH.get_or_init(Instant::now);
    for signal in CAUGHT.into_iter().filter(|&signal| signal != libc::SIGHUP || !is_ignored(signal)) {
        // SAFETY: all zeros is a valid `sigaction`, and the handler uses only atomics and signal-safe calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction =
                handle as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as libc::sighandler_t;
            action.sa_flags = libc::SA_RESTART | libc::SA_SIGINFO;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
    // A log that passes `ulimit -f` then gets an error like that of a full disk, and does not kill the run.
    // SAFETY: it takes no pointer.
    unsafe { libc::signal(libc::SIGXFSZ, libc::SIG_IGN) };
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
pub(crate) struct Watcher {
    running: Option<(mpsc::Sender<()>, JoinHandle<()>)>,
}

impl Watcher {
    pub fn start(world: &World) -> Result<Self> {
        let world = world.clone();
        let (alive, ended) = mpsc::channel();
        let watch = move || {
            while ended.recv_timeout(POLL) == Err(mpsc::RecvTimeoutError::Timeout) {
                if let Some(signal) = caught() {
                    world.stop(signal);
                }
            }
        };
        let thread = thread::Builder::new().name("signals".into()).spawn(watch);
        let thread = thread.map_err(|cause| Error::new(ErrorKind::Io, cause).context("cannot start a thread"))?;
        HAS_JOINED.store(true, Ordering::Relaxed);
        Ok(Self { running: Some((alive, thread)) })
    }
}

impl Drop for Watcher {
    fn drop(&mut self) {
        if let Some((alive, thread)) = self.running.take() {
            drop(alive);
            let _ = thread.join();
        }
    }
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    if !HAS_JOINED.load(Ordering::Relaxed) {
        exit(signal);
    }
    let is_first = FIRST.compare_exchange(0, signal, Ordering::Relaxed, Ordering::Relaxed).is_ok();
    if signal != libc::SIGINT && signal != libc::SIGTERM {
        if is_first {
            say("\nfinishing this step, then saving\n");
        }
        return;
    }
    // SAFETY: with `SA_SIGINFO` the kernel passes a valid record.
    let sender = u64::from(unsafe { (*info).si_pid() }.unsigned_abs()) + 1;
    let now = EPOCH.get().map_or(0, |epoch| epoch.elapsed().as_millis() as u32);
    match FIRST_URGENT.compare_exchange(0, sender << 32 | u64::from(now), Ordering::Relaxed, Ordering::Relaxed) {
        Ok(_) => say("\nfinishing this step, then saving; a second signal exits at once\n"),
        Err(first) => {
            let echo = if first >> 32 == sender { SAME_SENDER_ECHO_MS } else { OTHER_SENDER_ECHO_MS };
            // Signed, since another thread's handler may have read a later time and still come first.
            let waited = now.wrapping_sub(first as u32) as i32;
            if waited > echo as i32 {
                say("\nexiting at once; the checkpoints that are saved stay\n");
                exit(signal);
            }
        }
    }
}

fn exit(signal: c_int) -> ! {
    // SAFETY: it takes no pointer, and is signal-safe.
    unsafe { libc::_exit(128 + signal) }
}

fn say(text: &str) {
    if SPEAKS.load(Ordering::Relaxed) {
        // SAFETY: the pointer and length are those of a live string, and `write` is signal-safe.
        unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    }
}
