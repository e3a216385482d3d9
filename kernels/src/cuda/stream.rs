//! CUDA streams.

use std::any::Any;
use std::ffi::c_void;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;

use super::attachments::Attachments;
use super::driver::{Copy2d, CopySide, Handle, STREAM_NON_BLOCKING};
use super::event::{CudaEvent, query};
use super::staging::Staging;
use super::{Context, KernelArg, Launch, Program};
use crate::first_error::FirstError;
use crate::{Result, View};

/// The kernel that pauses a stream.
pub(super) const DELAY: Program = Program::new("delay", include_str!("delay.cu"));

/// A stream on a GPU.
pub struct CudaStream {
    context: Arc<Context>,
    handle: Handle,
    owned: bool,
    staging: Mutex<Option<Staging>>,
    attachments: Attachments,
    is_beside_collectives: AtomicBool,
    is_batch_invariant: AtomicBool,
    uncapturable_calls: AtomicU64,
}

impl CudaStream {
    pub(crate) fn new(context: &Arc<Context>, urgent: bool) -> Result<Self> {
        let mut handle = Handle::NULL;
        let mut low = 0;
        let mut high = 0;
        // SAFETY: the pointers are to live values.
        unsafe {
            context.call("making a stream", |driver| (driver.cuCtxGetStreamPriorityRange)(&mut low, &mut high))?;
            let priority = if urgent { high } else { low };
            context.call("making a stream", |d| {
                (d.cuStreamCreateWithPriority)(&mut handle, STREAM_NON_BLOCKING, priority)
            })?;
        }
        Ok(Self::wrap(context, handle, true))
    }

    /// # Safety
    /// `handle` must be a stream of `context` that outlives the result.
    pub(crate) unsafe fn borrowed(context: &Arc<Context>, handle: *mut c_void) -> Self {
        Self::wrap(context, Handle(handle), false)
    }

    fn wrap(context: &Arc<Context>, handle: Handle, owned: bool) -> Self {
        Self {
            context: context.clone(),
            handle,
            owned,
            staging: Mutex::default(),
            attachments: Attachments::default(),
            is_beside_collectives: AtomicBool::new(false),
            is_batch_invariant: AtomicBool::new(false),
            uncapturable_calls: AtomicU64::new(0),
        }
    }

    /// Its context.
    pub fn context(&self) -> &Arc<Context> {
        &self.context
    }

    /// Its `CUstream`.
    pub fn handle(&self) -> *mut c_void {
        self.handle.0
    }

    /// Says whether collectives may hold some SMs while its kernels run. That changes which matmuls run, and so their bits.
    pub fn set_beside_collectives(&self, is_beside: bool) {
        self.is_beside_collectives.store(is_beside, Ordering::Relaxed);
    }

    pub(crate) fn is_beside_collectives(&self) -> bool {
        self.is_beside_collectives.load(Ordering::Relaxed)
    }

    /// Asks for matmuls in which a row's bits do not depend on the other rows. Hopper has those for 16-bit types.
    pub fn set_batch_invariant(&self, is_invariant: bool) {
        self.is_batch_invariant.store(is_invariant, Ordering::Relaxed);
    }

    pub(crate) fn is_batch_invariant(&self) -> bool {
        self.is_batch_invariant.load(Ordering::Relaxed)
    }

    /// A caller's stream may be the default one, which CUDA cannot record.
    pub(crate) fn can_capture(&self) -> bool {
        self.owned && self.context.stand_in.is_none()
    }

    /// How often it has dealt with the host, an event or a flag, which a CUDA graph could not repeat.
    pub(crate) fn uncapturable_calls(&self) -> u64 {
        self.uncapturable_calls.load(Ordering::Relaxed)
    }

    pub(super) fn note_uncapturable(&self) {
        self.uncapturable_calls.fetch_add(1, Ordering::Relaxed);
    }

