//! The threads that share one CPU operation.

use std::sync::{Arc, OnceLock};

use rayon::prelude::*;

/// A CPU device's compute threads, started when an operation first needs several.
#[derive(Clone)]
pub struct Threads {
    count: usize,
    pool: Arc<OnceLock<Option<rayon::ThreadPool>>>,
}

impl Threads {
    pub(crate) fn new(count: usize) -> Self {
        Self { count: count.max(1), pool: Arc::default() }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    /// Runs `work` where rayon's parallel iterators use these threads.
    pub fn install<R: Send>(&self, work: impl FnOnce() -> R + Send) -> R {
        let pool = self.pool.get_or_init(|| {
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.count);
            let pool = builder.thread_name(|index| format!("flatshard-cpu-{index}")).build();
            pool.inspect_err(|cause| tracing::warn!("cannot start {} compute threads: {cause}", self.count)).ok()
        });
        match pool {
            Some(pool) => pool.install(work),
            None => work(),
        }
    }

    /// Runs `task(0)` to `task(tasks - 1)`, in any order. One task, or one thread, runs on the caller's.
    pub fn for_each(&self, tasks: usize, task: impl Fn(usize) + Send + Sync) {
        if self.count == 1 || tasks <= 1 {
            (0..tasks).for_each(task);
        } else {
            let task: &(dyn Fn(usize) + Send + Sync) = &task;
            self.install(|| (0..tasks).into_par_iter().for_each(task));
        }
    }
}
