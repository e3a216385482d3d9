//! The same checks on a GPU, against plain candle on the CPU.

use candle_core::{Device, Var};
use flatshard_adapters::candle::Sharded;
use flatshard_collectives::World;
use flatshard_fsdp::{Options, Sgd};

use crate::support::{Outcome, flat, values};
use crate::transformer::Method;
use crate::{graphs, mistakes, training};

/// On the calling thread's default stream.
fn gpu() -> Device {
    Device::new_cuda(0).unwrap()
}

fn gpu_with_stream() -> Device {
    Device::new_cuda_with_stream(0).unwrap()
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn adamw_losses_match_plain_candle() {
    training::matches_plain_candle(gpu, Method::AdamW);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn sgd_weights_match_plain_candle() {
    training::matches_plain_candle(gpu_with_stream, Method::Sgd);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn every_strategy_and_switch_matches_plain_candle() {
    training::every_setting_matches_plain_candle(gpu);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn bf16_and_fp16_follow_fp32() {
    training::sixteen_bits_follow_fp32(gpu);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_tangled_graph_gets_plain_candles_gradients() {
    graphs::tangle_matches_plain_candle(gpu, &[]);
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_weight_has_no_values_outside_its_unit() {
    mistakes::a_vacant_weight_cannot_be_computed_with(&gpu());
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_weight_is_the_engines_own_memory() -> Outcome {
    let device = gpu();
    let builder = Sharded::builder(Options::new(), &device)?;
    let weight = builder.var_builder().get((5, 7), "w")?;
    let written = values(&[5, 7], 0).to_device(&device)?;
    let mut sharded = builder.unit("all", [""]).optimizer(Sgd::new(0.0)).build(&World::alone())?;
    let mut step = sharded.evaluate(1)?;
    step.micro_batch()?.forward_many("all", || Var::from_tensor(&weight)?.set(&written).map(|()| []))?;
    step.finish()?;
    // A lone rank in fp32 computes with its main weights, so only a write that no copy took can show here.
    assert_eq!(flat(&sharded.read_param("w")?), flat(&written));
    Ok(())
}
