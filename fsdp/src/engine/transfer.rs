//! Queues one of a visit's collectives on [`Lane::Activations`], through a communicator or between peers.
//!
//! # Note [Activations between peers]
//!
//! Under the peer transport, the tensor axis needs no collective kernel. In each **exchange**, every rank of the group
//! copies one part into a slot of its arena, raises a flag to the exchange's number, waits for the others' flags, and
//! copies what it needs from their slots.
//!
//! Exchanges use two slots in turn, and so need no second flag: a rank raises its flag for exchange n + 1 after its
//! copies of exchange n, and nobody starts exchange n + 2 before seeing that.

use std::cell::{Cell, RefCell};

use flatshard_collectives::internal::WorldInternals;
use flatshard_collectives::{Direction, Group};
use flatshard_kernels::internal::{StreamInternals, StreamLoans, StreamSpans};
use flatshard_kernels::{Activity, DType, Event, Result, Stream, View, ensure, ops};

use super::memory::Views;
use super::process_group::ProcessGroup;
use crate::mesh::Axis;
use crate::schedule::{Flag, Lane};

/// What an engine's transfers share.
#[derive(Default)]
pub(super) struct Transfers {
    events: RefCell<Vec<Event>>,
    /// How many of those the current visit has taken.
    events_in_use: Cell<usize>,
    started: Cell<usize>,
    exchanges: Cell<u32>,
}

impl Transfers {
    /// Makes the visit's stream wait for all that it has started.
    pub(super) fn end_visit(&self, compute: &Stream) -> Result<()> {
        self.events_in_use.set(0);
        compute.take_all_back()
    }

    /// An event after all that `stream` has queued, which stays so until the visit ends.
    fn mark(&self, stream: &Stream) -> Result<Event> {
        let mut events = self.events.borrow_mut();
        let index = self.events_in_use.replace(self.events_in_use.get() + 1);
        while events.len() <= index {
            events.push(stream.new_event()?);
        }
        stream.record(&events[index])?;
        Ok(events[index].clone())
    }
}

/// One collective while it is being queued.
pub(super) struct Transfer<'a> {
    group: ProcessGroup<'a>,
    views: Views<'a>,
    /// Whether the visit has been told when each part of the result is there.
    has_lent_parts: Cell<bool>,
}

