//! On a GPU a variable's storage points into the engine's bucket, so nothing is copied.

use std::cell::RefCell;

use candle_core::cuda::CudaStorageSlice as Slice;
use candle_core::cuda::cudarc::driver::DevicePtr;
use candle_core::{CpuStorage, CudaDevice, CudaStorage, InplaceOp1, Layout, Tensor};
use flatshard_kernels::{DType, Device, Result, View};

use super::error::explain;

pub(super) fn check_built() -> Result<()> {
    Ok(())
}

/// The engine's device on candle's context and stream.
pub(super) fn engine_device(gpu: &CudaDevice) -> Result<Device> {
    let stream = gpu.cuda_stream();
    let handles = (stream.context().cu_ctx().cast(), stream.cu_stream().cast());
    // Clones of the engine's device can outlive candle's, so the stream, which holds its context, is kept for good.
    std::mem::forget(stream);
    // SAFETY: the stream belongs to the context, and neither is ever destroyed.
    unsafe { Device::from_cuda_stream(handles.0, handles.1) }
}

/// A variable whose storage is the engine's memory, until this is dropped.
pub(super) struct Shared<'v> {
    variable: &'v Tensor,
    /// Holds the vacant storage meanwhile, so that giving back allocates nothing and cannot fail.
    swap: Swap,
}

/// `weight` must be contiguous, on the variable's GPU, and of its type and size.
pub(super) fn share<'v>(variable: &'v Tensor, weight: View<'v>) -> Result<Shared<'v>> {
    let stream = variable.device().as_cuda_device().map_err(explain)?.cuda_stream();
    let address = weight.address();
    let len = weight.len();
    // SAFETY: the view has `len` elements of that type, and is valid on this stream for `'v`. The slice leaves the
    // variable within `'v`, and `Swap` leaks it rather than freeing it.
    let slice = unsafe {
        match weight.dtype() {
            DType::BF16 => Slice::BF16(stream.upgrade_device_ptr(address, len)),
            DType::F16 => Slice::F16(stream.upgrade_device_ptr(address, len)),
            _ => Slice::F32(stream.upgrade_device_ptr(address, len)),
        }
    };
    let swap = Swap(RefCell::new(Some(slice)));
    let swapped = variable.inplace_op1(&swap);
    match swapped {
        Ok(()) => Ok(Shared { variable, swap }),
        Err(error) => {
            swap.leak();
            Err(explain(error))
        }
    }
}

impl Drop for Shared<'_> {
    fn drop(&mut self) {
        // It cannot fail: the same call succeeded before.
        let _ = self.variable.inplace_op1(&self.swap);
        self.swap.leak();
    }
}

pub(super) fn vacate(variable: &Tensor) -> candle_core::Result<()> {
    let vacancy = Slice::F6E3M2(variable.device().as_cuda_device()?.alloc_zeros(1)?);
    variable.inplace_op1(&Swap(RefCell::new(Some(vacancy))))
}

/// Where the elements start, if they are floats that the engine knows.
pub(super) fn address(storage: &CudaStorage) -> Option<u64> {
    // cudarc's guards only order other streams, and the engine reads on this one.
    let stream = storage.device.cuda_stream();
    match &storage.slice {
        Slice::F32(slice) => Some(slice.device_ptr(&stream).0),
        Slice::BF16(slice) => Some(slice.device_ptr(&stream).0),
        Slice::F16(slice) => Some(slice.device_ptr(&stream).0),
        _ => None,
    }
}

/// Exchanges a tensor's storage with its own, for all views of the tensor at once.
struct Swap(RefCell<Option<Slice>>);

impl Swap {
    /// Drops a slice of the engine's memory without freeing that.
    fn leak(&self) {
        let _address = match self.0.take() {
            Some(Slice::F32(slice)) => slice.leak(),
            Some(Slice::BF16(slice)) => slice.leak(),
            Some(Slice::F16(slice)) => slice.leak(),
            _ => return,
        };
    }
}

impl InplaceOp1 for Swap {
    fn name(&self) -> &'static str {
        "flatshard-swap"
    }

    fn cpu_fwd(&self, _: &mut CpuStorage, _: &Layout) -> candle_core::Result<()> {
        candle_core::bail!("a CPU tensor cannot hold GPU memory")
    }

    fn cuda_fwd(&self, storage: &mut CudaStorage, _: &Layout) -> candle_core::Result<()> {
        if let Some(slice) = &mut *self.0.borrow_mut() {
            std::mem::swap(&mut storage.slice, slice);
        }
        Ok(())
    }
}
