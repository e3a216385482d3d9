use flatshard_collectives::World;
use flatshard_fsdp::{AdamW, Fsdp, MemoryKind, ModelSpec, Offload, Options, Perturbation, Plan, Precision, Transport};
use flatshard_kernels::{Device, Result};
use flatshard_layers::Lora;
use flatshard_layers::internal::ModelOptionsInternals;
use flatshard_models::{Blueprint, Completion, Config, Grpo, LanguageModel, ModelOptions, Prompt, Reference, Sampling};
use serde_json::json;

use crate::config::{model_types, small};

const PROMPTS: [&[u32]; 4] = [&[3, 1, 4, 1, 5, 9, 2, 6, 5], &[7], &[2, 30, 11], &[8, 8, 1, 0, 4, 17]];
const LENGTH: usize = 14;

fn config_of(model_type: &str, head_dim: usize) -> Result<Config> {
    let changes = json!({
        "model_type": model_type, "head_dim": head_dim, "sliding_window": 5, "initializer_range": 0.3, "n_positions": 256,
    });
    Ok(small(changes)?.hidden_dropout(0.0).attention_dropout(0.0))
}

fn build(
    world: &World,
    device: &Device,
    config: &Config,
    shape: ModelOptions,
    options: Options,
) -> Result<(Fsdp, LanguageModel)> {
    let mut spec = ModelSpec::new();
    let blueprint = Blueprint::new(&mut spec, config, &shape)?;
    let builder = Fsdp::builder(spec).options(options).optimizer(AdamW::new(0.01));
    let fsdp = builder.perturb(Perturbation::new(1).poison(true)).build(world, device)?;
    let model = LanguageModel::new(blueprint, &fsdp)?;
    Ok((fsdp, model))
}

fn prompts() -> Vec<Prompt<'static>> {
    PROMPTS.into_iter().zip(0..).map(|(tokens, id)| Prompt::new(tokens, id)).collect()
}

fn groups_of_three(max_new_tokens: usize) -> Sampling {
    Sampling::new(max_new_tokens).num_return_sequences(3).stop_tokens([4, 9])
}

#[test]
fn greedy_tokens_are_those_of_whole_passes_also_past_the_models_length() -> Result<()> {
    for model_type in model_types() {
        // Prompts come in several passes, and samples wait for a place and for the cache.
        let shape = ModelOptions::new(1, LENGTH).generation(3, 25);
        let (mut fsdp, model) =
            build(&World::alone(), &Device::cpu_with_threads(1), &config_of(&model_type, 6)?, shape, Options::new())?;
        let mut sampling = Sampling::new(8);
        sampling.temperature = 0.0;
        sampling.slides = true;
        for (prompt, completion) in PROMPTS.into_iter().zip(model.generate(&mut fsdp, &prompts(), &sampling)?) {
            let mut text = prompt.to_vec();
            for _ in 0..8 {
                let mut pass = fsdp.evaluate(1)?;
                let logits = model.next_logits(&mut pass.micro_batch()?, &text[text.len().saturating_sub(LENGTH)..])?;
                pass.finish(0)?;
                text.extend(
                    (0..logits.len()).max_by(|&a, &b| logits[a].total_cmp(&logits[b])).map(|token| token as u32),
                );
            }
            assert_eq!(completion.tokens, text[prompt.len()..], "{model_type}");
        }
    }
    Ok(())
}

#[test]
fn samples_that_end_at_different_passes_are_those_drawn_one_by_one() -> Result<()> {
    let generate = |samples_at_once| {
        let shape = ModelOptions::new(2, 2 * LENGTH).generation(samples_at_once, 24 * LENGTH);
        let device = Device::cpu_with_threads(1);
        let (mut fsdp, model) = build(&World::alone(), &device, &config_of("llama", 6)?, shape, Options::new())?;
        let mut seen = vec![Vec::new(); 12];
        let sampling = Sampling::new(19).num_return_sequences(3);
        let completions = model.generate_with(&mut fsdp, &prompts(), &sampling, |index, token| {
            seen[index].push(token);
            seen[index].len() < 2 * index
        })?;
        assert!(completions.iter().map(|completion| &completion.tokens).eq(&seen));
        Result::Ok(completions)
    };
    let together = generate(12)?;
    assert!(together.iter().map(|completion| completion.tokens.len()).eq([1, 2, 4, 6, 8, 10, 12, 14, 16, 18, 19, 19]));
    assert_eq!(together, generate(1)?);
    Ok(())
}

/// The samples after two steps of GRPO, and the largest gap in those steps.
fn after_training(
    world: &World,
    device: &Device,
    config: &Config,
    shape: ModelOptions,
    options: Options,
) -> Result<(Vec<Completion>, f64)> {
    let has_adapters = shape.has_only_adapters();
    let sampling = groups_of_three(shape.seq_length() - 6);
    let (mut fsdp, model) = build(world, device, config, shape, options)?;
    let mut gap = 0.0f64;
    for _ in 0..2 {
        let grpo = Grpo::new().iterations(2).kl_beta(if has_adapters { 0.1 } else { 0.0 });
        let reward = |_, completion: &Completion| Ok(f64::from(completion.tokens[0]));
        let step =
            grpo.step(&mut fsdp, &model, has_adapters.then_some(Reference::BaseModel), &prompts(), &sampling, reward)?;
        assert!(step.report.grad_norm() > 0.0);
        gap = gap.max(step.logprob_gap);
    }
    assert_eq!(fsdp.steps(), 2);
    Ok((model.generate(&mut fsdp, &prompts(), &sampling)?, gap))
}

