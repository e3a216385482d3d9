//! Collectives between CPU ranks, through a shared segment.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::{ptr, slice};

use flatshard_kernels::internal::{StreamInternals, ViewInternals};
use flatshard_kernels::{DType, Error, Result, Stream, ensure, ops};
use parking_lot::Mutex;

use super::barrier::Barrier;
use super::segment::SLOT_BYTES;
use crate::collective::{Call, Collective};

/// Pieces of a slot start at multiples of this, so that they are aligned for every type.
const PIECE_ALIGNMENT: usize = 64;

/// A rank's unfinished collectives in all groups of a chain, as they were issued. Only the first may run: NCCL can deadlock
/// otherwise, so the CPU refuses what would merely happen to work there.
#[derive(Default)]
pub(super) struct IssueOrder(Mutex<VecDeque<Arc<str>>>);

pub(crate) struct Host {
    barrier: Barrier,
    order: Arc<IssueOrder>,
}

/// A queued collective. A failed device drops it unrun, and the others, who would wait for it, must hear why.
struct Queued {
    host: Arc<Host>,
    stream: Stream,
    call: Call,
    finished: bool,
}

impl Queued {
    fn run(mut self) -> Result<()> {
        let Self { host, call, .. } = &self;
        let control = &host.barrier.control;
        let first = host.order.0.lock().front().cloned();
        if let Some(earlier) = first.filter(|first| !Arc::ptr_eq(first, &call.label)) {
            return Err(control.abort(&Error::invalid(format_args!(
                "{} started before {earlier}, which was issued earlier, had finished; a rank's collectives must run \
                 one at a time, so put them on one stream or order them with events",
                call.label
            ))));
        }
        control.mailbox.check()?;
        Transfer { barrier: &host.barrier, call, compared: false }.run()?;
        host.order.0.lock().pop_front();
        self.finished = true;
        Ok(())
    }
}

impl Drop for Queued {
    fn drop(&mut self) {
        if !self.finished {
            let cause = self.stream.check().err();
            self.host
                .barrier
                .control
                .abort(&cause.unwrap_or_else(|| Error::caller(format_args!("{} broke off", self.call.label))));
        }
    }
}

impl Host {
    pub(super) fn new(barrier: Barrier, order: &Arc<IssueOrder>) -> Self {
        Self { barrier, order: order.clone() }
    }

    pub fn enqueue(self: &Arc<Self>, stream: &Stream, call: Call) -> Result<()> {
        let limit = SLOT_BYTES / PIECE_ALIGNMENT;
        ensure!(call.members <= limit, "a group of CPU ranks has at most {limit} members, not {}", call.members);
        self.order.0.lock().push_back(call.label.clone());
        let queued = Queued { host: self.clone(), stream: stream.clone(), call, finished: false };
        stream.enqueue_host(move || queued.run());
        Ok(())
    }
}

/// One running collective. Its stream's order gives it both buffers; the rounds give it the slots.
struct Transfer<'a> {
    barrier: &'a Barrier,
    call: &'a Call,
    compared: bool,
}

