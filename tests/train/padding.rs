//! Runs with and without padded widths go on from each other's checkpoints.

use std::path::Path;

use flatshard::models::{Batch, Blueprint, Config, LanguageModel, ModelOptions};
use flatshard::{AdamW, Checkpoint, Device, Fsdp, ModelSpec, Options, Result, Transport, World};

use crate::support::Folder;

const CONFIG: &str = r#"{"model_type": "qwen2", "vocab_size": 261, "hidden_size": 258, "intermediate_size": 301,
    "num_hidden_layers": 1, "num_attention_heads": 3, "num_key_value_heads": 1, "tie_word_embeddings": true}"#;
const SAMPLES: usize = 3;
const LENGTH: usize = 4;

/// Two more steps' losses and gradient norms.
fn train(world: &World, transport: Transport, pads: bool, folder: &Path) -> Result<Vec<f64>> {
    let mut spec = ModelSpec::new();
    let options = ModelOptions::new(1, LENGTH).pad_widths(pads);
    let blueprint = Blueprint::new(&mut spec, &Config::from_json(CONFIG)?, &options)?;
    let builder = Fsdp::builder(spec).options(Options::new().transport(transport));
    let mut fsdp = builder.optimizer(AdamW::new(1e-3).eps(1e-5)).build(world, &Device::cpu_with_threads(1))?;
    let model = LanguageModel::new(blueprint, &fsdp)?;
    if !Checkpoint::list(folder)?.is_empty() {
        fsdp.load::<u32>(folder)?;
    }
    let mut results = Vec::new();
    for _ in 0..2 {
        let first = fsdp.steps() as usize;
        let samples = (world.rank()..SAMPLES).step_by(world.size());
        let mut step = fsdp.step(samples.len())?;
        for sample in samples.clone() {
            let text = Vec::from_iter((0..=LENGTH).map(|place| (260 - first - sample * 11 - place) as u32));
            model.train(&mut step.micro_batch()?, Batch::new(LENGTH, &text[..LENGTH], &text[1..]))?;
        }
        let report = step.finish((samples.len() * LENGTH) as u64)?;
        results.extend([report.loss(), report.grad_norm()]);
    }
    fsdp.save(folder, &0)?;
    fsdp.wait_for_save()?;
    Ok(results)
}

#[test]
fn padded_and_unpadded_runs_resume_each_other() {
    let run = |legs: [(usize, Transport, bool); 3]| {
        let folder = Folder::new();
        let leg = |(ranks, transport, pads)| {
            World::run_threads(ranks, |world| train(world, transport, pads, &folder.path("run"))).remove(0).unwrap()
        };
        legs.map(leg).concat()
    };
    let unpadded = run([(1, Transport::Collectives, false); 3]);
    let mixed =
        run([(3, Transport::Collectives, true), (1, Transport::Collectives, false), (2, Transport::Peer, true)]);
    assert_eq!(mixed.len(), 12);
    for (mixed, unpadded) in mixed.into_iter().zip(unpadded) {
        assert!((mixed / unpadded - 1.0).abs() < 1e-5, "{mixed}, and {unpadded} without padding");
    }
}
