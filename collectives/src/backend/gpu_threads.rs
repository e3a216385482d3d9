//! Collectives between thread ranks on one GPU, made of copies and events, so that tests run on real CUDA streams
//! without a process for each rank. The hosts meet to swap buffers and events; the streams only wait for events.

use std::ops::Range;
use std::sync::Arc;

use flatshard_kernels::cuda::{Launch, Program};
use flatshard_kernels::internal::{DeviceInternals, StreamInternals};
use flatshard_kernels::{DType, Device, Error, Event, Result, Stream, Tensor, View, ensure};
use parking_lot::Mutex;

use super::barrier::Barrier;
use crate::collective::{Call, Collective};

/// The kernel takes every member's address as an argument.
const MAX_MEMBERS: usize = 64;

fn program(dtype: DType) -> Program {
    let program = Program::new("sum_ranks", include_str!("gpu_threads.cu"));
    program.define_type("T", dtype).define("MAX_MEMBERS", MAX_MEMBERS)
}

/// What each member shows the others during a collective.
pub(super) struct PeerBuffers(Mutex<Vec<Option<PeerBuffer>>>);

impl PeerBuffers {
    pub fn new(members: usize) -> Self {
        Self(Mutex::new(vec![None; members]))
    }
}

#[derive(Clone)]
struct PeerBuffer {
    send: Tensor,
    ready: Event,
    done: Event,
}

pub(crate) struct GpuThreads {
    barrier: Barrier,
    peers: Arc<PeerBuffers>,
    ready: Event,
    done: Event,
}

impl GpuThreads {
    pub(super) fn new(barrier: Barrier, peers: Arc<PeerBuffers>, device: &Device) -> Result<Self> {
        ensure!(barrier.members.len() <= MAX_MEMBERS, "at most {MAX_MEMBERS} thread ranks can form a group on a GPU");
        Ok(Self { barrier, peers, ready: device.new_event()?, done: device.new_event()? })
    }

    pub fn enqueue(&self, stream: &Stream, call: &Call) -> Result<()> {
        let outcome = self.try_enqueue(stream, call);
        self.peers.0.lock()[self.barrier.index] = None;
        outcome.map_err(|error| self.barrier.control.abort(&error)).inspect_err(|error| stream.fail(error.clone()))
    }

    fn try_enqueue(&self, stream: &Stream, call: &Call) -> Result<()> {
        stream.record(&self.ready)?;
        let peer = PeerBuffer { send: call.send.clone(), ready: self.ready.clone(), done: self.done.clone() };
        self.peers.0.lock()[self.barrier.index] = Some(peer);
        self.barrier.meet_and_compare(call)?;
        let peers: Option<Vec<_>> = self.peers.0.lock().iter().cloned().collect();
        // A member takes its buffer back early only after the job has failed.
        let Some(peers) = peers else { return self.barrier.meet(call) };
        peers.iter().try_for_each(|peer| stream.wait(&peer.ready))?;
        self.take_own_share(stream, call, &peers)?;
        stream.record(&self.done)?;
        // Nobody's stream may go on, and overwrite its buffer, while another's still reads it.
        self.barrier.meet(call)?;
        // `done` is recorded again only after the next barrier, to which this member comes after these waits.
        peers.iter().try_for_each(|peer| stream.wait(&peer.done))
    }

    fn take_own_share(&self, stream: &Stream, call: &Call, peers: &[PeerBuffer]) -> Result<()> {
        let index = self.barrier.index;
        let recv = call.recv.view();
        let elements = |bytes: Range<usize>| bytes.start / call.dtype().size()..bytes.end / call.dtype().size();
        let sources = peers.iter().enumerate().map(|(member, peer)| match call.kind {
            Collective::AllGather => Ok(peer.send.view()),
            _ => peer.send.view().slice(elements(call.sent_part(member, index))),
        });
        let sources = sources.collect::<Result<Vec<_>>>()?;
        match call.kind {
            Collective::AllGather | Collective::AllToAll => {
                sources.iter().enumerate().try_for_each(|(member, from)| {
                    // SAFETY: the stream has waited for every member's `ready`, and theirs wait for its `done`.
                    unsafe { stream.copy_from_peer(*from, recv.slice(elements(call.received_part(member)))?) }
                })
            }
            Collective::ReduceScatter => sum(stream, &sources, &[recv]),
            Collective::AllReduce => sum(stream, &sources, &sources),
        }
    }
}

fn sum(stream: &Stream, sources: &[View<'_>], targets: &[View<'_>]) -> Result<()> {
    let cuda = stream.cuda().ok_or_else(|| Error::invalid("a GPU group was given a CPU stream"))?;
    let addresses = |views: &[View<'_>]| -> [u64; MAX_MEMBERS] {
        std::array::from_fn(|i| views.get(i).map_or(0, |view| view.address()))
    };
    let len = targets[0].len();
    let program = program(targets[0].dtype());
    let launch = Launch::new(len.div_ceil(256).min(4096), 256);
    let source_count = sources.len() as u32;
    let target_count = targets.len() as u32;
    // SAFETY: the arguments are the kernel's, and the members have compared their sizes, so every view holds `len`.
    unsafe {
        cuda.launch(
            &program,
            "sum_ranks",
            launch,
            &[&addresses(sources), &source_count, &addresses(targets), &target_count, &(len as u64)],
        )
    }
}

#[cfg(test)]
mod tests {
    use flatshard_kernels::{DType, cuda};

    #[test]
    #[ignore = "needs NVRTC"]
    fn nvrtc_compiles_the_sum_over_ranks() {
        for (dtype, architecture) in [DType::F32, DType::I64].into_iter().flat_map(|d| [80, 90].map(|a| (d, a))) {
            assert!(cuda::compile(&super::program(dtype), architecture).unwrap().starts_with(b"\x7fELF"));
        }
    }
}
