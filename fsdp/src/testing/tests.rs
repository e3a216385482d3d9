//! The engine's properties, and the proof that these tools can fail.

use flatshard_kernels::{Device, Result};

use super::Stress;

fn cpu() -> Result<Device> {
    Ok(Device::cpu_with_threads(1))
}

#[test]
fn any_strategy_under_any_delays_gives_the_references_gradients() {
    Stress::new(300).run(cpu, |_| ()).unwrap();
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn any_strategy_gives_the_references_gradients_on_cuda_streams() {
    Stress::new(40).seed(1).run(|| Device::cuda(0), |_| ()).unwrap();
}
