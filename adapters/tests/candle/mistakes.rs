//! What users get wrong is an error that names the cause.

use std::collections::HashMap;
use std::fmt::Display;

use candle_core::{DType, Device, Module, Result, Tensor, Var};
use candle_nn::VarBuilder;
use flatshard_adapters::candle::{Builder, MicroBatch, Sharded, nn};
use flatshard_collectives::World;
use flatshard_fsdp::{ModelSpec, Options, Precision, Sgd};

use crate::support::{Outcome, on_all, on_ranks, values};

#[track_caller]
fn assert_says<T>(result: std::result::Result<T, impl Display>, words: &str) {
    let message = result.err().expect("it did not fail").to_string();
    assert!(message.contains(words), "{message}");
}

fn two_layers() -> (Builder, [nn::Linear; 2]) {
    let builder = Sharded::builder(Options::new(), &Device::Cpu).unwrap().optimizer(Sgd::new(0.1));
    let layers = ["layers.1", "layers.10"].map(|name| nn::linear(3, 3, builder.var_builder().pp(name)).unwrap());
    (builder, layers)
}

fn in_units(builder: Builder) -> Builder {
    builder.unit("a", ["layers.1"]).unit("b", ["layers.10"])
}

fn one_step(sharded: &mut Sharded, loss: impl FnOnce(&mut MicroBatch) -> Result<Tensor>) -> Outcome<Vec<String>> {
    let mut step = sharded.step(1)?;
    let mut pass = step.micro_batch()?;
    let loss = loss(&mut pass)?;
    pass.finish(&loss, 2)?;
    Ok(step.finish()?.untouched().to_vec())
}

/// Rank 1 makes the mistake, and both ranks must learn it.
#[track_caller]
fn assert_ends_all_ranks(
    words: &str,
    mistake: impl Fn(&mut MicroBatch, &[nn::Linear; 2], &Tensor) -> Result<Tensor> + Sync,
) {
    let results = on_ranks(2, |world| {
        let (builder, layers) = two_layers();
        let x = values(&[2, 3], 0);
        one_step(&mut in_units(builder).build(world)?, |pass| match world.rank() {
            0 => pass.forward("a", || layers[0].forward(&x))?.mean_all(),
            _ => mistake(pass, &layers, &x),
        })
    });
    for result in results {
        assert_says(result, words);
    }
}

#[test]
fn parameters_behind_an_operation_without_a_gradient_are_named() {
    on_all(2, |world| {
        let (builder, [a, b]) = two_layers();
        let x = values(&[2, 3], 0);
        let mut sharded = in_units(builder).build(world)?;
        let mut step = |softmax: fn(&Tensor) -> Result<Tensor>| {
            one_step(&mut sharded, |pass| {
                let h = pass.forward("a", || softmax(&a.forward(&x)?))?;
                pass.forward("b", || b.forward(&h))?.sqr()?.mean_all()
            })
        };
        assert_says(step(candle_nn::ops::softmax_last_dim), "no gradient reached layers.1.weight, layers.1.bias. ");
        assert!(step(nn::ops::softmax_last_dim)?.is_empty());
        Ok(())
    });
}

#[test]
fn parameters_that_may_be_unused_are_only_reported() -> Outcome {
    let (builder, [a, _]) = two_layers();
    let mut sharded = in_units(builder).allow_unused("layers.10").build(&World::alone())?;
    let untouched = one_step(&mut sharded, |pass| pass.forward("a", || a.forward(&values(&[2, 3], 0)))?.mean_all())?;
    assert_eq!(untouched, ["layers.10.weight", "layers.10.bias"]);
    Ok(())
}

pub fn a_vacant_weight_cannot_be_computed_with(device: &Device) {
    let builder = Sharded::builder(Options::new(), device).unwrap();
    let w = builder.var_builder().get((3, 3), "w").unwrap();
    let x = values(&[3, 3], 0).to_device(device).unwrap();
    let ids = Tensor::new(&[2u32], device).unwrap();
    let uses = [
        x.matmul(&w),
        w.matmul(&w),
        &w + &w,
        &w * 2.0,
        w.exp(),
        w.sum_all(),
        w.to_dtype(DType::F64),
        w.t().unwrap().contiguous(),
        w.index_select(&ids, 0),
        Tensor::cat(&[&w, &w], 0),
        Tensor::cat(&[&w, &w], 1),
        nn::Linear::new(w.clone(), None).forward(&x),
    ];
    assert!(uses.iter().all(Result::is_err) && w.to_vec2::<f32>().is_err());
}

#[test]
fn a_weight_has_no_values_outside_its_unit() {
    a_vacant_weight_cannot_be_computed_with(&Device::Cpu);
    assert_ends_all_ranks(
        "the forward visit of a: a parameter was used while it is not gathered",
        |pass, [a, b], x| pass.forward("a", || b.forward(&a.forward(x)?)),
    );
}