impl Transfer<'_> {
    fn run(&mut self) -> Result<()> {
        let call = self.call;
        let Call { kind, send, recv, .. } = call;
        let [send, recv] = [send, recv].map(|tensor| tensor.view().host().pointer::<u8>());
        let part = self.call.part_bytes();
        let dtype = self.call.dtype();
        let index = self.barrier.index;
        let own_part = recv.wrapping_add(index * part);
        let own_len = |chunk: &Range<usize>| within(call.received_part(index), chunk).len();
        // SAFETY: `Call::new` has checked that the buffers hold the parts that each kind reads and writes, and that
        // they overlap only as a whole part.
        unsafe {
            match kind {
                Collective::AllGather => self.gather(send, recv),
                Collective::ReduceScatter => {
                    self.scatter(send, |from, at| sum(dtype, from, recv.wrapping_add(at.start), own_len(&at)))
                }
                Collective::AllReduce => {
                    self.scatter(send, |from, at| sum(dtype, from, own_part.wrapping_add(at.start), own_len(&at)))?;
                    self.gather(own_part, recv)
                }
                Collective::AllToAll => self.scatter(send, |from, chunk| {
                    for (member, from) in from.iter().enumerate() {
                        let to = within(call.received_part(member), &chunk);
                        ptr::copy_nonoverlapping(*from, recv.wrapping_add(to.start), to.len());
                    }
                }),
            }
        }
    }

    /// Gives every member's part to every member.
    ///
    /// # Safety
    /// `own` must hold this member's part, and `whole` have room for all parts.
    unsafe fn gather(&mut self, own: *const u8, whole: *mut u8) -> Result<()> {
        let Barrier { segment, index, .. } = self.barrier;
        let part = self.call.part_bytes();
        for chunk in chunks(part, SLOT_BYTES) {
            let round = self.barrier.next_round();
            let own = own.wrapping_add(chunk.start);
            // SAFETY: a chunk fits a slot, and is cut to the end of the buffer.
            unsafe { ptr::copy_nonoverlapping(own, segment.slot(*index, round), self.present(*index, &chunk)) };
            self.meet()?;
            for member in 0..self.call.members {
                let to = whole.wrapping_add(member * part + chunk.start);
                if !ptr::eq(to, own) {
                    // SAFETY: as above, and everybody has written this round's slot.
                    unsafe { ptr::copy_nonoverlapping(segment.slot(member, round), to, self.present(member, &chunk)) };
                }
            }
        }
        Ok(())
    }

    /// Gives part j of every member's buffer to member j. `receive` gets a range of the longest part, and where each
    /// member's bytes of that range lie.
    ///
    /// # Safety
    /// `whole` must hold all parts.
    unsafe fn scatter(&mut self, whole: *const u8, receive: impl Fn(&[*const u8], Range<usize>)) -> Result<()> {
        let Barrier { segment, index, .. } = self.barrier;
        let part = self.call.part_bytes();
        let members = self.call.members;
        let piece =
            (SLOT_BYTES / members / PIECE_ALIGNMENT * PIECE_ALIGNMENT).min(part.next_multiple_of(PIECE_ALIGNMENT));
        for chunk in chunks(part, piece) {
            let round = self.barrier.next_round();
            let call = self.call;
            let leaving = |member: usize| within(call.sent_part(*index, member), &chunk);
            let in_buffer = |member: usize| whole.wrapping_add(leaving(member).start);
            let in_slot = |writer, reader: usize| segment.slot(writer, round).wrapping_add(reader * piece);
            for reader in (0..members).filter(|reader| reader != index) {
                // SAFETY: a piece for each member fits a slot, and each is cut to the end of the buffer.
                unsafe { ptr::copy_nonoverlapping(in_buffer(reader), in_slot(*index, reader), leaving(reader).len()) };
            }
            self.meet()?;
            let source =
                |writer| if writer == *index { in_buffer(writer) } else { in_slot(writer, *index).cast_const() };
            receive(&(0..members).map(source).collect::<Vec<_>>(), chunk.clone());
        }
        Ok(())
    }

    /// How many bytes of this chunk of a member's part lie inside the buffer.
    fn present(&self, member: usize, chunk: &Range<usize>) -> usize {
        within(self.call.received_part(member), chunk).len()
    }

    fn meet(&mut self) -> Result<()> {
        if std::mem::replace(&mut self.compared, true) {
            self.barrier.meet(self.call)
        } else {
            self.barrier.meet_and_compare(self.call)
        }
    }
}

/// Where a chunk of a part lies, as far as the part is that long.
fn within(part: Range<usize>, chunk: &Range<usize>) -> Range<usize> {
    part.end.min(part.start + chunk.start)..part.end.min(part.start + chunk.end)
}

/// At least one, so that an empty collective is compared too.
fn chunks(bytes: usize, chunk: usize) -> impl Iterator<Item = Range<usize>> {
    (0..bytes.max(1)).step_by(chunk.max(1)).map(move |start| start..bytes.min(start + chunk))
}

/// Adds the sources in their order.
///
/// # Safety
/// Each pointer must be aligned for `dtype` and hold `bytes`. `to` may equal a source, but not overlap one otherwise.
unsafe fn sum(dtype: DType, from: &[*const u8], to: *mut u8, bytes: usize) {
    // SAFETY: passed on to the caller.
    unsafe {
        match dtype {
            DType::F32 => sum_as(from, to.cast(), bytes / size_of::<f32>(), ops::add_to),
            _ => sum_as(from, to.cast(), bytes / size_of::<i64>(), |sums: &mut [i64], values| {
                sums.iter_mut().zip(values).for_each(|(sum, value)| *sum = sum.wrapping_add(*value))
            }),
        }
    }
}

/// # Safety
/// As [`sum`].
unsafe fn sum_as<T: Copy + Default>(from: &[*const u8], to: *mut T, len: usize, add: impl Fn(&mut [T], &[T])) {
    const BLOCK: usize = 4096;
    let mut sums = [T::default(); BLOCK];
    for block in chunks(len, BLOCK) {
        let sums = &mut sums[..block.len()];
        // SAFETY: the block lies inside every source, and no slice of one lives on when `to` is written.
        let values =
            |source: &*const u8| unsafe { slice::from_raw_parts(source.cast::<T>().add(block.start), block.len()) };
        sums.copy_from_slice(values(&from[0]));
        for source in &from[1..] {
            add(sums, values(source));
        }
        // SAFETY: the block lies inside `to`.
        unsafe { ptr::copy_nonoverlapping(sums.as_ptr(), to.add(block.start), sums.len()) };
    }
}
