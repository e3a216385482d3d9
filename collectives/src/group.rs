//! Some ranks that send tensors to each other.

use std::fmt;
use std::sync::Arc;

use easy_ext::ext;
use flatshard_kernels::internal::{DeviceInternals, StreamInternals, StreamSpans};
use flatshard_kernels::{Activity, Device, Event, Result, Stream, View, ensure};
use parking_lot::Mutex;

use crate::World;
use crate::backend::Connection;
use crate::collective::{Call, Collective, Traffic};
use crate::sequence::{Chain, LatestCollective};
use crate::world::WorldInternals;

/// Ranks that run collectives together. Clones are the same group.
///
/// A collective is only queued on its stream. Every member must issue the same ones in the same order, with the same
/// `what`: a name such as `layers.7`, for error messages. A rank's collectives, in all groups of a [`Chain`], must also run
/// one at a time and in the order of issue, which one stream gives and several need events for. On a CPU every breach of
/// these rules is an error at once. NCCL cannot tell, so there it shows at the next exchange, or at the timeout.
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    members: Vec<usize>,
    index: usize,
    chain: Chain,
    /// `None` for a single member.
    connection: Option<Connection>,
    /// The GPU's ordinal.
    gpu: Option<usize>,
    done: Event,
    traffic: Mutex<Traffic>,
    world: World,
}

impl Group {
    fn new(
        world: &World,
        device: &Device,
        members: &[usize],
        chain: Chain,
        connection: Option<Connection>,
    ) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            members: members.to_vec(),
            index: members.iter().take_while(|member| **member != world.rank()).count(),
            chain,
            connection,
            gpu: device.context().map(|context| context.ordinal()),
            done: device.new_event()?,
            traffic: Mutex::default(),
            world: world.clone(),
        })))
    }

    /// The number of members.
    pub fn size(&self) -> usize {
        self.0.members.len()
    }

    /// This rank's position among the members.
    pub fn index(&self) -> usize {
        self.0.index
    }

    /// The members' ranks, in the order of their parts.
    pub fn members(&self) -> &[usize] {
        &self.0.members
    }

    /// What this rank has queued through this group and its clones.
    pub fn traffic(&self) -> Traffic {
        *self.0.traffic.lock()
    }

    /// A number whose sum over the members is 0 if all have queued the same collectives, and almost never otherwise.
    pub fn checksum(&self) -> i64 {
        if self.0.world.is_pretended() {
            return 0;
        }
        let Some(connection) = &self.0.connection else { return 0 };
        let issued = self.0.world.control().mailbox.issued();
        let own = issued.iter().find(|issued| issued.communicator == connection.id);
        // 32 bits, so that no sum overflows.
        let hash = own.map_or(0, |issued| i64::from(issued.hash as u32));
        if self.index() == 0 { -hash * (self.size() as i64 - 1) } else { hash }
    }

    /// Fills `recv` with every member's `send`, in order. `send` may be this rank's part of `recv`.
    pub fn all_gather(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllGather, stream, send, recv, None, what)
    }

    /// Sets `recv` to the sum of this rank's part of every member's `send`, in fp32 or i64. `recv` may be this rank's
    /// part of `send`. A CPU adds in the order of the members; NCCL in an order of its own.
    pub fn reduce_scatter(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::ReduceScatter, stream, send, recv, None, what)
    }

    /// Replaces `buffer`, of fp32 or i64, by its sum over the members.
    pub fn all_reduce(&self, stream: &Stream, buffer: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllReduce, stream, buffer, buffer, None, what)
    }

    /// Sends part j of `send` to member j, and puts what member j sends into part j of `recv`. They may not overlap.
    pub fn all_to_all(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllToAll, stream, send, recv, None, what)
    }

    /// The same with parts of any size, end to end: member i sends `splits[i][j]` elements to member j.
    pub fn unequal_all_to_all(
        &self,
        stream: &Stream,
        send: View<'_>,
        recv: View<'_>,
        splits: &[Vec<usize>],
        what: &str,
    ) -> Result<()> {
        self.enqueue(Collective::AllToAll, stream, send, recv, Some(splits), what)
    }

    fn enqueue(
        &self,
        kind: Collective,
        stream: &Stream,
        send: View,
        recv: View,
        splits: Option<&[Vec<usize>]>,
        what: &str,
    ) -> Result<()> {
        let Inner { chain, connection, gpu, done, traffic, world, .. } = &*self.0;
        let call = Call::new(kind, stream, send, recv, what, (self.index(), self.size()), splits)?;
        let same_device = stream.cuda().map(|cuda| cuda.context().ordinal()) == *gpu;
        ensure!(same_device, "{}: the stream is on another device than the group was made for", call.label);
        let Some(connection) = connection else {
            return stream.copy(call.send.view(), call.recv.view());
        };
        let mut sequence = world.enter(&call.label)?;
        world.switch_to_engine(&mut sequence)?;
        for (of_chain, latest) in sequence.latest.iter().enumerate() {
            let Some(latest) = latest else { continue };
            // An engine orders its own chains, unless the backend cannot run two at once.
            let is_other_chain = of_chain != *chain as usize;
            let must_follow =
                latest.engine != world.engine() || (is_other_chain && !connection.backend.overlaps_chains());
            match must_follow {
                true if latest.gpu == *gpu => stream.wait(&latest.done)?,
                true => latest.done.synchronize()?,
                false => {}
            }
        }
        traffic.lock().add(&call);
        world.control().mailbox.note_collective(connection.id, &call.description());
        let _span = stream.span(Activity::Collective, || format!("{kind} of {what}"));
        connection.backend.enqueue(stream, call)?;
        sequence.latest[*chain as usize] =
            Some(LatestCollective { engine: world.engine(), gpu: *gpu, done: done.clone() });
        stream.record(done)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({:?})", self.0.members)
    }
}

/// Making groups.
#[ext(WorldGroups)]
pub impl World {
    /// The group of these ranks, which must include this one. All ranks of the world call this together, each with
    /// the list of its own group. Groups of the same members and device share one communicator.
    fn group(&self, device: &Device, members: &[usize]) -> Result<Group> {
        self.group_in(Chain::Sharding, device, members)
    }

    /// The same in any chain.
    fn group_in(&self, chain: Chain, device: &Device, members: &[usize]) -> Result<Group> {
        Group::new(self, device, members, chain, self.backends().connect(self, device, members, chain)?)
    }
}
