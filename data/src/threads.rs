//! The threads that hash and tokenise.

use std::time::Duration;

use flatshard_base::{Error, ErrorKind, Result};
use rayon::{ThreadPool, ThreadPoolBuilder};

/// One for each core, or only one if the system refuses so many. rayon's global pool would panic, and would keep its
/// threads through all of the training.
pub(crate) fn pool() -> Result<ThreadPool> {
    let with_one_thread = |refusal| {
        tracing::warn!("reading data on one thread, as more cannot start: {refusal}");
        // Those that did start count until they have ended.
        std::thread::sleep(Duration::from_millis(200));
        ThreadPoolBuilder::new().num_threads(1).build()
    };
    ThreadPoolBuilder::new().build().or_else(with_one_thread).map_err(|cause| {
        let remedy = "raise `ulimit -u` or `ulimit -v`, or the container's pids limit";
        Error::new(ErrorKind::Io, format_args!("cannot start a thread: {cause}; {remedy}"))
    })
}
