//! The waits between streams, derived from the bytes that each operation touches. Nobody places one by hand.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Action, LANES, Schedule};
use crate::plan::Plan;

/// For each lane, its latest operation of some kind. A lane runs in order, so that stands for the earlier ones too.
type Latest = [Option<usize>; LANES];

fn join(into: &mut Latest, other: &Latest) {
    into.iter_mut().zip(other).for_each(|(mine, other)| *mine = (*mine).max(*other));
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

pub(super) fn add_waits(schedule: &mut Schedule, plan: &Plan) {
    let (mut memory, mut last_collective) = (Memory(BTreeMap::new()), Latest::default());
    // What is known to have finished: after each operation, and at the end of each lane.
    let (mut after, mut known) = (Vec::<Latest>::with_capacity(schedule.ops.len()), [Latest::default(); LANES]);
    for index in 0..schedule.ops.len() {
        let (access, lane) = (schedule.access(plan, &schedule.ops[index]), schedule.ops[index].lane as usize);
        let (mut needed, mut this) = (Latest::default(), Latest::default());
        this[lane] = Some(index);
        for bytes in &access.reads {
            for history in memory.spans(bytes) {
                join(&mut needed, &history.writers);
                history.readers[lane] = Some(index);
            }
        }
        for bytes in &access.writes {
            for history in memory.spans(bytes) {
                join(&mut needed, &history.writers);
                join(&mut needed, &history.readers);
                *history = History { writers: this, readers: Latest::default() };
            }
        }
        // Two communicators that run at once can deadlock, so all collectives form one chain.
        if access.communicates {
            join(&mut needed, &std::mem::replace(&mut last_collective, this));
        }

        // Latest first, since a later operation may imply an earlier one.
        known[lane][lane] = Some(index);
        needed.sort_unstable();
        for earlier in needed.into_iter().rev().flatten() {
            if known[lane][schedule.ops[earlier].lane as usize] < Some(earlier) {
                schedule.ops[index].waits.push(earlier);
                join(&mut known[lane], &after[earlier]);
            }
        }
        after.push(known[lane]);
    }
}

/// An event is free again once the last wait for it is queued, so their number does not grow with the rounds.
pub(super) fn assign_events(schedule: &mut Schedule, plan: &Plan) {
    let mut last_waiter = vec![None; schedule.ops.len()];
    for (index, op) in schedule.ops.iter().enumerate() {
        op.waits.iter().for_each(|&earlier| last_waiter[earlier] = Some(index));
    }
    let (reserved, mut free) = (plan.layout.buckets.len(), Vec::new());
    schedule.events = reserved;
    for index in 0..schedule.ops.len() {
        let ended = schedule.ops[index].waits.iter().filter(|&&earlier| last_waiter[earlier] == Some(index));
        free.extend(ended.filter_map(|&earlier| schedule.ops[earlier].event).filter(|&event| event >= reserved));
        schedule.ops[index].event = match schedule.ops[index].action {
            Action::Updated(bucket) => Some(bucket),
            _ if last_waiter[index].is_none() => None,
            _ => free.pop().or_else(|| {
                schedule.events += 1;
                Some(schedule.events - 1)
            }),
        };
    }
}
