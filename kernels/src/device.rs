//! A CPU or one GPU, as one rank uses it.

use std::ffi::c_void;
use std::fmt;
use std::sync::Arc;

use easy_ext::ext;

use crate::cuda::{Context, CudaStream};
use crate::device_state::DeviceState;
use crate::memory::Memory;
use crate::stream::StreamInternals;
use crate::tensor::TensorInternals;
use crate::timeline::Timeline;
use crate::{DType, Error, ErrorKind, Event, HostBuffer, HostTensor, MemoryUse, Result, Scalar, Stream, Tensor};

/// Where a rank computes: the CPU or one CUDA GPU.
///
/// Clones are the same device. Each constructor makes a new one, also on the same processor, and a tensor works only
/// with the streams of the device that made it. Every rank needs its own.
#[derive(Clone)]
pub struct Device {
    pub(crate) state: Arc<DeviceState>,
    stream: Stream,
}

impl Device {
    /// The CPU, with one thread for each core that this process may use.
    pub fn cpu() -> Self {
        Self::cpu_with_threads(std::thread::available_parallelism().map_or(1, usize::from))
    }

    /// The CPU, with this many compute threads (at least one). The count never changes a result.
    pub fn cpu_with_threads(threads: usize) -> Self {
        let state = DeviceState::new(None, threads);
        Self { stream: Stream::on_host(&state, "compute"), state }
    }

    /// A GPU, in its primary context, with a compute stream of its own.
    pub fn cuda(ordinal: usize) -> Result<Self> {
        let context = Context::primary(ordinal)?;
        Ok(Self::on_gpu(CudaStream::new(&context, false)?))
    }

    /// A GPU in the caller's `CUcontext`, computing on the caller's `CUstream`.
    ///
    /// # Safety
    /// Both handles must be valid, the stream must belong to the context, and both must outlive the device and all
    /// that is made from it.
    pub unsafe fn from_cuda_stream(context: *mut c_void, stream: *mut c_void) -> Result<Self> {
        // SAFETY: the caller vouches for both handles.
        Ok(Self::on_gpu(unsafe { CudaStream::borrowed(&Context::borrowed(context)?, stream) }))
    }

    fn on_gpu(stream: CudaStream) -> Self {
        let state = DeviceState::new(Some(stream.context().clone()), 1);
        Self { stream: Stream::on_gpu(&state, "compute", stream), state }
    }

    /// Whether it is a GPU.
    pub fn is_cuda(&self) -> bool {
        self.state.cuda.is_some()
    }

    /// The GPU's number among those that this process sees, for opening it in another library, or `None` on a CPU.
    pub fn cuda_ordinal(&self) -> Option<usize> {
        self.state.cuda.as_ref().map(|context| context.ordinal())
    }

    /// The stream on which the model computes.
    pub fn stream(&self) -> &Stream {
        &self.stream
    }

    /// A new matrix of zeros.
    pub fn zeros(&self, dtype: DType, rows: usize, cols: usize) -> Result<Tensor> {
        crate::ensure!(dtype.is_for_devices(), "a device cannot hold {dtype} elements; convert them first");
        let bytes = rows.checked_mul(cols).and_then(|len| len.checked_mul(dtype.size())).ok_or_else(|| {
            Error::new(ErrorKind::OutOfMemory, format_args!("a [{rows}, {cols}] matrix is too large for any memory"))
        })?;
        self.zeroed(Tensor::new(Memory::new(&self.state, bytes)?, dtype, rows, cols))
    }

    /// Zeroes a new tensor. Host memory comes that way.
    pub(crate) fn zeroed(&self, tensor: Tensor) -> Result<Tensor> {
        if let Some(cuda) = self.stream.cuda() {
            cuda.zero(tensor.view())?;
            // Any stream may use it next.
            self.stream.synchronize()?;
        }
        Ok(tensor)
    }

    /// A new matrix that holds `values`, row by row.
    pub fn tensor<T: Scalar>(&self, values: &[T], rows: usize, cols: usize) -> Result<Tensor> {
        let tensor = self.zeros(T::DTYPE, rows, cols)?;
        // SAFETY: nobody else has the tensor before the wait. So it need not belong to this stream.
        self.stream.write(unsafe { tensor.for_all_streams() }.view(), values)?;
        self.stream.synchronize()?;
        Ok(tensor)
    }

