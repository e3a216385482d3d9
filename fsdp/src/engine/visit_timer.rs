//! How long a rank's own work takes.
//!
//! Every rank's step takes as long as the slowest rank's, since they wait for each other in collectives. A visit is
//! timed from the moment that its weights are there, so the sum of the visits tells the slow rank from those that wait.

use std::cell::Cell;

use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{Device, Event, Result, Stream};

/// Only so many visits of a pass are timed, which bounds the number of events.
const MAX_VISITS: usize = 4096;

#[derive(Default)]
pub(super) struct VisitTimer {
    /// The start and the end of each visit.
    events: Vec<[Event; 2]>,
    timed: Cell<usize>,
}

impl VisitTimer {
    pub(super) fn restart(&mut self, device: &Device, visits: usize) -> Result<()> {
        while self.events.len() < visits.min(MAX_VISITS) {
            self.events.push([device.new_timed_event()?, device.new_timed_event()?]);
        }
        self.timed.set(0);
        Ok(())
    }

    pub(super) fn time<T>(&self, stream: &Stream, visit: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some([start, end]) = self.events.get(self.timed.get()) else { return visit() };
        stream.record(start)?;
        let output = visit()?;
        stream.record(end)?;
        self.timed.set(self.timed.get() + 1);
        Ok(output)
    }

    pub(super) fn seconds(&self) -> Result<f64> {
        self.events[..self.timed.get()].iter().map(|[start, end]| end.seconds_since(start)).sum()
    }
}
