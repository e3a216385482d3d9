//! Generating text from a live engine, with the samples shared among its data-parallel ranks.

mod cache;
mod sampling;
mod scheduler;

use std::ops::Range;

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldExchange, WorldInternals};
use flatshard_fsdp::generation::{FsdpGeneration, Gathered};
use flatshard_fsdp::{Fsdp, MeshAxis};
use flatshard_kernels::{Error, Result, ensure};
use flatshard_layers::internal::{Decoder, Decoding};

pub use self::sampling::Sampling;
use self::scheduler::Scheduler;
use crate::LanguageModel;
use crate::model::hash_of;

/// Where a sample's bits depend on its batch, deterministic mode generates in batches of so many, on any ranks.
pub const FIXED_BATCH: usize = 64;

/// A text to continue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Prompt<'a> {
    /// At least one.
    pub tokens: &'a [u32],
    /// Such as its place in the run's data. Equal prompts with equal ids get equal samples.
    pub id: u64,
}

impl<'a> Prompt<'a> {
    /// With the `id` that tells its samples from those of an equal prompt.
    pub fn new(tokens: &'a [u32], id: u64) -> Self {
        Self { tokens, id }
    }
}

/// What the model wrote after a prompt.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Completion {
    /// With the stop token, if one came.
    pub tokens: Vec<u32>,
    /// Of each, as [`LanguageModel::log_probabilities`] gives them: before all that [`Sampling`] does.
    pub log_probabilities: Vec<f32>,
    /// Whether a stop token ended it.
    pub has_stopped: bool,
}

impl Completion {
    /// One that was sampled elsewhere, for [`Grpo::update`](crate::Grpo::update).
    pub fn new(tokens: Vec<u32>, log_probabilities: Vec<f32>) -> Self {
        Self { tokens, log_probabilities, has_stopped: false }
    }

    /// The tokens of its text.
    pub fn without_stop_token(&self) -> &[u32] {
        &self.tokens[..self.tokens.len().saturating_sub(self.has_stopped.into())]
    }
}

impl LanguageModel {
    /// Samples from the present weights, and returns the first prompt's completions, then the second's, and so on. Every
    /// rank gives all prompts, works on its share, and gets all completions. Call it between steps. Collective.
    ///
    /// The model must be declared with [`ModelOptions::generation`](crate::ModelOptions::generation).
    pub fn generate(&self, fsdp: &mut Fsdp, prompts: &[Prompt], sampling: &Sampling) -> Result<Vec<Completion>> {
        self.generate_with(fsdp, prompts, sampling, |_, _| true)
    }

    /// The same, and hands each token that this rank draws to `on_token`, after the index of its completion. That ends
    /// where `on_token` returns false, as it then must on all ranks of a tensor or context group.
    pub fn generate_with(
        &self,
        fsdp: &mut Fsdp,
        prompts: &[Prompt],
        sampling: &Sampling,
        mut on_token: impl FnMut(usize, u32) -> bool,
    ) -> Result<Vec<Completion>> {
        let decoder = self.decoder.as_ref();
        let decoder =
            decoder.ok_or_else(|| Error::invalid("to generate, declare the model with `ModelOptions::generation`"))?;
        let given = [
            ("the hash of the prompts, which each gives whole,", hash_of(prompts).to_string()),
            ("the sampling", format!("{sampling:?}")),
        ];
        fsdp.world().agree("what to generate", &given.map(|(name, value)| (name.to_owned(), value)))?;
        let sampler = sampling.sampler()?;
        self.check_prompts(decoder, prompts, sampling)?;
        let count = prompts.len().saturating_mul(sampling.num_return_sequences);
        ensure!(count < 1 << 32, "{count} samples are over the limit of 2³² for one call");
        if count == 0 {
            return Ok(Vec::new());
        }

        let mesh = fsdp.mesh();
        // An expert's rows may be multiplied by other kernels if they are many.
        let has_gpu_experts = self.config().experts().is_some() && fsdp.device().is_cuda();
        let has_fixed_batches = fsdp.is_deterministic() && (has_gpu_experts || !fsdp.has_batch_invariant_matmuls());
        let size = if has_fixed_batches {
            FIXED_BATCH.min(decoder.room().samples)
        } else {
            count.div_ceil(mesh.data_parallel_size())
        };
        let batches = (0..count).step_by(size).map(|first| first..count.min(first + size));
        let own_batches = batches.skip(mesh.data_parallel_rank()).step_by(mesh.data_parallel_size());

        let own = fsdp.with_gathered(|weights| {
            let schedulers =
                own_batches.map(|samples: Range<usize>| Scheduler::new(decoder, sampling, prompts, samples));
            run(weights, decoder.start(sampler), schedulers, &mut on_token)
        })?;
        let is_first_of_group = mesh.index(MeshAxis::Tensor) == 0 && mesh.index(MeshAxis::Context) == 0;
        share(fsdp.world(), if is_first_of_group { own } else { Vec::new() }, count)
    }

