//! How tensors travel within a group, and how its members set that up.

mod barrier;
mod gpu_threads;
mod host;
mod nccl;
mod pretend;
mod segment;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use flatshard_kernels::{Device, Error, ErrorKind, Result, Stream, ensure};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use self::barrier::Barrier;
use self::gpu_threads::{GpuThreads, Posts};
use self::host::{Host, IssueOrder};
use self::nccl::{Communicator, Nccl};
pub(crate) use self::pretend::Pretence;
use self::segment::Segment;
use crate::World;
use crate::collective::Call;
use crate::control::Control;
use crate::control::message::{decode, encode};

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

/// What a rank asks for when groups are made.
#[derive(Clone, PartialEq, Eq, Hash, Serialize, Deserialize)]
struct Wish {
    /// Only a digest: full lists from all ranks would grow with the square of their number.
    members: u128,
    gpu: Option<[u8; 16]>,
}

/// What the thread ranks of one job share directly, for each list of members and device.
#[derive(Default)]
pub(crate) struct Commons(Mutex<HashMap<Wish, Common>>);

type Common = (Arc<Segment>, Arc<Posts>);

/// One rank's backends.
pub(crate) struct Backends {
    control: Arc<Control>,
    /// `None` when the ranks are processes.
    commons: Option<Arc<Commons>>,
    /// By the digest of the members, and their GPUs.
    made: Mutex<HashMap<Vec<Wish>, Backend>>,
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
    pub fn connect(&self, world: &World, device: &Device, members: &[usize]) -> Result<Option<Backend>> {
        let connected = self.try_connect(world, device, members);
        if world.size() > 1 { connected.map_err(|error| self.control.abort(&error)) } else { connected }
    }

    fn try_connect(&self, world: &World, device: &Device, members: &[usize]) -> Result<Option<Backend>> {
        let (rank, size) = (world.rank(), world.size());
        let distinct = members.iter().collect::<HashSet<_>>().len() == members.len();
        let Some(index) =
            members.iter().position(|m| *m == rank).filter(|_| distinct && members.iter().all(|m| *m < size))
        else {
            let rule = format!("a group lists distinct ranks below {size}, with the caller's own ({rank}) among them");
            return Err(Error::invalid(format_args!("{members:?} is no group: {rule}")));
        };
        if let Some(pretence) = world.pretence() {
            ensure!(index == 0, "{members:?} is no group of a pretended world, where the one real rank comes first");
            return Ok((members.len() > 1).then_some(Backend::Pretend(pretence)));
        }
        let gpu = device.context().map(|context| context.uuid()).transpose()?;
        let wish = Wish { members: xxhash_rust::xxh3::xxh3_128(&encode(&members)), gpu };
        let wishes = world.exchange("the members of a group", &encode(&wish))?;
        let wishes = wishes.iter().map(|bytes| decode(bytes).map_err(Error::invalid)).collect::<Result<Vec<Wish>>>()?;
        for &member in members {
            self.check_member(members, &wish, member, &wishes[member])?;
        }

        let key: Vec<_> = members.iter().map(|member| wishes[*member].clone()).collect();
        let known = self.made.lock().get(&key).cloned();
        let is_new = members.len() > 1 && known.is_none();
        let barrier = |segment| Barrier::new(&self.control, segment, members, index);
        let host = |segment| Backend::Host(Arc::new(Host::new(barrier(segment), &self.order)));
        let backend = if let Some(commons) = &self.commons {
            if !is_new {
                return Ok(known);
            }
            let mut commons = commons.0.lock();
            let (segment, posts) = match commons.get(&wish) {
                Some(shared) => shared.clone(),
                None => {
                    let shared = (Arc::new(Segment::private(members.len())?), Arc::new(Posts::new(members.len())));
                    commons.entry(wish).or_insert(shared).clone()
                }
            };
            match gpu {
                Some(_) => Some(Backend::GpuThreads(Arc::new(GpuThreads::new(barrier(segment), posts, device)?))),
                None => Some(host(segment)),
            }
        } else {
            // The first member makes what the others join. All ranks take part in these exchanges, new group or not.
            let nccl = if is_new && gpu.is_some() { Some(self.nccl(&wishes)?) } else { None };
            let (own_segment, invitation) = match &nccl {
                _ if !is_new || index > 0 => (None, Vec::new()),
                Some(nccl) => (None, nccl.invitation()?),
                None => Segment::shareable(members.len()).map(|(segment, invitation)| (Some(segment), invitation))?,
            };
            let invitation = world.exchange("the address of a group", &invitation)?.swap_remove(members[0]);
            let backend = match (nccl, own_segment) {
                _ if !is_new => known,
                (Some(nccl), _) => Some(Backend::Nccl(nccl.clone(), nccl.join(device, &invitation, members, index)?)),
                (None, Some(segment)) => Some(host(Arc::new(segment))),
                (None, None) => Some(host(Arc::new(Segment::open(&invitation, members.len())?))),
            };
            world.exchange("the start of a group", &[])?;
            backend
        };
        self.made.lock().extend(backend.clone().map(|backend| (key, backend)));
        Ok(backend)
    }

    fn check_member(&self, members: &[usize], own: &Wish, member: usize, theirs: &Wish) -> Result<()> {
        let (me, other) = (&self.control.ranks[self.control.rank], &self.control.ranks[member]);
        let problem = if theirs.members != own.members {
            format!("{me} makes a group of the ranks {members:?}, but {other} lists other members")
        } else if theirs.gpu.is_some() != own.gpu.is_some() {
            let (gpu, cpu) = if own.gpu.is_some() { (me, other) } else { (other, me) };
            format!("{gpu} runs on a GPU, but {cpu} on the CPU; give every rank the same --device")
        } else if self.commons.is_some() && theirs.gpu != own.gpu {
            format!("{me} and {other} are threads on different GPUs; start a process for each GPU")
        } else if own.gpu.is_none() && !me.shares_machine(other) {
            format!(
                "CPU ranks talk through shared memory, so they need one host, but {me} and {other} are on two; run \
                 on one node, or on GPUs"
            )
        } else {
            return Ok(());
        };
        Err(self.control.disagree(problem))
    }

    fn nccl(&self, wishes: &[Wish]) -> Result<Arc<Nccl>> {
        let start = || {
            let gpus: Vec<_> = wishes.iter().filter_map(|wish| wish.gpu).collect();
            Nccl::start(&self.control, gpus.len(), gpus.iter().collect::<HashSet<_>>().len())
        };
        self.nccl.get_or_init(start).clone()
    }
}

fn system_error(doing: impl std::fmt::Display, error: std::io::Error) -> Error {
    let kind = if error.kind() == std::io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
    Error::new(kind, format_args!("cannot {doing}: {error}"))
}
