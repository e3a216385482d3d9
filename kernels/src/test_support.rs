//! What the tests of all kernels share.

use std::collections::HashSet;

use rayon::prelude::*;

use crate::cuda::Program;
use crate::cuda::nvrtc::{self, compile_with_log};

/// Makes a CPU test and an ignored GPU test of each function that takes a `&Device`.
macro_rules! on_both_devices {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test(&$crate::Device::cpu_with_threads(2));
            }

            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn cuda() {
                super::$test(&$crate::Device::cuda(0).unwrap());
            }
        }
    )+};
}
pub(crate) use on_both_devices;

/// Compiles each program for the oldest GPU that it runs on, which has the fewest instructions. An NVRTC that knows
/// Blackwell also compiles the first program of each source for that. Together they take both sides of every
/// `#if __CUDA_ARCH__`, and no such switch depends on a variant.
///
/// The assembler must not give up overlapping a kernel's products, which it does without an error.
pub(crate) fn assert_compile(programs: impl IntoIterator<Item = Program>) {
    let version = nvrtc::version().unwrap();
    // Ada has Ampere's instructions and FP8's, for which NVRTC 12.0 needs a way round.
    let oldest = if version < (12, 6) { 89 } else { 80 };
    let mut sources = HashSet::new();
    let mut jobs = Vec::new();
    for program in programs {
        if version >= (12, 8) && program.runs_on(100) && sources.insert(program.name) {
            jobs.push((program.clone(), 100));
        }
        let gpu = if program.runs_on(oldest) { oldest } else { 90 };
        jobs.push((program, gpu));
    }
    jobs.par_iter().for_each(|(program, gpu)| {
        let verbose = program.clone().option("--ptxas-options=-v");
        let (cubin, log) = compile_with_log(&verbose, *gpu).unwrap_or_else(|error| panic!("{error}"));
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("Potential Performance Loss"), "{log}");
    });
}
