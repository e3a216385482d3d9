//! Loaded programs, and the launch of their kernels.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::driver::{
    Driver, Handle, INVALID_VALUE, LaunchAttribute, LaunchConfig, MAX_DYNAMIC_SHARED_BYTES,
    PROGRAMMATIC_STREAM_SERIALIZATION,
};
use super::libraries::Library;
use super::program::{KernelArg, Launch};
use crate::{Error, Result, ensure};

/// A loaded program. It stays loaded as long as its context.
pub(super) struct Module {
    handle: Handle,
    kernels: Mutex<HashMap<&'static str, Arc<Kernel>>>,
}

/// One kernel of a loaded program.
pub(super) struct Kernel {
    entry: &'static str,
    handle: Handle,
    /// Asked for at the first launch. Drivers before CUDA 12.4 cannot tell.
    argument_sizes: OnceLock<Option<Vec<usize>>>,
    allowed_shared_bytes: Mutex<usize>,
}

impl Module {
    /// # Safety
    /// `cubin` must be a whole CUBIN, and the driver must be in the context that is to hold it.
    pub(super) unsafe fn load(driver: &Driver, cubin: &[u8]) -> Result<Self> {
        let mut handle = Handle::NULL;
        // SAFETY: passed on to the caller.
        driver.check("loading kernels", unsafe { (driver.cuModuleLoadData)(&mut handle, cubin.as_ptr().cast()) })?;
        Ok(Self { handle, kernels: Mutex::default() })
    }

    /// `enter` makes the module's context current, which only the first use of a kernel needs.
    pub(super) fn kernel(
        &self,
        entry: &'static str,
        enter: impl FnOnce() -> Result<&'static Driver>,
    ) -> Result<Arc<Kernel>> {
        let mut kernels = self.kernels.lock();
        if let Some(kernel) = kernels.get(entry) {
            return Ok(kernel.clone());
        }
        let name = CString::new(entry).map_err(Error::invalid)?;
        let mut handle = Handle::NULL;
        let doing = format!("finding the kernel {entry}");
        let driver = enter()?;
        // SAFETY: the module is loaded, and the name is a C string.
        driver.check(&doing, unsafe { (driver.cuModuleGetFunction)(&mut handle, self.handle, name.as_ptr()) })?;
        let kernel = Kernel { entry, handle, argument_sizes: OnceLock::new(), allowed_shared_bytes: Mutex::new(0) };
        Ok(kernels.entry(entry).or_insert(Arc::new(kernel)).clone())
    }
}

impl Kernel {
    /// # Safety
    /// As for `CudaStream::launch`. The driver must be in the context of the kernel and the stream.
    pub(super) unsafe fn launch(
        &self,
        driver: &Driver,
        stream: Handle,
        launch: Launch,
        starts_early: bool,
        arguments: &[&dyn KernelArg],
    ) -> Result<()> {
        let entry = self.entry;
        let Launch { grid, block, shared_bytes } = launch;
        let sizes = || arguments.iter().map(|argument| argument.as_bytes().len());
        if let Some(wanted) = self.argument_sizes.get_or_init(|| argument_sizes(self.handle, arguments.len())) {
            let agree = sizes().eq(wanted.iter().copied());
            ensure!(agree, "{entry} takes arguments of {wanted:?} bytes, not {:?}", sizes().collect::<Vec<_>>());
        }
        let fits = grid[0] <= i32::MAX as usize && grid[1].max(grid[2]) <= usize::from(u16::MAX);
        ensure!(fits, "{entry}: a grid of {grid:?} blocks is beyond CUDA's limits; use a smaller micro-batch");

        let mut allowed = self.allowed_shared_bytes.lock();
        if shared_bytes > *allowed {
            // SAFETY: the function is loaded.
            let code = unsafe { (driver.cuFuncSetAttribute)(self.handle, MAX_DYNAMIC_SHARED_BYTES, shared_bytes as _) };
            driver.check(&format!("giving {entry} {shared_bytes} bytes of shared memory"), code)?;
            *allowed = shared_bytes;
        }
        drop(allowed);
        let mut pointers: Vec<*const c_void> = arguments.iter().map(|value| value.as_bytes().as_ptr().cast()).collect();
        let mut early_start = LaunchAttribute { id: PROGRAMMATIC_STREAM_SERIALIZATION, padding: 0, value: [0; 16] };
        early_start.value[0] = 1;
        let config = LaunchConfig {
            grid: grid.map(|blocks| blocks as u32),
            block,
            shared_bytes: shared_bytes as u32,
            stream,
            attributes: &early_start,
            attribute_count: starts_early.into(),
        };
        let extra = std::ptr::null_mut();
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        match unsafe { (driver.cuLaunchKernelEx)(&config, self.handle, pointers.as_mut_ptr(), extra) } {
            0 => Ok(()),
            code => driver.check(&format!("launching {entry}"), code),
        }
    }
}

crate::library_functions! {
    #[checked_against(cudarc::driver::sys)]
    struct ParamInfo {
        fn cuFuncGetParamInfo(Handle, usize, *mut usize, *mut usize) -> c_int;
    }
}

/// The sizes of at most `count` arguments. Asking beyond the last one would be an error in compute-sanitizer's eyes.
fn argument_sizes(kernel: Handle, count: usize) -> Option<Vec<usize>> {
    let describe = ParamInfo::loaded_from(Library::Driver).ok()?.cuFuncGetParamInfo;
    let mut sizes = Vec::new();
    while sizes.len() < count {
        let mut offset = 0;
        let mut size = 0;
        // SAFETY: the function is loaded, and the pointers are to live integers.
        match unsafe { describe(kernel, sizes.len(), &mut offset, &mut size) } {
            0 => sizes.push(size),
            code => return (code == INVALID_VALUE).then_some(sizes),
        }
    }
    Some(sizes)
}
