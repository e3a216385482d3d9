//! Ranks of one node that map each other's memory, and order their work on it with flags.

mod handover;
mod link;
mod probe;
mod watchdog;

use std::cell::Cell;
use std::fmt;
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::Duration;

use flatshard_kernels::internal::{DeviceSharing, StreamSpans, TensorInternals};
use flatshard_kernels::ops::LOCKS;
use flatshard_kernels::{Activity, DType, Device, Error, ErrorKind, Flags, Result, Stream, Tensor};
use xxhash_rust::xxh3::xxh3_64;

use self::link::SimulatedLink;
use self::watchdog::{Wait, Watchdog};
use crate::World;
use crate::control::message::encode;
use crate::exchange::WorldExchange;
use crate::identity::{Identity, RankTable};

/// After the locks, a rank's flags hold a count of its progress, the caller's flags, and the values queued for those.
const PROGRESS: usize = LOCKS;
const FIRST_FLAG: usize = PROGRESS + 1;
/// A GPU passes on only one in so many signs of life, since each costs its stream a fence.
const GPU_PROGRESS_INTERVAL: u32 = 32;

/// Which way data goes between this rank and the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Direction {
    /// This rank reads their memory.
    Read,
    /// It adds into their memory.
    Add,
    /// It reads their activations, beside both of those.
    ReadActivations,
}

struct Member {
    rank: usize,
    arena: Tensor,
    flags: Flags,
}

/// One arena of equal size for each member of a group, all mapped by each. Members go by their index in the group.
///
/// A member's arena stays mapped until this is dropped, even if that rank dies. When the job fails, every wait ends.
pub struct PeerMemory {
    members: Vec<Member>,
    index: usize,
    flag_count: usize,
    /// Under which its waits count as collectives. See Note [One order of collectives].
    id: u64,
    progress: Cell<u32>,
    link: Option<SimulatedLink>,
    watchdog: Arc<Watchdog>,
    world: World,
}

impl PeerMemory {
    /// Checks that these ranks can add into each other's memory at once, with matmuls on inputs of `dtype`. All ranks
    /// of the world call it together, each with the list of its own group. If one group cannot, all ranks get that error.
    pub fn check(world: &World, device: &Device, members: &[usize], dtype: DType) -> Result<()> {
        if world.fake().is_some() { Ok(()) } else { probe::check_concurrent_adds(world, device, members, dtype) }
    }

    /// Gives each member `bytes` of zeros and `flag_count` flags. It is called as [`check`](Self::check) is.
    pub fn connect(world: &World, device: &Device, members: &[usize], bytes: usize, flag_count: usize) -> Result<Self> {
        let index = members.iter().position(|&member| member == world.rank());
        let index = index.ok_or_else(|| Error::invalid(format_args!("rank {} is not in {members:?}", world.rank())))?;
        if world.fake().is_none() {
            world.all_or_error("the nodes of peers", check_one_node(&world.control().rank_table, members))?;
        }
        let words = FIRST_FLAG + 2 * flag_count;
        let (arena, arena_descriptor) = world.all_or_error("the memory of peers", device.shareable_zeros(bytes))?;
        let (flags, flags_descriptor) = world.all_or_error("the flags of peers", Flags::new(device, words))?;
        // Absent ranks seem to have this one's memory.
        let descriptors = match world.fake() {
            Some(_) => members.iter().map(|_| None).collect(),
            None => handover::exchange(world, members, [arena_descriptor.as_fd(), flags_descriptor.as_fd()])?,
        };

        let open = |(&rank, descriptors): (&usize, Option<handover::Descriptors>)| {
            let Some([of_arena, of_flags]) = descriptors else { return Ok((rank, arena.clone(), flags.clone())) };
            // SAFETY: passed on to whoever asks for the arena.
            let mapped = unsafe { device.map_shared(of_arena.as_fd(), bytes) };
            let mapped = mapped.map_err(|cause| match device.is_cuda() {
                true => unreachable(&world.control().rank_table.get(rank), cause),
                false => cause.context("the peer transport maps the memory of all of a node's ranks"),
            })?;
            Ok((rank, mapped, Flags::open(device, of_flags.as_fd(), words)?))
        };
        let member = |(rank, arena, flags): (_, Tensor, _)| {
            // SAFETY: as above.
            Member { rank, arena: unsafe { arena.for_all_streams() }, flags }
        };
        let id = xxh3_64(&encode(&("flags", world.engine(), members, flag_count)));
        let opened = members.iter().zip(descriptors).map(|pair| open(pair).map(member)).collect();
        let members = world.all_or_error("the mapping of peers' memory", opened)?;
        world.control().mailbox.add_communicator(id);
        let speed = world.fake().and_then(|fake| fake.bytes_per_second);
        Ok(Self {
            members,
            index,
            flag_count,
            id,
            progress: Cell::new(0),
            link: speed.map(|speed| SimulatedLink::new(device, speed)).transpose()?,
            watchdog: Watchdog::start(world.control(), device, &flags)?,
            world: world.clone(),
        })
    }

    /// This rank's position among the members.
    pub fn index(&self) -> usize {
        self.index
    }

