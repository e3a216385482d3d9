//! CUDA, loaded at run time: the driver, NVRTC, and the kernels that are compiled with it.

mod attachments;
mod cache;
mod context;
pub mod driver;
mod event;
mod graph;
pub mod libraries;
mod module;
pub(crate) mod nvrtc;
mod presence;
mod program;
mod sharing;
pub mod signature;
mod staging;
mod stand_in;
mod stream;

pub use cache::cache_folder;
pub(crate) use context::Pinned;
pub use context::{Allocation, Context, gpu_count, takes_one_process};
pub(crate) use event::{CudaEvent, poll};
pub(crate) use graph::CudaGraph;
pub use nvrtc::{Compilations, compilations, compile};
pub use presence::{gpu_files, require_gpus, usable_gpus};
pub use program::{KernelArg, Launch, Program};
pub(crate) use sharing::{Mapping, Registration};
pub use stream::CudaStream;

/// The variable that says over how many hardware queues the driver spreads a process's streams.
pub const WORK_QUEUES: &str = "CUDA_DEVICE_MAX_CONNECTIONS";

/// Whether all streams share one queue, as Megatron's scripts ask for. A wait in one then holds the others up.
pub fn has_one_work_queue() -> bool {
    std::env::var(WORK_QUEUES).is_ok_and(|queues| queues.trim() == "1")
}

/// Declares a struct of a C library's functions. `bind` looks them all up in a loaded library, and `loaded_from` does
/// so once, on first use.
///
/// A build of the tests fails unless the module after `checked_against` has each function, with matching types.
#[macro_export]
#[doc(hidden)]
macro_rules! library_functions {
    (
        #[checked_against($bindings:path)]
        $(#[$meta:meta])*
        $visibility:vis struct $name:ident { $(fn $function:ident($($argument:ty),* $(,)?) -> $result:ty;)+ }
    ) => {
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

            #[allow(dead_code)]
            fn loaded_from(library: $crate::cuda::libraries::Library) -> $crate::Result<&'static Self> {
                static FUNCTIONS: std::sync::OnceLock<$crate::Result<$name>> = std::sync::OnceLock::new();
                let bind = || Self::bind($crate::cuda::libraries::load(library)?);
                FUNCTIONS.get_or_init(bind).as_ref().map_err($crate::Error::clone)
            }
        }

        // Naming the function in a static has it compiled, which is when the types are compared.
        #[cfg(test)]
        const _: () = {
            #[used]
            static NEVER_CALLED: unsafe fn() = || {
                use $bindings as bindings;
                use $crate::cuda::signature;
                // SAFETY: nothing runs this.
                unsafe {$(
                    let returned = bindings::$function($(signature::argument::<$argument, _>()),*);
                    signature::result::<$result, _>(returned);
                )+}
            };
        };
    };
}
