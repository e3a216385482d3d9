//! One GPU's context: its properties, memory and loaded kernels.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::{CStr, c_int, c_void};
use std::sync::Arc;

use parking_lot::Mutex;

use super::attachments::Attachments;
use super::cache;
use super::driver::{
    COMPUTE_CAPABILITY_MAJOR, COMPUTE_CAPABILITY_MINOR, COMPUTE_MODE, Driver, EXCLUSIVE_PROCESS, Handle,
    MAX_SHARED_BYTES_OPT_IN, MULTIPROCESSOR_COUNT, NO_DEVICE,
};
use super::module::{Kernel, Module};
use super::program::Program;
use super::stand_in::StandIn;
use crate::{Error, ErrorKind, Result, ensure};

/// How many GPUs the driver sees. An error means that there is no driver, or a broken one.
pub fn gpu_count() -> Result<usize> {
    let driver = Driver::get()?;
    let mut count = 0;
    // SAFETY: the call takes no pointer.
    match unsafe { (driver.cuInit)(0) } {
        NO_DEVICE => return Ok(0),
        code => driver.check("starting the driver", code)?,
    }
    // SAFETY: the pointer is to a live integer.
    driver.check("counting GPUs", unsafe { (driver.cuDeviceGetCount)(&mut count) })?;
    Ok(count as usize)
}

/// Whether the GPU is in exclusive-process mode. Asking does not open it.
pub fn takes_one_process(ordinal: usize) -> Result<bool> {
    let driver = Driver::get()?;
    let mut mode = 0;
    // SAFETY: the pointer is to a live integer.
    let code = unsafe { (driver.cuDeviceGetAttribute)(&mut mode, COMPUTE_MODE, ordinal as c_int) };
    driver.check("reading the GPU's mode", code).map(|()| mode == EXCLUSIVE_PROCESS)
}

/// A CUDA context.
pub struct Context {
    driver: &'static Driver,
    handle: Handle,
    ordinal: usize,
    name: String,
    architecture: u32,
    multiprocessors: usize,
    max_shared_bytes: usize,
    modules: Mutex<HashMap<Program, Arc<Module>>>,
    attachments: Attachments,
    pub(super) stand_in: Option<StandIn>,
}

impl Context {
    /// The primary context, which is the driver's own per-process singleton: its kernels are loaded once.
    pub(crate) fn primary(ordinal: usize) -> Result<Arc<Self>> {
        static OPENED: Mutex<Vec<Arc<Context>>> = Mutex::new(Vec::new());
        let mut opened = OPENED.lock();
        if let Some(context) = opened.iter().find(|context| context.ordinal == ordinal) {
            return Ok(context.clone());
        }
        let count = gpu_count()?;
        if ordinal >= count {
            let remedy = "check CUDA_VISIBLE_DEVICES and `nvidia-smi`, or run on the CPU";
            let message = format!("there is no GPU {ordinal}: the CUDA driver sees {count}; {remedy}");
            return Err(Error::new(ErrorKind::Device, message));
        }
        let driver = Driver::get()?;
        let mut device = 0;
        let mut handle = Handle::NULL;
        // SAFETY: the pointers are to live values, and the retained context is never released.
        let context = unsafe {
            driver.check("finding the GPU", (driver.cuDeviceGet)(&mut device, ordinal as c_int))?;
            driver.check("opening the GPU", (driver.cuDevicePrimaryCtxRetain)(&mut handle, device))?;
            Self::borrowed(handle.0)?
        };
        opened.push(context.clone());
        Ok(context)
    }

    /// # Safety
    /// `handle` must be a `CUcontext` that outlives the result.
    pub(crate) unsafe fn borrowed(handle: *mut c_void) -> Result<Arc<Self>> {
        let driver = Driver::get()?;
        let handle = Handle(handle);
        let mut device = 0;
        let mut name = [0u8; 256];
        let doing = "reading the GPU's properties";
        // SAFETY: the caller vouches for the context; the pointers are to live values of the stated sizes.
        unsafe {
            driver.check(doing, (driver.cuCtxSetCurrent)(handle))?;
            driver.check(doing, (driver.cuCtxGetDevice)(&mut device))?;
            driver.check(doing, (driver.cuDeviceGetName)(name.as_mut_ptr().cast(), 255, device))?;
        }
        let attribute = |which| {
            let mut value = 0;
            // SAFETY: the pointer is to a live integer.
            driver.check(doing, unsafe { (driver.cuDeviceGetAttribute)(&mut value, which, device) })?;
            Ok::<_, Error>(value as usize)
        };
        let name = CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into_owned();
        let architecture = (attribute(COMPUTE_CAPABILITY_MAJOR)? * 10 + attribute(COMPUTE_CAPABILITY_MINOR)?) as u32;
        if architecture < 80 {
            let message = format!("{name} is sm_{architecture}, and flatshard needs Ampere (sm_80) or later");
            return Err(Error::new(ErrorKind::Device, message));
        }
        Ok(Arc::new(Self {
            driver,
            handle,
            ordinal: device as usize,
            name,
            architecture,
            multiprocessors: attribute(MULTIPROCESSOR_COUNT)?,
            max_shared_bytes: attribute(MAX_SHARED_BYTES_OPT_IN)?,
            modules: Mutex::default(),
            attachments: Attachments::default(),
            stand_in: None,
        }))
    }

    /// A context with this one's properties that never calls the driver: see stand_in.rs.
    pub(crate) fn stand_in(self: &Arc<Self>) -> Arc<Self> {
        Arc::new(Self {
            name: self.name.clone(),
            modules: Mutex::default(),
            attachments: Attachments::default(),
            stand_in: Some(StandIn::new(self.clone())),
            ..**self
        })
    }