    /// This stream's one `T`, such as a library's workspace, made on first use.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        self.attachments.get_or_make(make)
    }

    /// Queues the `extern "C"` kernel `entry` of a program, which is compiled on first use. An empty grid does nothing.
    ///
    /// # Safety
    /// The arguments must be the kernel's, and all memory that it touches must be valid for that launch.
    pub unsafe fn launch(
        &self,
        program: &Program,
        entry: &'static str,
        launch: Launch,
        arguments: &[&dyn KernelArg],
    ) -> Result<()> {
        if launch.is_empty() {
            return Ok(());
        }
        if let Some(stand_in) = &self.context.stand_in {
            stand_in.note(program);
            return Ok(());
        }
        let kernel = self.context.kernel(program, entry)?;
        let starts_early = program.starts_early && self.context.architecture() >= 90;
        // SAFETY: passed on to the caller, and the kernel is of this stream's context.
        unsafe { kernel.launch(self.context.enter()?, self.handle, launch, starts_early, arguments) }
    }

    pub(crate) fn is_idle(&self) -> Result<bool> {
        self.note_uncapturable();
        // SAFETY: the stream is alive.
        query(&self.context, |driver| unsafe { (driver.cuStreamQuery)(self.handle) })
    }

    pub(crate) fn record(&self, event: &CudaEvent) -> Result<()> {
        self.note_uncapturable();
        event.record(&self.context, self.handle)
    }

    pub(crate) fn wait(&self, event: &CudaEvent) -> Result<()> {
        self.note_uncapturable();
        // SAFETY: both handles are alive.
        self.context.call("awaiting an event", |d| unsafe { (d.cuStreamWaitEvent)(self.handle, event.handle, 0) })
    }

    pub(crate) fn delay(&self, pause: Duration) -> Result<()> {
        // SAFETY: the kernel takes one integer and touches no memory.
        unsafe { self.launch(&DELAY, "delay", Launch::new(1, 1), &[&(pause.as_nanos() as u64)]) }
    }

    /// Queues the zeroing of a contiguous view.
    pub(crate) fn zero(&self, view: View<'_>) -> Result<()> {
        assert!(view.is_contiguous());
        if view.is_empty() {
            return Ok(());
        }
        // SAFETY: a view lies inside its allocation.
        self.context.call("zeroing", |d| unsafe { (d.cuMemsetD8Async)(view.address(), 0, view.bytes(), self.handle) })
    }

    /// Queues a copy between views of one shape and type.
    pub(crate) fn copy(&self, from: View<'_>, to: View<'_>) -> Result<()> {
        // SAFETY: both views lie inside their allocations, and have one size.
        self.context.call("copying", |driver| unsafe {
            if from.is_contiguous() && to.is_contiguous() {
                (driver.cuMemcpyAsync)(to.address(), from.address(), from.bytes(), self.handle)
            } else {
                (driver.cuMemcpy2DAsync_v2)(&copy_rows(from, device_side(to)), self.handle)
            }
        })
    }

    /// Queues a copy to memory of that size, through pinned memory so that the host does not wait.
    pub(crate) fn upload(&self, failure: &FirstError, to: u64, bytes: &[u8]) -> Result<()> {
        self.note_uncapturable();
        let mut staging = self.staging.lock();
        let staging = match &mut *staging {
            Some(staging) => staging,
            empty => empty.insert(Staging::new(&self.context)?),
        };
        staging.upload(failure, self.handle, to, bytes)
    }

    /// Copies a view into bytes of its size, and waits.
    pub(crate) fn download(&self, from: View<'_>, to: &mut [u8]) -> Result<()> {
        assert_eq!(from.bytes(), to.len());
        // SAFETY: the sizes agree, and the copy has ended before `to` is given back.
        unsafe {
            if from.is_contiguous() || from.is_empty() {
                self.download_async(from, to.as_mut_ptr())?;
            } else {
                let copy = copy_rows(from, CopySide::host(to.as_mut_ptr().cast(), from.cols() * from.dtype().size()));
                self.context.call("reading", |driver| (driver.cuMemcpy2DAsync_v2)(&copy, self.handle))?;
            }
            self.context.call("reading", |driver| (driver.cuStreamSynchronize)(self.handle))
        }
    }

    /// # Safety
    /// The view must be contiguous, and `to` must hold its bytes until the copy has ended.
    pub(crate) unsafe fn download_async(&self, from: View<'_>, to: *mut u8) -> Result<()> {
        self.note_uncapturable();
        if from.is_empty() {
            return Ok(());
        }
        // SAFETY: passed on to the caller.
        self.context
            .call("reading", |d| unsafe { (d.cuMemcpyAsync)(to as u64, from.address(), from.bytes(), self.handle) })
    }
}

impl Drop for CudaStream {
    fn drop(&mut self) {
        if self.owned {
            // SAFETY: the stream is ours, and the driver lets its queued work finish.
            let _ = self.context.call("ending a stream", |driver| unsafe { (driver.cuStreamDestroy_v2)(self.handle) });
        }
    }
}

fn device_side(view: View<'_>) -> CopySide {
    CopySide::device(view.address(), view.stride() * view.dtype().size())
}

fn copy_rows(from: View<'_>, to: CopySide) -> Copy2d {
    Copy2d { from: device_side(from), to, row_bytes: from.cols() * from.dtype().size(), rows: from.rows() }
}
