//! Ways of using the library that could give a wrong result without an error.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Error, ErrorKind, Result, bf16};

use super::{Constant, Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with, strategies, try_ranks};
use crate::{AdamW, Element, Fsdp, Init, Keep, MemoryKind, Optimizer, Options, Plan, Precision, Sgd, Shard, Visit};

/// Runs a stock optimizer behind a state of its own, and then `after`.
struct Wrapper<O, F>(O, F);

impl<O, F> std::fmt::Debug for Wrapper<O, F> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Wrapper")
    }
}

impl<O: Optimizer, F: FnMut(&Shard<'_>) -> Result<()> + Send> Optimizer for Wrapper<O, F> {
    fn state_names(&self) -> Vec<String> {
        [vec!["own".into()], self.0.state_names()].concat()
    }

    fn learning_rate(&self) -> f64 {
        self.0.learning_rate()
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        self.0.update(shard)?;
        self.1(shard)
    }
}

fn error_of<T: std::fmt::Debug>(results: Vec<Result<T>>) -> String {
    results.into_iter().map(|result| result.unwrap_err().to_string()).next().unwrap()
}

fn a_rank_that_owes_collectives_is_told_of_catch_up_when_it_meets_the_others_elsewhere(open: Open) {
    let (spec, ids) = chain(4, [8, 8]);
    let results = try_ranks((open, 2), &spec, &Options::new(), |fsdp, rank| {
        let world = fsdp.world().clone();
        let mut step = fsdp.evaluate(1 - rank)?;
        if rank == 0 {
            let mut batch = step.micro_batch()?;
            for &(unit, param) in &ids {
                batch.forward(unit, |unit| unit.stream().read::<f32>(unit.weight(param)?))?;
            }
        }
        world.sum([1.0])
    });
    let error = error_of(results);
    assert!(error.contains("rank 1 came to the exchange of a sum") && error.contains("`Step::catch_up`"), "{error}");
}

fn the_forward_pass_sees_what_a_wrapper_does_to_the_weights_after_adamw(open: Open) {
    let (spec, ids) = chain(1, [2, 2]);
    let clamp = |shard: &Shard<'_>| shard.stream().write(shard.weights(), &[0.25f32; 4]);
    let builder = Fsdp::builder(spec).options(Options::new().precision(Precision::Bf16));
    let mut fsdp = builder.optimizer(Wrapper(AdamW::new(0.1), clamp)).build(&World::alone(), &open().unwrap()).unwrap();
    step_with(&mut fsdp, ids[0], &[1.0]).unwrap();
    let mut step = fsdp.evaluate(1).unwrap();
    let seen = step.micro_batch().unwrap().forward(ids[0].0, |unit| unit.stream().read::<bf16>(unit.weight(ids[0].1)?));
    assert_eq!(seen.unwrap(), [bf16::from_f32(0.25); 4]);
}

fn weights_that_a_source_passes_over_keep_their_values(open: Open) {
    let (mut spec, ids) = chain(1, [3, 100]);
    let head = spec.param(ids[0].0, "head", [300], Init::constant(7.0));
    let frozen = spec.param(ids[0].0, "frozen", [300], Init::constant(3.0));
    spec.freeze(frozen);
    let found = on_ranks((open, 2), &spec, &Options::new().precision(Precision::Bf16), |fsdp, _| {
        fsdp.load_weights(|name, range, values| {
            let known = values.iter_mut().zip(range).filter(|&(_, index)| name == "weight0" && index < 200);
            for (value, _) in known {
                *value = 5.0;
            }
            Ok(())
        })?;
        Ok([fsdp.read_param(ids[0].1)?, fsdp.read_param(head)?, fsdp.read_param(frozen)?].concat())
    });
    assert_eq!(found, [vec![5.0; 200], vec![1.0; 100], vec![7.0; 300], vec![3.0; 300]].concat());
}

fn a_parameter_longer_than_the_readout_is_read_with_every_bit(open: Open) {
    let (spec, ids) = chain(1, [1, 300_001]);
    let bits: Vec<u32> =
        (0..300_001u32).map(|index| index.wrapping_mul(0x9e37_79b9) & 0xbfff_ffff).chain([1 << 31]).skip(1).collect();
    let found = on_ranks((open, 3), &spec, &Options::new(), |fsdp, _| {
        fsdp.write_param(ids[0].1, &Vec::from_iter(bits.iter().copied().map(f32::from_bits)))?;
        Ok(fsdp.read_param(ids[0].1)?.into_iter().map(f32::to_bits).eq(bits.iter().copied()))
    });
    assert!(found);
}

