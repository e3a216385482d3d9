//! The link of a pretended world, for benchmarks of the peer transport.
//!
//! A transfer takes as long as the work that makes it, or as its bytes take on the link, whichever is longer. All ranks
//! are taken to do the same, so each direction of the link carries both the weights that are read and the gradients
//! that are added, one transfer after the other.

use std::time::Duration;

use flatshard_kernels::cuda::{Launch, Program};
use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{DType, Device, Result, Stream, Tensor};

use super::Direction;

const LINK: Program = Program::new("simulated_link", include_str!("link.cu"));

pub(super) struct SimulatedLink {
    bytes_per_second: f64,
    /// When the link is next free, and then the end of the latest transfer in each [`Direction`].
    times: Tensor,
}

impl SimulatedLink {
    pub fn new(device: &Device, bytes_per_second: f64) -> Result<Self> {
        // On a device of its own, so that the job's memory stays as planned.
        Ok(Self { bytes_per_second, times: device.sibling()?.zeros(DType::I64, 1, 4)? })
    }

    pub fn carry(
        &self,
        stream: &Stream,
        way: Direction,
        bytes: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let time = Duration::from_secs_f64(bytes as f64 / self.bytes_per_second);
        let Some(cuda) = stream.cuda() else { return work().and_then(|()| stream.delay(time)) };
        let free_at = self.times.view().address();
        let deadline = free_at + (1 + way as u64) * size_of::<u64>() as u64;
        let nanoseconds = time.as_nanos() as u64;
        // SAFETY: the arguments are the kernel's, and both addresses lie in `times`.
        unsafe { cuda.launch(&LINK, "book_link", Launch::new(1, 1), &[&free_at, &deadline, &nanoseconds]) }?;
        work()?;
        // SAFETY: as above.
        unsafe { cuda.launch(&LINK, "await_link", Launch::new(1, 1), &[&deadline]) }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_simulated_link() {
        assert!(flatshard_kernels::cuda::compile(&super::LINK, 80).unwrap().starts_with(b"\x7fELF"));
    }
}
