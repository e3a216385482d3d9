//! How tensors travel within a group.

mod barrier;
mod connect;
mod fake;
mod gpu_threads;
mod host;
mod members;
mod nccl;
mod segment;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use flatshard_kernels::{Result, Stream};
use parking_lot::Mutex;

pub(crate) use self::fake::FakeWorld;
pub use self::fake::fill_absent_part;
use self::gpu_threads::{GpuThreads, PeerBuffers};
use self::host::{Host, IssueOrder};
use self::nccl::{Communicator, Nccl};
use self::segment::Segment;
use crate::collective::Call;
use crate::control::Control;

#[derive(Clone)]
pub(crate) enum Backend {
    /// CPU ranks, threads or processes, through shared memory.
    Host(Arc<Host>),
    /// Thread ranks on one GPU.
    GpuThreads(Arc<GpuThreads>),
    Nccl(Arc<Nccl>, Arc<Communicator>),
    /// The other members do not exist.
    Fake(FakeWorld),
}

impl Backend {
    /// Whether collectives of two chains may run at once.
    pub fn overlaps_chains(&self) -> bool {
        match self {
            Self::Nccl(nccl, _) => nccl.overlaps_chains,
            _ => true,
        }
    }

    pub fn enqueue(&self, stream: &Stream, call: Call) -> Result<()> {
        match self {
            Self::Host(host) => host.enqueue(stream, call),
            Self::GpuThreads(threads) => threads.enqueue(stream, &call),
            Self::Nccl(nccl, communicator) => nccl.enqueue(communicator, stream, &call),
            Self::Fake(fake) => fake.enqueue(stream, &call),
        }
    }
}

/// A backend that joins some ranks. Groups of the same members and devices share one.
#[derive(Clone)]
pub(crate) struct Connection {
    /// The same on all members.
    pub id: u64,
    pub backend: Backend,
}

/// What the thread ranks of one job share directly, for each connection.
#[derive(Default)]
pub(crate) struct ThreadStore(Mutex<HashMap<u64, SharedByThreads>>);

type SharedByThreads = (Arc<Segment>, Arc<PeerBuffers>);

/// One rank's backends.
pub(crate) struct Backends {
    control: Arc<Control>,
    /// `None` when the ranks are processes.
    thread_store: Option<Arc<ThreadStore>>,
    /// By the id of their connection.
    made: Mutex<HashMap<u64, Backend>>,
    /// Of each chain.
    orders: [Arc<IssueOrder>; 2],
    nccl: OnceLock<Result<Arc<Nccl>>>,
}

impl Backends {
    pub fn new(control: &Arc<Control>, thread_store: Option<Arc<ThreadStore>>) -> Self {
        Self {
            control: control.clone(),
            thread_store,
            made: Mutex::default(),
            orders: Default::default(),
            nccl: OnceLock::new(),
        }
    }

    /// Waits for the collectives that are queued on GPUs. Those on a CPU keep the rank in the job by themselves.
    pub fn drain(&self) -> Result<()> {
        match self.nccl.get() {
            Some(Ok(nccl)) => nccl.drain(),
            _ => Ok(()),
        }
    }
}
