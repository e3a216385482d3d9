//! The engine inside somebody else's CUDA context and stream, with their kernel writing `main_grad`.

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::null_mut;

use flatshard_collectives::World;
use flatshard_kernels::cuda::libraries::{Library, load};
use flatshard_kernels::cuda::{Launch, Program, gpu_count};
use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{Device, Write};

use super::chain;
use crate::{Fsdp, Options, Perturbation, Sgd};

const SQUARE_LOSS: Program = Program::new(
    "square_loss",
    r#"extern "C" __global__ void backward(const float* weights, float* grad, u32 beta) {
        grad[threadIdx.x] = 2 * weights[threadIdx.x] + (beta ? grad[threadIdx.x] : 0);
    }"#,
);

#[test]
#[ignore = "needs a CUDA GPU"]
fn an_own_kernel_writes_main_grad_in_an_own_cuda_context_and_stream() {
    assert!(gpu_count().unwrap() > 0);
    let driver = load(Library::Driver).unwrap();
    let mut context = null_mut();
    let mut stream = null_mut();
    // SAFETY: the types follow cuda.h, and neither handle is ever destroyed.
    let device = unsafe {
        let make_context: unsafe extern "C" fn(*mut *mut c_void, c_uint, c_int) -> c_int =
            driver.symbol("cuCtxCreate_v2").unwrap();
        let make_stream: unsafe extern "C" fn(*mut *mut c_void, c_uint) -> c_int =
            driver.symbol("cuStreamCreate").unwrap();
        assert_eq!((make_context(&mut context, 0, 0), make_stream(&mut stream, 0)), (0, 0));
        Device::from_cuda_stream(context, stream).unwrap()
    };

    let (spec, ids) = chain(1, [3, 5]);
    // Deterministic mode puts the gradient in a pooled bucket, which is poisoned: a wrong β would show.
    let builder = Fsdp::builder(spec).options(Options::new().deterministic(true)).optimizer(Sgd::new(1.0));
    let mut fsdp = builder.perturb(Perturbation::new(0).poison(true)).build(&World::alone(), &device).unwrap();
    let mut step = fsdp.step(2).unwrap();
    let (unit, weight) = ids[0];
    for _ in 0..2 {
        let twice = |unit: &crate::BackwardUnit<'_>| {
            assert_eq!(unit.stream().cuda_handle(), Some(stream));
            let cuda = unit.stream().cuda().unwrap();
            let weights = unit.weight(weight)?.address();
            (0..2).try_for_each(|_| {
                unit.main_grad(weight)?.write_dense(|grad, write| {
                    let grad = grad.address();
                    let beta = u32::from(write == Write::Add);
                    // SAFETY: both buffers hold 15 floats.
                    unsafe { cuda.launch(&SQUARE_LOSS, "backward", Launch::new(1, 15), &[&weights, &grad, &beta]) }
                })
            })
        };
        step.micro_batch().unwrap().backward(unit, twice).unwrap();
    }
    step.finish(1).unwrap();
    assert_eq!(fsdp.read_main_grad(weight).unwrap(), [8.0; 15]);
}