    /// The caller's memory on this device as a contiguous matrix, without a copy.
    ///
    /// # Safety
    /// `address` must be aligned for `dtype` and hold `rows × cols` elements. They must stay valid, and be touched only
    /// in the order of [`Device::stream`], until the tensor is dropped and all work queued on it has finished.
    pub unsafe fn borrow_tensor(&self, address: u64, dtype: DType, rows: usize, cols: usize) -> Tensor {
        Tensor::new(Memory::borrowed(&self.state, address as usize), dtype, rows, cols)
    }

    /// Compiles the GPU kernels that `rehearsal` launches, all at once, and returns when they are ready. Otherwise they
    /// are compiled one after another, each at its first use. On a CPU it does nothing.
    ///
    /// `rehearsal` gets a stand-in for this device, which takes no memory, runs nothing and reads as zeros. Build the
    /// model on that, and take a step of the real size. It works only with flatshard's own operations. Call this on
    /// a thread of its own, and load the weights and data meanwhile.
    pub fn compile_ahead(&self, rehearsal: impl FnOnce(&Device) -> Result<()>) -> Result<()> {
        let Some(context) = &self.state.cuda else { return Ok(()) };
        let stand_in = context.stand_in();
        let rehearsed = rehearsal(&Self::on_gpu(CudaStream::new(&stand_in, false)?));
        stand_in.compile_noted_programs().and(rehearsed)
    }

    /// What this device's allocator has handed out. CUDA's libraries take more, which it does not see.
    pub fn memory(&self) -> MemoryUse {
        *self.state.counters.lock()
    }
}

/// What the other crates need of a device.
#[ext(DeviceInternals)]
pub impl Device {
    /// The GPU's context.
    fn context(&self) -> Option<&Arc<Context>> {
        self.state.cuda.as_ref()
    }

    /// Another stream. On a GPU it has high priority, so that collectives start between compute kernels.
    fn new_stream(&self, name: &str) -> Result<Stream> {
        Ok(match &self.state.cuda {
            Some(context) => Stream::on_gpu(&self.state, name, CudaStream::new(context, true)?),
            None => Stream::on_host(&self.state, name),
        })
    }

    /// Another device on the same processor, with streams and counters of its own.
    fn sibling(&self) -> Result<Device> {
        match &self.state.cuda {
            Some(context) => CudaStream::new(context, false).map(Device::on_gpu),
            None => Ok(Device::cpu_with_threads(self.state.threads.count())),
        }
    }

    /// An event that orders streams.
    fn new_event(&self) -> Result<Event> {
        self.state.new_event(false)
    }

    /// An event that also notes when the stream reached it.
    fn new_timed_event(&self) -> Result<Event> {
        self.state.new_event(true)
    }

    /// Starts to note when work runs on each of the device's streams.
    fn timeline(&self) -> Result<Timeline> {
        Timeline::start(&self.state, &self.stream)
    }

    /// Host memory that streams copy into without the host waiting: pinned, on a GPU.
    fn host_buffer(&self, bytes: usize) -> Result<HostBuffer> {
        HostBuffer::new(&self.state, bytes)
    }

    /// Host memory for what is offloaded.
    fn host_tensor(&self, bytes: usize) -> Result<HostTensor> {
        HostTensor::new(&self.state, bytes)
    }

    /// Ends all work: what is queued on a CPU is dropped, and every wait returns the first such error.
    fn fail(&self, error: Error) {
        self.state.failure.fail(error);
    }

    /// The error that ended the device's work, if any.
    fn check(&self) -> Result<()> {
        self.state.failure.check()
    }

    /// A random number that its clones share, and that tells it from the devices of other processes too.
    fn id(&self) -> u64 {
        self.state.id
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.state.cuda {
            Some(context) => write!(f, "cuda:{} ({})", context.ordinal(), context.name()),
            None => f.write_str("cpu"),
        }
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
