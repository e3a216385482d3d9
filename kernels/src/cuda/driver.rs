//! The CUDA driver's functions, structs and constants.

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};
use std::sync::OnceLock;

use super::libraries::load_driver;
use crate::{Error, ErrorKind, Result};

/// A context, stream, event, module or function.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(transparent)]
pub struct Handle(pub *mut c_void);

// SAFETY: a handle is an opaque name, and the driver's API may be called from any thread.
unsafe impl Send for Handle {}
// SAFETY: as above.
unsafe impl Sync for Handle {}

impl Handle {
    /// No object.
    pub const NULL: Self = Self(std::ptr::null_mut());
}

/// One side of a `CUDA_MEMCPY2D`.
#[repr(C)]
pub(super) struct CopySide {
    x_bytes: usize,
    y: usize,
    memory_type: c_uint,
    host: *mut c_void,
    device: u64,
    array: *mut c_void,
    pitch: usize,
}

impl CopySide {
    pub(super) fn host(host: *mut c_void, pitch: usize) -> Self {
        Self { x_bytes: 0, y: 0, memory_type: MEMORY_TYPE_HOST, host, device: 0, array: std::ptr::null_mut(), pitch }
    }

    pub(super) fn device(device: u64, pitch: usize) -> Self {
        Self { memory_type: MEMORY_TYPE_DEVICE, device, ..Self::host(std::ptr::null_mut(), pitch) }
    }
}

/// `CUDA_MEMCPY2D`.
#[repr(C)]
pub struct Copy2d {
    pub(super) from: CopySide,
    pub(super) to: CopySide,
    pub(super) row_bytes: usize,
    pub(super) rows: usize,
}

pub(super) const INVALID_VALUE: c_int = 1;
const OUT_OF_MEMORY: c_int = 2;
const DEVICE_UNAVAILABLE: c_int = 46;
pub(super) const NO_DEVICE: c_int = 100;
pub(super) const NOT_READY: c_int = 600;

pub(super) const MULTIPROCESSOR_COUNT: c_int = 16;
pub(super) const COMPUTE_MODE: c_int = 20;
pub(super) const COMPUTE_CAPABILITY_MAJOR: c_int = 75;
pub(super) const COMPUTE_CAPABILITY_MINOR: c_int = 76;
pub(super) const MAX_SHARED_BYTES_OPT_IN: c_int = 97;

pub(super) const EXCLUSIVE_PROCESS: c_int = 3;
pub(super) const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
pub(super) const STREAM_NON_BLOCKING: c_uint = 1;
pub(super) const EVENT_DISABLE_TIMING: c_uint = 2;
const MEMORY_TYPE_HOST: c_uint = 1;
const MEMORY_TYPE_DEVICE: c_uint = 2;

/// A `CUlaunchAttribute` whose value is one integer.
#[repr(C, align(8))]
pub struct LaunchAttribute {
    pub(super) id: c_int,
    pub(super) padding: c_int,
    pub(super) value: [c_int; 16],
}

pub(super) const PROGRAMMATIC_STREAM_SERIALIZATION: c_int = 6;

/// A `CUlaunchConfig`.
#[repr(C)]
pub struct LaunchConfig {
    pub(super) grid: [c_uint; 3],
    pub(super) block: [c_uint; 3],
    pub(super) shared_bytes: c_uint,
    pub(super) stream: Handle,
    pub(super) attributes: *const LaunchAttribute,
    pub(super) attribute_count: c_uint,
}

