//! `--post-save-command`: run after each commit, one at a time, beside the training.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::{Arc, Mutex, PoisonError, mpsc};
use std::thread::{self, JoinHandle};

use flatshard_kernels::{Error, ErrorKind, Result};

use crate::shell;

pub(super) struct PostSaveHook {
    queue: mpsc::Sender<(u64, PathBuf)>,
    /// The steps that the command has not finished with, which must not be removed.
    pending: Arc<Mutex<BTreeSet<u64>>>,
    thread: JoinHandle<()>,
}

impl PostSaveHook {
    pub fn start(command: String) -> Result<Self> {
        let (queue, checkpoints) = mpsc::channel::<(u64, PathBuf)>();
        let pending = Arc::<Mutex<BTreeSet<u64>>>::default();
        let unfinished = pending.clone();
        let serve = move || {
            for (step, path) in checkpoints {
                run(&command, step, &path);
                unfinished.lock().unwrap_or_else(PoisonError::into_inner).remove(&step);
            }
        };
        let thread = thread::Builder::new().name("post-save".into()).spawn(serve);
        let thread = thread.map_err(|cause| Error::new(ErrorKind::Io, cause).context("cannot start a thread"))?;
        Ok(Self { queue, pending, thread })
    }

    pub fn add(&self, step: u64, path: &Path) {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner).insert(step);
        let _ = self.queue.send((step, path.to_owned()));
    }

    pub fn pending_steps(&self) -> Vec<u64> {
        self.pending.lock().unwrap_or_else(PoisonError::into_inner).iter().copied().collect()
    }

    /// Waits until the command has run for every checkpoint.
    pub fn finish(self) {
        if !self.pending_steps().is_empty() {
            tracing::info!("waiting for --post-save-command");
        }
        drop(self.queue);
        let _ = self.thread.join();
    }
}

fn run(command: &str, step: u64, path: &Path) {
    let mut shell = shell::command(command);
    // The path is an argument, so no character in it is ever part of the command.
    shell.arg("sh").arg(path);
    shell.env("FLATSHARD_CHECKPOINT", path).env("FLATSHARD_STEP", step.to_string());
    shell.stdin(Stdio::null()).stdout(std::io::stderr());
    let failure = match shell.status() {
        Ok(status) if status.success() => return,
        Ok(status) => status.to_string(),
        Err(cause) => cause.to_string(),
    };
    tracing::warn!("--post-save-command failed for {} ({failure}); the run goes on", path.display());
}
