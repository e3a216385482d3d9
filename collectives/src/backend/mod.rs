//! How tensors travel within a group.

mod barrier;
mod connect;
mod error;
mod gpu_threads;
mod host;
mod members;
mod nccl;
mod pretend;
mod segment;

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use flatshard_kernels::{Result, Stream};
use parking_lot::Mutex;

use self::gpu_threads::{GpuThreads, Posts};
use self::host::{Host, IssueOrder};
use self::nccl::{Communicator, Nccl};
pub(crate) use self::pretend::Pretence;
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
    Pretend(Pretence),
}

impl Backend {
    pub fn enqueue(&self, stream: &Stream, call: Call) -> Result<()> {
        match self {
            Self::Host(host) => host.enqueue(stream, call),
            Self::GpuThreads(threads) => threads.enqueue(stream, &call),
            Self::Nccl(nccl, communicator) => nccl.enqueue(communicator, stream, &call),
            Self::Pretend(pretence) => pretence.enqueue(stream, &call),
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
pub(crate) struct Commons(Mutex<HashMap<u64, Common>>);

type Common = (Arc<Segment>, Arc<Posts>);

/// One rank's backends.
pub(crate) struct Backends {
    control: Arc<Control>,
    /// `None` when the ranks are processes.
    commons: Option<Arc<Commons>>,
    /// By the id of their connection.
    made: Mutex<HashMap<u64, Backend>>,
    order: Arc<IssueOrder>,
    nccl: OnceLock<Result<Arc<Nccl>>>,
}

impl Backends {
    pub fn new(control: &Arc<Control>, commons: Option<Arc<Commons>>) -> Self {
        Self { control: control.clone(), commons, made: Mutex::default(), order: Arc::default(), nccl: OnceLock::new() }
    }

    /// Waits for the collectives that are queued on GPUs. Those on a CPU keep the rank in the job by themselves.
    pub fn drain(&self) -> Result<()> {
        match self.nccl.get() {
            Some(Ok(nccl)) => nccl.drain(),
            _ => Ok(()),
        }
    }
}
