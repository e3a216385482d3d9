//! Trains on four ranks, saves, and goes on with three under another strategy. In deterministic mode the losses have
//! the bits of one rank that never stopped.
//!
//! `cargo run --release --example resume`

use std::path::Path;

use flatshard::models::{Batch, Blueprint, Config, LanguageModel, ModelOptions};
use flatshard::{AdamW, Checkpoint, Device, Error, Fsdp, ModelSpec, Options, Result, Strategy, World};

const CONFIG: &str = r#"{"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 64,
    "num_hidden_layers": 2, "num_attention_heads": 2}"#;
/// Samples in a step. It need not divide by the ranks.
const GLOBAL_BATCH: usize = 5;
const LENGTH: usize = 8;

/// Trains up to a step, from the folder's newest checkpoint if it has one, and returns the losses.
fn train(world: &World, strategy: Strategy, folder: &Path, last_step: u64) -> Result<Vec<f64>> {
    let mut spec = ModelSpec::new();
    let blueprint = Blueprint::new(&mut spec, &Config::from_json(CONFIG)?, &ModelOptions::new(1, LENGTH))?;
    let builder = Fsdp::builder(spec).options(Options::new().strategy(strategy).deterministic(true));
    let mut fsdp = builder.optimizer(AdamW::new(0.01)).build(world, &Device::cpu_with_threads(1))?;
    let model = LanguageModel::new(blueprint, &fsdp)?;

    // The caller's own state, here the place in the data, travels with the checkpoint.
    let mut next_sample: usize = if Checkpoint::list(folder)?.is_empty() { 0 } else { fsdp.load(folder)? };
    let mut losses = Vec::new();
    while fsdp.steps() < last_step {
        let mine = (next_sample + world.rank()..next_sample + GLOBAL_BATCH).step_by(world.size());
        let mut step = fsdp.step(mine.len())?;
        for sample in mine.clone() {
            let text: Vec<_> = (0..=LENGTH).map(|place| (sample * 11 + place * 3) as u32 % 32).collect();
            model.train(&mut step.micro_batch()?, Batch::new(LENGTH, &text[..LENGTH], &text[1..]))?;
        }
        losses.push(step.finish((mine.len() * LENGTH) as u64)?.loss());
        next_sample += GLOBAL_BATCH;
    }
    fsdp.save(folder, &next_sample)?;
    fsdp.wait_for_save()?;
    Ok(losses)
}

fn main() -> Result<()> {
    let scratch = tempfile::tempdir().map_err(Error::caller)?;
    let run = |ranks, strategy, name: &str, last_step| {
        World::run_threads(ranks, |world| train(world, strategy, &scratch.path().join(name), last_step)).remove(0)
    };
    let unbroken = run(1, Strategy::NoShard, "unbroken", 10)?;
    let resumed = [run(4, Strategy::OptimGradsParams, "resumed", 5)?, run(3, Strategy::Optim, "resumed", 10)?].concat();
    for (index, (unbroken, resumed)) in unbroken.iter().zip(&resumed).enumerate() {
        println!("step {:2}  1 rank {unbroken:.15}  {} ranks {resumed:.15}", index + 1, if index < 5 { 4 } else { 3 });
    }
    if unbroken == resumed { Ok(()) } else { Err(Error::caller("the resumed run differs")) }
}
