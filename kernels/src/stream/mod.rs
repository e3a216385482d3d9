//! Ordered queues of device work.

mod copy;
#[cfg(test)]
mod tests;

use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use easy_ext::ext;

use crate::cuda::CudaStream;
use crate::device_state::DeviceState;
use crate::event::{Kind, Record};
use crate::host_stream::HostStream;
use crate::in_flight::InFlight;
use crate::{Error, Event, Result, Threads, View, ensure};

enum Queue {
    Host(HostStream),
    Cuda(CudaStream),
}

/// A queue of work on a device, run in order while the host goes on: a CUDA stream, or a CPU thread with its rules.
///
/// Clones are the same stream.
///
/// ```
/// # use flatshard_kernels::*;
/// let device = Device::cpu();
/// let matrix = device.tensor(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?;
/// let stream = device.stream();
/// let top = matrix.view().slice_rows(0..1)?;
/// let bottom = matrix.view().slice_rows(1..2)?;
/// stream.copy(top, bottom)?; // only queued
/// assert_eq!(stream.read::<f32>(matrix.view())?, [1.0, 2.0, 1.0, 2.0]); // waits
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone)]
pub struct Stream {
    /// No other stream of the process ever has it.
    pub(crate) id: u64,
    pub(crate) state: Arc<DeviceState>,
    name: Arc<str>,
    queue: Arc<Queue>,
    pub(crate) in_flight: Arc<InFlight>,
}

impl Stream {
    pub(crate) fn on_host(state: &Arc<DeviceState>, name: &str) -> Self {
        Self::new(state, name, Queue::Host(HostStream::new(name)))
    }

    pub(crate) fn on_gpu(state: &Arc<DeviceState>, name: &str, stream: CudaStream) -> Self {
        Self::new(state, name, Queue::Cuda(stream))
    }

    fn new(state: &Arc<DeviceState>, name: &str, queue: Queue) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let id = NEXT_ID.fetch_add(1, Ordering::Relaxed);
        Self { id, state: state.clone(), name: name.into(), queue: Arc::new(queue), in_flight: Arc::default() }
    }

    /// The `CUstream`, for launching one's own kernels, or `None` on a CPU.
    pub fn cuda_handle(&self) -> Option<*mut c_void> {
        self.cuda().map(CudaStream::handle)
    }

    /// Waits for all that is queued, and returns the device's failure if there was one.
    pub fn synchronize(&self) -> Result<()> {
        match &*self.queue {
            Queue::Host(host) => {
                host.position().wait();
                self.state.failure.check()
            }
            Queue::Cuda(cuda) => crate::cuda::poll(&self.state.failure, || cuda.is_idle()),
        }
    }

    pub(crate) fn check_ownership(&self, operation: &str, inputs: &[View<'_>], outputs: &[View<'_>]) -> Result<()> {
        for view in inputs.iter().chain(outputs) {
            // Also on one processor: nothing orders two devices' streams, so their work would race.
            ensure!(
                view.memory().device == self.state.id,
                "{operation}: {view:?} is on another device than the stream: make one `Device`, and clone it"
            );
            ensure!(
                view.admits(self.id),
                "{operation}: {view:?} belongs to another stream than `{}`, and the two would race: an optimizer works \
                 only on `Shard::stream`, and shares no tensor with the model",
                self.name
            );
        }
        for view in outputs {
            ensure!(view.is_writable(), "{operation}: the output {view:?} is read-only");
            ensure!(!view.is_fitting(), "{operation} cannot fit an FP8 scale to {view:?}: use `fit_scale`");
        }
        Ok(())
    }
}

/// What the other crates need of a stream.
#[ext(StreamInternals)]
pub impl Stream {
    /// The CUDA stream, which launches kernels.
    fn cuda(&self) -> Option<&CudaStream> {
        match &*self.queue {
            Queue::Host(_) => None,
            Queue::Cuda(cuda) => Some(cuda),
        }
    }

