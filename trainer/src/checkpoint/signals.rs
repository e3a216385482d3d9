//! The signals that ask a run to save and stop. A second one ends the process at once.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Instant;

const CAUGHT: [c_int; 3] = [libc::SIGINT, libc::SIGTERM, libc::SIGUSR1];

/// One request can arrive twice: `timeout` signals a process and then its group, and Slurm or systemd signal a rank and
/// also its launcher, which passes that on. So a repeat counts only after these times.
const SAME_SENDER_ECHO_MS: u32 = 50;
const OTHER_SENDER_ECHO_MS: u32 = 2000;

static EPOCH: OnceLock<Instant> = OnceLock::new();
static SPEAKS: AtomicBool = AtomicBool::new(false);
/// The first signal's sender plus 1, above its time in milliseconds; 0 before there is one.
static FIRST: AtomicU64 = AtomicU64::new(0);

/// Catches the signals for the rest of the process's life. If this rank `speaks`, it says that it got one.
pub(super) fn catch(speaks: bool) {
    EPOCH.get_or_init(Instant::now);
    SPEAKS.store(speaks, Ordering::Relaxed);
    for signal in CAUGHT {
        // SAFETY: all zeros is a valid `sigaction`, and the handler uses only atomics and signal-safe calls.
        unsafe {
            let mut action: libc::sigaction = std::mem::zeroed();
            action.sa_sigaction =
                handle as extern "C" fn(c_int, *mut libc::siginfo_t, *mut c_void) as libc::sighandler_t;
            action.sa_flags = libc::SA_RESTART | libc::SA_SIGINFO;
            libc::sigaction(signal, &action, std::ptr::null_mut());
        }
    }
}

pub(super) fn caught() -> bool {
    FIRST.load(Ordering::Relaxed) != 0
}

extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, _: *mut c_void) {
    // SAFETY: with `SA_SIGINFO` the kernel passes a valid record.
    let sender = u64::from(unsafe { (*info).si_pid() }.unsigned_abs()) + 1;
    let now = EPOCH.get().map_or(0, |epoch| epoch.elapsed().as_millis() as u32);
    match FIRST.compare_exchange(0, sender << 32 | u64::from(now), Ordering::Relaxed, Ordering::Relaxed) {
        Ok(_) => say("\nfinishing this step, then saving; a second signal exits at once\n"),
        Err(first) => {
            let echo = if first >> 32 == sender { SAME_SENDER_ECHO_MS } else { OTHER_SENDER_ECHO_MS };
            // Signed, since another thread's handler may have read a later time and still come first.
            let waited = now.wrapping_sub(first as u32) as i32;
            if signal != libc::SIGUSR1 && waited > echo as i32 {
                say("\nexiting without saving; earlier checkpoints are untouched\n");
                // SAFETY: it takes no pointer, and is signal-safe.
                unsafe { libc::_exit(128 + signal) }
            }
        }
    }
}

fn say(text: &str) {
    if SPEAKS.load(Ordering::Relaxed) {
        // SAFETY: the pointer and length are those of a live string, and `write` is signal-safe.
        unsafe { libc::write(libc::STDERR_FILENO, text.as_ptr().cast(), text.len()) };
    }
}
