//! Mistakes of the caller that must not change the training in silence.

use std::panic::{AssertUnwindSafe, catch_unwind};

use flatshard_collectives::World;
use flatshard_kernels::{DType, ErrorKind, Result};

use super::failures::assert_all_say;
use super::{Constant, Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with, try_ranks};
use crate::{Fsdp, ModelSpec, Optimizer, Options, Shard, Strategy};

#[test]
fn a_gradient_write_that_is_refused_can_be_tried_again() {
    let (spec, ids) = chain(1, [4, 4]);
    let (unit, weight) = ids[0];
    let gradient = on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, _| {
        let inputs = Constant::new(fsdp, [4, 4])?;
        let narrow = fsdp.device().zeros(DType::BF16, 1, 4)?;
        let mut step = fsdp.step(1)?;
        step.micro_batch()?.backward(unit, |unit| {
            assert!(unit.main_grad(weight)?.accumulate_matmul(narrow.view(), inputs.x.view()).is_err());
            inputs.add(unit, weight, 3.0)
        })?;
        step.finish(1)?;
        fsdp.read_main_grad(weight)
    });
    assert_eq!(gradient, [6.0; 16]);
}

#[test]
fn learning_rates_may_differ_between_ranks_only_by_rounding() {
    let (spec, ids) = chain(1, [1, 1]);
    let options = Options::new().strategy(Strategy::NoShard);
    let step_at = |rates: [f64; 2]| {
        try_ranks((cpu, 2), &spec, &options, |fsdp, rank| {
            fsdp.set_learning_rate(rates[rank]);
            step_with(fsdp, ids[0], &[1.0]).map(|_| fsdp.learning_rate())
        })
    };
    assert_all_say(step_at([0.5, 0.25]), &["0.5 on rank 0", "0.25 on rank 1"]);
    assert_all_say(step_at([0.5, f64::NAN]), &["learning rate is NaN"]);
    assert_eq!(step_at([0.5, 0.5f64.next_up()]), [Ok(0.5), Ok(0.5)]);
}

#[test]
fn a_parameters_own_rate_may_differ_between_ranks_only_by_rounding() {
    let (spec, ids) = chain(1, [1, 1]);
    let (unit, weight) = ids[0];
    let options = Options::new().strategy(Strategy::NoShard).clip_grad(0.0);
    let step_at = |rates: [Option<f64>; 2]| {
        try_ranks((cpu, 2), &spec, &options, |fsdp, rank| {
            if let Some(rate) = rates[rank] {
                fsdp.set_learning_rate_of(weight, rate)?;
            }
            step_with(fsdp, (unit, weight), &[1.0])?;
            let mut own_copy = Vec::new();
            fsdp.stream_weights(|streamed| {
                own_copy = streamed.stream().read::<f32>(streamed.view())?;
                Ok(())
            })?;
            Ok(own_copy)
        })
    };
    assert_all_say(step_at([Some(0.5), Some(0.25)]), &["of weight0 is 0.5 on rank 0", "0.25 on rank 1"]);
    assert_all_say(step_at([None, Some(0.25)]), &["of weight0 is 1 on rank 0", "0.25 on rank 1"]);
    // The weight starts at 1, and its gradient is 2.
    assert_eq!(step_at([Some(0.25), Some(0.250_000_2)]), [Ok(vec![0.5]), Ok(vec![0.5])]);
}

#[test]
fn different_values_for_one_parameter_are_refused_and_change_nothing() {
    let (spec, ids) = chain(1, [1, 2]);
    let outcome = on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, rank| {
        let error = fsdp.write_param(ids[0].1, &[0.0, rank as f32]).unwrap_err();
        Ok((error.kind(), fsdp.read_param(ids[0].1)?))
    });
    assert_eq!(outcome, (ErrorKind::Mismatch, vec![1.0; 2]));
}

#[test]
fn saving_or_moving_weights_on_one_rank_alone_is_an_error_at_once() {
    let (spec, ids) = chain(1, [1, 2]);
    let folder = tempfile::tempdir().unwrap();
    let calls =
        ["writing weight0", "loading weights", "streaming weights", "of a save", "preparing a save", "of a load"];
    for doing in calls {
        let outcomes = try_ranks((cpu, 2), &spec, &Options::new(), |fsdp, rank| {
            match (rank, doing) {
                (0, "writing weight0") => fsdp.write_param(ids[0].1, &[0.0; 2])?,
                (0, "loading weights") => fsdp.load_weights(|_, _, _| Ok(()))?,
                (0, "of a save") => fsdp.save(folder.path(), &())?,
                (0, "preparing a save") => fsdp.prepare_save(folder.path())?,
                (0, "of a load") => fsdp.load(folder.path())?,
                (0, _) => fsdp.stream_weights(|_| Ok(()))?,
                _ => {}
            }
            step_with(fsdp, ids[0], &[1.0])
        });
        assert_all_say(outcomes, &[doing, "the start of a step"]);
    }
}

#[test]
fn thread_ranks_that_share_a_device_get_an_error_not_a_hang() {
    let device = cpu().unwrap();
    let outcomes = World::run_threads(2, |world| Fsdp::builder(chain(1, [2, 2]).0).build(world, &device));
    assert_all_say(outcomes, &["ranks 0 and 1 share one `Device`"]);
}

fn a_second_device_on_the_same_processor_cannot_touch_the_engines_buffers(open: Open) {
    let (spec, ids) = chain(1, [2, 2]);
    let outcomes = try_ranks((open, 1), &spec, &Options::new(), |fsdp, _| {
        let second = open()?;
        fsdp.step(1)?.micro_batch()?.forward(ids[0].0, |unit| second.stream().read::<f32>(unit.weight(ids[0].1)?))
    });
    assert_all_say(outcomes, &["another device than the stream"]);
}

on_cpu_and_cuda!(a_second_device_on_the_same_processor_cannot_touch_the_engines_buffers);

/// An optimizer with these states, whose update panics.
#[derive(Debug)]
struct Broken([&'static str; 2]);

impl Optimizer for Broken {
    fn state_names(&self) -> Vec<String> {
        self.0.map(String::from).to_vec()
    }

    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn update(&mut self, _: &Shard<'_>) -> Result<()> {
        panic!("broken update")
    }
}

fn engine_with(spec: &ModelSpec, optimizer: Box<dyn Optimizer>) -> Result<Fsdp> {
    Fsdp::builder(spec.clone()).optimizer(optimizer).build(&World::alone(), &cpu()?)
}

#[test]
fn a_caught_panic_of_the_optimizer_leaves_the_engine_stopped() {
    let (spec, ids) = chain(1, [2, 2]);
    let mut fsdp = engine_with(&spec, Box::new(Broken(["a", "b"]))).unwrap();
    assert!(catch_unwind(AssertUnwindSafe(|| step_with(&mut fsdp, ids[0], &[1.0]))).is_err());
    assert_all_say(vec![fsdp.read_param(ids[0].1)], &["broken update"]);
}

#[test]
fn state_names_that_could_collide_in_a_checkpoint_are_refused_at_the_start() {
    let spec = chain(1, [2, 2]).0;
    assert_all_say(vec![engine_with(&spec, Box::new(Broken(["a", "a"])))], &["two states named \"a\""]);
    assert_all_say(vec![engine_with(&spec, Box::new(Broken(["a", "a/b"])))], &["slash"]);
}
