//! What a device shares with its streams and allocations.

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use crate::cuda::Context;
use crate::first_error::FirstError;
use crate::span::Queued;
use crate::{Event, Result, Threads};

/// What a device's allocator has handed out.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Bytes held now.
    pub bytes: usize,
    /// The most bytes ever held at once.
    pub peak_bytes: usize,
    /// How many allocations were ever made.
    pub allocations: usize,
}

/// What a device's streams have in common.
pub(crate) struct DeviceState {
    pub(crate) id: u64,
    pub(crate) cuda: Option<Arc<Context>>,
    pub(crate) threads: Threads,
    pub(crate) timeline: Mutex<Weak<Queued>>,
    pub(crate) failure: Arc<FirstError>,
    pub(crate) counters: Arc<Mutex<MemoryUse>>,
}

impl DeviceState {
    pub(crate) fn new(cuda: Option<Arc<Context>>, threads: usize) -> Arc<Self> {
        Arc::new(Self {
            id: RandomState::new().hash_one(()),
            cuda,
            threads: Threads::new(threads),
            timeline: Mutex::default(),
            failure: Arc::default(),
            counters: Arc::default(),
        })
    }

    pub(crate) fn new_event(&self, timed: bool) -> Result<Event> {
        Event::new(self.cuda.as_ref(), &self.failure, timed)
    }
}
