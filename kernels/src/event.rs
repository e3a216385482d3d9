//! Marks in a stream, which other streams and the host can wait for.

use std::sync::{Arc, OnceLock};
use std::time::Instant;

use parking_lot::Mutex;

use crate::cuda::{Context, CudaEvent};
use crate::first_error::FirstError;
use crate::host_stream::QueuePosition;
use crate::{Error, Result};

/// A mark in a stream, with CUDA's rules on both devices: a wait is for the record that was latest when the wait was
/// queued, and waiting for an event that was never recorded does nothing.
#[derive(Clone)]
pub struct Event {
    failure: Arc<FirstError>,
    pub(crate) kind: Arc<Kind>,
}

pub(crate) enum Kind {
    Host { timed: bool, latest: Mutex<Option<Record>> },
    Cuda(CudaEvent),
}

#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) position: QueuePosition,
    pub(crate) time: Arc<OnceLock<Instant>>,
}

impl Event {
    pub(crate) fn new(context: Option<&Arc<Context>>, failure: &Arc<FirstError>, timed: bool) -> Result<Self> {
        let kind = match context {
            Some(context) => Kind::Cuda(CudaEvent::new(context, timed)?),
            None => Kind::Host { timed, latest: Mutex::default() },
        };
        Ok(Self { failure: failure.clone(), kind: Arc::new(kind) })
    }

    /// Whether the stream has reached the latest record.
    pub fn is_done(&self) -> Result<bool> {
        match &*self.kind {
            Kind::Host { latest, .. } => Ok(latest.lock().as_ref().is_none_or(|record| record.position.is_reached())),
            Kind::Cuda(event) => event.is_done(),
        }
    }

    /// Waits until the stream has reached the latest record, or the device has failed.
    pub fn synchronize(&self) -> Result<()> {
        match &*self.kind {
            Kind::Host { latest, .. } => {
                let record = latest.lock().clone();
                if let Some(record) = record {
                    record.position.wait();
                }
                self.failure.check()
            }
            Kind::Cuda(event) => crate::cuda::poll(&self.failure, || event.is_done()),
        }
    }

    /// Seconds from `earlier` to this event, by the device's clock. Both must be timed; it waits for both.
    pub fn seconds_since(&self, earlier: &Event) -> Result<f64> {
        earlier.synchronize()?;
        self.synchronize()?;
        if let Kind::Cuda(end) = &*self.kind
            && let Kind::Cuda(start) = &*earlier.kind
        {
            return end.seconds_since(start);
        }
        let time = |event: &Event| match &*event.kind {
            Kind::Host { latest, .. } => latest.lock().as_ref().and_then(|record| record.time.get().copied()),
            Kind::Cuda(_) => None,
        };
        let (end, start) = time(self).zip(time(earlier)).ok_or_else(|| Error::invalid("an event has no time"))?;
        // Each difference stops at zero, and `earlier` may be the later one.
        Ok((end - start).as_secs_f64() - (start - end).as_secs_f64())
    }
}
