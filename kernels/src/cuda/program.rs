//! Embedded kernel sources, and the arguments and shape of a launch.

use std::hash::{Hash, Hasher};

use crate::DType;

/// A kernel source with its `#define`s: one unit of compilation. The name must be unique.
#[derive(Clone, Debug)]
pub struct Program {
    pub(crate) name: &'static str,
    pub(super) source: &'static str,
    pub(super) options: Vec<String>,
    pub(super) hopper_only: bool,
    pub(super) starts_early: bool,
}

impl Program {
    /// A source, which gets `prelude.cuh` in front of it. Join several files with `concat!`.
    pub const fn new(name: &'static str, source: &'static str) -> Self {
        Self { name, source, options: Vec::new(), hopper_only: false, starts_early: false }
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
    pub(crate) fn hopper_only(self) -> Self {
        Self { hopper_only: true, ..self }
    }

    /// Promises that each of its kernels calls `await_previous_kernel` before it touches global memory. From Hopper on,
    /// they then start while the kernel before them ends.
    #[must_use]
    pub(crate) const fn starts_early(mut self) -> Self {
        self.starts_early = true;
        self
    }

    /// Whether it can be compiled for this compute capability.
    pub(crate) fn runs_on(&self, architecture: u32) -> bool {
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