fn check_on_policy(new_device: fn() -> Device, precision: Precision, head_dim: usize, length: usize) -> Result<()> {
    let options = || Options::new().deterministic(true).precision(precision);
    let shape = |samples, cached| ModelOptions::new(2, length).generation(samples, cached).temperature(0.9);
    for model_type in model_types() {
        let config = config_of(&model_type, head_dim)?;
        let (_, gap) = after_training(&World::alone(), &new_device(), &config, shape(5, 3 * length), options())?;
        assert!(gap == 0.0 || (config.experts().is_some() && gap < 0.5), "{model_type}: {gap}");
    }
    for (model_type, lora) in [("qwen3", None), ("gpt2", Some(Lora::new(8)))] {
        let config = config_of(model_type, head_dim)?;
        let shape = |samples, cached| lora.iter().cloned().fold(shape(samples, cached), ModelOptions::lora);
        let alone = after_training(&World::alone(), &new_device(), &config, shape(12, 12 * length), options())?;
        let offloaded = || options().offload(Offload::ALL);
        for result in
            World::run_threads(3, |world| after_training(world, &new_device(), &config, shape(2, length), offloaded()))
        {
            assert!(result? == alone && alone.1 == 0.0, "{model_type}");
        }
        let on_mesh = |world: &World| {
            let shape = shape(4, 4 * length).tensor_parallel(2).context_parallel(2).recompute(true);
            after_training(world, &new_device(), &config, shape, options().tensor_parallel(2).context_parallel(2))
        };
        for result in World::run_threads(4, on_mesh) {
            assert_eq!(result?.1, 0.0, "{model_type}");
        }
    }
    Ok(())
}

#[test]
fn deterministic_grpo_is_exactly_on_policy_with_the_same_bits_on_any_ranks() -> Result<()> {
    check_on_policy(|| Device::cpu_with_threads(1), Precision::Fp32, 6, LENGTH)
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn deterministic_grpo_is_exactly_on_policy_in_bf16_on_cuda() -> Result<()> {
    check_on_policy(|| Device::cuda(0).unwrap(), Precision::Bf16, 64, 150)
}

#[test]
fn samples_do_not_depend_on_the_mesh() -> Result<()> {
    let config = config_of("qwen3_moe", 6)?;
    let tokens_on = |ranks, tensor, experts, transport| {
        let results = World::run_threads(ranks, |world| {
            let shape = ModelOptions::new(2, LENGTH).generation(4, 60).tensor_parallel(tensor).expert_groups(experts);
            let options = Options::new().tensor_parallel(tensor).expert_groups(experts).transport(transport);
            let (mut fsdp, model) = build(world, &Device::cpu_with_threads(1), &config, shape, options)?;
            let completions = model.generate(&mut fsdp, &prompts(), &groups_of_three(20))?;
            Ok(Vec::from_iter(completions.into_iter().map(|completion| completion.tokens)))
        });
        results.into_iter().collect::<Result<Vec<_>>>().map(|mut all| all.remove(ranks - 1))
    };
    let alone = tokens_on(1, 1, 1, Transport::Collectives)?;
    assert!(
        alone[0] != alone[1]
            && alone.iter().any(|tokens| tokens.len() < 4)
            && alone.iter().any(|tokens| tokens.len() > 8)
    );
    assert_eq!(tokens_on(2, 1, 2, Transport::Collectives)?, alone);
    assert_eq!(tokens_on(4, 2, 2, Transport::Peer)?, alone);
    Ok(())
}

#[test]
fn fp8_generates_near_what_it_trains_on() -> Result<()> {
    let shape = ModelOptions::new(2, LENGTH).generation(4, 60).fp8(true);
    let options = Options::new().precision(Precision::Fp8);
    let (_, gap) =
        after_training(&World::alone(), &Device::cpu_with_threads(1), &config_of("llama", 16)?, shape, options)?;
    assert!(gap < 1.0, "{gap}");
    Ok(())
}

#[test]
fn generation_takes_memory_only_beyond_that_of_the_activations() -> Result<()> {
    let beyond = |cached_tokens| {
        let mut spec = ModelSpec::new();
        Blueprint::new(
            &mut spec,
            &config_of("llama", 6)?,
            &ModelOptions::new(64, LENGTH).generation(4, cached_tokens),
        )?;
        Plan::new(&spec, &Options::new(), 2, 2).map(|plan| plan.memory_bytes(MemoryKind::Generation))
    };
    assert_eq!(beyond(60)?, 0);
    assert!(beyond(100_000)? > 0);
    Ok(())
}

#[test]
fn a_prompt_that_cannot_be_served_is_refused_and_the_engine_goes_on() -> Result<()> {
    let shape = ModelOptions::new(1, LENGTH).generation(2, 10);
    let (mut fsdp, model) =
        build(&World::alone(), &Device::cpu_with_threads(1), &config_of("llama", 6)?, shape, Options::new())?;
    for (tokens, cause) in
        [(&[][..], "has 0 tokens"), (&[1; 15], "has 15 tokens"), (&[99], "token 99"), (&[1; 9], "a cache of 12")]
    {
        let error = model.generate(&mut fsdp, &[Prompt::new(tokens, 0)], &Sampling::new(4)).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
    assert_eq!(model.generate(&mut fsdp, &[Prompt::new(&[1], 0)], &Sampling::new(4))?[0].tokens.len(), 4);
    Ok(())
}
