//! Collectives with ranks that do not exist, for benchmarks, like PyTorch's `FakeProcessGroup`.
//!
//! Every absent rank seems to hold weights like this one's, since zeros would multiply faster than real values,
//! and to add nothing to a sum.

use std::time::Duration;

use flatshard_kernels::cuda::{Launch, Program};
use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{Result, Stream, View};

use crate::collective::{Call, Collective};

const PACED_COPY: Program = Program::new("paced_copy", include_str!("fake.cu"));

/// The SMs that a simulated collective takes. NCCL takes one for each of its channels, of which it has up to 32.
const CHANNELS: usize = 24;
const VECTOR_BYTES: usize = 16;

/// An absent rank's weights leave out so much of the start of this rank's, where a unit's norm lies. Repeated in a head,
/// its ones would give logits in the hundreds, for which the head's matmul runs twice.
const SKIPPED_BYTES: usize = 1 << 16;

fn skipped_bytes(own: View) -> usize {
    if own.bytes() >= 2 * SKIPPED_BYTES { SKIPPED_BYTES } else { 0 }
}

/// Fills an absent rank's part of a gather: this rank's own, with its end in place of its start.
pub fn fill_absent_part(stream: &Stream, own: View, absent: View) -> Result<()> {
    let len = own.len();
    let skipped = skipped_bytes(own) / own.dtype().size();
    stream.copy(own.slice(len - skipped..len)?, absent.slice(0..skipped)?)?;
    stream.copy(own.slice(skipped..len)?, absent.slice(skipped..len)?)
}

/// The world that a lone rank pretends to be the first of.
#[derive(Clone, Copy)]
pub(crate) struct FakeWorld {
    pub size: usize,
    /// `None` if sending takes no time.
    pub bytes_per_second: Option<f64>,
}

impl FakeWorld {
    /// This rank is the group's first member.
    pub fn enqueue(self, stream: &Stream, call: &Call) -> Result<()> {
        let send = call.send.view();
        let recv = call.recv.view();
        // Unequal parts come back as they left, in one piece.
        let members = if call.is_unequal() { 1 } else { call.members };
        let (len, spreads) = match call.kind {
            _ if call.is_unequal() => (send.len().min(recv.len()), false),
            Collective::AllReduce => (0, false),
            Collective::ReduceScatter => (recv.len(), false),
            Collective::AllGather | Collective::AllToAll => (recv.len() / call.members, true),
        };
        let written = if spreads { members } else { 1 };
        let part_bytes = if call.is_unequal() { len * call.dtype().size() } else { call.part_bytes() };
        let is_gather = call.kind == Collective::AllGather && !call.is_unequal();
        let own = send.slice(0..len)?;
        if let Some(speed) = self.bytes_per_second {
            let pause = Duration::from_secs_f64(call.bytes_sent() as f64 / speed);
            let aligned = |view: View| view.address().is_multiple_of(VECTOR_BYTES as u64);
            let in_vectors = part_bytes.is_multiple_of(VECTOR_BYTES) && part_bytes * members <= call.whole_bytes();
            if let Some(cuda) = stream.cuda()
                && in_vectors
                && aligned(send)
                && aligned(recv)
            {
                let vectors = part_bytes / VECTOR_BYTES;
                let from_step = if spreads { 0 } else { vectors };
                let skipped = if is_gather { skipped_bytes(own) / VECTOR_BYTES } else { 0 };
                let nanoseconds = pause.as_nanos() as u64;
                // So much shared memory that no two blocks share an SM.
                let launch = Launch { shared_bytes: cuda.context().max_shared_bytes(), ..Launch::new(CHANNELS, 512) };
                let from = send.address();
                let to = recv.address();
                // SAFETY: the arguments are the kernel's, and the call's sizes were checked: `send` holds all parts
                // unless one is spread, and `recv` holds those that are written.
                return unsafe {
                    cuda.launch(
                        &PACED_COPY,
                        "paced_copy",
                        launch,
                        &[&from, &to, &from_step, &vectors, &skipped, &members, &written, &nanoseconds],
                    )
                };
            }
            stream.delay(pause)?;
        }
        let part_of = |member: usize| recv.slice(member * len..(member + 1) * len);
        for member in 0..written {
            match member {
                1 if is_gather => fill_absent_part(stream, own, part_of(1)?)?,
                2.. if is_gather => stream.copy(part_of(1)?, part_of(member)?)?,
                _ => stream.copy(own, part_of(member)?)?,
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_paced_copy() {
        for gpu in [80, 90] {
            assert!(flatshard_kernels::cuda::compile(&super::PACED_COPY, gpu).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
