//! Skipped, repeated and delayed work.

use std::time::Duration;

use flatshard_collectives::World;
use flatshard_kernels::{DType, Result, Write, ops};

use super::{Constant, Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with, strategies};
use crate::testing::Case;
use crate::{Fsdp, Lane, Options, ParamId, Perturbation, Precision, Sgd, UnitId, Visit};

on_cpu_and_cuda!(
    ranks_may_skip_different_units,
    a_prefetched_unit_that_all_skip_leaves_the_next_step_right,
    evaluation_sees_the_update_and_changes_nothing,
    a_slow_stream_never_has_its_bucket_reused_early,
    two_forward_passes_may_precede_one_backward_with_unequal_micro_batches,
);

fn ranks_may_skip_different_units(open: Open) {
    let (spec, ids) = chain(3, [3, 5]);
    for options in strategies() {
        let grads = on_ranks((open, 2), &spec, &options, |fsdp, rank| {
            let constant = Constant::new(fsdp, [3, 5])?;
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            for (_, &(unit, weight)) in ids.iter().enumerate().rev().filter(|(index, _)| *index != rank) {
                pass.backward(unit, |unit| constant.add(unit, weight, [1.0, 10.0][rank]))?;
            }
            step.finish(1)?;
            ids.iter().map(|ids| fsdp.read_main_grad(ids.1)).collect::<Result<Vec<_>>>()
        });
        assert_eq!(grads, [[10.0; 15], [1.0; 15], [11.0; 15]]);
    }
}

/// The sum of a parameter's compute weights, as an evaluation on every rank sees them.
fn evaluate(fsdp: &mut Fsdp, (unit, weight): (UnitId, ParamId)) -> Result<f64> {
    let copy = fsdp.device().zeros(DType::F32, 3, 100)?;
    let mut evaluation = fsdp.evaluate(1)?;
    evaluation.micro_batch()?.forward(unit, |unit| {
        ops::convert(unit.stream(), unit.weight(weight)?, copy.view(), Write::Set)?;
        unit.add_loss(copy.view())
    })?;
    Ok(evaluation.finish(1)?.loss())
}

fn a_prefetched_unit_that_all_skip_leaves_the_next_step_right(open: Open) {
    let (spec, ids) = chain(4, [3, 100]);
    let outcome = on_ranks((open, 2), &spec, &Options::new().clip_grad(0.0).prefetch(2), |fsdp, _| {
        let untouched = step_with(fsdp, ids[0], &[1.0])?.untouched().to_vec();
        step_with(fsdp, ids[1], &[2.0])?;
        Ok((untouched, [evaluate(fsdp, ids[0])?, evaluate(fsdp, ids[1])?, evaluate(fsdp, ids[2])?]))
    });
    assert_eq!(outcome, (["weight1", "weight2", "weight3"].map(String::from).to_vec(), [-300.0, -900.0, 300.0]));
}

fn evaluation_sees_the_update_and_changes_nothing(open: Open) {
    let (spec, ids) = chain(2, [3, 100]);
    for options in strategies() {
        let outcome = on_ranks((open, 2), &spec, &options.precision(Precision::Bf16), |fsdp, _| {
            step_with(fsdp, ids[1], &[1.0])?;
            let between = evaluate(fsdp, ids[1])?;
            step_with(fsdp, ids[1], &[1.0])?;
            Ok((between, evaluate(fsdp, ids[1])?, fsdp.steps()))
        });
        assert_eq!(outcome, (-300.0, -900.0, 2));
    }
}

fn a_slow_stream_never_has_its_bucket_reused_early(open: Open) {
    let (spec, _) = chain(5, [9, 30]);
    for &lane in Lane::ALL {
        let slow = Perturbation::new(3).poison(true).delay(lane, Duration::from_millis(3));
        Case::new(&spec, &Options::new(), 2).perturbations(vec![slow]).run(open).unwrap();
    }
}

fn two_forward_passes_may_precede_one_backward_with_unequal_micro_batches(open: Open) {
    let (mut spec, ids) = chain(3, [3, 5]);
    let forward = || ids.iter().map(|ids| Visit::Forward(ids.0));
    spec.route(forward().chain(forward()).chain(ids.iter().rev().map(|ids| Visit::Backward(ids.0))));
    for options in strategies() {
        Case::new(&spec, &options, 3).run(open).unwrap();
        let grad = on_ranks((open, 3), &spec, &options, |fsdp, rank| {
            step_with(fsdp, ids[1], [&[1.0, 2.0, 4.0][..], &[], &[8.0]][rank])?;
            fsdp.read_main_grad(ids[1].1)
        });
        assert_eq!(grad, [15.0; 15]);
    }
}

#[test]
fn a_frozen_engine_can_run_in_the_middle_of_another_ones_step() {
    let (spec, ids) = chain(3, [3, 100]);
    let outcomes = World::run_threads(3, |world| {
        let device = cpu()?;
        let slow = Perturbation::new(1).delay(Lane::Gather, Duration::from_millis(2));
        let policy = Fsdp::builder(spec.clone()).options(Options::new().clip_grad(0.0)).optimizer(Sgd::new(1.0));
        let mut policy = policy.perturb(slow).build(world, &device)?;
        let mut frozen = Fsdp::builder(spec.clone()).build(world, &device)?;
        let constant = Constant::new(&policy, [3, 100])?;
        let mut step = policy.step(2)?;
        for _ in 0..2 {
            let mut pass = step.micro_batch()?;
            let sum = evaluate(&mut frozen, ids[2])?;
            pass.backward(ids[0].0, |unit| constant.add(unit, ids[0].1, sum as f32))?;
        }
        step.finish(1)?;
        policy.read_main_grad(ids[0].1)
    });
    for grad in outcomes {
        assert_eq!(grad.unwrap(), [1800.0; 300]);
    }
}
