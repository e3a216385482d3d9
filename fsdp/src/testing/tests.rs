//! The engine under these tools, and the proof that they can fail.

use std::sync::Arc;
use std::time::Duration;

use flatshard_kernels::{Device, Error, Result};

use super::checker::{check_order, check_races, check_segment};
use super::strategies::large_cases;
use super::workload::{self, Kind};
use super::{Case, Sizes, Stress, cases, check_schedule};
use crate::plan::PassKind;
use crate::schedule::{Action, Schedule, Segment};
use crate::tests::{chain, cpu, for_all};
use crate::{Fsdp, Options, OuterStrategy, Perturbation, Plan, Precision};

/// Long enough for an operation that no longer waits to run first, on a busy machine too.
const STALL: Duration = Duration::from_millis(150);

#[test]
fn any_strategy_under_any_delays_gives_the_references_gradients() {
    Stress::new(250).run(cpu, |_| ()).unwrap();
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn any_strategy_gives_the_references_gradients_on_cuda_streams() {
    Stress::new(20).seed(1).sizes(Sizes::Small).run(|| Device::cuda(0), |_| ()).unwrap();
}

#[test]
fn an_optimizer_with_whole_matrices_gives_the_references_weights() {
    for_all(40, cases(), |case| case.whole_matrices(true).run(cpu).unwrap());
}

/// One case, since its reference is slow in a debug build. `flatshard stress` runs many.
#[test]
#[ignore = "needs a CUDA GPU"]
fn a_large_case_gives_the_references_gradients_on_cuda_streams() {
    Stress::new(1).sizes(Sizes::Large).run(|| Device::cuda(0), |_| ()).unwrap();
}

/// At a sixteenth of their sides: a CPU has no other kernel for the full size.
#[test]
fn the_large_workload_gives_the_references_gradients() {
    for_all(12, large_cases(16), |case| case.run(cpu).unwrap());
}

/// The conditions of `Job::plain` in the kernels' `matmul/hopper`, on a GPU of 132 multiprocessors.
fn suits_the_hopper_matmul(task: &workload::Task) -> bool {
    const CLUSTERS: usize = 66;
    let rows = task.rows.len();
    let waves = |width: usize| (rows.div_ceil(256) * task.cols.div_ceil(width)).div_ceil(CLUSTERS);
    let width = if 400 * waves(256) <= 315 * waves(192) { 256 } else { 192 };
    let is_aligned = [rows, task.cols, task.shift].iter().all(|elements| (2 * elements).is_multiple_of(16));
    is_aligned && 100 * rows * task.cols >= 85 * waves(width) * CLUSTERS * 256 * width
}

#[test]
fn a_large_case_sets_and_then_adds_to_a_gradient_that_suits_the_hopper_matmul() {
    for_all(50, large_cases(1), |case| {
        assert_eq!(case.options.precision.dtype().size(), 2);
        let batch = workload::batches(&case.ragged(false), 0, true, 0).remove(0);
        let (_, tasks, _) = batch.visits.last().unwrap();
        assert_eq!(tasks.len(), 2);
        assert!(
            tasks.iter().all(|task| task.kind == Kind::Matmul && task.tokens > 64 && suits_the_hopper_matmul(task))
        );
    });
}

#[test]
fn mixed_sizes_draw_large_cases_whose_tokens_replay_them() {
    let faulty = |case: &Case| -> Result<()> { if case.large { Err(Error::invalid("planted")) } else { Ok(()) } };
    Stress::new(30).search(Sizes::Small, faulty, |_| ()).unwrap();
    let failure = Stress::new(30).seed(5).search(Sizes::Mixed, faulty, |_| ()).unwrap_err();
    assert!(failure.token().starts_with("large.5.9."), "{}", failure.token());
    assert_same(&Stress::new(0).replay(failure.token()).unwrap(), failure.case());
}

#[test]
fn no_schedule_has_a_race_or_deadlock() {
    for_all(300, cases(), |case| check_schedule(&case.spec, &case.options, case.ranks, case.micro_batches).unwrap());
}

fn waits(schedule: &Schedule) -> Vec<(usize, usize)> {
    let ops = schedule.ops.iter().enumerate();
    ops.flat_map(|(index, op)| op.waits.iter().map(move |&awaited| (index, awaited))).collect()
}

/// The schedule keeps no wait that others imply, so every deletion must be noticed.
#[test]
fn the_checker_reports_a_race_for_every_deleted_wait() {
    let deleted = std::cell::Cell::new(0);
    for_all(200, cases(), |case| {
        let plan = Plan::for_rank(case.spec.clone(), case.options.clone(), case.ranks, case.ranks - 1, 0).unwrap();
        let schedule = Schedule::new(&plan, PassKind::Training, Segment::whole(case.micro_batches.min(2)));
        for (index, awaited) in waits(&schedule) {
            let mut broken = schedule.clone();
            broken.ops[index].waits.retain(|&other| other != awaited);
            assert!(check_races(&plan, &broken).unwrap_err().to_string().starts_with("race: "));
            deleted.set(deleted.get() + 1);
        }
    });
    assert!(deleted.get() > 500, "only {} waits were tried", deleted.get());
}

#[test]
fn each_segment_of_a_long_step_is_free_of_races_and_deadlocks() {
    for_all(60, cases(), |case| {
        let plan = |rank| Plan::for_rank(case.spec.clone(), case.options.clone(), case.ranks, rank, 0).unwrap();
        let plans: Vec<_> = (0..case.ranks).map(plan).collect();
        for (is_first, is_last) in [(true, false), (false, false), (false, true)] {
            check_segment(&plans, PassKind::Training, Segment { rounds: 2, is_first, is_last }).unwrap();
        }
    });
}

#[test]
fn a_delayed_run_fails_for_every_deleted_wait() {
    let (spec, _) = chain(3, [6, 5]);
    let hybrid = Options::new().replicas(2).outer_strategy(OuterStrategy::Optim).precision(Precision::Bf16);
    for (options, ranks) in [(Options::new(), 1), (Options::new(), 2), (hybrid, 4)] {
        let case = Case::new(&spec, &options, ranks);
        let plan = Plan::new(&spec, &options, ranks, 2).unwrap();
        case.run(cpu).unwrap();
        let schedule = Schedule::new(&plan, PassKind::Training, Segment::whole(2));
        let survives = |(waiter, awaited): (usize, usize)| {
            let mut perturbation = Perturbation::new(0).poison(true);
            perturbation.stalled = Some((awaited, STALL));
            let case = case.clone().perturbations(vec![perturbation]);
            let delete_wait = |fsdp: &mut Fsdp| {
                let mut broken = Schedule::new(fsdp.plan(), PassKind::Training, Segment::whole(2));
                broken.ops[waiter].waits.retain(|&other| other != awaited);
                fsdp.executor.schedules = vec![Arc::new(broken)];
            };
            // A machine that is busy for longer than the pause can hide the race from one run, and so can a loss that is 0.
            (0..3).all(|seed| case.clone().seed(seed).run_prepared(cpu, delete_wait).is_ok())
        };
        let name = |index: usize| schedule.describe(&plan, &schedule.ops[index], 0);
        for waits in waits(&schedule).chunks(8) {
            std::thread::scope(|scope| {
                for &wait in waits {
                    let waiter = name(wait.0);
                    let awaited = name(wait.1);
                    scope
                        .spawn(move || assert!(!survives(wait), "{ranks} ranks: {waiter} need not wait for {awaited}"));
                }
            });
        }
    }
}

#[test]
fn the_checker_finds_collectives_out_of_order_between_ranks() {
    let plan = |rank| Plan::for_rank(chain(2, [4, 4]).0, Options::new(), 2, rank, 0).unwrap();
    let plans = [plan(0), plan(1)];
    let mut schedules = plans.each_ref().map(|plan| Schedule::new(plan, PassKind::Training, Segment::whole(1)));
    check_order(&plans, &schedules).unwrap();
    let first = schedules[1].ops.iter().position(|op| matches!(op.action, Action::Collective(_))).unwrap();
    schedules[1].ops.swap(first, first + 1);
    let error = check_order(&plans, &schedules).unwrap_err().to_string();
    assert_eq!(error, "deadlock: rank 0 is in the all-gather of unit0, and rank 1 in the all-gather of unit1");
}

/// Two specs never have the same ids, so cases are compared by their settings.
#[track_caller]
fn assert_same(a: &Case, b: &Case) {
    assert_eq!(a.spec.settings(), b.spec.settings());
    assert_eq!((&a.options, &a.passes, &a.perturbations), (&b.options, &b.passes, &b.perturbations));
    let work = |case: &Case| (case.ranks, case.micro_batches, case.ragged, case.declines, case.seed, case.large);
    assert_eq!(work(a), work(b));
    assert_eq!((a.generates, a.whole_matrices), (b.generates, b.whole_matrices));
}

#[test]
fn a_failure_shrinks_and_its_token_replays_it() {
    let faulty = |case: &Case| -> Result<()> {
        if case.ranks >= 3 && case.spec.params.len() >= 2 { Err(Error::invalid("planted")) } else { Ok(()) }
    };
    let failure = Stress::new(50).seed(7).search(Sizes::Small, faulty, |_| ()).unwrap_err();
    assert_eq!((failure.case().ranks, failure.case().spec.params.len(), failure.case().micro_batches), (3, 2, 1));
    let replayed = Stress::new(0).replay(failure.token()).unwrap();
    assert_same(&replayed, failure.case());
    for token in ["", "1.2", "a.b.c", "1.2.99999999999", "1.2.0-5"] {
        assert!(Stress::new(0).replay(token).is_err(), "{token}");
    }
}
