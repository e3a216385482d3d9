//! Watching one attempt's ranks until all have ended, and finding the first cause if they fail.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result};

use super::crew::Crew;
use super::report::Inbox;
use super::signals::{self, Signals};
use crate::World;
use crate::control::message::{Blame, Verdict};
use crate::identity::Identity;

const POLL: Duration = Duration::from_millis(10);
/// After a failure, the other ranks have this long to say what they know and to exit.
const GRACE: Duration = Duration::from_secs(2);

pub(super) struct Supervisor<'a> {
    pub crew: Crew,
    pub inbox: Inbox,
    /// The launchers of all nodes.
    pub nodes: &'a World,
    pub first_rank: usize,
    /// How many signals to end have come.
    pub stops: &'a mut usize,
}

struct Exit {
    rank: usize,
    pid: u32,
    status: ExitStatus,
}

impl Supervisor<'_> {
    pub fn run(mut self, signals: Signals) -> Result<()> {
        let (mut report, mut exits, mut failed_at) = (None, Vec::<Exit>::new(), None);
        loop {
            self.forward(&signals)?;
            let ranks = self.crew.poll();
            report = report.or(self.inbox.take_first());
            for (rank, &(pid, status)) in (self.first_rank..).zip(&ranks) {
                let is_new = |status: &ExitStatus| !status.success() && exits.iter().all(|exit| exit.rank != rank);
                exits.extend(status.filter(is_new).map(|status| Exit { rank, pid, status }));
            }
            let failed = report.is_some() || !exits.is_empty() || self.nodes.check().is_err();
            let out_of_time = failed && failed_at.get_or_insert_with(Instant::now).elapsed() > GRACE;
            if out_of_time || ranks.iter().all(|(_, status)| status.is_some()) {
                return if failed { Err(self.first_cause(report, &exits)) } else { Ok(()) };
            }
            thread::sleep(POLL);
        }
    }

    /// Ranks may take as long as they need over a first SIGINT or SIGTERM, such as to save. The third kills them.
    fn forward(&mut self, signals: &Signals) -> Result<()> {
        while let Some(signal) = signals.take() {
            self.crew.signal(signal);
            if signal == libc::SIGTSTP {
                signals::stop_this_process();
                self.crew.signal(libc::SIGCONT);
            }
            *self.stops += usize::from([libc::SIGINT, libc::SIGTERM].contains(&signal));
            if *self.stops >= 3 {
                return Err(Error::caller(format_args!(
                    "the ranks were killed at the third {}",
                    signals::name(signal)
                )));
            }
        }
        Ok(())
    }

    fn first_cause(&self, report: Option<Verdict>, exits: &[Exit]) -> Error {
        let how = |exit: &Exit| match (exit.status.signal(), exit.status.code()) {
            (Some(signal), _) => format!("was killed by {}", signals::name(signal)),
            (None, code) => format!("exited with status {}", code.unwrap_or_default()),
        };
        let plain = |exit: &Exit| {
            let mut who = Identity::of_this_process(exit.rank, false);
            who.process.iter_mut().for_each(|process| process.pid = exit.pid);
            format!("{who} {}", how(exit))
        };
        // A rank that dies while the ranks connect can cause an error in another that does not name it.
        let killed_first = exits.first().filter(|exit| exit.status.signal() == Some(libc::SIGKILL));
        let message = match (report, killed_first) {
            (Some(Verdict { blame: Blame::Gone(rank), message }), _) => {
                let exit = exits.iter().find(|exit| exit.rank == rank);
                message + &exit.map(|exit| format!(": it {}", how(exit))).unwrap_or_default()
            }
            (_, Some(exit)) => plain(exit),
            (Some(verdict), None) => verdict.message,
            (None, None) => match (self.nodes.check(), exits.first()) {
                (Err(elsewhere), _) => return elsewhere,
                (Ok(()), exit) => exit.map(plain).unwrap_or_default(),
            },
        };
        Error::new(ErrorKind::Peer, message)
    }
}