    /// A member's arena, for any stream. Events and flags must order all work on it, but for adds among themselves.
    pub fn arena(&self, member: usize) -> &Tensor {
        &self.members[member].arena
    }

    /// The locks that guard adds into a member's arena.
    pub fn locks(&self, member: usize) -> &Flags {
        &self.members[member].flags
    }

    /// Queues the raising of one of this rank's flags to `value`, after all that the stream has done so far.
    pub fn signal(&self, stream: &Stream, flag: usize, value: u32) -> Result<()> {
        let own = &self.members[self.index].flags;
        own.signal(stream, FIRST_FLAG + flag, value)?;
        if self.shares_a_context(stream) {
            own.store(FIRST_FLAG + self.flag_count + flag, value);
        }
        Ok(())
    }

    /// Holds the stream back until the others among `members` have raised a flag to `value`. `what` names that.
    pub fn wait(&self, stream: &Stream, flag: usize, value: u32, members: &[usize], what: &str) -> Result<()> {
        self.world.control().mailbox.note_collective(self.id, what);
        self.wait_apart(stream, flag, value, members, what)
    }

    /// The same for a wait that not all members make. It does not count among their collectives.
    pub fn wait_apart(&self, stream: &Stream, flag: usize, value: u32, members: &[usize], what: &str) -> Result<()> {
        drop(self.world.enter(what)?);
        let mailbox = &self.world.control().mailbox;
        let others =
            Vec::from_iter(members.iter().filter(|&&member| member != self.index).map(|&member| &self.members[member]));
        let writers = others.iter().map(|other| (other.rank, other.flags.clone())).collect();
        self.watchdog.add(Wait { what: what.into(), flag: FIRST_FLAG + flag, value, writers })?;

        let _span = stream.span(Activity::Peer, || format!("wait for {what}"));
        for other in others {
            while self.shares_a_context(stream) && !other.flags.has_reached(FIRST_FLAG + self.flag_count + flag, value)
            {
                mailbox.sleep(Duration::from_micros(50))?;
            }
            other.flags.wait(stream, FIRST_FLAG + flag, value)?;
        }
        Ok(())
    }

    /// Thread ranks on one GPU share its hardware queues, in which a wait would hold up a signal that is queued after it.
    /// So there the host queues a wait only once the signals are queued.
    fn shares_a_context(&self, stream: &Stream) -> bool {
        stream.cuda_handle().is_some() && self.world.has_thread_ranks()
    }

    /// Queues a sign of life. As long as any rank's stream passes these, the others' waits do not time out.
    pub fn report_progress(&self, stream: &Stream) -> Result<()> {
        self.progress.set(self.progress.get().wrapping_add(1));
        if stream.cuda_handle().is_some() && !self.progress.get().is_multiple_of(GPU_PROGRESS_INTERVAL) {
            return Ok(());
        }
        self.members[self.index].flags.signal(stream, PROGRESS, self.progress.get())
    }

    /// Runs `work`, which moves so many bytes between this rank and the others. A pretended link slows it down.
    pub fn transfer(
        &self,
        stream: &Stream,
        way: Direction,
        bytes: usize,
        work: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        match &self.link {
            Some(link) if bytes > 0 => link.carry(stream, way, bytes, work),
            _ => work(),
        }
    }
}

impl Drop for PeerMemory {
    fn drop(&mut self) {
        // Unmapping waits for the streams, and nobody would end their waits any more.
        if self.watchdog.has_waits() {
            let abandoned = || Error::caller("a step was abandoned while it waited for other ranks");
            self.watchdog.release(self.world.check().err().unwrap_or_else(abandoned));
        }
    }
}

impl fmt::Debug for PeerMemory {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "PeerMemory({:?})", Vec::from_iter(self.members.iter().map(|member| member.rank)))
    }
}

fn check_one_node(rank_table: &RankTable, members: &[usize]) -> Result<()> {
    let first = rank_table.get(members[0]);
    let Some(other) =
        members.iter().map(|&member| rank_table.get(member)).find(|other| other.machine() != first.machine())
    else {
        return Ok(());
    };
    Err(Error::invalid(format_args!(
        "the peer transport needs the ranks that shard a model on one node, but {first} and {other} are on two; make \
         each node a replica (--replicas), or use the transport `collectives`"
    )))
}

fn unreachable(other: &Identity, why: impl fmt::Display) -> Error {
    let message = format!(
        "the peer transport cannot reach the memory of {other} ({why}); run a node's ranks in one container, with all \
         their GPUs visible to each and joined by NVLink, or use the transport `collectives`"
    );
    Error::new(ErrorKind::Device, message)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::identity::Process;

    #[test]
    fn peers_on_two_nodes_are_refused_with_what_would_work() {
        let on_node = |rank: usize| {
            let host = format!("node{}", rank / 2);
            Identity { rank, process: Some(Process { boot: host.clone(), host, pid: 1, is_launcher: false }) }
        };
        let rank_table = RankTable::new(4, (0..4).map(on_node));
        check_one_node(&rank_table, &[2, 3]).unwrap();
        let error = check_one_node(&rank_table, &[0, 1, 2, 3]).unwrap_err().to_string();
        assert!(["rank 2 (host node1", "--replicas", "`collectives`"].iter().all(|w| error.contains(w)), "{error}");
    }
}
