//! Overlap as a property of schedules. No result shows its loss: a schedule that waits too much is right, and slow.

use std::cell::Cell;

use flatshard_kernels::{Result, ensure};

use super::checker::{check_races, happens_before};
use super::{Case, cases};
use crate::mesh::CollectiveKind;
use crate::plan::{PassKind, VisitPlan};
use crate::schedule::{Action, Flag, Op, Schedule, Segment};
use crate::tests::for_all;
use crate::{Lane, Offload, Plan};

/// An operation, and the visit that must be free to run beside it, by their indices in the schedule.
#[derive(Clone, Copy)]
struct Overlap {
    op: usize,
    visit: usize,
}

/// In the order of time: each visit's index in the schedule, and its plan.
fn visits<'a>(plan: &'a Plan, schedule: &Schedule) -> Vec<(usize, &'a VisitPlan)> {
    let mut visits = Vec::new();
    for (index, op) in schedule.ops.iter().enumerate() {
        if let Action::Visit { position, .. } = op.action {
            visits.push((index, &plan.route(schedule.pass).visits[position]));
        }
    }
    visits
}

/// The bucket whose weights an operation gathers into the pool, if it does that.
fn gathered_bucket(plan: &Plan, op: &Op) -> Option<usize> {
    match op.action {
        // An offloaded gradient is spread in the pool too.
        _ if op.lane == Lane::Reduce => None,
        Action::Copy(copy) if copy.of == Offload::Weights => {
            plan.buffers.iter().position(|buffers| buffers.weights.region.contains(copy.from))
        }
        Action::Collective(call) if call.kind == CollectiveKind::AllGather && plan.pool.contains(call.receive) => {
            call.bucket
        }
        Action::Pull(pull) if !pull.is_refresh() => Some(pull.bucket),
        _ => None,
    }
}

/// Each gather, with the visit that lies the prefetch distance before the one that needs it.
fn gathers(plan: &Plan, schedule: &Schedule) -> Vec<Overlap> {
    let visits = visits(plan, schedule);
    let distance = plan.options.prefetch.min(plan.route(schedule.pass).visits.len());
    let mut overlaps = Vec::new();
    for (op, gather) in schedule.ops.iter().enumerate() {
        let Some(bucket) = gathered_bucket(plan, gather) else { continue };
        let reads_it = |planned: &VisitPlan| planned.weights.iter().any(|used| used.bucket == bucket);
        let needed_at = visits.iter().position(|&(index, planned)| index > op && reads_it(planned)).unwrap();
        let (visit, _) = visits[needed_at.saturating_sub(distance)];
        if needed_at > 0 {
            overlaps.push(Overlap { op, visit });
        }
    }
    overlaps
}

/// Each part of the reductions that follow a visit, and each copy of an offloaded gradient or activation, with the next visit.
fn reductions(plan: &Plan, schedule: &Schedule) -> Vec<Overlap> {
    let mut overlaps = Vec::new();
    for pair in visits(plan, schedule).windows(2) {
        let (previous, reduced) = pair[0];
        let (visit, planned) = pair[1];
        let mut released = reduced.grads.iter().filter(|used| used.releases);
        // The next round may open with the very gradient that this one has closed with.
        let reopens = released.any(|old| planned.grads.iter().any(|used| used.bucket == old.bucket));
        if reopens {
            continue;
        }
        for op in previous + 1..visit {
            let between = &schedule.ops[op];
            let moves_weights = gathered_bucket(plan, between).is_some()
                || matches!(between.action, Action::Refresh(_) | Action::Await(Flag::Updated(_)));
            let staged = planned.grads.iter().filter(|used| used.staged.is_some());
            let grads = staged.map(|used| plan.main_grad_on_device(used).region);
            let mut needed = grads.chain(planned.activations.iter().map(|used| used.on_device));
            let is_for_visit = matches!(between.action, Action::Copy(copy) if needed.any(|region| region == copy.to));
            // The step's first add must wait for its peers' zeros.
            if !moves_weights && !is_for_visit && !matches!(between.action, Action::Await(Flag::Zeroed)) {
                overlaps.push(Overlap { op, visit });
            }
        }
    }
    overlaps
}

fn check_overlap(plan: &Plan, schedule: &Schedule) -> Result<()> {
    let before = happens_before(schedule);
    let name = |index: usize| schedule.describe(plan, &schedule.ops[index], 0);
    for Overlap { op, visit } in [gathers(plan, schedule), reductions(plan, schedule)].concat() {
        let is_ordered = before[op.max(visit)][op.min(visit)];
        ensure!(!is_ordered, "serialised: {} cannot run beside {}", name(op), name(visit));
    }
    Ok(())
}

/// The last rank's plan, with overlap and prefetch on.
fn overlapped(case: &Case) -> Plan {
    let options = case.options.clone().overlap(true).prefetch(case.options.prefetch.max(1));
    Plan::for_rank(case.spec.clone(), options, case.ranks, case.ranks - 1, 2).unwrap()
}

/// The schedule with its operations changed by `edit`, and its waits derived again.
fn edited(plan: &Plan, schedule: &Schedule, edit: impl FnOnce(&mut [Op])) -> Schedule {
    let mut ops = schedule.ops.clone();
    for op in &mut ops {
        op.waits.clear();
        op.event = None;
    }
    edit(&mut ops);
    Schedule::from_ops(plan, schedule.pass, schedule.segment, ops)
}

#[test]
fn the_next_gather_and_the_last_reduction_are_unordered_against_a_visit() {
    let seen_gathers = Cell::new(0);
    let seen_reductions = Cell::new(0);
    for_all(500, cases(), |case| {
        let plan = overlapped(&case);
        for pass in [PassKind::Training, PassKind::Evaluation] {
            for (is_first, is_last) in [(true, true), (true, false), (false, false), (false, true)] {
                let schedule = Schedule::new(&plan, pass, Segment { rounds: case.micro_batches, is_first, is_last });
                check_overlap(&plan, &schedule).unwrap();
                seen_gathers.set(seen_gathers.get() + gathers(&plan, &schedule).len());
                seen_reductions.set(seen_reductions.get() + reductions(&plan, &schedule).len());
            }
        }
    });
    assert!(seen_gathers.get() > 1000, "only {} gathers were checked", seen_gathers.get());
    assert!(seen_reductions.get() > 1000, "only {} reductions were checked", seen_reductions.get());
}

#[test]
fn serialising_a_gather_or_a_reduction_fails_the_overlap_check() {
    let tried = [Cell::new(0), Cell::new(0)];
    for_all(200, cases(), |case| {
        let plan = overlapped(&case);
        let schedule = Schedule::new(&plan, PassKind::Training, Segment::whole(2));
        for (overlaps, tried) in [gathers(&plan, &schedule), reductions(&plan, &schedule)].iter().zip(&tried) {
            let Some(&Overlap { op, visit }) = overlaps.last() else { continue };
            let declares_too_much = edited(&plan, &schedule, |ops| {
                let written = ops[op].access.writes.clone();
                ops[visit].access.reads.extend(written);
            });
            let on_one_stream = edited(&plan, &schedule, |ops| ops[op].lane = Lane::Compute);
            for serial in [declares_too_much, on_one_stream] {
                // Neither is a race, so only this check can tell.
                check_races(&plan, &serial).unwrap();
                assert!(check_overlap(&plan, &serial).unwrap_err().to_string().starts_with("serialised: "));
            }
            tried.set(tried.get() + 1);
        }
    });
    assert!(tried.iter().all(|tried| tried.get() > 20), "too few were tried: {tried:?}");
}
