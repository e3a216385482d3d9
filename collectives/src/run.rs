//! Running a rank's whole life, so that a failure ends every rank and is printed once.

use std::io::Write;
use std::os::unix::process::parent_id;
use std::process::ExitCode;
use std::sync::{Arc, Weak};
use std::time::Duration;
use std::{backtrace, panic, thread};

use easy_ext::ext;
use flatshard_kernels::{Error, ErrorKind, Result, panic_message};

use crate::control::Control;
use crate::control::message::{CauseKind, RootCause};
use crate::environment::{Kind, Variables};
use crate::error::system_error;
use crate::launch::report;
use crate::signals::signal_name;
use crate::world::WorldInternals;
use crate::{Launcher, World};

/// After the job has failed, a rank has this long to return by itself. It may be stuck, or in a long computation.
const TIME_TO_RETURN: Duration = Duration::from_millis(1500);

impl World {
    /// The `main` of a rank: joins the job as [`from_env`](Self::from_env) does, runs `body`, and waits for the other
    /// ranks to finish.
    ///
    /// If any rank fails, panics, dies or stalls, the job prints that one cause on stderr, and every process exits
    /// with status 1, within two seconds even if `body` does not return. It replaces the process's panic hook.
    pub fn run(timeout: Option<Duration>, body: impl FnOnce(&World) -> Result<()>) -> ExitCode {
        let launcher = Launcher::detect().ok().flatten();
        let parent = parent_id();
        let world = match timeout.map_or_else(Self::from_env, Self::from_env_with_timeout) {
            Ok(world) => world,
            Err(error) => {
                let root_cause = RootCause { kind: CauseKind::Disagreement, message: error.to_string() };
                announce(&root_cause, error.kind() != ErrorKind::Peer);
                return ExitCode::FAILURE;
            }
        };
        // A script that only set the variables may well exit, and flatshard's launcher takes its ranks with it.
        if let Some(launcher) = launcher.as_ref().filter(|l| ![Kind::Variables, Kind::Flatshard].contains(&l.kind)) {
            end_with_parent(Arc::downgrade(world.control()), parent, launcher.name());
        }
        // torchrun keeps a log for each node; the other launchers merge them.
        let rank = world.rank();
        let leads_log = rank == 0 || (world.local_rank() == 0 && launcher.is_some_and(|l| l.kind == Kind::Torchrun));
        world.control().mailbox.on_failure(Box::new(move |root_cause, without_hub| {
            announce(root_cause, leads_log || (without_hub && (rank == 1 || root_cause.kind.is_error_of(rank))));
            let status = root_cause.kind.exit_status();
            let _ = thread::Builder::new().name("flatshard-exit".into()).spawn(move || {
                thread::sleep(TIME_TO_RETURN);
                // SAFETY: it takes no pointer. Exit handlers are skipped because a GPU library's may wait forever.
                unsafe { libc::_exit(status.into()) }
            });
        }));
        let control = Arc::downgrade(world.control());
        let earlier_hook = panic::take_hook();
        panic::set_hook(Box::new(move |info| {
            let Some(control) = control.upgrade() else { return earlier_hook(info) };
            let place = info.location().map(|place| format!(" at {place}")).unwrap_or_default();
            let trace = backtrace::Backtrace::capture();
            let trace = if trace.status() == backtrace::BacktraceStatus::Captured {
                format!("\n{trace}")
            } else {
                String::new()
            };
            control.abort(&Error::caller(format_args!("panicked{place}: {}{trace}", panic_message(info.payload()))));
        }));
        match world.guard(body).and_then(|()| world.finish()) {
            Ok(()) => ExitCode::SUCCESS,
            Err(_) => world.control().mailbox.cause_kind().map_or(1, CauseKind::exit_status).into(),
        }
    }

    /// Ends the job because `signal` asked for that, and returns the error to leave [`run`](Self::run)'s body with.
    ///
    /// Every process then exits within two seconds with the status 128 + `signal`, so that no script takes the job for
    /// finished. No error is printed, and flatshard's launcher does not restart. So save first, on all ranks.
    ///
    /// It waits for a save that is being written. If that fails, the job ends with that error instead.
    pub fn stop(&self, signal: i32) -> Error {
        if let Err(failure) = self.background().wait() {
            self.abort(&failure);
        }
        let message = format!("the job was stopped by {}", signal_name(signal));
        self.control().fail(RootCause { kind: CauseKind::Stopped(signal), message })
    }

    /// Runs `body` on `size` thread ranks, and returns their results. An error or a panic in one ends the others' waits.
    /// `FLATSHARD_TIMEOUT` can give the timeout in seconds.
    pub fn run_threads<T: Send>(size: usize, body: impl Fn(&World) -> Result<T> + Sync) -> Vec<Result<T>> {
        match Variables::PROCESS.timeout() {
            Ok(timeout) => {
                Self::run_each(Self::threads_with_timeout(size, timeout.unwrap_or(Self::DEFAULT_TIMEOUT)), body)
            }
            Err(error) => (0..size).map(|_| Err(error.clone())).collect(),
        }
    }
}

/// Running ranks that were made as threads.
#[ext(WorldThreads)]
pub impl World {
    /// As [`run_threads`](World::run_threads), on the ranks of `World::threads_with_timeout`.
    fn run_each<T: Send>(ranks: Vec<World>, body: impl Fn(&World) -> Result<T> + Sync) -> Vec<Result<T>> {
        let body = &body;
        thread::scope(|scope| {
            let start = |world: World| {
                let name = format!("rank {}", world.rank());
                thread::Builder::new().name(name).spawn_scoped(scope, move || world.guard(body))
            };
            let threads: Vec<_> = ranks.into_iter().map(start).collect();
            let join = |thread: std::io::Result<thread::ScopedJoinHandle<Result<T>>>| {
                let thread = thread.map_err(|cause| system_error("start a thread", cause))?;
                thread.join().unwrap_or_else(|panic| Err(Error::caller(panic_message(&*panic))))
            };
            threads.into_iter().map(join).collect()
        })
    }
}

/// Killed with SIGKILL, torchrun and mpirun leave their ranks running, and holding their GPUs.
fn end_with_parent(control: Weak<Control>, parent: u32, launcher: &'static str) {
    let _ = thread::Builder::new().name("flatshard-parent".into()).spawn(move || {
        while parent_id() == parent && control.strong_count() > 0 {
            thread::sleep(Duration::from_millis(200));
        }
        if let Some(control) = control.upgrade() {
            control.abort(&Error::caller(format_args!("its launcher ({launcher}, pid {parent}) has died")));
        }
    });
}

/// flatshard's launcher hears from every rank, and prints the first. Under another, the chosen rank prints.
fn announce(root_cause: &RootCause, chosen: bool) {
    if !report::send(root_cause) && chosen && !matches!(root_cause.kind, CauseKind::Stopped(_)) {
        // In one write, so that other ranks' output cannot split it.
        let _ = std::io::stderr().write_all(format!("error: {}\n", root_cause.message).as_bytes());
    }
}
