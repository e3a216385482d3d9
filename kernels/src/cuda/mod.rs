//! CUDA, loaded at run time: the driver, NVRTC, and the kernels that are compiled with it.

mod attachments;
mod cache;
mod context;
pub mod driver;
pub mod libraries;
pub(crate) mod nvrtc;
mod presence;
mod program;
mod staging;
mod stream;

use std::time::{Duration, Instant};

pub use cache::cache_folder;
pub use context::{Allocation, Context, Pinned, gpu_count, takes_one_process};
pub use nvrtc::{Compilations, compilations, compile};
pub use presence::{gpu_files, require_gpus, usable_gpus};
pub use program::{Kernel, KernelArg, Launch, Program};
pub(crate) use stream::CudaEvent;
pub use stream::{CudaStream, DELAY};

use crate::Result;
use crate::device::Shared;

/// The variable that says over how many hardware queues the driver spreads a process's streams.
pub const WORK_QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Whether all streams share one queue, as Megatron's scripts ask for. A wait in one then holds the others up.
pub fn has_one_work_queue() -> bool {
    std::env::var(WORK_QUEUES).is_ok_and(|queues| queues.trim() == "1")
}

/// Waits by asking, since a call that blocks in the driver could not be ended when another rank dies.
pub(crate) fn poll(device: &Shared, mut is_done: impl FnMut() -> Result<bool>) -> Result<()> {
    let begun = Instant::now();
    loop {
        device.check()?;
        if is_done().inspect_err(|error| device.fail(error.clone()))? {
            return device.check();
        }
        // A sleep overshoots, and the GPU would idle meanwhile. Only waits longer than a usual step can afford that.
        if begun.elapsed() < Duration::from_secs(2) {
            std::thread::yield_now();
        } else {
            std::thread::sleep(Duration::from_micros(200));
        }
    }
}

/// Declares a struct of a C library's functions, and `bind`, which looks them all up in a loaded library.
#[macro_export]
#[doc(hidden)]
macro_rules! library_functions {
    ($(#[$meta:meta])* $visibility:vis struct $name:ident { $(fn $function:ident($($argument:ty),* $(,)?) -> $result:ty;)+ }) => {
        $(#[$meta])*
        #[allow(non_snake_case, missing_docs, clippy::type_complexity)]
        $visibility struct $name {
            $($visibility $function: unsafe extern "C" fn($($argument),*) -> $result,)+
        }

        impl $name {
            fn bind(library: &'static $crate::cuda::libraries::Loaded) -> $crate::Result<Self> {
                // SAFETY: the declarations follow the library's header.
                unsafe { Ok(Self { $($function: library.symbol(stringify!($function))?,)+ }) }
            }
        }
    };
}
