//! Allocations, their counters, and raw access to those on the host.

use std::sync::{Arc, OnceLock};

use memmap2::{MmapOptions, MmapRaw};
use parking_lot::Mutex;

use crate::cuda::{Allocation, Mapping, Registration};
use crate::device_state::{DeviceState, MemoryUse};
use crate::{DType, Error, ErrorKind, Result, Scalar, explain_limit};

pub(crate) enum Owner {
    Host(#[expect(dead_code, reason = "held to be unmapped on drop")] MmapRaw),
    Cuda(#[expect(dead_code, reason = "held to be freed on drop")] Allocation),
    SharedCuda(#[expect(dead_code, reason = "held to be unmapped on drop")] Mapping),
    /// Host memory, which is pinned if the device is a GPU. The fields are dropped in this order.
    Pinned {
        _pinned: Option<Registration>,
        _map: Arc<MmapRaw>,
    },
    /// Empty, or the caller's.
    Nobody,
}

/// One allocation, on the host or on a GPU.
pub(crate) struct Memory {
    pub(crate) address: usize,
    /// The GPU that holds it.
    pub(crate) ordinal: Option<usize>,
    /// The id of the device that made it.
    pub(crate) device: u64,
    /// The id of the stream that was first given work on it.
    pub(crate) first_stream: OnceLock<u64>,
    counted_bytes: usize,
    counters: Arc<Mutex<MemoryUse>>,
    _owner: Owner,
}

/// The address of empty allocations: not null, and aligned for every type.
const DANGLING: usize = 256;

impl Memory {
    /// Host memory comes zeroed; GPU memory does not.
    pub(crate) fn new(device: &DeviceState, bytes: usize) -> Result<Self> {
        let (address, owner) = match &device.cuda {
            _ if bytes == 0 => (DANGLING, Owner::Nobody),
            Some(context) => {
                let allocation = context.allocate(bytes)?;
                (allocation.address() as usize, Owner::Cuda(allocation))
            }
            None => {
                let map = map_zeros(bytes)?;
                (map.as_mut_ptr().expose_provenance(), Owner::Host(map))
            }
        };
        Ok(Self::counted(device, address, bytes, owner))
    }

    pub(crate) fn counted(device: &DeviceState, address: usize, bytes: usize, owner: Owner) -> Self {
        let mut used = device.counters.lock();
        used.bytes += bytes;
        used.peak_bytes = used.peak_bytes.max(used.bytes);
        used.allocations += 1;
        Self::of(device, address, bytes, owner)
    }

    pub(crate) fn borrowed(device: &DeviceState, address: usize) -> Self {
        Self::of(device, address, 0, Owner::Nobody)
    }

    pub(crate) fn of(device: &DeviceState, address: usize, counted_bytes: usize, owner: Owner) -> Self {
        let ordinal = device.cuda.as_ref().map(|context| context.ordinal());
        let first_stream = OnceLock::new();
        let counters = device.counters.clone();
        Self { address, ordinal, device: device.id, first_stream, counted_bytes, counters, _owner: owner }
    }
}

impl Drop for Memory {
    fn drop(&mut self) {
        self.counters.lock().bytes -= self.counted_bytes;
    }
}

/// Mapped rather than taken from the heap: it is page-aligned, and a failure is an error instead of an abort.
pub(crate) fn map_zeros(bytes: usize) -> Result<MmapRaw> {
    let map = MmapOptions::new().len(bytes.max(1)).map_anon().map_err(|cause| {
        let cause = explain_limit(&cause);
        // glibc reserves 64 MiB of addresses for each thread's arena.
        let hint = "Under `ulimit -v`, MALLOC_ARENA_MAX=1 leaves more room";
        Error::new(
            ErrorKind::OutOfMemory,
            format_args!("cannot allocate {bytes} bytes of host memory: {cause}. {hint}"),
        )
    })?;
    // Only a hint: large matrices run faster on huge pages, and just as rightly without.
    #[cfg(target_os = "linux")]
    if bytes >= 4 << 20 {
        let _ = map.advise(memmap2::Advice::HugePage);
    }
    Ok(map.into())
}

/// A window on host memory that can move into queued work, and keeps the memory alive there.
///
/// The stream's order, not the borrow checker, decides who may touch it, so every access is `unsafe`.
#[derive(Clone)]
pub struct HostView {
    pub(crate) memory: Arc<Memory>,
    pub(crate) offset: usize,
    /// The type of the elements.
    pub dtype: DType,
    /// The number of rows.
    pub rows: usize,
    /// Elements in a row.
    pub cols: usize,
    /// Elements from the start of one row to the next.
    pub stride: usize,
}

#[expect(clippy::mut_from_ref, reason = "exclusive access is the caller's promise")]
impl HostView {
    /// The first element, as `T`. `u8` fits every element type.
    pub fn pointer<T: Scalar>(&self) -> *mut T {
        assert!(self.memory.ordinal.is_none(), "GPU memory read on the host");
        assert!(T::DTYPE == self.dtype || T::DTYPE == DType::U8, "{} read as {}", self.dtype, T::DTYPE);
        std::ptr::with_exposed_provenance_mut(self.memory.address + self.offset)
    }

    fn span<T: Scalar>(&self, first: usize, elements: usize) -> *mut [T] {
        let scale = self.dtype.size() / size_of::<T>();
        std::ptr::slice_from_raw_parts_mut(self.pointer::<T>().wrapping_add(first * scale), elements * scale)
    }

    fn whole<T: Scalar>(&self) -> *mut [T] {
        assert!(self.rows <= 1 || self.cols == 0 || self.stride == self.cols, "a strided view read as one slice");
        self.span(0, self.rows * self.cols)
    }

    fn one_row<T: Scalar>(&self, row: usize) -> *mut [T] {
        assert!(row < self.rows, "row {row} of {}", self.rows);
        self.span(row * self.stride, self.cols)
    }

    /// All elements of a contiguous view.
    ///
    /// # Safety
    /// Nothing may write them while the slice lives.
    pub unsafe fn slice<T: Scalar>(&self) -> &[T] {
        // SAFETY: views lie inside their allocation, which `self` keeps alive; the caller excludes writers.
        unsafe { &*self.whole() }
    }

    /// All elements of a contiguous view, to write.
    ///
    /// # Safety
    /// Nothing else may read or write them while the slice lives.
    pub unsafe fn slice_mut<T: Scalar>(&self) -> &mut [T] {
        // SAFETY: as in `slice`; the caller excludes all other access.
        unsafe { &mut *self.whole() }
    }

    /// One row.
    ///
    /// # Safety
    /// Nothing may write it while the slice lives.
    pub unsafe fn row<T: Scalar>(&self, row: usize) -> &[T] {
        // SAFETY: as in `slice`.
        unsafe { &*self.one_row(row) }
    }

    /// One row, to write.
    ///
    /// # Safety
    /// Nothing else may read or write it while the slice lives.
    pub unsafe fn row_mut<T: Scalar>(&self, row: usize) -> &mut [T] {
        // SAFETY: as in `slice_mut`.
        unsafe { &mut *self.one_row(row) }
    }
}
