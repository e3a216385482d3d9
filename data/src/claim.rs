//! Keeps processes from doing the same slow work at once, without a lock: on Lustre one may not reach across nodes, and
//! on NFS there may be none.
//!
//! A claim only saves time. Whoever has it or not writes under a private name, and publishes with one rename.

use std::fmt::Display;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::process::{Pid, test_kill_process};

/// The holder makes its file grow this often, so that no clocks of two nodes are compared.
const HEARTBEAT: Duration = Duration::from_millis(500);
const ABANDONED: Duration = Duration::from_secs(10);

/// Dropping it lets the next process in.
pub(crate) struct Claim {
    path: PathBuf,
    _heartbeat: mpsc::Sender<()>,
}

/// How a wait for a claim ends.
pub(crate) enum Outcome<T> {
    /// Another process has done the work.
    Done(T),
    /// Without a claim if its file cannot be made. The work itself will then say what is wrong, if anything is.
    Mine(Option<Claim>),
}

impl Claim {
    /// Waits while another live process holds the claim at `path`, and is `doing` that, or until `find` has a result.
    pub fn take<T>(path: &Path, doing: impl Display, find: impl Fn() -> Option<T>) -> Outcome<T> {
        let begun = Instant::now();
        let mut has_told = false;
        let mut last_size = 0;
        let mut last_heartbeat = begun;
        loop {
            let claim = File::create_new(path).map(|file| Self::hold(path, file));
            if let Some(result) = find() {
                return Outcome::Done(result);
            }
            if !claim.as_ref().is_err_and(|cause| cause.kind() == io::ErrorKind::AlreadyExists) {
                return Outcome::Mine(claim.ok());
            }
            // Opened anew, since NFS shows a file's growth only then.
            let holder = fs::read_to_string(path).unwrap_or_default();
            let size = fs::metadata(path).map_or(0, |found| found.len());
            if size != last_size {
                last_size = size;
                last_heartbeat = Instant::now();
            }
            if has_ended(&holder) || last_heartbeat.elapsed() > ABANDONED {
                if fs::remove_file(path).is_err_and(|cause| cause.kind() != io::ErrorKind::NotFound) {
                    return Outcome::Mine(None);
                }
                last_heartbeat = Instant::now();
                continue;
            }
            // A job's own ranks often wait for each other for a moment, which is no news.
            let is_long = begun.elapsed() > Duration::from_secs(1);
            if is_long && !has_told {
                has_told = true;
                tracing::info!("waiting for another rank or job that is {doing}");
            }
            sleep(if is_long { HEARTBEAT } else { Duration::from_millis(10) });
        }
    }

    fn hold(path: &Path, mut file: File) -> Self {
        let _ = writeln!(file, "{} {}", std::process::id(), process_table());
        let (_heartbeat, ended) = mpsc::channel();
        let _ = thread::Builder::new().name("claim".into()).spawn(move || {
            while ended.recv_timeout(HEARTBEAT) == Err(RecvTimeoutError::Timeout) {
                let _ = file.write_all(b".").and_then(|()| file.sync_data());
            }
        });
        Self { path: path.to_owned(), _heartbeat }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

/// The same for processes whose ids mean the same.
fn process_table() -> String {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
    format!("{}/{}", boot.trim(), fs::read_link("/proc/self/ns/pid").unwrap_or_default().display())
}

/// Spares the rerun of a killed job the wait.
fn has_ended(holder: &str) -> bool {
    let Some((pid, table)) = holder.lines().next().and_then(|line| line.split_once(' ')) else { return false };
    let Some(pid) = pid.parse().ok().filter(|&pid| pid > 0).and_then(Pid::from_raw) else { return false };
    // Not by `/proc`, which may be that of another PID namespace.
    table == process_table() && test_kill_process(pid) == Err(Errno::SRCH)
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering};

    use super::*;

    #[test]
    fn one_holds_it_at_a_time_and_a_dead_holder_is_passed_over() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("claim");
        fs::write(&path, format!("{} {}\n", i32::MAX, process_table())).unwrap();
        let take = || Claim::take(&path, "working", || None::<()>);
        assert!(matches!(take(), Outcome::Mine(Some(_))));

        let inside = AtomicUsize::new(0);
        let work = || {
            let _claim = take();
            assert_eq!(inside.fetch_add(1, Ordering::SeqCst), 0);
            sleep(Duration::from_millis(5));
            inside.fetch_sub(1, Ordering::SeqCst);
        };
        thread::scope(|scope| (0..6).for_each(|_| drop(scope.spawn(work))));
        assert!(!path.exists());
    }
}
