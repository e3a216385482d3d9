//! Asking a library for its version.

use std::ffi::c_int;

use super::library::Library;
use crate::Result;
use crate::cuda::driver::Driver;
use crate::cuda::nvrtc;

crate::library_functions! {
    #[checked_against(cudarc::cublaslt::sys)]
    struct CublasLt {
        fn cublasLtGetVersion() -> usize;
    }
}

crate::library_functions! {
    #[checked_against(cudarc::nccl::sys)]
    struct Nccl {
        fn ncclGetVersion(*mut c_int) -> c_int;
    }
}

/// Loads a library and asks for its version. The driver's is the newest CUDA that it runs.
pub fn version(library: Library) -> Result<String> {
    let code = match library {
        Library::Driver => return Driver::get()?.version().map(|v| format!("{}.{}", v / 1000, v % 1000 / 10)),
        Library::Nvrtc => return nvrtc::version().map(|(major, minor)| format!("{major}.{minor}")),
        // SAFETY: the call takes no pointer.
        Library::CublasLt => unsafe { (CublasLt::loaded_from(library)?.cublasLtGetVersion)() },
        Library::Nccl => {
            let mut code = 0;
            // SAFETY: the pointer is to a live integer.
            unsafe { (Nccl::loaded_from(library)?.ncclGetVersion)(&mut code) };
            code as usize
        }
    };
    Ok(format!("{}.{}.{}", code / 10_000, code / 100 % 100, code % 100))
}