/// 2,100 rounds of 4 visits are three segments.
fn a_step_of_several_segments_counts_every_micro_batch_once(open: Open) {
    let (spec, ids) = chain(2, [2, 70]);
    let kept = [Keep::Never, Keep::Step]
        .map(|keep| Options::new().keep_gathered(keep).clip_grad(0.0).deterministic(keep == Keep::Step));
    for options in strategies().take(3).chain(kept) {
        let gradient = on_ranks((open, 2), &spec, &options, |fsdp, rank| {
            let constant = Constant::new(fsdp, [2, 70])?;
            let count = [2100, 1030][rank];
            let mut step = fsdp.step(count)?;
            for index in 0..count {
                let mut batch = step.micro_batch()?;
                for &(unit, param) in ids.iter().filter(|_| index % 1024 < 2) {
                    assert_eq!(batch.forward(unit, |unit| unit.stream().read::<f32>(unit.weight(param)?))?, [1.0; 140]);
                }
                ids.iter()
                    .rev()
                    .try_for_each(|&(unit, param)| batch.backward(unit, |unit| constant.add(unit, param, 1.0)))?;
            }
            step.finish(1)?;
            Ok([fsdp.read_main_grad(ids[0].1)?, fsdp.read_main_grad(ids[1].1)?].concat())
        });
        assert_eq!(gradient, [3130.0; 280], "{options:?}");
    }
}

on_cpu_and_cuda!(
    a_rank_that_owes_collectives_is_told_of_catch_up_when_it_meets_the_others_elsewhere,
    the_forward_pass_sees_what_a_wrapper_does_to_the_weights_after_adamw,
    weights_that_a_source_passes_over_keep_their_values,
    a_parameter_longer_than_the_readout_is_read_with_every_bit,
    a_step_of_several_segments_counts_every_micro_batch_once,
);

#[test]
fn a_stock_optimizer_leaves_its_wrappers_state_alone() {
    let stock: [Box<dyn Optimizer>; 3] =
        [Box::new(Sgd::new(1.0)), Box::new(Sgd::new(1.0).momentum(0.5)), Box::new(AdamW::new(1.0))];
    for optimizer in stock {
        let (spec, ids) = chain(1, [2, 2]);
        let builder = Fsdp::builder(spec).optimizer(Wrapper(optimizer, |_: &Shard<'_>| Ok(())));
        let mut fsdp = builder.build(&World::alone(), &cpu().unwrap()).unwrap();
        step_with(&mut fsdp, ids[0], &[1.0]).unwrap();
        assert_eq!(fsdp.read_state(ids[0].1, "own").unwrap(), [0.0; 4]);
    }
}

#[test]
fn an_update_or_a_source_of_weights_that_communicates_is_refused_even_on_one_rank() {
    let (spec, ids) = chain(1, [2, 2]);
    let in_update = World::run_threads(1, |world| {
        let others = world.clone();
        let summing = Wrapper(Sgd::new(1.0), move |_: &Shard<'_>| others.sum([1.0]).map(drop));
        step_with(&mut Fsdp::builder(spec.clone()).optimizer(summing).build(world, &cpu()?)?, ids[0], &[1.0])
    });
    assert!(error_of(in_update).contains("`Optimizer::update` may not communicate"));
    let in_source = try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
        let world = fsdp.world().clone();
        fsdp.load_weights(|_, _, _| world.barrier("reading"))
    });
    assert!(error_of(in_source).contains("`load_weights` may not communicate"));
}

#[test]
fn replicas_that_load_different_weights_are_refused() {
    let results = try_ranks((cpu, 4), &chain(1, [8, 70]).0, &Options::new().replicas(2), |fsdp, rank| {
        fsdp.load_weights(|_, _, values| {
            values.fill(if rank == 3 { 2.0 } else { 1.0 });
            Ok(())
        })
    });
    assert!(error_of(results).contains("ranks 1 and 3 loaded different weights"));
}

#[test]
fn a_forgotten_backward_visit_is_an_error_unless_the_loop_means_it_or_the_unit_is_frozen() {
    let run = |is_meant: bool, is_frozen: bool| {
        let (mut spec, ids) = chain(2, [2, 2]);
        if is_frozen {
            spec.freeze(ids[0].1);
        }
        try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
            let mut step = fsdp.step(1)?;
            let mut batch = step.micro_batch()?;
            ids.iter().try_for_each(|&(unit, _)| batch.forward(unit, |_| Ok(())))?;
            batch.backward(ids[1].0, |_| Ok(()))?;
            if is_meant {
                batch.skip_backward();
            }
            step.finish(1).map(drop)
        })
        .remove(0)
    };
    let error = run(false, false).unwrap_err();
    assert!(error.kind() == ErrorKind::OffRoute && error.to_string().contains("left out the backward visit of unit0"));
    assert_eq!([run(true, false), run(false, true)], [Ok(()), Ok(())]);
}

