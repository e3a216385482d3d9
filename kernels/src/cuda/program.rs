//! Embedded kernel sources, and the launch of their kernels.

use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::driver::Handle;
use super::libraries::{self, Library};
use super::{Context, CudaStream, cache};
use crate::{DType, Error, Result, ensure};

/// A kernel source with its `#define`s: one unit of compilation. The name must be unique.
#[derive(Clone, Debug)]
pub struct Program {
    pub(super) name: &'static str,
    pub(super) source: &'static str,
    pub(super) options: Vec<String>,
    pub(super) hopper_only: bool,
}

impl Program {
    /// A source, which gets `prelude.cuh` in front of it. Join several files with `concat!`.
    pub const fn new(name: &'static str, source: &'static str) -> Self {
        Self { name, source, options: Vec::new(), hopper_only: false }
    }

    /// Adds a `#define`.
    #[must_use]
    pub fn define(self, name: &str, value: impl std::fmt::Display) -> Self {
        self.option(format!("-D{name}={value}"))
    }

    /// Defines `name` as the C++ type of `dtype`.
    #[must_use]
    pub fn define_type(self, name: &str, dtype: DType) -> Self {
        let spelled = match dtype {
            DType::F32 => "float",
            DType::BF16 => "bf16",
            DType::F16 => "f16",
            DType::U32 => "u32",
            DType::I64 => "i64",
            // Bytes, and FP8 as its bits.
            _ => "u8",
        };
        self.define(name, spelled)
    }

    /// Adds an option of NVRTC's, such as `--fmad=false`.
    #[must_use]
    pub fn option(mut self, option: impl Into<String>) -> Self {
        self.options.push(option.into());
        self
    }

    /// Compiles for `sm_90a`, which has instructions that no other GPU runs.
    #[must_use]
    pub fn hopper_only(self) -> Self {
        Self { hopper_only: true, ..self }
    }

    /// Whether it can be compiled for this compute capability.
    pub fn runs_on(&self, architecture: u32) -> bool {
        !self.hopper_only || architecture == 90
    }
}

// The source is left out, since programs are looked up on every launch.
impl PartialEq for Program {
    fn eq(&self, other: &Self) -> bool {
        (self.name, &self.options) == (other.name, &other.options)
    }
}

impl Eq for Program {}

impl Hash for Program {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.name, &self.options).hash(state);
    }
}

/// A value that a kernel takes: a number, an address (`View::address`) or a `#[repr(C)]` struct of them.
pub trait KernelArg {
    /// The value's bytes.
    fn as_bytes(&self) -> &[u8];
}

impl<T: bytemuck::NoUninit> KernelArg for T {
    fn as_bytes(&self) -> &[u8] {
        bytemuck::bytes_of(self)
    }
}

/// The shape of a launch.
#[derive(Clone, Copy, Debug)]
pub struct Launch {
    /// Blocks along x, y and z.
    pub grid: [usize; 3],
    /// Threads of a block along x, y and z.
    pub block: [u32; 3],
    /// Dynamic shared memory.
    pub shared_bytes: usize,
}

impl Launch {
    /// A one-dimensional launch without dynamic shared memory.
    pub fn new(blocks: usize, threads: u32) -> Self {
        Self { grid: [blocks, 1, 1], block: [threads, 1, 1], shared_bytes: 0 }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.grid.contains(&0)
    }
}

/// A loaded program. It stays loaded as long as its context.
pub(super) struct Module {
    handle: Handle,
    kernels: Mutex<HashMap<&'static str, Arc<Kernel>>>,
}

/// One kernel of a loaded program.
pub struct Kernel {
    entry: &'static str,
    handle: Handle,
    /// Asked for at the first launch. Drivers before CUDA 12.4 cannot tell.
    argument_sizes: OnceLock<Option<Vec<usize>>>,
    allowed_shared_bytes: Mutex<usize>,
}

