//! What the tests of all kernels share.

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
