//! Watching one attempt's ranks until all have ended, and finding the root cause if they fail.

use std::ffi::c_int;
use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind};
use rustix::process::{Pid, WaitId, WaitIdOptions, waitid};
use signal_hook::iterator::exfiltrator::SignalOnly;

use super::report::Inbox;
use super::worker_group::WorkerGroup;
use crate::World;
use crate::control::message::{CauseKind, RootCause};
use crate::identity::Identity;
use crate::signals::{Listener, signal_name};

const POLL: Duration = Duration::from_millis(10);
/// After a failure, the other ranks have this long to say what they know and to exit.
const GRACE: Duration = Duration::from_secs(2);

/// How an attempt ended.
pub(super) enum Outcome {
    Finished,
    /// The ranks ended in order, for this signal.
    Stopped(c_int),
    Failed {
        cause: Error,
        may_restart: bool,
    },
}

pub(super) struct Supervisor<'a> {
    pub workers: WorkerGroup,
    pub inbox: Inbox,
    /// The launchers of all nodes.
    pub nodes: &'a World,
    pub first_rank: usize,
    pub timeout: Duration,
    /// The signals that were passed on to the ranks.
    pub forwarded: Vec<c_int>,
}

struct Exit {
    rank: usize,
    pid: u32,
    status: ExitStatus,
}

impl Supervisor<'_> {
    /// Ranks are outside the terminal's process group, so each signal reaches them once, from `listener`.
    pub fn run(mut self, mut listener: Listener<SignalOnly>) -> Outcome {
        let mut report = None;
        let mut exits = Vec::<Exit>::new();
        let mut failed_at = None;
        let mut stopped_for = Duration::ZERO;
        loop {
            if let Some(signal) = self.forward(&mut listener) {
                let cause = Error::caller(format_args!("the ranks were killed at the third {}", signal_name(signal)));
                return Outcome::Failed { cause, may_restart: false };
            }
            let ranks = self.workers.poll();
            report = report.or(self.inbox.take_first());
            for (rank, &(pid, status)) in (self.first_rank..).zip(&ranks) {
                let is_new = |status: &ExitStatus| !status.success() && exits.iter().all(|exit| exit.rank != rank);
                exits.extend(status.filter(is_new).map(|status| Exit { rank, pid, status }));
            }
            let failed = report.is_some() || !exits.is_empty() || self.nodes.check().is_err();
            let out_of_time = failed && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if out_of_time || ranks.iter().all(|(_, status)| status.is_some()) {
                return if failed { self.judge(report, &exits) } else { Outcome::Finished };
            }

            // Ranks notice a stopped one among them, but only while one of them runs. Polls are counted instead of
            // time, so that a job which is suspended as a whole, with its launcher, goes on afterwards.
            let all_stopped = ranks.iter().all(|&(pid, status)| status.is_some() || is_stopped(pid));
            stopped_for = if all_stopped { stopped_for + POLL } else { Duration::ZERO };
            if stopped_for > self.timeout {
                let index = ranks.iter().position(|(_, status)| status.is_none()).unwrap_or_default();
                let who = identity(self.first_rank + index, ranks[index].0);
                let seconds = self.timeout.as_secs_f64();
                let message = format!("{who} stopped answering for {seconds} s; its process is stopped");
                return Outcome::Failed {
                    cause: Error::new(ErrorKind::Timeout, message),
                    may_restart: !self.must_end(),
                };
            }
            thread::sleep(POLL);
        }
    }

    /// Ranks may take as long as they need over a first SIGINT or SIGTERM, such as to save. It returns the third.
    fn forward(&mut self, listener: &mut Listener<SignalOnly>) -> Option<c_int> {
        for signal in listener.signals.pending() {
            self.workers.signal(signal);
            if signal == libc::SIGTSTP {
                // Returns when this process is continued.
                let _ = signal_hook::low_level::raise(libc::SIGSTOP);
                self.workers.signal(libc::SIGCONT);
                continue;
            }
            self.forwarded.push(signal);
            if self.forwarded.iter().filter(|signal| [libc::SIGINT, libc::SIGTERM].contains(signal)).count() >= 3 {
                return Some(signal);
            }
        }
        None
    }

    /// Whether a signal has asked the job to end. A program may give SIGUSR1 and SIGUSR2 another meaning.
    fn must_end(&self) -> bool {
        self.forwarded.iter().any(|signal| [libc::SIGINT, libc::SIGTERM, libc::SIGHUP].contains(signal))
    }

    fn judge(&self, report: Option<RootCause>, exits: &[Exit]) -> Outcome {
        let cause_kind = report.as_ref().map(|root_cause| root_cause.kind);
        let exited_for = |signal: &&c_int| exits.iter().any(|exit| exit.status.code() == Some(128 + **signal));
        let died_of = |signal: &c_int| exits.iter().any(|exit| exit.status.signal() == Some(*signal));
        match (cause_kind, self.forwarded.iter().find(exited_for)) {
            (Some(CauseKind::Stopped(signal)), _) | (_, Some(&signal)) => Outcome::Stopped(signal),
            _ => {
                let is_refused = [cause_kind, self.nodes.control().mailbox.cause_kind()]
                    .iter()
                    .any(|cause_kind| matches!(cause_kind, Some(CauseKind::Refused(_))));
                let may_restart = !is_refused && !self.must_end() && !self.forwarded.iter().any(died_of);
                Outcome::Failed { cause: self.first_cause(report, exits), may_restart }
            }
        }
    }

    fn first_cause(&self, report: Option<RootCause>, exits: &[Exit]) -> Error {
        let how = |exit: &Exit| match (exit.status.signal(), exit.status.code()) {
            (Some(signal), _) => format!("was killed by {}", signal_name(signal)),
            (None, code) => format!("exited with status {}", code.unwrap_or_default()),
        };
        let plain = |exit: &Exit| format!("{} {}", identity(exit.rank, exit.pid), how(exit));
        // A rank that dies while the ranks connect can cause an error in another that does not name it.
        let killed_first = exits.first().filter(|exit| exit.status.signal() == Some(libc::SIGKILL));
        let message = match (report, killed_first) {
            (Some(RootCause { kind: CauseKind::Gone(rank), message }), _) => {
                let exit = exits.iter().find(|exit| exit.rank == rank);
                message + &exit.map(|exit| format!(": it {}", how(exit))).unwrap_or_default()
            }
            (_, Some(exit)) => plain(exit),
            (Some(root_cause), None) => root_cause.message,
            (None, None) => match (self.nodes.check(), exits.first()) {
                (Err(elsewhere), _) => return elsewhere,
                (Ok(()), exit) => exit.map(plain).unwrap_or_default(),
            },
        };
        Error::new(ErrorKind::Peer, message)
    }
}

fn identity(rank: usize, pid: u32) -> Identity {
    let mut who = Identity::of_this_process(rank, false);
    if let Some(process) = &mut who.process {
        process.pid = pid;
    }
    who
}

/// Whether a signal has stopped the child; a debugger's hold does not count. Not by `/proc`, which may be that of another
/// PID namespace.
fn is_stopped(pid: u32) -> bool {
    let options = WaitIdOptions::STOPPED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    Pid::from_raw(pid as i32).is_some_and(|pid| matches!(waitid(WaitId::Pid(pid), options), Ok(Some(_))))
}
