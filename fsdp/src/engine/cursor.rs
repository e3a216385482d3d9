//! The host's place in a pass's schedules.
//!
//! # Note [Cancelling]
//!
//! A rank that wants to stop cannot just leave: the others' hosts may be rounds ahead, and a queued collective cannot be
//! taken back. Only at a segment's end has no rank queued anything further. So the ranks vote there, and if one has asked,
//! all go on with the same last segment, which has no rounds. The pass then ends as any other does.

use std::sync::Arc;

use crate::plan::{PassKind, Plan};
use crate::schedule::{Action, Op, Schedule, Segment};

/// How far the host has come in a step.
pub(super) struct Cursor {
    pub(super) pass: PassKind,
    pub(super) rounds: usize,
    /// Whether this rank has asked to. See Note [Cancelling].
    pub(super) wants_to_cancel: bool,
    /// One for each kind of segment that the step has.
    pub(super) schedules: Vec<Arc<Schedule>>,
    /// The current one, the rounds before it, and its next operation.
    pub(super) schedule: Arc<Schedule>,
    pub(super) earlier_rounds: usize,
    pub(super) next: usize,
}

impl Cursor {
    pub(super) fn new(pass: PassKind, rounds: usize, schedules: Vec<Arc<Schedule>>) -> Self {
        let schedule = schedules[0].clone();
        Self { pass, rounds, wants_to_cancel: false, schedules, schedule, earlier_rounds: 0, next: 0 }
    }

    pub(super) fn op(&self) -> &Op {
        &self.schedule.ops[self.next]
    }

    /// The round and the position on the route of the next visit, unless all are over.
    pub(super) fn next_visit(&self) -> Option<(usize, usize)> {
        let Action::Visit { round, position } = self.op().action else { return None };
        Some((self.earlier_rounds + round, position))
    }

    /// Whether the ranks have agreed to leave out the remaining rounds.
    pub(super) fn is_cancelled(&self) -> bool {
        self.schedule.segment == Segment::AFTER_CANCEL
    }

    pub(super) fn enter_next_segment(&mut self, plan: &Plan, cancels: bool) {
        self.earlier_rounds += self.schedule.segment.rounds;
        let visits = plan.route(self.pass).visits.len();
        let segment = if cancels {
            Segment::AFTER_CANCEL
        } else {
            Segment::at(self.pass, self.earlier_rounds, self.rounds, visits)
        };
        let schedule = self.schedules.iter().find(|schedule| schedule.segment == segment);
        self.schedule = schedule.expect("the step's start has made a schedule for each of its segments").clone();
        self.next = 0;
    }
}
