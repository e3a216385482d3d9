//! Models that are no simple chain, and what the builder makes of a model's requests.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, Result, Tensor};
use candle_nn::{Init, VarBuilder, VarMap};
use flatshard_adapters::candle::{MicroBatch, Sharded, nn};
use flatshard_collectives::World;
use flatshard_fsdp::{ModelSpec, Options, Precision, Sgd};

use crate::support::{Outcome, assert_close, distance, flat, on_all, values};

const NAMES: [&str; 5] = ["table", "gain", "conv", "shared.weight", "last"];

/// A skip connection, code between units, a unit that runs twice, several results, and weights as views and results.
struct Tangle {
    table: Tensor,
    gain: Tensor,
    conv: Tensor,
    shared: nn::Linear,
    last: nn::Linear,
}

impl Tangle {
    fn new(vb: &VarBuilder) -> Result<Self> {
        Ok(Self {
            table: vb.get((9, 4), "table")?,
            gain: vb.get((), "gain")?,
            conv: vb.get((3, 3, 1), "conv")?,
            shared: nn::linear_no_bias(4, 4, vb.pp("shared"))?,
            last: nn::Linear::new(vb.get((4, 2), "last")?.t()?, None),
        })
    }

    fn loss(&self, mut pass: Option<&mut MicroBatch>) -> Result<Tensor> {
        let mut unit = |name: &str, work: &dyn Fn() -> Result<[Tensor; 2]>| match &mut pass {
            Some(pass) => pass.forward_many(name, work),
            None => work(),
        };
        let [rows, gain] = unit("first", &|| Ok([self.table.narrow(0, 2, 3)?, self.gain.clone()]))?;
        let between = rows.broadcast_mul(&gain)?.tanh()?;
        let [once, _unused] = unit("shared", &|| Ok([self.shared.forward(&between)?, between.exp()?]))?;
        let convolve = || once.unsqueeze(0)?.conv1d(&self.conv, 0, 1, 1, 1)?.squeeze(0);
        let [mixed, penalty] = unit("middle", &|| Ok([(convolve()? + &between)?, self.conv.sqr()?.sum_all()?]))?;
        let [twice, _] = unit("shared", &|| Ok([self.shared.forward(&self.shared.forward(&mixed)?)?, mixed.clone()]))?;
        let [out, choice] = unit("last", &|| Ok([self.last.forward(&(&twice * &rows)?)?, twice.argmax(1)?]))?;
        assert_eq!(choice.dtype(), DType::U32);
        (out.sqr()?.mean_all()? + (penalty * 0.1)?)? + between.mean_all()?
    }
}

/// The weights before a step of SGD with a rate of 1, and after it in plain candle and sharded.
fn tangled_step(device: fn() -> Device, frozen: &'static [&str]) -> Outcome<[HashMap<&'static str, Vec<f64>>; 3]> {
    let map = VarMap::new();
    let vb = VarBuilder::from_varmap(&map, DType::F32, &Device::Cpu);
    let model = Tangle::new(&vb)?;
    let variables = map.data().lock().unwrap().clone();
    for (salt, name) in NAMES.into_iter().enumerate() {
        variables[name].set(&values(variables[name].dims(), salt))?;
    }
    let grads = model.loss(None)?.backward()?;
    let before = NAMES.map(|name| (name, flat(&variables[name])));
    let after = |name: &str| flat(&variables[name].sub(grads.get(&variables[name]).unwrap()).unwrap());
    let plain = NAMES.map(|name| (name, after(name)));

    let mut sharded = on_all(2, |world| {
        let mut builder = Sharded::builder(Options::new().clip_grad(0.0), &device())?.optimizer(Sgd::new(1.0));
        let model = Tangle::new(&builder.var_builder())?;
        for name in frozen {
            builder = builder.configure(*name, ModelSpec::freeze);
        }
        let builder = builder.unit("first", ["table", "gain"]).unit("shared", ["shared"]).unit("middle", ["conv"]);
        let mut sharded = builder.unit("shared", ["shared"]).unit("last", ["last"]).build(world)?;
        sharded.load_weights(&vb)?;
        let mut step = sharded.step(1)?;
        let mut pass = step.micro_batch()?;
        let loss = model.loss(Some(&mut pass))?;
        pass.finish(&loss, 7)?;
        step.finish()?;
        Ok(NAMES.map(|name| (name, flat(&sharded.read_param(name).unwrap()))))
    });
    Ok([before, plain, sharded.remove(0)].map(HashMap::from))
}

