//! A CPU stream: a worker thread that runs queued jobs in order.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, mpsc};

use parking_lot::{Condvar, Mutex};

use crate::first_error::FirstError;
use crate::{Error, ErrorKind, Result, explain_limit, panic_message};

pub(crate) type Job = Box<dyn FnOnce() -> Result<()> + Send>;

#[derive(Default)]
struct Progress {
    state: Mutex<Counts>,
    moved: Condvar,
}

#[derive(Default)]
struct Counts {
    finished: u64,
    /// The job counts that somebody sleeps on. Waking them after every job would cost more than small jobs do.
    awaited: Vec<u64>,
}

/// A place in a stream's queue.
#[derive(Clone)]
pub(crate) struct QueuePosition {
    progress: Arc<Progress>,
    jobs: u64,
}

impl QueuePosition {
    pub(crate) fn is_reached(&self) -> bool {
        self.progress.state.lock().finished >= self.jobs
    }

    pub(crate) fn wait(&self) {
        let mut state = self.progress.state.lock();
        while state.finished < self.jobs {
            state.awaited.push(self.jobs);
            self.progress.moved.wait(&mut state);
        }
    }
}

#[derive(Default)]
struct Queue {
    /// The worker starts with the first job, and ends when this is dropped.
    sender: Option<mpsc::Sender<Job>>,
    queued: u64,
}

pub(crate) struct HostStream {
    name: String,
    queue: Mutex<Queue>,
    progress: Arc<Progress>,
}

impl HostStream {
    pub(crate) fn new(name: &str) -> Self {
        Self { name: format!("flatshard-{name}"), queue: Mutex::default(), progress: Arc::default() }
    }

    pub(crate) fn enqueue(&self, failure: &Arc<FirstError>, job: Job) {
        let mut queue = self.queue.lock();
        if queue.sender.is_none() {
            let (sender, jobs) = mpsc::channel();
            let for_worker = failure.clone();
            let progress = self.progress.clone();
            match std::thread::Builder::new().name(self.name.clone()).spawn(move || work(&jobs, &for_worker, &progress))
            {
                Ok(_) => queue.sender = Some(sender),
                Err(cause) => failure.fail(Error::new(
                    ErrorKind::Device,
                    format_args!("cannot start a thread: {}", explain_limit(&cause)),
                )),
            }
        }
        if queue.sender.as_ref().is_some_and(|sender| sender.send(job).is_ok()) {
            queue.queued += 1;
        }
    }

    /// The place after all that is queued now.
    pub(crate) fn position(&self) -> QueuePosition {
        QueuePosition { progress: self.progress.clone(), jobs: self.queue.lock().queued }
    }
}

fn work(jobs: &mpsc::Receiver<Job>, failure: &FirstError, progress: &Progress) {
    for job in jobs {
        // After a failure jobs are dropped but still counted, so that every wait ends.
        let outcome = catch_unwind(AssertUnwindSafe(move || failure.check().and_then(|()| job())));
        let outcome = outcome.unwrap_or_else(|panic| {
            Err(Error::new(ErrorKind::Device, format_args!("a CPU kernel panicked: {}", panic_message(&*panic))))
        });
        if let Err(error) = outcome {
            failure.fail(error);
        }
        let mut state = progress.state.lock();
        state.finished += 1;
        if state.awaited.contains(&state.finished) {
            state.awaited.clear();
            progress.moved.notify_all();
        }
    }
}
