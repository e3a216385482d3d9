//! A rank's memory, and the only way to it. See Note [Declared accesses].

use flatshard_collectives::internal::{WorldExchange, WorldInternals};
use flatshard_collectives::{PeerMemory, World};
use flatshard_kernels::internal::{DeviceInternals, TensorInternals, ViewLending};
use flatshard_kernels::ops::Owner;
use flatshard_kernels::{
    DType, Device, Error, ErrorKind, FreeHostMemory, HostTensor, Result, Stream, Tensor, View, bf16, f16,
};

use crate::mesh::{Axis, ParamKind};
use crate::plan::{HOST_START, MemoryKind, Plan, Region};
use crate::schedule::{Access, Flag};

pub(super) struct Memory {
    /// First, so that it ends the streams' waits before any memory is freed, which waits for the streams.
    peers: Option<PeerMemory>,
    /// Holds every region of the plan but the activations, at the same offsets on all ranks.
    arena: Tensor,
    activations: Tensor,
    /// What is offloaded.
    pub(super) host: HostTensor,
    on_host: Tensor,
}

impl Memory {
    pub(super) fn new(plan: &Plan, world: &World, device: &Device) -> Result<Self> {
        let bytes = plan.engine_memory().len;
        check_host_memory(plan, world, device)?;
        let mut peers = None;
        if plan.has_peers() {
            let members = plan.mesh.members(Axis::DpShard(ParamKind::Dense));
            if plan.adds_into_peers() {
                PeerMemory::check(world, device, &members, plan.options.precision.dtype())?;
            }
            let connected = PeerMemory::connect(world, device, &members, bytes, Flag::count(plan));
            peers = Some(connected.map_err(|error| explain(error, plan))?);
        }
        let allocate = |bytes| device.zeros(DType::U8, 1, bytes).map_err(|error| explain(error, plan));
        let arena = match &peers {
            Some(peers) => peers.arena(peers.index()).clone(),
            // SAFETY: the schedule's waits order the streams' work on it, and the caller's code gets only lent views.
            None => unsafe { allocate(bytes)?.for_all_streams() },
        };
        // SAFETY: the caller's views of it are lent to the compute stream, and the schedule orders copies against that.
        let activations = unsafe { allocate(plan.activations.all.len)?.for_all_streams() };
        let host = device.host_tensor(plan.host_memory_bytes()).map_err(|error| error.context("offloading"))?;
        // SAFETY: as for the arena.
        let on_host = unsafe { host.tensor().clone().for_all_streams() };
        Ok(Self { peers, arena, activations, host, on_host })
    }

    pub(super) fn views<'a>(&'a self, access: &'a Access, stream: &'a Stream) -> Views<'a> {
        Views { memory: self, peers: self.peers.as_ref(), access, stream }
    }

    pub(super) fn activation(&self, region: Region, compute: &Stream) -> Result<View<'_>> {
        Ok(view(&self.activations, Region { offset: region.offset - self.arena.view().len(), ..region })?
            .lent_to(compute))
    }

    fn view(&self, region: Region) -> Result<View<'_>> {
        let arena_len = self.arena.view().len();
        let (allocation, start) = match region.bytes().end {
            _ if region.is_on_host() => (&self.on_host, HOST_START),
            end if end > arena_len => (&self.activations, arena_len),
            _ => (&self.arena, 0),
        };
        view(allocation, Region { offset: region.offset - start, ..region })
    }
}

/// Beyond its limit the host kills a process without a word. No rank allocates before all have measured. Collective.
fn check_host_memory(plan: &Plan, world: &World, device: &Device) -> Result<()> {
    if plan.options.offload.is_empty() || device.context().is_some_and(|context| context.is_stand_in()) {
        return Ok(());
    }
    let ranks = if world.is_pretended() { 1 } else { world.local_size() };
    let needed = plan.host_memory_bytes().saturating_mul(ranks);
    let free = FreeHostMemory::measure()
        .map_or(usize::MAX, |free| if device.is_cuda() { free.resident } else { free.with_swap });
    let message = format!(
        "{ranks} rank(s) of this node would offload {}, and {} of the host's memory is free: offload less, keep the \
         optimizer's state in bf16, or use more nodes",
        gib(needed),
        gib(free)
    );
    world.all_or_error(
        "the host's memory",
        if needed <= free { Ok(()) } else { Err(Error::new(ErrorKind::OutOfMemory, message)) },
    )
}

