//! A node's rank processes, none of which outlives the launcher.

use std::ffi::c_int;
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Command, ExitStatus, Stdio};

/// Leaves a shell behind that kills its process group as soon as its input closes, as it does however the launcher
/// ends. The kernel's own signal on a parent's death reaches the ranks, but not what they have started.
const REAPER: &str = "trap '' HUP INT TERM USR1 USR2 TSTP; exec 3<&0; (read line <&3; kill -s KILL 0) &";

/// The ranks share a process group, which is killed when this is dropped.
pub(super) struct WorkerGroup {
    /// In the order of their start, with the exit status once known.
    ranks: Vec<(Child, Option<ExitStatus>)>,
    /// The process group, and the reaper's input. The reaper keeps the group's number from being reused.
    reaper: Option<(i32, ChildStdin)>,
}

impl WorkerGroup {
    pub fn new() -> Self {
        let start_reaper = || {
            let mut shell = Command::new("/bin/sh");
            shell
                .args(["-c", REAPER])
                .process_group(0)
                .stdin(Stdio::piped())
                .stdout(Stdio::null())
                .stderr(Stdio::null());
            let mut shell = shell.spawn().ok()?;
            let input = shell.stdin.take();
            shell.wait().ok().filter(ExitStatus::success).and(Some((shell.id() as i32, input?)))
        };
        // In an image without a shell, each rank leads a group of its own.
        Self { ranks: Vec::new(), reaper: start_reaper() }
    }

    pub fn start(&mut self, mut command: Command) -> io::Result<()> {
        let launcher = std::process::id();
        command.process_group(self.reaper.as_ref().map_or(0, |(group, _)| *group));
        // SAFETY: the closure makes only calls that are allowed between fork and exec.
        unsafe {
            command.pre_exec(move || {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong);
                // Outside the terminal's group, a write to it would otherwise stop the rank under `stty tostop`.
                libc::signal(libc::SIGTTOU, libc::SIG_IGN);
                if libc::getppid() as u32 == launcher { Ok(()) } else { Err(io::ErrorKind::BrokenPipe.into()) }
            });
        }
        self.ranks.push((command.spawn()?, None));
        Ok(())
    }

    /// Every rank's process id and, if it has ended, how.
    pub fn poll(&mut self) -> Vec<(u32, Option<ExitStatus>)> {
        let poll = |(child, status): &mut (Child, Option<ExitStatus>)| {
            *status = status.or_else(|| child.try_wait().ok().flatten());
            (child.id(), *status)
        };
        self.ranks.iter_mut().map(poll).collect()
    }

    /// Signals the ranks and all that they have started.
    pub fn signal(&self, signal: c_int) {
        let running = self.ranks.iter().filter(|(_, status)| status.is_none()).map(|(child, _)| child.id() as i32);
        let groups: Vec<_> = self.reaper.as_ref().map_or_else(|| running.collect(), |(group, _)| vec![*group]);
        for group in groups {
            // SAFETY: it takes no pointer.
            unsafe { libc::killpg(group, signal) };
        }
    }
}

impl Drop for WorkerGroup {
    fn drop(&mut self) {
        self.signal(libc::SIGKILL);
        // Also one that has left the group.
        for (child, _) in &mut self.ranks {
            let _ = child.kill();
        }
        for (child, _) in &mut self.ranks {
            let _ = child.wait();
        }
    }
}
