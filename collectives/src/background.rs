//! Work in the background, such as a save, that an orderly stop must not cut short.

use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Weak};

use flatshard_kernels::{Error, Result};
use parking_lot::Mutex;

/// While it lives, [`World::stop`](crate::World::stop) waits for the work, and takes on its failure.
pub struct Awaited {
    _failure: Arc<Mutex<Receiver<Error>>>,
}

#[derive(Default)]
pub(crate) struct Background(Mutex<Vec<Weak<Mutex<Receiver<Error>>>>>);

impl Background {
    /// The work sends its failure, or ends by dropping the sender.
    pub fn begin(&self) -> (Sender<Error>, Awaited) {
        let (sender, receiver) = mpsc::channel();
        let failure = Arc::new(Mutex::new(receiver));
        let mut all = self.0.lock();
        all.retain(|work| work.strong_count() > 0);
        all.push(Arc::downgrade(&failure));
        (sender, Awaited { _failure: failure })
    }

    /// Waits for all of it, and returns the first failure.
    pub fn wait(&self) -> Result<()> {
        let all = Vec::from_iter(self.0.lock().iter().filter_map(Weak::upgrade));
        let failures = Vec::from_iter(all.iter().filter_map(|failure| failure.lock().recv().ok()));
        failures.into_iter().next().map_or(Ok(()), Err)
    }
}