fn gib(bytes: usize) -> String {
    format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30))
}

/// The regions that one operation has declared, and the stream that it runs on.
#[derive(Clone, Copy)]
pub(crate) struct Views<'a> {
    memory: &'a Memory,
    pub(super) peers: Option<&'a PeerMemory>,
    access: &'a Access,
    pub(crate) stream: &'a Stream,
}

impl<'a> Views<'a> {
    pub(crate) fn read(self, region: Region) -> Result<View<'a>> {
        if !self.access.may_read(region) {
            return Err(undeclared("read", region));
        }
        Ok(self.memory.view(region)?.read_only())
    }

    pub(crate) fn write(self, region: Region) -> Result<View<'a>> {
        if !self.access.may_write(region) {
            return Err(undeclared("write", region));
        }
        self.memory.view(region)
    }

    /// As [`read`](Self::read), for the caller's code: no other stream accepts the view.
    pub(super) fn lend(self, region: Region) -> Result<View<'a>> {
        Ok(self.read(region)?.lent_to(self.stream))
    }

    /// The same for [`write`](Self::write).
    pub(super) fn lend_mut(self, region: Region) -> Result<View<'a>> {
        Ok(self.write(region)?.lent_to(self.stream))
    }

    /// The ranks whose memory this one has mapped.
    pub(super) fn peer_memory(self) -> Result<&'a PeerMemory> {
        self.peers.ok_or_else(|| Error::invalid("an operation needs peers, and there are none: please report this bug"))
    }

    /// As [`read`](Self::read), in a peer's memory.
    pub(super) fn read_from(self, peer: usize, region: Region) -> Result<View<'a>> {
        if !self.access.peer_reads.iter().any(|&(declared, of_peer)| declared == peer && of_peer.contains(region)) {
            return Err(undeclared("read a peer's", region));
        }
        Ok(view(self.peer_memory()?.arena(peer), region)?.read_only())
    }

    /// A peer's shard of a gradient, to add into.
    pub(super) fn owner(self, peer: usize, shard: Region) -> Result<Owner<'a>> {
        if !self.access.peer_adds.contains(&(peer, shard)) {
            return Err(undeclared("add into a peer's", shard));
        }
        let peers = self.peer_memory()?;
        Ok(Owner { shard: view(peers.arena(peer), shard)?, locks: peers.locks(peer) })
    }

    /// Waits for the stream, and copies a region of any float type to the host.
    pub(crate) fn read_floats(self, region: Region) -> Result<Vec<f32>> {
        let view = self.read(region)?;
        Ok(match region.dtype {
            DType::BF16 => self.stream.read(view)?.into_iter().map(bf16::to_f32).collect(),
            DType::F16 => self.stream.read(view)?.into_iter().map(f16::to_f32).collect(),
            _ => self.stream.read(view)?,
        })
    }
}

fn view(allocation: &Tensor, region: Region) -> Result<View<'_>> {
    allocation.view().slice_cols(region.bytes())?.reinterpret(region.dtype)
}

#[cold]
fn undeclared(verb: &str, region: Region) -> Error {
    let bytes = region.bytes();
    let remedy = "this is a bug in flatshard, so please report it";
    Error::invalid(format_args!("an operation tried to {verb} bytes {bytes:?}, which it has not declared: {remedy}"))
}

/// Adds to a failed allocation what it was for, and what would make it smaller.
fn explain(error: Error, plan: &Plan) -> Error {
    if error.kind() != ErrorKind::OutOfMemory {
        return error;
    }
    let kinds = MemoryKind::ALL.iter().map(|&kind| format!("{} {}", kind.name(), gib(plan.memory_bytes(kind))));
    let total = gib(plan.peak_memory_bytes());
    let kinds = kinds.collect::<Vec<_>>().join(", ");
    let ranks = plan.mesh.world_size();
    let remedy = "use more ranks, a smaller micro-batch, recomputation or offload";
    Error::new(error.kind(), format_args!("each of {ranks} ranks needs {total} ({kinds}): {remedy} ({error})"))
}