crate::library_functions! {
    #[checked_against(cudarc::driver::sys)]
    /// The functions of `libcuda`.
    pub struct Driver {
        fn cuInit(c_uint) -> c_int;
        fn cuDriverGetVersion(*mut c_int) -> c_int;
        fn cuGetErrorName(c_int, *mut *const c_char) -> c_int;
        fn cuGetErrorString(c_int, *mut *const c_char) -> c_int;
        fn cuDeviceGetCount(*mut c_int) -> c_int;
        fn cuDeviceGet(*mut c_int, c_int) -> c_int;
        fn cuDeviceGetName(*mut c_char, c_int, c_int) -> c_int;
        fn cuDeviceGetUuid_v2(*mut [u8; 16], c_int) -> c_int;
        fn cuDeviceGetAttribute(*mut c_int, c_int, c_int) -> c_int;
        fn cuDevicePrimaryCtxRetain(*mut Handle, c_int) -> c_int;
        fn cuCtxSetCurrent(Handle) -> c_int;
        fn cuCtxGetDevice(*mut c_int) -> c_int;
        fn cuCtxGetStreamPriorityRange(*mut c_int, *mut c_int) -> c_int;
        fn cuMemGetInfo_v2(*mut usize, *mut usize) -> c_int;
        fn cuMemAlloc_v2(*mut u64, usize) -> c_int;
        fn cuMemFree_v2(u64) -> c_int;
        fn cuMemHostAlloc(*mut Handle, usize, c_uint) -> c_int;
        fn cuMemFreeHost(Handle) -> c_int;
        fn cuMemsetD8Async(u64, u8, usize, Handle) -> c_int;
        fn cuMemcpyAsync(u64, u64, usize, Handle) -> c_int;
        fn cuMemcpy2DAsync_v2(*const Copy2d, Handle) -> c_int;
        fn cuStreamCreateWithPriority(*mut Handle, c_uint, c_int) -> c_int;
        fn cuStreamDestroy_v2(Handle) -> c_int;
        fn cuStreamQuery(Handle) -> c_int;
        fn cuStreamSynchronize(Handle) -> c_int;
        fn cuStreamWaitEvent(Handle, Handle, c_uint) -> c_int;
        fn cuEventCreate(*mut Handle, c_uint) -> c_int;
        fn cuEventDestroy_v2(Handle) -> c_int;
        fn cuEventRecord(Handle, Handle) -> c_int;
        fn cuEventQuery(Handle) -> c_int;
        fn cuEventElapsedTime(*mut f32, Handle, Handle) -> c_int;
        fn cuModuleLoadData(*mut Handle, *const c_void) -> c_int;
        fn cuModuleGetFunction(*mut Handle, Handle, *const c_char) -> c_int;
        fn cuFuncSetAttribute(Handle, c_int, c_int) -> c_int;
        fn cuLaunchKernelEx(*const LaunchConfig, Handle, *mut *const c_void, *mut *mut c_void) -> c_int;
    }
}

impl Driver {
    /// The driver, loaded on first use.
    pub fn get() -> Result<&'static Self> {
        static DRIVER: OnceLock<Result<Driver>> = OnceLock::new();
        DRIVER.get_or_init(|| Self::bind(load_driver()?)).as_ref().map_err(Error::clone)
    }

    /// The newest CUDA that the driver runs, as 1000 × major + 10 × minor.
    pub fn version(&self) -> Result<u32> {
        let mut version = 0;
        // SAFETY: the pointer is to a live integer.
        self.check("asking for the driver's version", unsafe { (self.cuDriverGetVersion)(&mut version) })?;
        Ok(version as u32)
    }

    /// Turns a `CUresult` into an error that says what was being done.
    pub fn check(&self, doing: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        let [name, text] = [self.cuGetErrorName, self.cuGetErrorString].map(|describe| {
            let mut text = std::ptr::null();
            // SAFETY: on success the driver points to a static C string.
            unsafe { if describe(code, &mut text) == 0 { CStr::from_ptr(text).to_string_lossy() } else { "?".into() } }
        });
        let kind = if code == OUT_OF_MEMORY { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        let remedy = match code {
            DEVICE_UNAVAILABLE => {
                "; a GPU in exclusive-process mode takes one process: give each rank its own, or run `nvidia-smi -c DEFAULT`"
            }
            _ => "",
        };
        Err(Error::new(kind, format_args!("CUDA failed while {doing}: {text} ({name}, {code}){remedy}")))
    }
}

#[cfg(test)]
mod tests {
    use std::mem::offset_of;

    use cudarc::driver::sys::CUdevice_attribute::*;
    use cudarc::driver::sys::*;

    use super::*;

