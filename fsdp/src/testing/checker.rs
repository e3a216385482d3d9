//! A happens-before checker for schedules. It knows only what CUDA and NCCL promise, not how the waits were chosen.

use std::collections::VecDeque;

use flatshard_kernels::{Error, Result, ensure};

use super::peers::check_peers;
use crate::mesh::Axis;
use crate::optimizer::OptimizerNeeds;
use crate::plan::{PassKind, Region};
use crate::schedule::{Access, Action, LANES, Schedule, Segment};
use crate::{ModelSpec, Options, Plan};

/// As AdamW has. One operation writes all of a bucket's, so their number changes no verdict.
const OPTIMIZER_STATES: usize = 2;

/// Checks the training and evaluation schedules of every rank, for a step of this many micro-batches.
///
/// It fails if two operations can touch the same bytes at once, on one rank or on two that share memory, if two
/// of the engine's collectives can run at once, if ranks disagree on their order, or if a flag is never set.
/// The time grows with the square of a step's operations.
pub fn check_schedule(spec: &ModelSpec, options: &Options, ranks: usize, micro_batches: usize) -> Result<()> {
    check_schedule_with(spec, options, ranks, micro_batches, &OPTIMIZER_STATES.into())
}

/// The same with the stages that an optimizer adds to the update.
pub(super) fn check_schedule_with(
    spec: &ModelSpec,
    options: &Options,
    ranks: usize,
    micro_batches: usize,
    optimizer: &OptimizerNeeds,
) -> Result<()> {
    let plans =
        (0..ranks.max(1)).map(|rank| Plan::for_rank(spec.clone(), options.clone(), ranks, rank, optimizer.clone()));
    let plans = plans.collect::<Result<Vec<_>>>()?;
    for pass in [PassKind::Training, PassKind::Evaluation] {
        let rounds = micro_batches.max(1);
        for segment in Segment::kinds(pass, rounds, plans[0].route(pass).visits.len()) {
            check_segment(&plans, pass, segment)?;
        }
    }
    Ok(())
}

pub(super) fn check_segment(plans: &[Plan], pass: PassKind, segment: Segment) -> Result<()> {
    let schedules: Vec<_> = plans.iter().map(|plan| Schedule::new(plan, pass, segment)).collect();
    for (rank, (plan, schedule)) in plans.iter().zip(&schedules).enumerate() {
        check_races(plan, schedule).map_err(|error| error.context(format_args!("rank {rank}")))?;
    }
    check_order(plans, &schedules)?;
    check_peers(plans, &schedules)
}

/// For each operation, the set of those that have surely ended when it starts.
pub(super) fn happens_before(schedule: &Schedule) -> Vec<Vec<bool>> {
    let mut previous_on_lane = [None; LANES];
    let mut recorded_by = vec![None; schedule.events];
    let mut before: Vec<Vec<bool>> = Vec::new();
    for (index, op) in schedule.ops.iter().enumerate() {
        // A stream waits for an event's latest record, which is not the intended one if the event was reused too early.
        let awaited = op.waits.iter().filter_map(|&earlier| recorded_by[schedule.ops[earlier].event?]);
        let mut ended = vec![false; index];
        for direct in awaited.chain(previous_on_lane[op.lane as usize].replace(index)) {
            ended[direct] = true;
            for (mine, theirs) in ended.iter_mut().zip(&before[direct]) {
                *mine |= theirs;
            }
        }
        before.push(ended);
        if let Some(event) = op.event {
            recorded_by[event] = Some(index);
        }
    }
    before
}

pub(super) fn check_races(plan: &Plan, schedule: &Schedule) -> Result<()> {
    let name = |index: usize| schedule.describe(plan, &schedule.ops[index], 0);
    let before = happens_before(schedule);
    for (later, ended) in before.iter().enumerate() {
        for earlier in (0..later).filter(|&earlier| !ended[earlier]) {
            let a = &schedule.ops[earlier].access;
            let b = &schedule.ops[later].access;
            let shares = overwrites(a, b) || overwrites(b, a);
            let both_communicate = a.communicates && b.communicates;
            ensure!(!shares, "race: {} and {} can touch the same memory at once", name(earlier), name(later));
            ensure!(!both_communicate, "race: {} and {} can run at once, and deadlock", name(earlier), name(later));
        }
    }
    if !schedule.segment.is_last {
        // The host waits for all streams.
        return Ok(());
    }
    // The host waits only for the last operation, and the next pass counts on all having ended but an update on one stream.
    let may_go_on = |op: usize| matches!(schedule.ops[op].action, Action::Update(..)) && !plan.update.is_staged;
    let ended = before.last().into_iter().flatten().enumerate();
    match ended.filter(|(_, ended)| !**ended).find(|&(op, _)| !may_go_on(op)) {
        Some((op, _)) => Err(Error::invalid(format_args!("race: {} can outlast its step", name(op)))),
        None => Ok(()),
    }
}

fn overwrites(writer: &Access, other: &Access) -> bool {
    let meet = |a: &Region, b: &Region| a.offset.max(b.offset) < a.bytes().end.min(b.bytes().end);
    writer.writes.iter().any(|written| other.reads.iter().chain(&other.writes).any(|used| meet(written, used)))
}

#[derive(PartialEq)]
struct Call {
    members: Vec<usize>,
    what: String,
    bytes: usize,
}

/// Plays the collectives through, those within visits too: each rank runs one at a time, and one ends only when all its members are in it.
pub(super) fn check_order(plans: &[Plan], schedules: &[Schedule]) -> Result<()> {
    let calls = |(plan, schedule): (&Plan, &Schedule)| {
        let mut calls = VecDeque::new();
        for op in &schedule.ops {
            let call =
                |axis, bytes| Call { members: plan.mesh.members(axis), what: schedule.describe(plan, op, 0), bytes };
            match op.action {
                Action::Collective(own) | Action::Refresh(own) => calls.push_back(call(own.axis, own.bytes())),
                Action::Update(..) if op.access.communicates => calls.push_back(call(Axis::WORLD, 0)),
                Action::Visit { position, .. } => {
                    let axes = plan.axes_of(plan.route(schedule.pass).visits[position].visit);
                    calls.extend(axes.map(|axis| call(Axis::Along(axis), 0)));
                }
                _ => {}
            }
        }
        calls
    };
    let mut queues: Vec<_> = plans.iter().zip(schedules).map(calls).collect();
    while let Some(stuck) = queues.iter().position(|queue| !queue.is_empty()) {
        let absent = |call: &Call| call.members.iter().copied().find(|&m| queues[m].front() != Some(call));
        let Some(ready) = queues.iter().filter_map(VecDeque::front).find(|call| absent(call).is_none()) else {
            let mine = &queues[stuck][0].what;
            let other = absent(&queues[stuck][0]).unwrap_or(stuck);
            let theirs = queues[other].front().map_or("no collective", |call| &call.what);
            return Err(Error::invalid(format_args!(
                "deadlock: rank {stuck} is in {mine}, and rank {other} in {theirs}"
            )));
        };
        for member in ready.members.clone() {
            queues[member].pop_front();
        }
    }
    Ok(())
}
