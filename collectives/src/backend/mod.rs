//! How tensors travel within a group, and how its members set that up.

mod barrier;
mod gpu_threads;
mod host;
mod members;
mod nccl;
mod pretend;
mod segment;

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::sync::{Arc, OnceLock};

use flatshard_kernels::{Device, Error, ErrorKind, Result, Stream, ensure, explain_limit};
use parking_lot::Mutex;

use self::barrier::Barrier;
use self::gpu_threads::{GpuThreads, Posts};
use self::host::{Host, IssueOrder};
use self::nccl::{Communicator, Nccl};
pub(crate) use self::pretend::Pretence;
use self::segment::Segment;
use crate::World;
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

    /// `None` for a single member. Other ranks wait for this one in here, so any error ends the job.
    pub fn connect(&self, world: &World, device: &Device, members: &[usize]) -> Result<Option<Connection>> {
        let connected = self.try_connect(world, device, members);
        if world.size() > 1 { connected.map_err(|error| self.control.abort(&error)) } else { connected }
    }

    fn try_connect(&self, world: &World, device: &Device, members: &[usize]) -> Result<Option<Connection>> {
        let index = members::own_index(world, members)?;
        if let Some(pretence) = world.pretence() {
            ensure!(index == 0, "{members:?} is no group of a pretended world, where the one real rank comes first");
            if members.len() == 1 {
                return Ok(None);
            }
            return Ok(Some(Connection { id: 0, backend: Backend::Pretend(pretence) }));
        }
        let id = members::agree(world, device, members)?;
        let known = self.made.lock().get(&id).cloned();
        let wanted = (members.len() > 1 && known.is_none()).then_some(Membership { id, members, index });
        let new = match &self.commons {
            Some(commons) => wanted.map(|wanted| self.join_threads(commons, device, wanted)).transpose()?,
            None => self.join_processes(world, device, wanted)?,
        };
        let Some(backend) = known.or(new) else { return Ok(None) };
        self.made.lock().insert(id, backend.clone());
        self.control.mailbox.add_communicator(id);
        Ok(Some(Connection { id, backend }))
    }

    fn join_threads(&self, commons: &Commons, device: &Device, group: Membership) -> Result<Backend> {
        let size = group.members.len();
        let (segment, posts) = match commons.0.lock().entry(group.id) {
            Entry::Occupied(shared) => shared.get().clone(),
            Entry::Vacant(place) => {
                place.insert((Arc::new(Segment::private(size)?), Arc::new(Posts::new(size)))).clone()
            }
        };
        Ok(if device.is_cuda() {
            Backend::GpuThreads(Arc::new(GpuThreads::new(self.barrier(segment, group), posts, device)?))
        } else {
            self.host(segment, group)
        })
    }

    /// The first member makes what the others join. All ranks take part in the exchanges, with a new group or not.
    fn join_processes(&self, world: &World, device: &Device, group: Option<Membership>) -> Result<Option<Backend>> {
        world.ranks_on_device(device)?;
        let start_nccl = || self.nccl.get_or_init(|| Nccl::start(world, device)).clone();
        let nccl = if group.is_some() && device.is_cuda() { Some(start_nccl()?) } else { None };
        let (own_segment, invitation) = match (group.filter(|group| group.index == 0), &nccl) {
            (None, _) => (None, Vec::new()),
            (Some(_), Some(nccl)) => (None, nccl.invitation()?),
            (Some(group), None) => {
                let (segment, invitation) = Segment::shareable(group.members.len())?;
                (Some(segment), invitation)
            }
        };
        let team = group.map_or(0, |group| group.id.into());
        let only_one = |all: Vec<(usize, Vec<u8>)>| all.into_iter().flat_map(|(_, bytes)| bytes).collect();
        let invitation: Vec<u8> = world.reduce_in_team("the address of a group", team, &invitation, only_one)?;
        let backend = match (group, nccl) {
            (None, _) => None,
            (Some(group), Some(nccl)) => {
                let communicator = nccl.join(device, &invitation, group.members, group.index)?;
                Some(Backend::Nccl(nccl, communicator))
            }
            (Some(group), None) => {
                let segment = own_segment.map_or_else(|| Segment::open(&invitation, group.members.len()), Ok)?;
                Some(self.host(Arc::new(segment), group))
            }
        };
        world.barrier("the start of a group")?;
        Ok(backend)
    }

    fn barrier(&self, segment: Arc<Segment>, group: Membership) -> Barrier {
        Barrier::new(&self.control, segment, group.members, group.index)
    }

    fn host(&self, segment: Arc<Segment>, group: Membership) -> Backend {
        Backend::Host(Arc::new(Host::new(self.barrier(segment, group), &self.order)))
    }
}

/// A rank's place in a group that is being made.
#[derive(Clone, Copy)]
struct Membership<'a> {
    id: u64,
    members: &'a [usize],
    index: usize,
}

fn system_error(doing: impl std::fmt::Display, error: std::io::Error) -> Error {
    let kind = if error.kind() == std::io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
    Error::new(kind, format_args!("cannot {doing}: {}", explain_limit(&error)))
}
