//! What a run says before its first step.

use flatshard_data::progress::counted;
use flatshard_fsdp::{Precision, Transport};
use flatshard_kernels::Device;
use flatshard_kernels::internal::DeviceInternals;
use flatshard_models::Blueprint;
use indicatif::HumanCount;

use crate::Job;
use crate::meshes::describe_mesh;
use crate::run::Setup;
use crate::settings::ObjectiveKind;

const SHOWN_SOURCES: usize = 8;

pub(crate) fn announce(setup: &Setup, model: &Blueprint, device: &Device) {
    let job = &setup.job;
    announce_model(setup, model);
    announce_objective(job);
    announce_data(setup);
    announce_ranks(job, device);
    for sentence in job.settings.describe_unused_flags(job.on_gpu) {
        tracing::info!("{sentence}");
    }
}

fn announce_model(setup: &Setup, model: &Blueprint) {
    let job = &setup.job;
    let all = model.parameter_count();
    let trained = model.trained_parameter_count();
    let frozen = if trained < all { format!(", {} of them frozen", HumanCount(all - trained)) } else { String::new() };
    tracing::info!(
        "model: {} ({}), {} parameters{frozen}",
        setup.files.origin,
        job.config.model_type(),
        HumanCount(all)
    );

    if let Some(lora) = &job.lora {
        tracing::info!("LoRA: rank {}, alpha {}, {} parameters train", lora.rank, lora.alpha, HumanCount(trained));
        if !job.fine_tunes {
            tracing::info!("the model under the adapters has random weights; give --model a trained one");
        }
        if job.precision() == Precision::Fp8 {
            tracing::info!("FP8 is for weights that train whole, so the frozen ones multiply in bf16");
        }
    }
    if job.config_with_flags().has_dropout() {
        tracing::info!("dropout is on; --hidden-dropout 0 --attention-dropout 0 turns it off");
    }
    if let Some(experts) = job.config.experts() {
        let balance = match job.balance_loss() as f32 {
            0.0 if job.settings.run.moe_aux_loss_coeff.is_some() => "no balance loss".to_owned(),
            0.0 => "no balance loss; --moe-aux-loss-coeff 0.01 keeps them evenly in use".to_owned(),
            coefficient if experts.balance_per_layer => format!("a balance loss for each layer, times {coefficient}"),
            coefficient => format!("Transformers' balance loss times {coefficient}"),
        };
        tracing::info!("each token goes to {} of {} experts, with {balance}", experts.top_k, experts.num_experts);
    }
    if !job.config.is_causal() {
        tracing::warn!("the config says is_causal: false, so each token can see the next one, which it is to predict");
    }

    let vocab_size = job.config.vocab_size();
    if let Some(old) = setup.files.grown_from.filter(|&old| old < vocab_size) {
        tracing::info!(
            "added tokens grow the vocabulary from {old} to {vocab_size}; each starts as the mean of the others"
        );
    }
}

fn announce_data(setup: &Setup) {
    let Setup { job, data, schedule, position, .. } = setup;
    for line in data.summary.iter().take(SHOWN_SOURCES) {
        tracing::info!("read {line}");
    }
    if data.summary.len() > SHOWN_SOURCES {
        tracing::info!("read {}", counted((data.summary.len() - SHOWN_SOURCES) as u64, "more source"));
    }
    let length = if data.longest_prompt > 0 { data.longest_prompt } else { data.longest };
    let unit = job.objective().unit();
    let steps = format!(
        "{} of {} of up to {length} tokens",
        counted(schedule.train_iters, "step"),
        counted(job.global_batch_size() as u64, unit)
    );
    if job.settings.data.mock_data {
        tracing::info!("data: {steps}, all random");
    } else {
        let end = if position.step < schedule.train_iters {
            schedule.samples(schedule.train_iters).end
        } else {
            position.samples
        };
        let samples = data.train.samples();
        let epochs = data.train.progress(end) as f64 / samples as f64;
        let evaluated = setup.validation.samples();
        let held_out =
            if evaluated > 0 { format!(", and {} for validation", HumanCount(evaluated)) } else { String::new() };
        tracing::info!("data: {steps}: {epochs:.2} epochs of {}{held_out}", counted(samples, unit));
    }
    if length > job.config.max_positions() {
        tracing::info!(
            "--seq-length is above the {} positions that the model was made for, so its saved config gets more",
            job.config.max_positions()
        );
    }
}

fn announce_ranks(job: &Job, device: &Device) {
    let engine = &job.settings.engine;
    let transport = if engine.transport == Transport::Peer { ", peer transport" } else { "" };
    let mesh = if engine.has_mesh() { format!(", {}", describe_mesh(job)) } else { String::new() };
    let head = if engine.fp8_head { " with an FP8 head" } else { "" };
    let name = device.context().map_or("CPU", |gpu| gpu.name());
    tracing::info!(
        "ranks: {} x {name}, {}{head}, {}{mesh}{transport}",
        job.ranks,
        engine.precision(job.on_gpu),
        engine.data_parallel_sharding_strategy
    );
    if engine.pretend_world.is_some() {
        let link = engine.pretend_link.map_or("no limit".to_owned(), |speed| format!("{speed} GB/s"));
        tracing::info!("simulation: only rank 0 runs, on a link with {link}; the losses mean nothing");
    }
}

fn announce_objective(job: &Job) {
    let flags = &job.settings.objective;
    let reference = if job.lora.is_some() { "the base model" } else { "a frozen copy of the first weights" };
    match flags.objective {
        ObjectiveKind::Sft => return,
        ObjectiveKind::Dpo => tracing::info!("DPO: beta {}, against {reference}", flags.dpo_beta),
        ObjectiveKind::Grpo => {
            let kl = if job.has_reference() {
                format!("a KL term of {} against {reference}", flags.grpo_kl_beta)
            } else {
                "no KL term".to_owned()
            };
            tracing::info!(
                "GRPO: {} samples of up to {} tokens for each prompt, with {kl}",
                flags.grpo_group_size,
                flags.max_new_tokens
            );
            let length = job.room().1;
            if job.longest_prompt + flags.max_new_tokens > length + 1 {
                tracing::info!(
                    "a sample ends at {length} tokens with its prompt, of which the longest has {}",
                    job.longest_prompt
                );
            }
        }
    }
    let run = &job.settings.run;
    if job.config.has_dropout() || run.hidden_dropout.into_iter().chain(run.attention_dropout).any(|share| share > 0.0)
    {
        tracing::info!("this objective turns dropout off");
    }
}
