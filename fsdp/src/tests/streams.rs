//! The caller's code runs on two streams, the model's and the optimizer's, and cannot make them race.

use std::fmt;
use std::sync::{Arc, OnceLock};

use flatshard_collectives::World;
use flatshard_kernels::{DType, Device, Result, Tensor, View, Write, bf16, ops};

use super::failures::assert_all_say;
use super::{Open, chain, cpu, on_cpu_and_cuda, step_with, try_ranks};
use crate::{Element, Fsdp, ModelSpec, Optimizer, Options, Precision, Shard};

on_cpu_and_cuda!(an_optimizer_may_have_tensors_of_its_own_but_none_of_the_models);

const REFUSAL: &[&str] = &["belongs to another stream"];

/// An optimizer with one state, whose update is a closure.
struct Rule<F>(F);

impl<F> fmt::Debug for Rule<F> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Rule")
    }
}

impl<F: FnMut(&Shard<'_>) -> Result<()> + Send> Optimizer for Rule<F> {
    fn state_names(&self) -> Vec<String> {
        vec!["state".into()]
    }

    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        self.0(shard)
    }
}

fn engine(spec: &ModelSpec, device: &Device, rule: impl FnMut(&Shard) -> Result<()> + Send + 'static) -> Fsdp {
    let builder = Fsdp::builder(spec.clone()).options(Options::new().precision(Precision::Bf16));
    builder.optimizer(Rule(rule)).build(&World::alone(), device).unwrap()
}

fn an_optimizer_may_have_tensors_of_its_own_but_none_of_the_models(open: Open) {
    let (spec, ids) = chain(1, [1, 2]);
    let device = open().unwrap();
    let tensor = || device.tensor(&[5.0f32, 6.0], 1, 2).unwrap();
    let copying = |from: &Tensor| {
        let from = from.clone();
        engine(&spec, &device, move |shard| shard.stream().copy(from.view(), shard.weights()))
    };

    let own = tensor();
    let mut fsdp = copying(&own);
    step_with(&mut fsdp, ids[0], &[1.0]).unwrap();
    assert_eq!(fsdp.read_param(ids[0].1).unwrap(), [5.0, 6.0]);
    assert_all_say(vec![ops::fill(device.stream(), own.view(), 0.0)], REFUSAL);

    let models = tensor();
    ops::fill(device.stream(), models.view(), 0.0).unwrap();
    assert_all_say(vec![step_with(&mut copying(&models), ids[0], &[1.0])], REFUSAL);
}

#[test]
fn the_compute_stream_refuses_every_view_of_a_shard() {
    let (spec, ids) = chain(1, [1, 2]);
    let device = cpu().unwrap();
    let compute = device.stream().clone();
    let sink = device.zeros(DType::F32, 1, 2).unwrap();
    let mut fsdp = engine(&spec, &device, move |shard| {
        let views = [shard.weights(), shard.grad(), shard.state(0)?, shard.take_compute_weights().unwrap()];
        let read = |view| ops::convert(&compute, view, sink.view(), Write::Set);
        assert_all_say(views.map(read).into(), REFUSAL);
        ops::fill(shard.stream(), shard.weights(), 3.0)
    });
    step_with(&mut fsdp, ids[0], &[1.0]).unwrap();
    assert_eq!(fsdp.read_param(ids[0].1).unwrap(), [3.0; 2]);
}

#[test]
fn a_kept_optimizer_stream_refuses_every_view_of_the_model() {
    let (mut spec, ids) = chain(1, [1, 2]);
    let kept = Arc::new(OnceLock::new());
    let activation = spec.activation("x", Element::Compute, 1, 2);
    let keeper = kept.clone();
    let mut fsdp = engine(&spec, &cpu().unwrap(), move |shard| {
        keeper.get_or_init(|| shard.stream().clone());
        Ok(())
    });
    step_with(&mut fsdp, ids[0], &[1.0]).unwrap();

    let update = kept.get().unwrap();
    let (unit, param) = ids[0];
    let mut outcomes = vec![ops::fill(update, fsdp.activation(activation).unwrap().view(), 0.0)];
    let read = |view: View| update.read::<bf16>(view).map(drop);
    fsdp.stream_weights(|weight| {
        outcomes.push(read(weight.view()));
        Ok(())
    })
    .unwrap();
    let mut step = fsdp.step(1).unwrap();
    let in_visit = step.micro_batch().unwrap().backward(unit, |unit| {
        Ok([read(unit.weight(param)?), unit.main_grad(param)?.write_sparse(|grad| ops::fill(update, grad, 0.0))])
    });
    outcomes.extend(in_visit.unwrap());
    assert_eq!(outcomes.len(), 4);
    assert_all_say(outcomes, REFUSAL);
}

#[test]
fn nothing_runs_beside_a_forgotten_step() {
    let (spec, ids) = chain(1, [1, 2]);
    for call in 0..3 {
        let outcomes = try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
            std::mem::forget(fsdp.step(1)?);
            match call {
                0 => fsdp.step(1).map(drop),
                1 => fsdp.write_param(ids[0].1, &[0.0; 2]),
                _ => fsdp.read_main_grad(ids[0].1).map(drop),
            }
        });
        assert_all_say(outcomes, &["forgotten instead of finished"]);
    }
}
