//! CUDA events, and waiting for queued work.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::context::Context;
use super::driver::{Driver, EVENT_DISABLE_TIMING, Handle, NOT_READY};
use crate::Result;
use crate::first_error::FirstError;

pub(crate) struct CudaEvent {
    context: Arc<Context>,
    pub(super) handle: Handle,
}

impl CudaEvent {
    pub(crate) fn new(context: &Arc<Context>, timed: bool) -> Result<Self> {
        let mut handle = Handle::NULL;
        let flags = if timed { 0 } else { EVENT_DISABLE_TIMING };
        // SAFETY: the pointer is to a live handle.
        context.call("making an event", |driver| unsafe { (driver.cuEventCreate)(&mut handle, flags) })?;
        Ok(Self { context: context.clone(), handle })
    }

    /// `stream` is a live one of `context`.
    pub(super) fn record(&self, context: &Context, stream: Handle) -> Result<()> {
        // SAFETY: both handles are alive.
        context.call("recording an event", |driver| unsafe { (driver.cuEventRecord)(self.handle, stream) })
    }

    pub(crate) fn is_done(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        query(&self.context, |driver| unsafe { (driver.cuEventQuery)(self.handle) })
    }

    pub(crate) fn seconds_since(&self, start: &Self) -> Result<f64> {
        let mut ms = 0.0;
        // SAFETY: both events are alive, and the pointer is to a live float.
        self.context.call("timing", |d| unsafe { (d.cuEventElapsedTime)(&mut ms, start.handle, self.handle) })?;
        Ok(f64::from(ms) / 1e3)
    }
}

impl Drop for CudaEvent {
    fn drop(&mut self) {
        // SAFETY: the event is ours, and the driver keeps it until queued waits have ended.
        let _ = self.context.call("ending an event", |driver| unsafe { (driver.cuEventDestroy_v2)(self.handle) });
    }
}

pub(super) fn query(context: &Context, call: impl FnOnce(&Driver) -> c_int) -> Result<bool> {
    if context.is_stand_in() {
        return Ok(true);
    }
    let driver = context.enter()?;
    match call(driver) {
        NOT_READY => Ok(false),
        code => driver.check("running queued work", code).map(|()| true),
    }
}

/// Waits by asking, since a call that blocks in the driver could not be ended when another rank dies.
pub(crate) fn poll(failure: &FirstError, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let begun = Instant::now();
    loop {
        failure.check()?;
        if is_done().inspect_err(|error| failure.fail(error.clone()))? {
            return failure.check();
        }
        // A sleep overshoots, and the GPU would idle meanwhile. Only waits longer than a usual step can afford that.
        if begun.elapsed() < Duration::from_secs(2) {
            std::thread::yield_now();
        } else {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}
