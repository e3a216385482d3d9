//! What the tests of all kernels share.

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

/// Compiles each program for Ampere, Hopper, and Blackwell or with an old NVRTC Ada, where it runs on them. The
/// assembler must not give up overlapping a kernel's products, which it does without an error.
pub(crate) fn assert_compile(programs: impl IntoIterator<Item = Program>) {
    let gpus = if nvrtc::version().unwrap() >= (12, 8) { [80, 90, 100] } else { [80, 89, 90] };
    let jobs: Vec<_> = programs.into_iter().flat_map(|p| gpus.map(|gpu| (p.clone(), gpu))).collect();
    jobs.par_iter().filter(|(program, gpu)| program.runs_on(*gpu)).for_each(|(program, gpu)| {
        let talkative = program.clone().option("--ptxas-options=-v");
        let (cubin, log) = compile_with_log(&talkative, *gpu).unwrap_or_else(|error| panic!("{error}"));
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("Potential Performance Loss"), "{log}");
    });
}
