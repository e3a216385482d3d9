//! NCCL's functions, as `nccl.h` declares them from version 2.14 on.

use std::ffi::{CStr, c_char, c_int};

use flatshard_kernels::cuda::driver::Handle;
use flatshard_kernels::cuda::libraries::Library;
use flatshard_kernels::{DType, Error, ErrorKind, Result, library_functions};

/// `ncclUniqueId`.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct UniqueId(pub [u8; 128]);

pub(super) const SUM: c_int = 0;
pub(super) const IN_PROGRESS: c_int = 7;

// Buffers are `CUdeviceptr`s, which are passed as pointers are.
library_functions! {
    #[checked_against(cudarc::nccl::sys)]
    pub(super) struct Api {
        fn ncclGetErrorString(c_int) -> *const c_char;
        fn ncclGetLastError(Handle) -> *const c_char;
        fn ncclGetVersion(*mut c_int) -> c_int;
        fn ncclGetUniqueId(*mut UniqueId) -> c_int;
        fn ncclCommInitRank(*mut Handle, c_int, UniqueId, c_int) -> c_int;
        fn ncclCommGetAsyncError(Handle, *mut c_int) -> c_int;
        fn ncclCommDestroy(Handle) -> c_int;
        fn ncclCommAbort(Handle) -> c_int;
        fn ncclAllGather(u64, u64, usize, c_int, Handle, Handle) -> c_int;
        fn ncclReduceScatter(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclAllReduce(u64, u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclSend(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclRecv(u64, usize, c_int, c_int, Handle, Handle) -> c_int;
        fn ncclGroupStart() -> c_int;
        fn ncclGroupEnd() -> c_int;
    }
}

impl Api {
    pub fn get() -> Result<&'static Self> {
        Self::loaded_from(Library::Nccl)
    }

    /// Turns an `ncclResult_t` into an error that says what was being done.
    pub fn check(&self, doing: &str, code: c_int) -> Result<()> {
        if code == 0 {
            return Ok(());
        }
        // SAFETY: both return null or a static C string, and the second ignores its communicator.
        let [summary, detail] = unsafe {
            [(self.ncclGetErrorString)(code), (self.ncclGetLastError)(Handle::NULL)]
                .map(|text| if text.is_null() { "".into() } else { CStr::from_ptr(text).to_string_lossy() })
        };
        let kind = if detail.contains("out of memory") { ErrorKind::OutOfMemory } else { ErrorKind::Device };
        let detail = if detail.trim().is_empty() { String::new() } else { format!(": {}", detail.trim()) };
        Err(Error::new(kind, format_args!("NCCL failed in {doing}: {summary}{detail}")))
    }
}

/// The `ncclDataType_t` to send a type as, and its size. What is not summed travels as bytes.
pub(super) fn wire_type(dtype: DType) -> (c_int, usize) {
    match dtype {
        DType::F32 => (7, 4),
        DType::I64 => (4, 8),
        _ => (1, 1),
    }
}

#[cfg(test)]
mod tests {
    use cudarc::nccl::sys::{ncclDataType_t, ncclRedOp_t, ncclResult_t, ncclUniqueId};
    use flatshard_kernels::cuda::signature::PassesAs;

    use super::*;

    impl PassesAs<ncclUniqueId> for UniqueId {
        const AGREES: bool =
            size_of::<Self>() == size_of::<ncclUniqueId>() && align_of::<Self>() == align_of::<ncclUniqueId>();
    }

    #[test]
    fn constants_match_cudarc() {
        assert_eq!(SUM, ncclRedOp_t::ncclSum as c_int);
        assert_eq!(IN_PROGRESS, ncclResult_t::ncclInProgress as c_int);
        assert_eq!(wire_type(DType::F32), (ncclDataType_t::ncclFloat32 as c_int, 4));
        assert_eq!(wire_type(DType::I64), (ncclDataType_t::ncclInt64 as c_int, 8));
        assert_eq!(wire_type(DType::BF16), (ncclDataType_t::ncclUint8 as c_int, 1));
    }
}
