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

/// Compiles each program for Ampere, Hopper and Blackwell, where it runs on them. An old NVRTC compiles it once: for Hopper,
/// or before 12.6 for Ada if it runs there. The assembler must not give up overlapping a kernel's products, which it does
/// without an error.
pub(crate) fn assert_compile(programs: impl IntoIterator<Item = Program>) {
    let (gpus, count) = match nvrtc::version().unwrap() {
        version if version >= (12, 8) => (&[80, 90, 100][..], 3),
        version if version >= (12, 6) => (&[90, 80][..], 1),
        _ => (&[89, 90][..], 1),
    };
    let mut jobs = Vec::new();
    for program in programs {
        jobs.extend(gpus.iter().filter(|&&gpu| program.runs_on(gpu)).take(count).map(|gpu| (program.clone(), *gpu)));
    }
    jobs.par_iter().for_each(|(program, gpu)| {
        let talkative = program.clone().option("--ptxas-options=-v");
        let (cubin, log) = compile_with_log(&talkative, *gpu).unwrap_or_else(|error| panic!("{error}"));
        assert!(cubin.starts_with(b"\x7fELF") && !log.contains("Potential Performance Loss"), "{log}");
    });
}
