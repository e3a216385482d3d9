//! Some ranks that send tensors to each other.

use std::fmt;
use std::sync::Arc;

use flatshard_kernels::{Activity, Device, Event, Result, Stream, View, ensure};
use parking_lot::Mutex;

use crate::World;
use crate::backend::Backend;
use crate::collective::{Call, Collective, Traffic};

/// Ranks that run collectives together. Clones are the same group.
///
/// A collective is only queued on its stream. Every member must issue the same ones in the same order, with the same
/// `what`: a name such as `layers.7`, for error messages. A rank's collectives, in all its groups, must also run one at
/// a time and in the order of issue, which one stream gives and several need events for. On a CPU every breach of
/// these rules is an error; NCCL cannot tell, and waits until the timeout.
#[derive(Clone)]
pub struct Group(Arc<Inner>);

struct Inner {
    members: Vec<usize>,
    index: usize,
    /// `None` for a single member.
    backend: Option<Backend>,
    /// The GPU's ordinal.
    gpu: Option<usize>,
    done: Event,
    traffic: Mutex<Traffic>,
    world: World,
}

/// A rank's latest collective, which the first one of another lane waits for.
pub(crate) struct Latest {
    lane: u64,
    gpu: Option<usize>,
    done: Event,
}

impl Group {
    pub(crate) fn new(world: &World, device: &Device, members: &[usize], backend: Option<Backend>) -> Result<Self> {
        Ok(Self(Arc::new(Inner {
            members: members.to_vec(),
            index: members.iter().take_while(|member| **member != world.rank()).count(),
            backend,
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

    /// Fills `recv` with every member's `send`, in order. `send` may be this rank's part of `recv`.
    pub fn all_gather(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllGather, stream, send, recv, what)
    }

    /// Sets `recv` to the sum of this rank's part of every member's `send`, in fp32 or i64. `recv` may be this rank's
    /// part of `send`. A CPU adds in the order of the members; NCCL in an order of its own.
    pub fn reduce_scatter(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::ReduceScatter, stream, send, recv, what)
    }

    /// Replaces `buffer`, of fp32 or i64, by its sum over the members.
    pub fn all_reduce(&self, stream: &Stream, buffer: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllReduce, stream, buffer, buffer, what)
    }

    /// Sends part j of `send` to member j, and puts what member j sends into part j of `recv`. They may not overlap.
    pub fn all_to_all(&self, stream: &Stream, send: View<'_>, recv: View<'_>, what: &str) -> Result<()> {
        self.enqueue(Collective::AllToAll, stream, send, recv, what)
    }

    fn enqueue(&self, kind: Collective, stream: &Stream, send: View, recv: View, what: &str) -> Result<()> {
        let Inner { backend, gpu, done, traffic, world, .. } = &*self.0;
        let call = Call::new(kind, stream, send, recv, what, (self.index(), self.size()))?;
        let same_device = stream.cuda().map(|cuda| cuda.context().ordinal()) == *gpu;
        ensure!(same_device, "{}: the stream is on another device than the group was made for", call.label);
        let Some(backend) = backend else {
            return stream.copy(call.send.view(), call.recv.view());
        };
        world.check()?;
        let mut latest = world.latest_collective().lock();
        match latest.as_ref().filter(|latest| latest.lane != world.lane_id()) {
            Some(other) if other.gpu == *gpu => stream.wait(&other.done)?,
            Some(other) => other.done.synchronize()?,
            None => {}
        }
        traffic.lock().add(&call);
        let _span = stream.span(Activity::Collective, || format!("{kind} of {what}"));
        backend.enqueue(stream, call)?;
        *latest = Some(Latest { lane: world.lane_id(), gpu: *gpu, done: done.clone() });
        stream.record(done)
    }
}

impl fmt::Debug for Group {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Group({:?})", self.0.members)
    }
}