impl Kernel {
    /// Finds a kernel, after compiling and loading its program if this is its first use.
    pub fn load(context: &Context, program: &Program, entry: &'static str) -> Result<Arc<Self>> {
        let loaded = context.modules.lock().get(program).cloned();
        let module = match loaded {
            Some(module) => module,
            None => {
                // Without the lock, so that threads can compile different programs at once.
                let cubin = cache::cubin(program, context.architecture())?;
                let mut handle = Handle::NULL;
                let image = cubin.as_ptr().cast();
                // SAFETY: the image is a whole CUBIN.
                context.call("loading kernels", |driver| unsafe { (driver.cuModuleLoadData)(&mut handle, image) })?;
                let module = Arc::new(Module { handle, kernels: Mutex::default() });
                context.modules.lock().entry(program.clone()).or_insert(module).clone()
            }
        };
        let mut kernels = module.kernels.lock();
        if let Some(kernel) = kernels.get(entry) {
            return Ok(kernel.clone());
        }
        let name = CString::new(entry).map_err(Error::invalid)?;
        let mut handle = Handle::NULL;
        let doing = format!("finding the kernel {entry}");
        // SAFETY: the module is loaded, and the name is a C string.
        context.call(&doing, |d| unsafe { (d.cuModuleGetFunction)(&mut handle, module.handle, name.as_ptr()) })?;
        let kernel = Self { entry, handle, argument_sizes: OnceLock::new(), allowed_shared_bytes: Mutex::new(0) };
        Ok(kernels.entry(entry).or_insert(Arc::new(kernel)).clone())
    }

    /// # Safety
    /// See [`CudaStream::launch`].
    pub(super) unsafe fn launch(
        &self,
        stream: &CudaStream,
        launch: Launch,
        arguments: &[&dyn KernelArg],
    ) -> Result<()> {
        const MAX_DYNAMIC_SHARED_BYTES: c_int = 8;
        let entry = self.entry;
        let Launch { grid, block: [bx, by, bz], shared_bytes } = launch;
        let sizes = || arguments.iter().map(|argument| argument.as_bytes().len());
        if let Some(wanted) = self.argument_sizes.get_or_init(|| argument_sizes(self.handle, arguments.len())) {
            let agree = sizes().eq(wanted.iter().copied());
            ensure!(agree, "{entry} takes arguments of {wanted:?} bytes, not {:?}", sizes().collect::<Vec<_>>());
        }
        let fits = grid[0] <= i32::MAX as usize && grid[1].max(grid[2]) <= usize::from(u16::MAX);
        ensure!(fits, "{entry}: a grid of {grid:?} blocks is beyond CUDA's limits; use a smaller micro-batch");

        let driver = stream.context().enter()?;
        let [gx, gy, gz] = grid.map(|blocks| blocks as u32);
        let mut allowed = self.allowed_shared_bytes.lock();
        if shared_bytes > *allowed {
            // SAFETY: the function is loaded.
            let code = unsafe { (driver.cuFuncSetAttribute)(self.handle, MAX_DYNAMIC_SHARED_BYTES, shared_bytes as _) };
            driver.check(&format!("giving {entry} {shared_bytes} bytes of shared memory"), code)?;
            *allowed = shared_bytes;
        }
        drop(allowed);
        let mut pointers: Vec<*const c_void> = arguments.iter().map(|value| value.as_bytes().as_ptr().cast()).collect();
        let queue = Handle(stream.handle());
        let shared = shared_bytes as u32;
        let extra = std::ptr::null_mut();
        // SAFETY: the caller vouches for the arguments, which the driver copies before it returns.
        match unsafe {
            (driver.cuLaunchKernel)(self.handle, gx, gy, gz, bx, by, bz, shared, queue, pointers.as_mut_ptr(), extra)
        } {
            0 => Ok(()),
            code => driver.check(&format!("launching {entry}"), code),
        }
    }
}

/// The sizes of at most `count` arguments. Asking beyond the last one would be an error in compute-sanitizer's eyes.
fn argument_sizes(kernel: Handle, count: usize) -> Option<Vec<usize>> {
    type GetParamInfo = unsafe extern "C" fn(Handle, usize, *mut usize, *mut usize) -> c_int;
    const INVALID_VALUE: c_int = 1;
    // SAFETY: the type follows cuda.h.
    let describe: GetParamInfo = unsafe { libraries::load(Library::Driver).ok()?.symbol("cuFuncGetParamInfo") }.ok()?;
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