    /// As [`copy`](Stream::copy), from any device on the same GPU.
    ///
    /// # Safety
    /// Events must order the copy after the other device's writes to `from`, and before its next ones.
    unsafe fn copy_from_peer(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        let is_same_gpu = self.cuda().is_some_and(|cuda| from.memory().ordinal == Some(cuda.context().ordinal()));
        ensure!(is_same_gpu, "copy: {from:?} is not on the stream's GPU");
        self.check_views("copy", &[], &[to])?;
        self.queue_copy(from, to)
    }

    /// What it is for, such as `compute`.
    fn name(&self) -> &Arc<str> {
        &self.name
    }

    /// The threads that a CPU operation may spread over.
    fn threads(&self) -> Threads {
        self.state.threads.clone()
    }

    /// Queues a job on a CPU stream. If it fails or panics, so does the device.
    fn enqueue_host(&self, job: impl FnOnce() -> Result<()> + Send + 'static) {
        match &*self.queue {
            Queue::Host(host) => host.enqueue(&self.state.failure, Box::new(job)),
            Queue::Cuda(_) => self.state.failure.fail(Error::invalid("CPU work was queued on a GPU stream")),
        }
    }

    /// Checks that an operation's views are this stream's to work on, and that its outputs may be written. It waits for
    /// any that another stream has on loan.
    fn check_views(&self, operation: &str, inputs: &[View<'_>], outputs: &[View<'_>]) -> Result<()> {
        self.check_ownership(operation, inputs, outputs)?;
        self.in_flight.wait(self, inputs, outputs)
    }

    /// See [`Device::new_event`](crate::internal::DeviceInternals::new_event).
    fn new_event(&self) -> Result<Event> {
        self.state.new_event(false)
    }

    /// Marks the place after all that is queued now.
    fn record(&self, event: &Event) -> Result<()> {
        match (&*self.queue, &*event.kind) {
            (Queue::Host(host), Kind::Host { timed, latest }) => {
                let time = Arc::new(OnceLock::new());
                if *timed {
                    let time = time.clone();
                    self.enqueue_host(move || {
                        time.get_or_init(Instant::now);
                        Ok(())
                    });
                }
                *latest.lock() = Some(Record { position: host.position(), time });
                Ok(())
            }
            (Queue::Cuda(cuda), Kind::Cuda(event)) => cuda.record(event),
            _ => Err(Error::invalid("an event was recorded on another device")),
        }
    }

    /// Holds later work back until the event's latest record is reached. The host does not wait.
    fn wait(&self, event: &Event) -> Result<()> {
        match (&*self.queue, &*event.kind) {
            (Queue::Host(_), Kind::Host { latest, .. }) => {
                let record = latest.lock().clone();
                if let Some(record) = record.filter(|record| !record.position.is_reached()) {
                    self.enqueue_host(move || {
                        record.position.wait();
                        Ok(())
                    });
                }
                Ok(())
            }
            (Queue::Cuda(cuda), Kind::Cuda(event)) => cuda.wait(event),
            _ => Err(Error::invalid("an event was awaited on another device")),
        }
    }

    /// Queues a pause, to provoke races.
    fn delay(&self, pause: Duration) -> Result<()> {
        if let Some(cuda) = self.cuda() {
            return cuda.delay(pause);
        }
        self.enqueue_host(move || {
            std::thread::sleep(pause);
            Ok(())
        });
        Ok(())
    }

    /// See [`Device::fail`](crate::internal::DeviceInternals::fail).
    fn fail(&self, error: Error) {
        self.state.failure.fail(error);
    }

    /// See [`Device::check`](crate::internal::DeviceInternals::check).
    fn check(&self) -> Result<()> {
        self.state.failure.check()
    }
}

impl std::fmt::Debug for Stream {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(if self.cuda().is_some() { "Stream(cuda)" } else { "Stream(cpu)" })
    }
}

/// Lending a view to a stream.
#[ext(ViewLending)]
pub impl<'a> View<'a> {
    /// Narrows a view [for all streams](crate::internal::TensorInternals::for_all_streams) to one.
    fn lent_to(self, stream: &Stream) -> Self {
        self.only_for_stream(stream.id)
    }
}