    /// Whether it only stands in for a context, and runs nothing.
    pub fn is_stand_in(&self) -> bool {
        self.stand_in.is_some()
    }

    /// Compiles all programs that this stand-in was asked to launch, at once.
    pub(crate) fn compile_noted_programs(&self) -> Result<()> {
        cache::compile_all(self.stand_in.as_ref().map_or(Vec::new(), StandIn::programs), self.architecture)
    }

    /// Makes this the calling thread's context, as every call to the driver or a CUDA library needs.
    pub fn enter(&self) -> Result<&'static Driver> {
        ensure!(!self.is_stand_in(), "the device of `Device::compile_ahead` runs only flatshard's own operations");
        // SAFETY: the context lives as long as `self`.
        self.driver.check("entering the context", unsafe { (self.driver.cuCtxSetCurrent)(self.handle) })?;
        Ok(self.driver)
    }

    /// Runs one driver call in this context, and checks its result.
    pub fn call(&self, doing: &str, call: impl FnOnce(&Driver) -> c_int) -> Result<()> {
        if self.is_stand_in() {
            return Ok(());
        }
        self.driver.check(doing, call(self.enter()?))
    }

    /// Finds a kernel, after compiling and loading its program if this is its first use.
    pub(super) fn kernel(&self, program: &Program, entry: &'static str) -> Result<Arc<Kernel>> {
        let loaded = self.modules.lock().get(program).cloned();
        let module = match loaded {
            Some(module) => module,
            None => {
                // Without the lock, so that threads can compile different programs at once.
                let cubin = cache::cubin(program, self.architecture)?;
                // SAFETY: the cache gives only whole CUBINs, and this context is entered.
                let module = unsafe { Module::load(self.enter()?, &cubin) }?;
                self.modules.lock().entry(program.clone()).or_insert(Arc::new(module)).clone()
            }
        };
        module.kernel(entry, || self.enter())
    }

    /// The GPU's number among those that this process sees.
    pub fn ordinal(&self) -> usize {
        self.ordinal
    }

    /// The GPU's product name.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// What tells the GPU from every other, in any process and on any host.
    pub fn uuid(&self) -> Result<[u8; 16]> {
        let mut uuid = [0; 16];
        // SAFETY: the pointer is to a live `CUuuid`.
        self.call("identifying the GPU", |d| unsafe { (d.cuDeviceGetUuid_v2)(&mut uuid, self.ordinal as c_int) })?;
        Ok(uuid)
    }

    /// The compute capability: 90 for Hopper.
    pub fn architecture(&self) -> u32 {
        self.architecture
    }

    /// The number of SMs.
    pub fn multiprocessors(&self) -> usize {
        self.multiprocessors
    }

    /// The most shared memory that one block can ask for.
    pub fn max_shared_bytes(&self) -> usize {
        self.max_shared_bytes
    }

    /// Free and total bytes, as the driver counts them.
    pub fn free_and_total_bytes(&self) -> Result<(usize, usize)> {
        let mut free = 0;
        let mut total = 0;
        // SAFETY: the pointers are to live integers.
        self.call("reading free memory", |driver| unsafe { (driver.cuMemGetInfo_v2)(&mut free, &mut total) })?;
        Ok((free, total))
    }

    /// This context's one `T`, made on first use.
    pub fn attachment<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        self.attachments.get_or_make(make)
    }

    /// Uninitialised GPU memory that no device counts: a library's workspace, or the storage of a tensor.
    pub fn allocate(self: &Arc<Self>, bytes: usize) -> Result<Allocation> {
        let mut address = self.stand_in.as_ref().map_or(0, |stand_in| stand_in.allocate(bytes));
        let doing = format!("allocating {bytes} bytes on GPU {}", self.ordinal);
        // SAFETY: the pointer is to a live integer.
        self.call(&doing, |driver| unsafe { (driver.cuMemAlloc_v2)(&mut address, bytes) })?;
        Ok(Allocation { context: self.clone(), address })
    }

    /// Page-locked host memory.
    pub(crate) fn allocate_pinned(self: &Arc<Self>, bytes: usize) -> Result<Pinned> {
        // The host itself touches this memory, so it must be there, and no copy will fill it.
        if let Some(stand_in) = &self.stand_in {
            let pinned = stand_in.real.allocate_pinned(bytes)?;
            // SAFETY: those bytes were just allocated.
            unsafe { pinned.pointer().write_bytes(0, bytes) };
            return Ok(pinned);
        }
        let mut pointer = Handle::NULL;
        let doing = format!("pinning {bytes} bytes of host memory");
        // SAFETY: the pointer is to a live handle.
        self.call(&doing, |driver| unsafe { (driver.cuMemHostAlloc)(&mut pointer, bytes, 0) })?;
        Ok(Pinned { context: self.clone(), pointer })
    }
}

/// GPU memory, freed on drop. The driver first waits for queued work, so kernels never outlive their buffers.
pub struct Allocation {
    context: Arc<Context>,
    address: u64,
}

impl Allocation {
    /// Its `CUdeviceptr`.
    pub fn address(&self) -> u64 {
        self.address
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: the address came from `cuMemAlloc`, and is freed once.
        let _ = self.context.call("freeing memory", |driver| unsafe { (driver.cuMemFree_v2)(self.address) });
    }
}

/// Page-locked host memory, freed on drop after queued work has ended.
pub(crate) struct Pinned {
    context: Arc<Context>,
    pointer: Handle,
}

impl Pinned {
    /// Its first byte.
    pub fn pointer(&self) -> *mut u8 {
        self.pointer.0.cast()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the pointer came from `cuMemHostAlloc`, and is freed once.
        let _ = self.context.call("freeing pinned memory", |driver| unsafe { (driver.cuMemFreeHost)(self.pointer) });
    }
}