pub fn tangle_matches_plain_candle(device: fn() -> Device, frozen: &'static [&str]) {
    let [before, plain, sharded] = tangled_step(device, frozen).unwrap();
    for name in NAMES {
        assert!(distance(&before[name], &plain[name]) > 1e-3, "{name} hardly moves");
        assert_close(&sharded[name], if frozen.contains(&name) { &before[name] } else { &plain[name] }, 1e-5, name);
    }
}

#[test]
fn a_tangled_graph_gets_plain_candles_gradients() {
    tangle_matches_plain_candle(|| Device::Cpu, &[]);
}

#[test]
fn frozen_parameters_stay_and_pass_gradients_on() {
    tangle_matches_plain_candle(|| Device::Cpu, &["table", "gain", "shared.weight"]);
}

#[test]
fn a_linear_layers_weight_gradient_is_summed_in_fp32() -> Outcome {
    // 256 + 1 is no bf16 number, so a gradient that candle had formed would be 256.
    let builder = Sharded::builder(Options::new().precision(Precision::Bf16), &Device::Cpu)?;
    let layer = nn::linear_no_bias(1, 1, builder.var_builder())?;
    let mut sharded = builder.unit("all", [""]).optimizer(Sgd::new(0.0)).build(&World::alone())?;
    let x = Tensor::new(&[[256f32], [1.0]], &Device::Cpu)?.to_dtype(DType::BF16)?;
    let mut step = sharded.step(1)?;
    let mut pass = step.micro_batch()?;
    let y = pass.forward("all", || layer.forward(&x))?;
    pass.finish(&y.sum_all()?, 1)?;
    step.finish()?;
    let weight = sharded.engine().spec().params().next().unwrap().id();
    assert_eq!(sharded.engine().read_main_grad(weight)?, [257.0]);
    Ok(())
}

#[test]
fn a_parameter_asked_for_in_f32_stays_so_under_bf16() -> Outcome {
    let builder = Sharded::builder(Options::new().precision(Precision::Bf16), &Device::Cpu)?;
    let wide = builder.var_builder().to_dtype(DType::F32).get_with_hints(1, "wide", Init::Const(257.0))?;
    let narrow = builder.var_builder().get_with_hints(1, "narrow", Init::Const(257.0))?;
    let mut sharded = builder.unit("all", [""]).build(&World::alone())?;
    let mut step = sharded.evaluate(1)?;
    let seen = step.micro_batch()?.forward_many("all", || Ok([wide, narrow]))?;
    step.finish()?;
    assert_eq!(seen.map(|value| flat(&value)[0]), [257.0, 256.0]);
    Ok(())
}

#[test]
fn first_values_follow_the_hints_and_the_seed_on_any_ranks() {
    let hints = [
        ("kaiming", candle_nn::init::DEFAULT_KAIMING_NORMAL, 0.0, 0.2),
        ("kaiming_uniform", candle_nn::init::DEFAULT_KAIMING_UNIFORM, 0.0, 0.2),
        ("normal", Init::Randn { mean: 3.0, stdev: 0.5 }, 3.0, 0.5),
        ("uniform", Init::Uniform { lo: 1.0, up: 2.0 }, 1.5, 12f64.sqrt().recip()),
    ];
    let start = |ranks, seed| {
        on_all(ranks, |world| {
            let builder = Sharded::builder(Options::new().seed(seed), &Device::Cpu)?;
            for (name, hint, ..) in hints {
                builder.var_builder().get_with_hints((200, 50), name, hint)?;
            }
            let sharded = builder.unit("all", [""]).build(world)?;
            Ok(hints.map(|(name, ..)| flat(&sharded.read_param(name).unwrap())))
        })
    };
    let alone = start(1, 1).remove(0);
    assert!(start(3, 1).iter().all(|values| *values == alone) && start(1, 2)[0] != alone);
    for (values, (name, _, mean, deviation)) in alone.iter().zip(hints) {
        let moment = |power| values.iter().map(|value| ((value - mean) / deviation).powi(power)).sum::<f64>() / 1e4;
        assert_close(&[moment(1), moment(2)], &[0.0, 1.0], 0.05, name);
        assert_close(&[moment(4)], &[if name.contains("uniform") { 1.8 } else { 3.0 }], 0.4, name);
    }
}

#[test]
fn a_model_larger_than_memory_can_be_declared() -> Outcome {
    let builder = Sharded::builder(Options::new(), &Device::Cpu)?;
    let layer = nn::linear(1 << 20, 1 << 20, builder.var_builder())?;
    assert_eq!(layer.weight().elem_count(), 1 << 40);
    Ok(())
}
