//! Direct preference optimisation of a stock model against a frozen copy of itself: two engines in one process.
//! The model learns to prefer counting up to counting down.
//!
//! `cargo run --release --example dpo [MODEL_FOLDER]`, alone or under any launcher

use std::process::ExitCode;

use flatshard::models::{Batch, Blueprint, Config, LanguageModel, ModelOptions};
use flatshard::{AdamW, Device, Error, Fsdp, ModelSpec, Result, World};

const SMALL: &str = r#"{"model_type": "llama", "vocab_size": 32, "hidden_size": 32, "intermediate_size": 64,
    "num_hidden_layers": 2, "num_attention_heads": 2}"#;
const LENGTH: usize = 6;
const BETA: f32 = 0.5;

/// Both copies start equal: from the folder, or else from the same seed.
fn build(world: &World, device: &Device, folder: Option<&str>, trains: bool) -> Result<(Fsdp, LanguageModel)> {
    let config = folder.map_or(Ok(SMALL.into()), |folder| std::fs::read_to_string(format!("{folder}/config.json")));
    let config = Config::from_json(&config.map_err(Error::caller)?)?;
    let mut spec = ModelSpec::new();
    let blueprint = Blueprint::new(&mut spec, &config, &ModelOptions::new(2, LENGTH).forward_only(!trains))?;
    let builder = Fsdp::builder(spec);
    let rate = if folder.is_some() { 1e-5 } else { 3e-3 };
    let mut fsdp = if trains { builder.optimizer(AdamW::new(rate)) } else { builder }.build(world, device)?;
    let model = LanguageModel::new(blueprint, &fsdp)?;
    folder.map_or(Ok(()), |folder| model.load_weights(&mut fsdp, folder))?;
    Ok((fsdp, model))
}

fn train(world: &World) -> Result<()> {
    let device = Device::cpu();
    let folder = std::env::args().nth(1);
    let (mut policy, policy_model) = build(world, &device, folder.as_deref(), true)?;
    let (mut frozen, frozen_model) = build(world, &device, folder.as_deref(), false)?;

    let mut mean_loss = f64::NAN;
    for number in 1..=60 {
        // One pair for each rank: the chosen sequence, then the rejected one.
        let start = (number * world.size() + world.rank()) * 7 + 32;
        let from = |skip: usize| {
            let places = skip..skip + LENGTH;
            let both = places.clone().map(|place| start + place).chain(places.map(|place| start - place));
            both.map(|token| token as u32 % 32).collect::<Vec<_>>()
        };
        let tokens = from(0);
        let targets = from(1);
        let batch = Batch::new(LENGTH, &tokens, &targets);
        let preference = |each: &[f32]| each[..LENGTH].iter().sum::<f32>() - each[LENGTH..].iter().sum::<f32>();

        let mut evaluation = frozen.evaluate(1)?;
        let before = preference(&frozen_model.log_probabilities(&mut evaluation.micro_batch()?, batch)?);
        evaluation.finish(1)?;

        let mut step = policy.step(1)?;
        let mut pass = step.micro_batch()?;
        let margin = BETA * (preference(&policy_model.log_probabilities(&mut pass, batch)?) - before);
        // The loss is -log σ(margin). This is its derivative by each chosen token's log-probability.
        let slope = -BETA / (1.0 + margin.exp());
        policy_model.backward(&mut pass, batch, &[[slope; LENGTH], [-slope; LENGTH]].concat())?;
        // The normaliser is the number of pairs, not of tokens.
        step.finish(1)?;

        let [loss, wins] = world.sum([f64::from((-margin).exp().ln_1p()), f64::from(margin > 0.0)])?;
        mean_loss = loss / world.size() as f64;
        if world.rank() == 0 && number % 10 == 0 {
            println!("step {number:2}  loss {mean_loss:.4}  pairs ranked rightly {wins} of {}", world.size());
        }
    }
    if mean_loss < 0.2 { Ok(()) } else { Err(Error::caller("the model did not learn the preference")) }
}

fn main() -> ExitCode {
    World::run(None, train)
}
