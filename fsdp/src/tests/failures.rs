//! Mistakes and faults end every rank with their cause.

use flatshard_collectives::World;
use flatshard_kernels::{Error, ErrorKind, Result, ops};

use super::{chain, cpu, try_ranks};
use crate::{AdamW, Element, Fsdp, Init, ModelSpec, Options, Plan, Strategy};

#[track_caller]
pub(super) fn assert_all_say<T: std::fmt::Debug>(outcomes: Vec<Result<T>>, words: &[&str]) {
    for error in outcomes.into_iter().map(|outcome| outcome.unwrap_err().to_string()) {
        assert!(words.iter().all(|word| error.contains(word)), "{words:?} is not in: {error}");
    }
}

#[test]
fn ranks_that_differ_are_told_how() {
    let build = |differ: fn(usize) -> ([usize; 2], Strategy, f64)| {
        World::run_threads(3, |world| {
            let (shape, strategy, rate) = differ(world.rank());
            let builder = Fsdp::builder(chain(2, shape).0).options(Options::new().strategy(strategy));
            builder.optimizer(AdamW::new(rate)).build(world, &cpu()?)
        })
    };
    assert_all_say(build(|rank| ([4, 4 + rank / 2], Strategy::Optim, 1.0)), &["weight0", "[4, 4]", "[4, 5]"]);
    assert_all_say(build(|rank| ([4, 4], Strategy::ALL[rank / 2], 1.0)), &["strategy", "no_shard", "optim"]);
    assert_all_say(build(|rank| ([4, 4], Strategy::Optim, rank as f64)), &["optimizer", "learning_rate"]);
}

#[test]
fn ranks_that_differ_in_an_optimizers_own_setting_are_told_which() {
    let outcomes = World::run_threads(2, |world| {
        let optimizer = AdamW::new(1.0).weight_decay(0.25 * world.rank() as f64);
        Fsdp::builder(chain(2, [4, 4]).0).optimizer(optimizer).build(world, &cpu()?)
    });
    assert_all_say(outcomes, &["the optimizer's weight_decay is 0 and 0.25"]);
}

#[test]
fn the_callers_error_or_panic_in_a_unit_ends_every_rank_with_it() {
    let (spec, ids) = chain(3, [4, 4]);
    for panics in [false, true] {
        let outcomes = try_ranks((cpu, 3), &spec, &Options::new(), |fsdp, rank| {
            let mut step = fsdp.step(1)?;
            step.micro_batch()?.backward(ids[1].0, |_| match rank {
                1 if panics => panic!("bad batch"),
                1 => Err(Error::caller("bad batch")),
                _ => Ok(()),
            })?;
            step.finish(1)
        });
        assert_all_say(outcomes, &["bad batch"]);
    }
}

#[test]
fn an_abandoned_step_ends_every_rank_and_the_engine_stays_stopped() {
    let outcomes = try_ranks((cpu, 2), &chain(2, [4, 4]).0, &Options::new(), |fsdp, rank| {
        let step = fsdp.step(1)?;
        if rank == 0 {
            drop(step);
            return fsdp.step(1)?.finish(1);
        }
        step.finish(1)
    });
    assert_all_say(outcomes, &["abandoned", "`finish`"]);
}

#[test]
fn a_visit_off_the_route_names_both_units() {
    let (spec, ids) = chain(3, [4, 4]);
    let outcomes = try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
        let mut step = fsdp.step(2)?;
        let mut pass = step.micro_batch()?;
        pass.forward(ids[2].0, |_| Ok(()))?;
        pass.forward(ids[0].0, |_| Ok(()))
    });
    assert_eq!(outcomes[0].as_ref().unwrap_err().kind(), ErrorKind::OffRoute);
    assert_all_say(outcomes, &["from the forward visit of unit2 to the forward visit of unit0"]);
}

#[test]
fn another_units_weights_are_out_of_reach_and_own_ones_are_read_only() {
    let (spec, ids) = chain(2, [4, 4]);
    let clear = |param| {
        try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
            fsdp.step(1)?.micro_batch()?.forward(ids[0].0, |unit| ops::fill(unit.stream(), unit.weight(param)?, 0.0))
        })
    };
    assert_all_say(clear(ids[1].1), &["weight1", "unit1", "ModelSpec::opens"]);
    assert_all_say(clear(ids[0].1), &["read-only"]);
}

#[test]
fn skipping_a_unit_that_communicates_is_an_error_not_a_hang() {
    let (mut spec, ids) = chain(1, [4, 4]);
    spec.communicates(ids[0].0);
    let outcomes = try_ranks((cpu, 2), &spec, &Options::new().expert_groups(2), |fsdp, _| fsdp.step(0)?.finish(0));
    assert_all_say(outcomes, &["skips the forward visit of unit0"]);
}

#[test]
fn training_against_evaluating_is_an_error_not_a_hang() {
    let outcomes = try_ranks((cpu, 2), &chain(1, [4, 4]).0, &Options::new(), |fsdp, rank| {
        if rank == 0 { fsdp.step(0) } else { fsdp.evaluate(0) }?.finish(0)
    });
    assert_all_say(outcomes, &["the start of a step", "the start of an evaluation"]);
}

#[test]
fn impossible_models_and_options_are_refused_by_name() {
    let refuses = |words: &str, options: Options, edit: fn(&mut ModelSpec, crate::UnitId, crate::ParamId)| {
        let (mut spec, ids) = chain(1, [3, 4]);
        edit(&mut spec, ids[0].0, ids[0].1);
        assert_all_say(vec![Plan::new(&spec, &options, 6, 2).map(drop)], &[words]);
    };
    const ONE: Init = Init(crate::spec::Fill::Constant(1.0));
    refuses("divides 6", Options::new().replicas(4), |_, _, _| ());
    refuses("0 equal replicas", Options::new().replicas(0), |_, _, _| ());
    refuses("0 equal expert groups", Options::new().expert_groups(0), |_, _, _| ());
    refuses("clipping norm is NaN", Options::new().clip_grad(f64::NAN), |_, _, _| ());
    refuses("shared by 2 expert groups", Options::new().expert_groups(2), |spec, _, weight| spec.experts(weight));
    refuses("named weight0", Options::new(), |spec, unit, _| _ = spec.param(unit, "weight0", [1], ONE));
    refuses("2^48", Options::new(), |spec, unit, _| _ = spec.param(unit, "vast", [usize::MAX, 0, usize::MAX], ONE));
    refuses("2^48", Options::new(), |spec, _, _| _ = spec.activation("vast", Element::Compute, usize::MAX, 2));
    refuses("another model", Options::new(), |spec, _, _| spec.freeze(chain(2, [1, 1]).1[1].1));
    refuses("adjacent twice", Options::new(), |spec, _, weight| _ = spec.adjacent(&[weight, weight]));
    refuses("row length", Options::new(), |spec, unit, weight| {
        let other = spec.param(unit, "other", [3, 5], ONE);
        spec.adjacent(&[weight, other]);
    });
}

#[test]
fn a_model_too_large_for_memory_says_what_it_needs() {
    let outcomes = try_ranks((cpu, 2), &chain(1, [1 << 23, 1 << 23]).0, &Options::new(), |_, _| Ok(()));
    assert_all_say(outcomes, &["each of 2 ranks needs", "main_grad 131072.00 GiB", "use more ranks"]);
}