#[test]
fn a_unit_that_comes_twice_owes_two_backward_visits_unless_the_route_has_one() {
    let run = |on_route: usize, forward: usize, backward: usize| {
        let (mut spec, ids) = chain(1, [2, 2]);
        let (unit, _) = ids[0];
        spec.route([vec![Visit::Forward(unit); 2], vec![Visit::Backward(unit); on_route]].concat());
        let mut results = try_ranks((cpu, 1), &spec, &Options::new(), |fsdp, _| {
            let mut step = fsdp.step(1)?;
            let mut batch = step.micro_batch()?;
            (0..forward).try_for_each(|_| batch.forward(unit, |_| Ok(())))?;
            (0..backward).try_for_each(|_| batch.backward(unit, |_| Ok(())))?;
            step.finish(1).map(drop)
        });
        results.remove(0).map_err(|error| error.kind())
    };
    assert_eq!([run(2, 2, 1), run(1, 1, 0)], [Err(ErrorKind::OffRoute); 2]);
    assert_eq!([run(2, 2, 2), run(2, 1, 1), run(1, 2, 1)], [Ok(()); 3]);
}

#[test]
fn a_wrapped_optimizer_keeps_its_checks() {
    let (spec, ids) = chain(1, [2, 2]);
    let (unit, weight) = ids[0];
    let optimizer = Wrapper(AdamW::new(0.1).betas(1.0, 0.9), |_: &Shard<'_>| Ok(()));
    let mut fsdp = Fsdp::builder(spec).optimizer(optimizer).build(&World::alone(), &cpu().unwrap()).unwrap();
    let gradient = fsdp.device().tensor(&[1.0f32; 4], 2, 2).unwrap();
    let mut step = fsdp.step(1).unwrap();
    step.micro_batch().unwrap().backward(unit, |unit| unit.main_grad(weight)?.accumulate(gradient.view())).unwrap();
    assert!(step.finish(1).unwrap_err().to_string().contains("Adam's betas are 1 and 0.9"));
}

#[test]
fn weights_that_are_not_finite_are_not_loaded() {
    let results = try_ranks((cpu, 1), &chain(1, [2, 2]).0, &Options::new(), |fsdp, _| {
        fsdp.load_weights(|_, _, values| {
            values[3] = f32::NAN;
            Ok(())
        })
    });
    assert!(error_of(results).contains("is NaN at element 3"));
}

#[test]
fn the_error_that_leaves_a_step_is_the_cause_that_all_ranks_hear() {
    let results = try_ranks((cpu, 2), &chain(2, [8, 8]).0, &Options::new(), |fsdp, rank| {
        let step = fsdp.step(0)?;
        if rank == 1 { Err(Error::caller("the data set is gone")) } else { step.finish(0) }
    });
    assert!(error_of(results).ends_with("the data set is gone"));
}

#[test]
fn a_forward_only_unit_is_gathered_once() {
    let (mut spec, ids) = chain(6, [64, 64]);
    for &(_, param) in &ids[..3] {
        spec.freeze(param);
    }
    let sent = |spec: &_| Plan::new(spec, &Options::new().prefetch(0), 2, 0).unwrap().bytes_sent(1);
    let with_backward = sent(&spec);
    for &(unit, _) in &ids[..3] {
        spec.forward_only(unit);
    }
    assert_eq!(with_backward - sent(&spec), 3 * 64 * 64 * 4 / 2);
}

#[test]
fn an_activation_that_outlives_its_engine_keeps_only_the_activations() {
    let (mut spec, _) = chain(2, [64, 64]);
    let id = spec.activation("hidden", Element::Fixed(DType::F32), 4, 64);
    let device = cpu().unwrap();
    let fsdp = Fsdp::builder(spec).optimizer(AdamW::new(1.0)).build(&World::alone(), &device).unwrap();
    let activation = fsdp.activation(id).unwrap();
    let bytes = fsdp.plan().memory_bytes(MemoryKind::Activations);
    drop(fsdp);
    device.stream().write(activation.view(), &[1.0f32; 256]).unwrap();
    assert_eq!([device.memory().bytes, bytes], [1024; 2]);
}
