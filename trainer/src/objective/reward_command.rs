//! The process of `--reward-command`. Model text reaches it only as JSON on its stdin.

use std::io::{BufRead, BufReader, Read, Write};
use std::process::{Child, Stdio};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result, ensure, printable};
use rustix::process::{Pid, Signal, kill_process_group};

use crate::{shell, signals};

/// A longer line is no number.
const MAX_ANSWER_BYTES: u64 = 200;
/// How often a wait looks for a signal.
const POLL: Duration = Duration::from_millis(100);
/// How long it may take to exit once its stdin or stdout has closed.
const GRACE: Duration = Duration::from_secs(2);
/// How long a line too many is waited for.
const SETTLE: Duration = Duration::from_millis(20);

pub(super) struct RewardCommand {
    child: Child,
    /// Each side has a thread, so that neither a full pipe nor a command that reads nothing can block a step.
    requests: Option<Sender<String>>,
    answers: Receiver<String>,
    timeout: Duration,
}

impl RewardCommand {
    pub fn start(command: &str, timeout_seconds: f64) -> Result<Self> {
        let failed = |cause| Error::new(ErrorKind::Io, cause).context("cannot start --reward-command");
        let mut shell = shell::command(command);
        shell.stdin(Stdio::piped()).stdout(Stdio::piped()).env("PYTHONUNBUFFERED", "1");
        let mut child = shell.spawn().map_err(failed)?;
        let pipes = child.stdin.take().zip(child.stdout.take());
        let (requests, to_write) = mpsc::channel::<String>();
        let (read, answers) = mpsc::sync_channel(1024);
        let timeout = Duration::try_from_secs_f64(timeout_seconds).unwrap_or(Duration::MAX);
        let this = Self { child, requests: Some(requests), answers, timeout };
        let Some((mut stdin, stdout)) = pipes else { return Ok(this) };

        let write = move || to_write.iter().try_for_each(|line| stdin.write_all(line.as_bytes()));
        let read = move || {
            let mut stdout = BufReader::new(stdout);
            let mut line = Vec::new();
            while (&mut stdout).take(MAX_ANSWER_BYTES).read_until(b'\n', &mut line).is_ok_and(|bytes| bytes > 0) {
                read.send(String::from_utf8_lossy(&std::mem::take(&mut line)).trim().to_owned())?;
            }
            Ok::<_, mpsc::SendError<String>>(())
        };
        thread::Builder::new().name("reward requests".into()).spawn(write).map_err(failed)?;
        thread::Builder::new().name("reward answers".into()).spawn(read).map_err(failed)?;
        Ok(this)
    }

    /// The reward for each of the `requests`, which are lines of JSON. `place` says where one's record is.
    pub fn rewards(&mut self, requests: Vec<String>, place: impl Fn(usize) -> String) -> Result<Vec<f64>> {
        // At once, since this rank may be ended as soon as another has heard of the failure.
        self.ask(requests, place).inspect_err(|_| self.kill())
    }

    fn kill(&mut self) {
        // Until it is waited for, its id is no other process's.
        if matches!(self.child.try_wait(), Ok(None)) {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }

    fn ask(&mut self, requests: Vec<String>, place: impl Fn(usize) -> String) -> Result<Vec<f64>> {
        self.check_is_silent(Duration::ZERO)?;
        let count = requests.len();
        for (request, pipe) in requests.into_iter().zip(self.requests.iter().cycle()) {
            // If it has gone, its missing answer says so.
            let _ = pipe.send(request + "\n");
        }
        let answer =
            |index| self.next_answer().map_err(|error| error.context(format_args!("for a sample of {}", place(index))));
        let rewards = (0..count).map(answer).collect::<Result<_>>()?;
        self.check_is_silent(SETTLE).map(|()| rewards)
    }

    fn next_answer(&mut self) -> Result<f64> {
        let begun = Instant::now();
        let answer = loop {
            match self.answers.recv_timeout(POLL.min(self.timeout)) {
                Ok(answer) => break answer,
                Err(RecvTimeoutError::Disconnected) => return Err(self.cause_of_its_end()),
                Err(RecvTimeoutError::Timeout) if begun.elapsed() > GRACE => signals::check()?,
                Err(RecvTimeoutError::Timeout) => {}
            }
            ensure!(
                begun.elapsed() < self.timeout,
                "--reward-command gave no answer in {:?}; it must write and flush one line for each that it reads, or needs a \
                 longer --reward-timeout",
                self.timeout
            );
        };
        let reward = answer.parse::<f64>().ok().filter(|&reward| (reward as f32).is_finite());
        reward.ok_or_else(|| {
            Error::invalid(format_args!(
                "--reward-command answered \"{}\", which is no finite number; anything else belongs on its stderr",
                printable(&answer)
            ))
        })
    }

    /// One line too many would give all later samples the rewards of others.
    fn check_is_silent(&self, wait: Duration) -> Result<()> {
        match self.answers.recv_timeout(wait) {
            Ok(line) => Err(Error::invalid(format_args!(
                "--reward-command wrote more lines than it read, such as \"{}\"; anything but rewards belongs on its stderr",
                printable(&line)
            ))),
            Err(_) => Ok(()),
        }
    }

    fn cause_of_its_end(&mut self) -> Error {
        let cause = self.wait_briefly().map_or("closed its stdout".to_owned(), |status| format!("ended ({status})"));
        Error::invalid(format_args!("--reward-command {cause} before it answered; it must go on until its stdin ends"))
    }

    fn wait_briefly(&mut self) -> Option<std::process::ExitStatus> {
        let begun = Instant::now();
        loop {
            match self.child.try_wait() {
                Ok(None) if begun.elapsed() < GRACE => thread::sleep(Duration::from_millis(5)),
                status => return status.ok().flatten(),
            }
        }
    }
}

impl Drop for RewardCommand {
    fn drop(&mut self) {
        self.requests = None;
        self.wait_briefly();
        self.kill();
    }
}