    fn check_prompts(&self, decoder: &Decoder, prompts: &[Prompt], sampling: &Sampling) -> Result<()> {
        let config = self.config();
        ensure!(config.is_causal(), "this model's attention is not causal, so it cannot generate");
        let seq_length = decoder.options().seq_length();
        let cached_tokens = decoder.room().cached_tokens;
        for (number, Prompt { tokens, .. }) in (1..).zip(prompts) {
            let length = tokens.len();
            ensure!(
                (1..=seq_length).contains(&length),
                "prompt {number} has {length} tokens, and the model takes 1 to {seq_length}"
            );
            let highest = tokens.iter().max().map_or(0, |&token| token as usize);
            let vocab_size = config.vocab_size();
            ensure!(highest < vocab_size, "prompt {number} holds token {highest}, and the model has {vocab_size}");
            let needed = (length - 1).saturating_add(sampling.max_new_tokens).min(seq_length);
            ensure!(
                needed <= cached_tokens,
                "prompt {number} needs a cache of {needed} tokens, and `ModelOptions::generation` gave it {cached_tokens}"
            );
        }
        Ok(())
    }
}

/// Works off this rank's batches, one after the other.
fn run<'a>(
    weights: &mut Gathered,
    mut decoding: Decoding,
    schedulers: impl Iterator<Item = Scheduler<'a>>,
    on_token: &mut dyn FnMut(usize, u32) -> bool,
) -> Result<Vec<(usize, Completion)>> {
    let world = weights.own_world().clone();
    // Ranks that send each other tokens for their experts make all passes together. Any others may end far apart.
    let shares_experts = weights.mesh().size(MeshAxis::Expert) > 1;
    let goes_on = |has_work: bool| match shares_experts {
        true => world.reduce("a pass of generation", &has_work, |all| all.contains(&true)),
        false => Ok(has_work),
    };
    let mut ended = Vec::new();
    for mut scheduler in schedulers {
        while !scheduler.is_done() {
            goes_on(true)?;
            let _busy = world.busy("generating");
            let (samples, prompts) = scheduler.next_pass();
            let drawn = decoding.step(weights, &samples, &prompts)?;
            ended.extend(scheduler.advance(&drawn, on_token)?);
        }
    }
    while goes_on(false)? {
        decoding.step(weights, &[], &[])?;
    }
    Ok(ended)
}

/// Gives every rank all `count` completions, in order.
fn share(world: &World, own: Vec<(usize, Completion)>, count: usize) -> Result<Vec<Completion>> {
    let own =
        Vec::from_iter(own.into_iter().map(|(index, one)| (index, one.tokens, one.log_probabilities, one.has_stopped)));
    // Pretended ranks seem to have written what this one has.
    let mut all = if world.is_pretended() { own } else { world.reduce("the completions", &own, |all| all.concat())? };
    all.sort_unstable_by_key(|&(index, ..)| index);
    let completions = all.into_iter().map(|(_, tokens, log_probabilities, has_stopped)| Completion {
        tokens,
        log_probabilities,
        has_stopped,
    });
    Ok(completions.cycle().take(count).collect())
}
