//! Times generation, and a whole step of GRPO, on one GPU in bf16 with random weights.
//!
//! `cargo bench --bench generate -- CONFIG SAMPLES [deterministic] [grpo]`. Each sample has a prompt of its own, of 128
//! tokens, and gets 256 more. With `grpo`, 8 samples share a prompt. The time includes the prompts.

use std::time::Instant;

use flatshard::models::{Blueprint, Config, Grpo, LanguageModel, ModelOptions, Prompt, Sampling};
use flatshard::{AdamW, Device, Error, Fsdp, ModelSpec, Options, Precision, Result, World};

const PROMPT: usize = 128;
const NEW: usize = 256;
const LENGTH: usize = PROMPT + NEW;
const ROUNDS: usize = 3;

fn main() -> Result<()> {
    let words = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let [config, samples, switches @ ..] = &words[..] else {
        return Err(Error::caller("give a config.json and a number of samples"));
    };
    let config = Config::from_json(&std::fs::read_to_string(config).map_err(Error::caller)?)?;
    let samples: usize = samples.parse().map_err(Error::caller)?;
    let [deterministic, trains] = ["deterministic", "grpo"].map(|name| switches.iter().any(|word| word == name));

    let mut spec = ModelSpec::new();
    let blueprint =
        Blueprint::new(&mut spec, &config, &ModelOptions::new(32, LENGTH).generation(samples, samples * LENGTH))?;
    let options = Options::new().precision(Precision::Bf16).deterministic(deterministic);
    let mut fsdp =
        Fsdp::builder(spec).options(options).optimizer(AdamW::new(1e-6)).build(&World::alone(), &Device::cuda(0)?)?;
    let model = LanguageModel::new(blueprint, &fsdp)?;

    let sampling = Sampling::new(NEW).num_return_sequences(if trains { 8 } else { 1 });
    let count = samples / sampling.num_return_sequences * PROMPT;
    let tokens = Vec::from_iter((0..count).map(|index| (index * 7919 % config.vocab_size()) as u32));
    let prompts = Vec::from_iter(tokens.chunks(PROMPT).zip(0..).map(|(tokens, id)| Prompt::new(tokens, id)));

    let mut generating = 0.0;
    let mut training = 0.0;
    let mut gap = 0.0f64;
    // The first round compiles kernels.
    for round in 0..=ROUNDS {
        let weight = if round == 0 { 0.0 } else { 1.0 / ROUNDS as f64 };
        let begun = Instant::now();
        let completions = model.generate(&mut fsdp, &prompts, &sampling)?;
        generating += weight * begun.elapsed().as_secs_f64();
        if trains {
            let begun = Instant::now();
            let rewards = Vec::from_iter(completions.iter().map(|completion| f64::from(completion.tokens[0])));
            gap = gap.max(Grpo::new().update(&mut fsdp, &model, None, &prompts, &completions, &rewards)?.logprob_gap);
            fsdp.synchronize()?;
            training += weight * begun.elapsed().as_secs_f64();
        }
    }
    let speed = (samples * NEW) as f64 / generating;
    println!(
        r#"{{"tokens_per_s": {speed:.0}, "generating_s": {generating:.4}, "training_s": {training:.4}, "logprob_gap": {gap}}}"#
    );
    Ok(())
}
