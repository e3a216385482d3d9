//! Ordered queues of device work.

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
use crate::tensor::ViewInternals;
use crate::{Error, Event, HostView, Result, Scalar, Threads, View, ensure};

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

    /// Queues a copy of `values` into a contiguous view of their type and number. They may be dropped at once.
    pub fn write<T: Scalar>(&self, to: View<'_>, values: &[T]) -> Result<()> {
        self.check_views("write", &[], &[to])?;
        let fits = to.dtype() == T::DTYPE && to.len() == values.len() && to.is_contiguous();
        ensure!(fits, "write: {} values of {} do not fill a contiguous {to:?}", values.len(), T::DTYPE);
        if let Some(cuda) = self.cuda() {
            return cuda.upload(&self.state.failure, to.address(), bytemuck::cast_slice(values));
        }
        let to = to.host();
        let values = values.to_vec();
        self.enqueue_host(move || {
            // SAFETY: the stream's order gives this job the view.
            unsafe { to.slice_mut() }.copy_from_slice(&values);
            Ok(())
        });
        Ok(())
    }

    /// Waits for the stream, and returns the view's elements row by row. `T` must be their type.
    pub fn read<T: Scalar>(&self, from: View<'_>) -> Result<Vec<T>> {
        self.check_views("read", &[from], &[])?;
        ensure!(from.dtype() == T::DTYPE, "read: {from:?} does not hold {}; convert it first", T::DTYPE);
        if let Some(cuda) = self.cuda() {
            let mut values = vec![T::zeroed(); from.len()];
            self.synchronize()?;
            return cuda.download(from, bytemuck::cast_slice_mut(&mut values)).map(|()| values);
        }
        let from = from.host();
        let (sender, receiver) = std::sync::mpsc::channel();
        self.enqueue_host(move || {
            let mut values = Vec::with_capacity(from.rows * from.cols);
            for row in 0..from.rows {
                // SAFETY: the stream's order keeps writers away.
                values.extend_from_slice(unsafe { from.row::<T>(row) });
            }
            let _ = sender.send(values);
            Ok(())
        });
        self.synchronize()?;
        Ok(receiver.recv().unwrap_or_default())
    }

    /// Queues a copy between views of one type, and of one shape unless both are contiguous.
    pub fn copy(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        self.check_views("copy", &[from], &[to])?;
        self.queue_copy(from, to)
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

    fn queue_copy(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        let flat = from.is_contiguous() && to.is_contiguous();
        let fits = from.dtype() == to.dtype() && from.len() == to.len() && (flat || from.rows() == to.rows());
        ensure!(fits, "copy: {from:?} does not fit {to:?}");
        let (from, to) = if flat { (from.reshape(1, to.len())?, to.reshape(1, to.len())?) } else { (from, to) };
        if from.is_empty() || (from.address() == to.address() && from.stride() == to.stride()) {
            return Ok(());
        }
        ensure!(!from.overlaps(to), "copy: {from:?} and {to:?} overlap");
        if let Some(cuda) = self.cuda() {
            return cuda.copy(from, to);
        }
        let from: HostView = from.host();
        let to: HostView = to.host();
        self.enqueue_host(move || {
            for row in 0..from.rows {
                // SAFETY: the stream's order gives this job both views, and they do not overlap.
                unsafe { to.row_mut::<u8>(row).copy_from_slice(from.row(row)) };
            }
            Ok(())
        });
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

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use crate::device::DeviceInternals;
    use crate::stream::StreamInternals;
    use crate::tensor::TensorInternals;
    use crate::test_support::on_both_devices;
    use crate::{DType, Device, ErrorKind};

    fn strided_copies_move_only_their_columns(device: &Device) {
        let from = device.tensor(&[1u32, 2, 3, 4, 5, 6], 2, 3).unwrap();
        let to = device.zeros(DType::U32, 2, 4).unwrap();
        let stream = device.stream();
        stream.copy(from.view().slice_cols(1..3).unwrap(), to.view().slice_cols(0..2).unwrap()).unwrap();
        assert_eq!(stream.read::<u32>(to.view()).unwrap(), [2, 3, 0, 0, 5, 6, 0, 0]);
        assert_eq!(stream.read::<u32>(to.view().slice_cols(1..3).unwrap()).unwrap(), [3, 0, 6, 0]);
    }

    fn a_write_larger_than_the_staging_ring_arrives_whole(device: &Device) {
        let values: Vec<u32> = (0..5_000_003).collect();
        let tensor = device.tensor(&values, 1, values.len()).unwrap();
        assert!(device.stream().read::<u32>(tensor.view()).unwrap() == values);
    }

    fn only_a_wait_orders_two_streams(device: &Device) {
        let slow = device.new_stream("slow").unwrap();
        let event = device.new_event().unwrap();
        let overtakes = |milliseconds| {
            let one = device.tensor(&[1u32], 1, 1).unwrap();
            let cell = device.zeros(DType::U32, 1, 1).unwrap();
            // SAFETY: the pause keeps the first read from the copy, and the event orders the second.
            let cell = unsafe { cell.for_all_streams() };
            slow.delay(Duration::from_millis(milliseconds)).unwrap();
            slow.copy(one.view(), cell.view()).unwrap();
            slow.record(&event).unwrap();
            let early = device.stream().read::<u32>(cell.view()).unwrap();
            device.stream().wait(&event).unwrap();
            assert_eq!(device.stream().read::<u32>(cell.view()).unwrap(), [1]);
            early == [0]
        };
        // A busy machine, or another test's call of the driver, can hold the first read up for longer than a pause.
        assert!([400, 400, 800, 1600, 3200].into_iter().any(overtakes));
    }

    fn a_tensor_belongs_to_the_first_stream_that_works_on_it(device: &Device) {
        let side = device.new_stream("side").unwrap();
        let tensor = device.tensor(&[1u32, 2], 1, 2).unwrap();
        side.write(tensor.view().slice(0..1).unwrap(), &[3u32]).unwrap();
        let rest = tensor.view().slice(1..2).unwrap();
        let own = device.zeros(DType::U32, 1, 1).unwrap();
        for refused in [device.stream().write(rest, &[4u32]), device.stream().copy(rest, own.view())] {
            assert!(refused.unwrap_err().to_string().contains("belongs to another stream than `compute`"));
        }
        assert_eq!(side.clone().read::<u32>(tensor.view()).unwrap(), [3, 2]);
    }

    fn a_copy_from_a_second_device_on_the_same_processor_is_refused(device: &Device) {
        let second = if device.is_cuda() { Device::cuda(0).unwrap() } else { Device::cpu() };
        let [from, to] = [&second, device].map(|device| device.zeros(DType::F32, 1, 4).unwrap());
        assert!(device.stream().copy(from.view(), to.view()).unwrap_err().to_string().contains("another device"));
    }

    fn a_host_buffer_waits_for_its_copies(device: &Device) {
        let tensor = device.tensor(&[7u8, 8], 1, 2).unwrap();
        let mut buffer = device.host_buffer(3).unwrap();
        device.stream().delay(Duration::from_millis(20)).unwrap();
        buffer.copy_from(device.stream(), tensor.view(), 1).unwrap();
        assert_eq!(buffer.bytes().unwrap()[1..], [7, 8]);
    }

    on_both_devices!(
        strided_copies_move_only_their_columns,
        a_write_larger_than_the_staging_ring_arrives_whole,
        only_a_wait_orders_two_streams,
        a_tensor_belongs_to_the_first_stream_that_works_on_it,
        a_copy_from_a_second_device_on_the_same_processor_is_refused,
        a_host_buffer_waits_for_its_copies
    );

    #[test]
    fn a_panic_in_a_job_fails_every_later_wait() {
        let device = Device::cpu();
        device.stream().enqueue_host(|| panic!("broken kernel"));
        let error = device.stream().synchronize().unwrap_err();
        assert_eq!((error.kind(), error.to_string().contains("broken kernel")), (ErrorKind::Device, true));
        assert_eq!(device.new_stream("other").unwrap().synchronize(), Err(error));
    }

    #[test]
    fn memory_is_counted_until_it_is_dropped() {
        let device = Device::cpu();
        drop(device.zeros(DType::BF16, 3, 5).unwrap());
        assert_eq!((device.memory().bytes, device.memory().peak_bytes, device.memory().allocations), (0, 30, 1));
        assert_eq!(device.zeros(DType::F32, 1 << 30, 1 << 30).unwrap_err().kind(), ErrorKind::OutOfMemory);
    }
}
