//! The waits between streams, derived from the bytes that each operation touches. Nobody places one by hand.
//!
//! # Note [One chain of collectives]
//!
//! An NCCL kernel spins until its peers run theirs, and a GPU promises no progress to one kernel while another is
//! resident. If two collectives of different communicators may start in either order, one rank can be inside the first
//! and another inside the second, and both wait for ever. Disjoint buffers do not help. So each operation that
//! communicates waits for the one before it, on whatever stream, in the order of the list, which is the same on all
//! ranks.
//!
//! The price is that a gather and a reduction never overlap each other. Both still overlap compute.
//!
//! The collectives that visits run themselves form a second chain, on one stream and with communicators of their own. The
//! two may overlap, since every rank's host issues both in one order, and NCCL 2.26 can start its kernels in that order.
//! With an older NCCL, the groups make them take turns.

use std::collections::BTreeMap;
use std::ops::Range;

use super::action::{Action, UpdatePart};
use super::op::{LANES, Op};

/// For each lane, its latest operation of some kind. A lane runs in order, so that stands for the earlier ones too.
type Latest = [Option<usize>; LANES];

fn join(into: &mut Latest, other: &Latest) {
    for (mine, other) in into.iter_mut().zip(other) {
        *mine = (*mine).max(*other);
    }
}

#[derive(Clone, Copy, Default)]
struct History {
    writers: Latest,
    readers: Latest,
}

/// Each entry holds from its key up to the next.
struct Memory(BTreeMap<usize, History>);

impl Memory {
    fn spans(&mut self, bytes: &Range<usize>) -> impl Iterator<Item = &mut History> {
        for edge in [bytes.start, bytes.end] {
            let before = self.0.range(..=edge).next_back().map(|(_, history)| *history);
            self.0.insert(edge, before.unwrap_or_default());
        }
        self.0.range_mut(bytes.clone()).map(|(_, history)| history)
    }
}

pub(super) fn add_waits(ops: &mut [Op]) {
    let mut memory = Memory(BTreeMap::new());
    let mut last_collective = Latest::default();
    let mut last_loose_ends = Latest::default();
    let is_staged = |op: &Op| matches!(op.action, Action::Update(_, UpdatePart::Upload));
    let has_staged_update = ops.first().is_some_and(is_staged);
    // What is known to have finished: after each operation, and at the end of each lane.
    let mut after = Vec::<Latest>::with_capacity(ops.len());
    let mut known = [Latest::default(); LANES];
    for index in 0..ops.len() {
        let access = &ops[index].access;
        let lane = ops[index].lane as usize;
        let mut needed = Latest::default();
        let mut this = Latest::default();
        this[lane] = Some(index);
        for region in &access.reads {
            for history in memory.spans(&region.bytes()) {
                join(&mut needed, &history.writers);
                history.readers[lane] = Some(index);
            }
        }
        for region in &access.writes {
            for history in memory.spans(&region.bytes()) {
                join(&mut needed, &history.writers);
                join(&mut needed, &history.readers);
                *history = History { writers: this, readers: Latest::default() };
            }
        }
        // See Note [One chain of collectives].
        if access.communicates {
            join(&mut needed, &std::mem::replace(&mut last_collective, this));
        }

        // The all-reduce that ends a pass follows these too, even if nothing reads what they bring. See Note [Flags] for
        // the peers. An update on three streams must have ended before the next one begins.
        let is_loose_end = match ops[index].action {
            Action::Pull(_) | Action::Signal(_) | Action::Await(_) | Action::Copy(_) => true,
            Action::Update(..) => has_staged_update,
            _ => false,
        };
        if is_loose_end {
            last_loose_ends[lane] = Some(index);
        } else if index == ops.len() - 1 && access.communicates {
            join(&mut needed, &last_loose_ends);
        }

        // Latest first, since a later operation may imply an earlier one.
        known[lane][lane] = Some(index);
        needed.sort_unstable();
        for earlier in needed.into_iter().rev().flatten() {
            if known[lane][ops[earlier].lane as usize] < Some(earlier) {
                ops[index].waits.push(earlier);
                join(&mut known[lane], &after[earlier]);
            }
        }
        after.push(known[lane]);
    }
}

/// An event is free again once the last wait for it is queued, so their number does not grow with the rounds.
/// Returns that number. The first `reserved` belong to the operations of the update.
pub(super) fn assign_events(ops: &mut [Op], reserved: usize) -> usize {
    let mut last_waiter = vec![None; ops.len()];
    for (index, op) in ops.iter().enumerate() {
        for &earlier in &op.waits {
            last_waiter[earlier] = Some(index);
        }
    }
    let mut free = Vec::new();
    let mut events = reserved;
    for index in 0..ops.len() {
        let ended = ops[index].waits.iter().filter(|&&earlier| last_waiter[earlier] == Some(index));
        free.extend(ended.filter_map(|&earlier| ops[earlier].event).filter(|&event| event >= reserved));
        ops[index].event = match ops[index].action {
            Action::Update(..) => Some(index),
            _ if last_waiter[index].is_none() => None,
            _ => free.pop().or_else(|| {
                events += 1;
                Some(events - 1)
            }),
        };
    }
    events
}
