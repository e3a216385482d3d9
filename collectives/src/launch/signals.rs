//! The launcher's signals. Ranks are outside the terminal's process group, so each signal reaches them once, from here.

use std::ffi::c_int;
use std::sync::atomic::{AtomicU32, Ordering};
use std::{mem, ptr};

const CAUGHT: [c_int; 7] =
    [libc::SIGINT, libc::SIGTERM, libc::SIGHUP, libc::SIGUSR1, libc::SIGUSR2, libc::SIGXCPU, libc::SIGTSTP];

static PENDING: [AtomicU32; CAUGHT.len()] = [const { AtomicU32::new(0) }; CAUGHT.len()];

extern "C" fn note(signal: c_int) {
    if let Some(index) = CAUGHT.iter().position(|caught| *caught == signal) {
        PENDING[index].fetch_add(1, Ordering::Relaxed);
    }
}

/// Catches the signals until it is dropped.
pub(super) struct Signals {
    earlier: [libc::sigaction; CAUGHT.len()],
}

impl Signals {
    pub fn catch() -> Self {
        // SAFETY: all zeros is a valid `sigaction`, the pointers are to live ones, and `note` only touches an atomic.
        let earlier = CAUGHT.map(|signal| unsafe {
            let (mut action, mut earlier): (libc::sigaction, libc::sigaction) = (mem::zeroed(), mem::zeroed());
            let is_under_nohup = signal == libc::SIGHUP && is_ignored(signal);
            action.sa_sigaction =
                if is_under_nohup { libc::SIG_IGN } else { note as extern "C" fn(c_int) as libc::sighandler_t };
            action.sa_flags = libc::SA_RESTART;
            libc::sigaction(signal, &action, &mut earlier);
            earlier
        });
        Self { earlier }
    }

    /// One signal that has arrived and was not taken yet.
    pub fn take(&self) -> Option<c_int> {
        let take = |count: &AtomicU32| count.fetch_update(Ordering::Relaxed, Ordering::Relaxed, |n| n.checked_sub(1));
        PENDING.iter().position(|count| take(count).is_ok()).map(|index| CAUGHT[index])
    }
}

impl Drop for Signals {
    fn drop(&mut self) {
        for (signal, earlier) in CAUGHT.iter().zip(&self.earlier) {
            // SAFETY: it puts back what the process had.
            unsafe { libc::sigaction(*signal, earlier, ptr::null_mut()) };
        }
    }
}

/// Whether this process ignores `signal`, as `nohup` makes it ignore SIGHUP.
pub fn is_ignored(signal: c_int) -> bool {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

/// Returns when the process is continued.
pub(super) fn stop_this_process() {
    // SAFETY: it takes no pointer.
    unsafe { libc::raise(libc::SIGSTOP) };
}

/// A signal as messages call it.
pub fn signal_name(signal: c_int) -> String {
    let name = match signal {
        libc::SIGKILL => "SIGKILL (if nobody sent it, the system ran out of memory)",
        libc::SIGTERM => "SIGTERM",
        libc::SIGINT => "SIGINT",
        libc::SIGHUP => "SIGHUP",
        libc::SIGUSR1 => "SIGUSR1",
        libc::SIGUSR2 => "SIGUSR2",
        libc::SIGXCPU => "SIGXCPU",
        libc::SIGQUIT => "SIGQUIT",
        libc::SIGSEGV => "SIGSEGV",
        libc::SIGBUS => "SIGBUS",
        libc::SIGILL => "SIGILL",
        libc::SIGABRT => "SIGABRT",
        libc::SIGPIPE => "SIGPIPE",
        _ => return format!("signal {signal}"),
    };
    name.into()
}