    #[test]
    fn constants_match_cudarc() {
        assert_eq!(INVALID_VALUE, CUresult::CUDA_ERROR_INVALID_VALUE as c_int);
        assert_eq!(OUT_OF_MEMORY, CUresult::CUDA_ERROR_OUT_OF_MEMORY as c_int);
        assert_eq!(DEVICE_UNAVAILABLE, CUresult::CUDA_ERROR_DEVICE_UNAVAILABLE as c_int);
        assert_eq!(NO_DEVICE, CUresult::CUDA_ERROR_NO_DEVICE as c_int);
        assert_eq!(NOT_READY, CUresult::CUDA_ERROR_NOT_READY as c_int);

        assert_eq!(MULTIPROCESSOR_COUNT, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT as c_int);
        assert_eq!(COMPUTE_MODE, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE as c_int);
        assert_eq!(COMPUTE_CAPABILITY_MAJOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR as c_int);
        assert_eq!(COMPUTE_CAPABILITY_MINOR, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR as c_int);
        assert_eq!(MAX_SHARED_BYTES_OPT_IN, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN as c_int);

        assert_eq!(EXCLUSIVE_PROCESS, CUcomputemode::CU_COMPUTEMODE_EXCLUSIVE_PROCESS as c_int);
        let max_dynamic_shared_bytes = CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
        assert_eq!(MAX_DYNAMIC_SHARED_BYTES, max_dynamic_shared_bytes as c_int);
        assert_eq!(STREAM_NON_BLOCKING, CUstream_flags::CU_STREAM_NON_BLOCKING as c_uint);
        assert_eq!(EVENT_DISABLE_TIMING, CUevent_flags::CU_EVENT_DISABLE_TIMING as c_uint);
        assert_eq!(MEMORY_TYPE_HOST, CUmemorytype::CU_MEMORYTYPE_HOST as c_uint);
        assert_eq!(MEMORY_TYPE_DEVICE, CUmemorytype::CU_MEMORYTYPE_DEVICE as c_uint);
    }

    #[test]
    fn layouts_match_cudarc() {
        assert_eq!(size_of::<Copy2d>(), size_of::<CUDA_MEMCPY2D>());
        assert_eq!(align_of::<Copy2d>(), align_of::<CUDA_MEMCPY2D>());
        assert_eq!(offset_of!(Copy2d, from.x_bytes), offset_of!(CUDA_MEMCPY2D, srcXInBytes));
        assert_eq!(offset_of!(Copy2d, from.y), offset_of!(CUDA_MEMCPY2D, srcY));
        assert_eq!(offset_of!(Copy2d, from.memory_type), offset_of!(CUDA_MEMCPY2D, srcMemoryType));
        assert_eq!(offset_of!(Copy2d, from.host), offset_of!(CUDA_MEMCPY2D, srcHost));
        assert_eq!(offset_of!(Copy2d, from.device), offset_of!(CUDA_MEMCPY2D, srcDevice));
        assert_eq!(offset_of!(Copy2d, from.array), offset_of!(CUDA_MEMCPY2D, srcArray));
        assert_eq!(offset_of!(Copy2d, from.pitch), offset_of!(CUDA_MEMCPY2D, srcPitch));
        assert_eq!(offset_of!(Copy2d, to.x_bytes), offset_of!(CUDA_MEMCPY2D, dstXInBytes));
        assert_eq!(offset_of!(Copy2d, to.y), offset_of!(CUDA_MEMCPY2D, dstY));
        assert_eq!(offset_of!(Copy2d, to.memory_type), offset_of!(CUDA_MEMCPY2D, dstMemoryType));
        assert_eq!(offset_of!(Copy2d, to.host), offset_of!(CUDA_MEMCPY2D, dstHost));
        assert_eq!(offset_of!(Copy2d, to.device), offset_of!(CUDA_MEMCPY2D, dstDevice));
        assert_eq!(offset_of!(Copy2d, to.array), offset_of!(CUDA_MEMCPY2D, dstArray));
        assert_eq!(offset_of!(Copy2d, to.pitch), offset_of!(CUDA_MEMCPY2D, dstPitch));
        assert_eq!(offset_of!(Copy2d, row_bytes), offset_of!(CUDA_MEMCPY2D, WidthInBytes));
        assert_eq!(offset_of!(Copy2d, rows), offset_of!(CUDA_MEMCPY2D, Height));

        assert_eq!(offset_of!(LaunchConfig, shared_bytes), offset_of!(CUlaunchConfig, sharedMemBytes));
        assert_eq!(offset_of!(LaunchConfig, stream), offset_of!(CUlaunchConfig, hStream));
        assert_eq!(offset_of!(LaunchConfig, attribute_count), offset_of!(CUlaunchConfig, numAttrs));
        assert_eq!(size_of::<LaunchAttribute>(), size_of::<CUlaunchAttribute>());
        assert_eq!(offset_of!(LaunchAttribute, value), offset_of!(CUlaunchAttribute, value));
        let early_start = CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
        assert_eq!(PROGRAMMATIC_STREAM_SERIALIZATION, early_start as c_int);
    }
}