impl<'a> Transfer<'a> {
    /// `queue` may touch only the visit's views in `reads` and `writes`.
    pub(super) fn run(
        group: ProcessGroup<'a>,
        reads: &[View<'_>],
        writes: &[View<'_>],
        queue: impl FnOnce(&Self) -> Result<()>,
    ) -> Result<()> {
        let executor = group.executor;
        let compute = group.stream();
        let transfer = Self { group, views: executor.of_exchanges(), has_lent_parts: Cell::new(false) };
        let stream = transfer.views.stream;
        let _span = (!executor.plan.options.overlap).then(|| group.waiting());
        stream.wait(&executor.transfers.mark(compute)?)?;
        let started = &executor.transfers.started;
        executor.pause(Lane::Activations, started.replace(started.get() + 1))?;
        let outcome = queue(&transfer);

        // Also after an error, which the caller may catch.
        let done = executor.transfers.mark(stream)?;
        for &view in reads {
            compute.lend_until(view, false, &done);
        }
        if outcome.is_err() || !transfer.has_lent_parts.get() {
            for &view in writes {
                compute.lend_until(view, true, &done);
            }
        }
        outcome
    }

    pub(super) fn all_gather(&self, own: View<'_>, whole: View<'_>) -> Result<()> {
        let group = self.group;
        let stream = self.views.stream;
        if !group.goes_between_peers() {
            return self.communicator().all_gather(stream, self.read(own)?, self.write(whole)?, group.unit_name);
        }
        let own_part = group.part(whole, group.index())?;
        ensure!(own.address() == own_part.address() || !own.overlaps(whole), "{own:?} lies astride {whole:?}");
        let others = (1..group.size()).map(|distance| group.member_after(distance));
        let parts = others.map(|member| Ok((member, group.part(whole, member)?))).collect::<Result<Vec<_>>>()?;
        self.exchange(own, &parts, |part| self.lend_part(part))?;
        stream.copy(self.read(own)?, self.write(own_part)?)?;
        self.lend_part(own_part)
    }

    pub(super) fn all_to_all(&self, send: View<'_>, receive: View<'_>) -> Result<()> {
        let group = self.group;
        let stream = self.views.stream;
        if !group.goes_between_peers() {
            return self.communicator().all_to_all(stream, self.read(send)?, self.write(receive)?, group.unit_name);
        }
        ensure!(!send.overlaps(receive), "the buffers of an all-to-all may not overlap");
        for distance in 1..group.size() {
            let leaving = group.part(send, group.member_after(distance))?;
            self.shift(distance, leaving, group.part(receive, group.member_before(distance))?)?;
        }
        stream.copy(self.read(group.part(send, group.index())?)?, self.write(group.part(receive, group.index())?)?)
    }

    pub(super) fn unequal_all_to_all(&self, send: View<'_>, receive: View<'_>, splits: &[Vec<usize>]) -> Result<()> {
        let send = self.read(send)?;
        let receive = self.write(receive)?;
        self.communicator().unequal_all_to_all(self.views.stream, send, receive, splits, self.group.unit_name)
    }

    pub(super) fn reduce_scatter(&self, whole: View<'_>, room: View<'_>, own: View<'_>) -> Result<()> {
        let group = self.group;
        self.all_to_all(whole, room)?;
        let parts = self.read(room)?.reshape(group.size(), own.len())?;
        ops::sum_parts(self.views.stream, parts, group.index(), group.part(parts, group.index())?, self.write(own)?)
    }

    pub(super) fn all_reduce(&self, values: View<'_>) -> Result<()> {
        self.communicator().all_reduce(self.views.stream, self.write(values)?, self.group.unit_name)
    }

    /// Between peers: sends to the member that is so far after this one, and receives from the one as far before it.
    pub(super) fn shift(&self, distance: usize, leaving: View<'_>, arriving: View<'_>) -> Result<()> {
        self.exchange(leaving, &[(self.group.member_before(distance), arriving)], |_| Ok(()))
    }

    /// Offers `own`, and copies what some members offer. See Note [Activations between peers].
    fn exchange(
        &self,
        own: View<'_>,
        wanted: &[(usize, View<'_>)],
        arrived: impl Fn(View<'_>) -> Result<()>,
    ) -> Result<()> {
        let Self { group, views, .. } = *self;
        let executor = group.executor;
        let plan = &executor.plan;
        let stream = views.stream;
        let memory = views.peer_memory()?;
        let peers = plan.mesh.peers(Axis::Along(group.axis));
        let flag = Flag::of_exchanges(plan);
        let what = format!("the activations of {}", group.unit_name);
        // No communicator compares the sizes.
        executor.inputs.add(&(own.bytes(), group.unit_name));

        let slot_bytes = plan.exchange.len / 2;
        for start in (0..own.bytes()).step_by(slot_bytes) {
            let bytes = start..own.bytes().min(start + slot_bytes);
            let number = executor.transfers.exchanges.get().wrapping_add(1);
            executor.transfers.exchanges.set(number);
            let slot_start = number as usize % 2 * slot_bytes;
            let slot = plan.exchange.slice(slot_start..slot_start + bytes.len());

            stream.copy(as_bytes(self.read(own)?)?.slice(bytes.clone())?, views.write(slot)?)?;
            memory.signal(stream, flag, number)?;
            memory.wait_apart(stream, flag, number, &peers, &what)?;
            for &(member, to) in wanted {
                let from = if executor.world.is_pretended() {
                    views.read(slot)
                } else {
                    views.read_from(peers[member], slot)
                }?;
                let piece = as_bytes(self.write(to)?)?.slice(bytes.clone())?;
                let span = stream.span(Activity::Peer, || format!("copy of {what}"));
                memory.transfer(stream, Direction::ReadActivations, bytes.len(), || stream.copy(from, piece))?;
                drop(span);
                if bytes.end == own.bytes() {
                    arrived(to)?;
                }
            }
        }
        Ok(())
    }

    /// Lets the visit use a part of the result from here on.
    fn lend_part(&self, part: View<'_>) -> Result<()> {
        self.has_lent_parts.set(true);
        self.group.stream().lend_until(part, true, &self.group.executor.transfers.mark(self.views.stream)?);
        Ok(())
    }

    fn communicator(&self) -> &Group {
        &self.group.executor.groups[&Axis::Along(self.group.axis)]
    }

    fn read<'v>(&self, view: View<'v>) -> Result<View<'v>> {
        // SAFETY: `run` has made this stream wait for the visit's, and notes the loans before the visit goes on.
        unsafe { self.group.stream().hand_over(view, false, self.views.stream) }
    }

    fn write<'v>(&self, view: View<'v>) -> Result<View<'v>> {
        // SAFETY: as above.
        unsafe { self.group.stream().hand_over(view, true, self.views.stream) }
    }
}

fn as_bytes(view: View<'_>) -> Result<View<'_>> {
    view.reshape(1, view.len())?.reinterpret(DType::U8)
}