#[test]
fn a_tensor_that_slips_out_of_its_unit_is_refused() {
    assert_ends_all_ranks("computed from layers.1.", |pass, [a, _], x| {
        let mut slipped = None;
        let y = pass.forward("a", || slipped.insert(a.forward(x)?).relu())?;
        (y + slipped.unwrap())?.mean_all()
    });
}

#[test]
fn a_variable_from_elsewhere_is_refused() {
    assert_ends_all_ranks("a variable of the shape [2, 3] that nothing would train", |pass, [a, _], x| {
        pass.forward("a", || a.forward(Var::from_tensor(x)?.as_tensor()))?.mean_all()
    });
}

#[test]
fn mistakes_in_a_pass_reach_every_rank() {
    assert_ends_all_ranks("there is no unit \"c\"", |pass, _, x| pass.forward("c", || Ok(x.clone())));
    assert_ends_all_ranks("take its mean", |pass, [a, _], x| pass.forward("a", || a.forward(x)));
    assert_ends_all_ranks("cannot take the shape [3, 2]", |pass, [a, _], x| pass.forward("a", || a.forward(&x.t()?)));
    assert_ends_all_ranks("does not lead from the forward visit of b", |pass, [a, b], x| {
        let y = pass.forward("b", || b.forward(x))?;
        pass.forward("a", || a.forward(&y))
    });
}

#[test]
fn a_micro_batch_needs_its_loss_unless_it_counts_nothing() -> Outcome {
    let (builder, [a, _]) = two_layers();
    let mut sharded = in_units(builder).build(&World::alone())?;
    let mut step = sharded.step(1)?;
    let mut pass = step.micro_batch()?;
    let nothing = pass.forward("a", || a.forward(&values(&[0, 3], 0)))?;
    pass.finish(&nothing, 0)?;
    assert!(step.finish()?.skipped());

    let mut step = sharded.step(1)?;
    step.micro_batch()?.forward("a", || a.forward(&values(&[2, 3], 0)))?;
    assert_says(step.finish(), "never got its loss");
    Ok(())
}

#[test]
fn mistakes_in_the_declaration_are_named() -> Outcome {
    let build = |builder: Builder| builder.build(&World::alone());
    assert_says(build(two_layers().0.unit("a", ["layers.1"])), "layers.10.weight is in no unit");
    assert_says(build(in_units(two_layers().0).unit("c", ["layer"])), "no parameter has the prefix \"layer\"");
    assert_says(build(in_units(two_layers().0).configure("x", ModelSpec::freeze)), "prefix \"x\"");
    assert_says(build(Sharded::builder(Options::new(), &Device::Cpu)?), "the model has no parameters");

    let (builder, _) = two_layers();
    let vb = builder.var_builder();
    assert_says(vb.get(4, "layers.1.bias"), "asked for again");
    build(in_units(builder))?;
    assert_says(vb.get(4, "late"), "too late");

    let builder = Sharded::builder(Options::new().precision(Precision::Bf16), &Device::Cpu)?;
    builder.var_builder().to_dtype(DType::F64).get(4, "w")?;
    assert_says(build(builder.unit("all", [""])), "w is F64, and the precision is BF16");
    Ok(())
}

#[test]
fn tensor_and_context_parallelism_are_refused() {
    for options in [Options::new().tensor_parallel(2), Options::new().context_parallel(2)] {
        let results = on_ranks(2, |world| {
            let builder = Sharded::builder(options.clone(), &Device::Cpu)?;
            builder.var_builder().get((2, 3), "w")?;
            builder.unit("all", [""]).build(world)?;
            Ok(())
        });
        for result in results {
            assert_says(result, "no tensor or context parallelism");
        }
    }
}

#[test]
fn weights_that_do_not_fit_are_named() -> Outcome {
    let builder = Sharded::builder(Options::new(), &Device::Cpu)?;
    builder.var_builder().get((2, 3), "w")?;
    let mut sharded = builder.unit("all", [""]).build(&World::alone())?;
    let source = |name: &str| {
        VarBuilder::from_tensors(HashMap::from([(name.to_owned(), values(&[3, 2], 0))]), DType::F32, &Device::Cpu)
    };
    assert_says(sharded.read_param("v"), "no parameter \"v\"");
    assert_says(sharded.load_weights(&source("v")), "have no w");
    assert_says(sharded.load_weights(&source("w")), "loading w: shape mismatch");
    Ok(())
}

#[cfg(not(feature = "cuda"))]
#[test]
fn a_gpu_is_refused_without_the_feature() {
    let gpu = Device::Cuda(candle_core::CudaDevice);
    assert_says(Sharded::builder(Options::new(), &gpu), "needs flatshard's feature `candle-cuda`");
}
