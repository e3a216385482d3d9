//! The signals that ask a job to end.
//!
//! Each either has a listener, or ends the process with the status 128 + its number. The kernel's own default would
//! not do: it drops a signal to process 1, which in a container is often this one.

use std::ffi::{CStr, CString, c_int};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Once};
use std::{io, mem, ptr};

use flatshard_kernels::{Error, Result};
use parking_lot::Mutex;
use signal_hook::consts::{
    SIGABRT, SIGCHLD, SIGHUP, SIGINT, SIGKILL, SIGTERM, SIGTSTP, SIGUSR1, SIGUSR2, SIGXCPU, SIGXFSZ,
};
use signal_hook::iterator::SignalsInfo;
use signal_hook::iterator::exfiltrator::Exfiltrator;
use signal_hook::{flag, low_level};

use crate::error::system_error;

/// A closed terminal sends SIGHUP, unless `nohup` has it ignored. Schedulers warn of a job's end with the last three.
static STOP_SIGNALS: LazyLock<Vec<c_int>> = LazyLock::new(|| {
    let all = [SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU];
    all.into_iter().filter(|&signal| signal != SIGHUP || handler(signal) != libc::SIG_IGN).collect()
});

static LISTENERS: Mutex<usize> = Mutex::new(0);
static NOBODY_LISTENS: LazyLock<Arc<AtomicBool>> = LazyLock::new(|| Arc::new(AtomicBool::new(true)));
/// The oldest first.
static TEMPORARY_PATHS: Mutex<Vec<CString>> = Mutex::new(Vec::new());

/// Lets the signals that ask a job to end do so while nobody [listens](Listener). A program's own handlers stay.
pub fn exit_on_stop_signals() {
    static INSTALLED: Once = Once::new();
    INSTALLED.call_once(|| {
        let has_no_handler = |signal| [libc::SIG_DFL, libc::SIG_IGN].contains(&handler(signal));
        // Registering fails only for a signal that cannot be caught.
        for signal in STOP_SIGNALS.iter().copied().filter(|&signal| has_no_handler(signal)) {
            let nobody_listens = NOBODY_LISTENS.clone();
            let action = move || {
                if nobody_listens.load(Ordering::SeqCst) {
                    exit_from_handler(signal);
                }
            };
            // SAFETY: the action neither waits nor allocates, and makes only calls that a signal handler may make.
            let _ = unsafe { low_level::register(signal, action) };
        }
    });
}

fn exit_from_handler(signal: c_int) -> ! {
    // Without waiting, since the interrupted thread may hold the lock. It is never released.
    let paths = TEMPORARY_PATHS.try_lock();
    for path in paths.iter().flat_map(|paths| paths.iter().rev()) {
        remove(path);
    }
    low_level::exit(128 + signal)
}

/// A file or an empty folder that is removed when this is dropped, or when [`exit_on_stop_signals`] ends the process.
pub(crate) struct TemporaryPath(CString);

impl TemporaryPath {
    pub fn new(path: &Path) -> io::Result<Self> {
        let path = CString::new(path.as_os_str().as_bytes())?;
        TEMPORARY_PATHS.lock().push(path.clone());
        Ok(Self(path))
    }
}

impl Drop for TemporaryPath {
    fn drop(&mut self) {
        remove(&self.0);
        TEMPORARY_PATHS.lock().retain(|path| *path != self.0);
    }
}

fn remove(path: &CStr) {
    // SAFETY: the path is a C string.
    unsafe {
        if libc::unlink(path.as_ptr()) != 0 {
            libc::rmdir(path.as_ptr());
        }
    }
}

/// Undoes two inherited settings. With SIGCHLD ignored, a child's status is lost. SIGXFSZ kills without a word a
/// process that passes `ulimit -f`, where the write could fail as on a full disk.
pub fn report_children_and_file_limits() {
    for (signal, harmful) in [(SIGCHLD, libc::SIG_IGN), (SIGXFSZ, libc::SIG_DFL)] {
        if handler(signal) == harmful {
            let _ = flag::register(signal, Arc::default());
        }
    }
}

/// Receives the signals that ask a job to end, until it is dropped.
pub struct Listener<E: Exfiltrator> {
    /// Those that have come.
    pub signals: SignalsInfo<E>,
}

impl<E: Exfiltrator + Default> Listener<E> {
    /// For those signals alone.
    pub fn new() -> Result<Self> {
        exit_on_stop_signals();
        let signals = SignalsInfo::new(STOP_SIGNALS.iter()).map_err(cannot_catch)?;
        count_listeners(1);
        Ok(Self { signals })
    }

    /// Also for Ctrl-Z, which then no longer stops the process by itself.
    pub(crate) fn with_suspension(self) -> Result<Self> {
        static DEFAULT_KEPT: Once = Once::new();
        if handler(SIGTSTP) == libc::SIG_DFL {
            DEFAULT_KEPT.call_once(|| drop(flag::register_conditional_default(SIGTSTP, NOBODY_LISTENS.clone())));
        }
        self.signals.add_signal(SIGTSTP).map_err(cannot_catch)?;
        Ok(self)
    }
}

impl<E: Exfiltrator> Drop for Listener<E> {
    fn drop(&mut self) {
        count_listeners(-1);
    }
}

fn count_listeners(change: isize) {
    let mut listeners = LISTENERS.lock();
    *listeners = listeners.saturating_add_signed(change);
    NOBODY_LISTENS.store(*listeners == 0, Ordering::SeqCst);
}

fn cannot_catch(cause: io::Error) -> Error {
    system_error("catch signals", cause)
}

fn handler(signal: c_int) -> libc::sighandler_t {
    // SAFETY: all zeros is a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = mem::zeroed();
        libc::sigaction(signal, ptr::null(), &mut action);
        action.sa_sigaction
    }
}

/// A signal as messages call it.
pub fn signal_name(signal: c_int) -> String {
    let hint = match signal {
        SIGKILL => " (if nobody sent it, the system ran out of memory)",
        SIGABRT if rustix::process::getrlimit(rustix::process::Resource::As).current.is_some() => {
            " (if an allocation failed, raise `ulimit -v`)"
        }
        SIGXFSZ => " (raise `ulimit -f`)",
        _ => "",
    };
    low_level::signal_name(signal).map_or(format!("signal {signal}"), |name| format!("{name}{hint}"))
}
