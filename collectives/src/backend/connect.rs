//! How the members of a new group set up its backend.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use flatshard_kernels::{Device, Result, ensure};

use super::barrier::Barrier;
use super::gpu_threads::{GpuThreads, PeerBuffers};
use super::host::Host;
use super::nccl::Nccl;
use super::segment::Segment;
use super::{Backend, Backends, Connection, ThreadStore, members};
use crate::exchange::WorldExchange;
use crate::gpus::WorldDevices;
use crate::{Chain, World, gpus, tuning};

impl Backends {
    /// `None` for a single member. Other ranks wait for this one in here, so any error ends the job.
    pub fn connect(
        &self,
        world: &World,
        device: &Device,
        members: &[usize],
        chain: Chain,
    ) -> Result<Option<Connection>> {
        let connected = self.try_connect(world, device, members, chain);
        if world.size() > 1 { connected.map_err(|error| self.control.abort(&error)) } else { connected }
    }

    fn try_connect(
        &self,
        world: &World,
        device: &Device,
        members: &[usize],
        chain: Chain,
    ) -> Result<Option<Connection>> {
        let index = members::own_index(world, members)?;
        if let Some(fake) = world.fake() {
            ensure!(index == 0, "{members:?} is no group of a pretended world, where the one real rank comes first");
            if members.len() == 1 {
                return Ok(None);
            }
            return Ok(Some(Connection { id: 0, backend: Backend::Fake(fake) }));
        }
        let id = members::agree(world, device, members, chain)?;
        let known = self.made.lock().get(&id).cloned();
        let wanted = (members.len() > 1 && known.is_none()).then_some(Membership { id, members, index, chain });
        let new = match &self.thread_store {
            Some(thread_store) => wanted.map(|wanted| self.join_threads(thread_store, device, wanted)).transpose()?,
            None => self.join_processes(world, device, wanted)?,
        };
        let Some(backend) = known.or(new) else { return Ok(None) };
        self.made.lock().insert(id, backend.clone());
        self.control.mailbox.add_communicator(id);
        Ok(Some(Connection { id, backend }))
    }

    fn join_threads(&self, thread_store: &ThreadStore, device: &Device, group: Membership) -> Result<Backend> {
        let size = group.members.len();
        let (segment, peers) = match thread_store.0.lock().entry(group.id) {
            Entry::Occupied(shared) => shared.get().clone(),
            Entry::Vacant(place) => {
                place.insert((Arc::new(Segment::private(size)?), Arc::new(PeerBuffers::new(size)))).clone()
            }
        };
        Ok(if device.is_cuda() {
            Backend::GpuThreads(Arc::new(GpuThreads::new(self.barrier(segment, group), peers, device)?))
        } else {
            self.host(segment, group)
        })
    }

    /// The first member makes what the others join. All ranks take part in the exchanges, with a new group or not.
    fn join_processes(&self, world: &World, device: &Device, group: Option<Membership>) -> Result<Option<Backend>> {
        world.ranks_on_device(device)?;
        let start_nccl = || Nccl::start(&self.control, gpus::advice_on_nccl_errors(world, device));
        let needs_nccl = group.is_some() && device.is_cuda();
        let nccl = if needs_nccl { Some(self.nccl.get_or_init(start_nccl).clone()?) } else { None };
        let (own_segment, unique_id) = match (group.filter(|group| group.index == 0), &nccl) {
            (None, _) => (None, Vec::new()),
            (Some(_), Some(nccl)) => (None, nccl.unique_id()?),
            (Some(group), None) => {
                let (segment, unique_id) = Segment::shareable(group.members.len())?;
                (Some(segment), unique_id)
            }
        };
        let team = group.map_or(0, |group| group.id.into());
        let only_one = |all: Vec<(usize, Vec<u8>)>| all.into_iter().flat_map(|(_, bytes)| bytes).collect();
        let unique_id: Vec<u8> = world.reduce_in_team("the address of a group", team, &unique_id, only_one)?;
        let backend = match (group, nccl) {
            (None, _) => None,
            (Some(group), Some(nccl)) => {
                if group.chain == Chain::Activations && world.rank() == 0 && !nccl.overlaps_chains {
                    tuning::warn_of_one_chain();
                }
                let communicator = nccl.join(device, &unique_id, group.members, group.index)?;
                Some(Backend::Nccl(nccl, communicator))
            }
            (Some(group), None) => {
                let segment = own_segment.map_or_else(|| Segment::open(&unique_id, group.members.len()), Ok)?;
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
        Backend::Host(Arc::new(Host::new(self.barrier(segment, group), &self.orders[group.chain as usize])))
    }
}

/// A rank's place in a group that is being made.
#[derive(Clone, Copy)]
struct Membership<'a> {
    id: u64,
    members: &'a [usize],
    index: usize,
    chain: Chain,
}
