//! The threads that share one CPU operation.

use std::any::Any;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// How long a thread without a task stays awake for the others. Waking it would take about as long.
const SPIN: Duration = Duration::from_micros(100);

/// A CPU device's compute threads: the one that runs an operation, and helpers that start when they are first needed.
#[derive(Clone)]
pub struct Threads {
    count: usize,
    helpers: Arc<OnceLock<Option<rayon::ThreadPool>>>,
}

impl Threads {
    pub(crate) fn new(count: usize) -> Self {
        Self { count: count.max(1), helpers: Arc::default() }
    }

    /// How many there are.
    pub fn count(&self) -> usize {
        self.count
    }

    fn helpers(&self) -> Option<&rayon::ThreadPool> {
        let start = || {
            let builder = rayon::ThreadPoolBuilder::new().num_threads(self.count - 1);
            let pool = builder.thread_name(|index| format!("flatshard-cpu-{index}")).build();
            pool.inspect_err(|cause| tracing::warn!("cannot start {} compute threads: {cause}", self.count)).ok()
        };
        self.helpers.get_or_init(start).as_ref()
    }

    /// Runs `task(0)` to `task(tasks - 1)`, in any order. The caller starts at once, and never waits for a helper that
    /// is asleep or busy elsewhere, so a task may call this too.
    pub fn for_each(&self, tasks: usize, task: impl Fn(usize) + Send + Sync) {
        self.share(tasks, &task);
    }

    fn share(&self, tasks: usize, task: &(dyn Fn(usize) + Sync)) {
        let wanted = self.count.min(tasks).saturating_sub(1);
        let helpers = if wanted > 0 { self.helpers() } else { None };
        let Some(helpers) = helpers else { return (0..tasks).for_each(task) };
        // SAFETY: only the lifetime changes. `Batch::work` follows the pointer only while this function waits below.
        let task = unsafe { std::mem::transmute::<*const (dyn Fn(usize) + Sync + '_), Task>(task) };
        let batch = Arc::new(Batch {
            task,
            tasks,
            next: AtomicUsize::new(0),
            finished: AtomicUsize::new(0),
            panic: Mutex::new(None),
            ended: Condvar::new(),
        });
        for batch in std::iter::repeat_n(batch.clone(), wanted) {
            helpers.spawn(move || batch.work());
        }
        batch.work();
        let mut panic = batch.panic.lock();
        batch.ended.wait_while(&mut panic, |_| !batch.has_ended());
        if let Some(panic) = panic.take() {
            resume_unwind(panic);
        }
    }
}

type Task = *const (dyn Fn(usize) + Sync);

/// The tasks of one call. A helper may get to it after the call has returned, and then finds no task left.
struct Batch {
    task: Task,
    tasks: usize,
    next: AtomicUsize,
    finished: AtomicUsize,
    panic: Mutex<Option<Box<dyn Any + Send>>>,
    ended: Condvar,
}

// SAFETY: the pointer stands for a shared reference to something that is `Sync`.
unsafe impl Send for Batch {}
// SAFETY: as above.
unsafe impl Sync for Batch {}

impl Batch {
    fn has_ended(&self) -> bool {
        self.finished.load(Acquire) == self.tasks
    }

    fn work(&self) {
        loop {
            let index = self.next.fetch_add(1, Relaxed);
            if index >= self.tasks {
                break;
            }
            // SAFETY: the call that lends the task does not return before this index counts as finished.
            if let Err(panic) = catch_unwind(AssertUnwindSafe(|| unsafe { (*self.task)(index) })) {
                self.panic.lock().get_or_insert(panic);
            }
            if self.finished.fetch_add(1, AcqRel) + 1 == self.tasks {
                let _not_between_check_and_sleep = self.panic.lock();
                self.ended.notify_one();
            }
        }
        let idle_since = Instant::now();
        while !self.has_ended() && idle_since.elapsed() < SPIN {
            std::hint::spin_loop();
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Barrier;

    use super::*;
    use crate::panic_message;

    #[test]
    fn nested_tasks_all_run_once() {
        let threads = Threads::new(3);
        for side in (0..2000).map(|round| round % 7) {
            let runs: Vec<AtomicUsize> = (0..side * side).map(|_| 0.into()).collect();
            threads
                .for_each(side, |row| threads.for_each(side, |col| _ = runs[row * side + col].fetch_add(1, Relaxed)));
            assert!(runs.into_iter().all(|count| count.into_inner() == 1));
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_once_all_threads_have_finished() {
        let threads = Threads::new(3);
        let all_running = Barrier::new(3);
        let finished = AtomicUsize::new(0);
        for failing in 0..3 {
            let task = |index| {
                all_running.wait();
                assert!(index != failing, "task {index} failed");
                std::thread::sleep(20 * SPIN);
                finished.fetch_add(1, Relaxed);
            };
            let panic = catch_unwind(AssertUnwindSafe(|| threads.for_each(3, task))).unwrap_err();
            assert_eq!(panic_message(&*panic), format!("task {failing} failed"));
            assert_eq!(finished.swap(0, Relaxed), 2);
        }
    }
}
