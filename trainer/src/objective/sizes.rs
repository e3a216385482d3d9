//! What a job's objective does to its sizes: the sequences of a sample, the room for generation, and a reference.

use flatshard_fsdp::{ModelSpec, Options, Transport};
use flatshard_kernels::{Result, ensure};
use flatshard_models::{Blueprint, FIXED_BATCH, ModelOptions};

use crate::Job;
use crate::settings::ObjectiveKind;

/// The most tokens that one prompt adds to a micro-batch's room. A group may lie in several.
const GROUP_TOKENS: usize = 8192;
/// How long prompts are taken to be before the data is read.
const USUAL_PROMPT: usize = 256;
/// More samples at once are hardly faster.
pub(crate) const MOST_AT_ONCE: usize = 256;
/// The fewest that are worth a GPU, and the default on a CPU.
pub(crate) const FEWEST_AT_ONCE: usize = 16;

impl Job {
    /// What it learns from.
    pub fn objective(&self) -> ObjectiveKind {
        self.settings.objective.objective
    }

    /// Those that the model computes for each sample, pair or prompt of a batch.
    pub(crate) fn sequences_per_sample(&self) -> usize {
        match self.objective() {
            ObjectiveKind::Sft => 1,
            ObjectiveKind::Dpo => 2,
            ObjectiveKind::Grpo if self.is_greedy() => 1,
            ObjectiveKind::Grpo => self.settings.objective.grpo_group_size.into(),
        }
    }

    /// The full sequences that a micro-batch has room for, for each of its samples.
    pub(crate) fn room_per_sample(&self) -> usize {
        match self.objective() {
            ObjectiveKind::Grpo => self.sequences_per_sample().min(GROUP_TOKENS / self.seq_length()).max(1),
            _ => self.sequences_per_sample(),
        }
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.settings.objective.temperature == 0.0
    }

    /// The tokens of the longest sequence that must not be cut to the sequence length.
    pub(crate) fn longest_sequence(&self) -> usize {
        if self.objective() != ObjectiveKind::Grpo {
            return self.longest_sample;
        }
        let written = self.prompt_length().saturating_add(self.settings.objective.max_new_tokens);
        self.settings.data.seq_length.unwrap_or(written.min(self.config.max_positions()))
    }

    /// Of the longest prompt.
    pub fn prompt_length(&self) -> usize {
        let new = self.settings.objective.max_new_tokens;
        match (self.longest_prompt, self.settings.data.seq_length) {
            (0, Some(length)) => length - new.min(length / 2),
            (0, None) => USUAL_PROMPT.min(self.config.max_positions()),
            (longest, _) => longest,
        }
    }

    /// How many samples a rank generates at once, or `None` if it generates nothing.
    pub fn samples_at_once(&self) -> Option<usize> {
        let fewest = self.sizes_at_once().last().copied()?;
        Some(self.settings.objective.samples_at_once.unwrap_or(fewest))
    }

    /// What that may be where it is not given, from the fastest to the leanest.
    pub(crate) fn sizes_at_once(&self) -> Vec<usize> {
        if self.objective() != ObjectiveKind::Grpo {
            return Vec::new();
        }
        let all = self.global_batch_size().saturating_mul(self.sequences_per_sample());
        let own = all.div_ceil(self.data_parallel_size());
        // Deterministic batches may not shrink with the memory or with more ranks.
        let fewest =
            if self.settings.engine.deterministic_mode { all.min(FIXED_BATCH) } else { own.min(FEWEST_AT_ONCE) };
        let cuts_evenly = |&size: &usize| own.div_ceil(own.div_ceil(size)) == size;
        let larger = (fewest + 1..=own.min(MOST_AT_ONCE)).rev().filter(cuts_evenly);
        let mut sizes = Vec::from_iter(larger.chain([fewest]));
        // Each is at least a quarter below the one before, since every size costs the planner a plan.
        sizes.dedup_by(|next, kept| *next != fewest && 4 * *next > 3 * *kept);
        sizes
    }

    /// Adds what its objective needs.
    pub(crate) fn with_objective(&self, options: ModelOptions) -> ModelOptions {
        let Some(samples) = self.samples_at_once() else { return options };
        let new = self.settings.objective.max_new_tokens.min(options.seq_length());
        // The samples may begin and end in the middle of a group.
        let prompts = (samples / self.sequences_per_sample() + 2).min(samples);
        self.with_temperature(options)
            .generation(samples, samples.saturating_mul(new).saturating_add(prompts * self.prompt_length()))
    }

    fn with_temperature(&self, options: ModelOptions) -> ModelOptions {
        if self.is_greedy() { options } else { options.temperature(self.settings.objective.temperature as f32) }
    }

    /// Whether its loss compares with a frozen model.
    pub(crate) fn has_reference(&self) -> bool {
        match self.objective() {
            ObjectiveKind::Sft => false,
            ObjectiveKind::Dpo => true,
            ObjectiveKind::Grpo => self.settings.objective.grpo_kl_beta > 0.0 && !self.only_evaluates,
        }
    }

    /// Whether that needs an engine of its own.
    pub(crate) fn has_reference_engine(&self) -> bool {
        self.has_reference() && self.lora.as_ref().is_none_or(|lora| !lora.modules_to_save.is_empty())
    }

    pub(crate) fn declare_reference(&self) -> Result<Option<(ModelSpec, Blueprint)>> {
        if !self.has_reference_engine() {
            return Ok(None);
        }
        let options = self.with_temperature(self.model_shape()).forward_only(true).allow_new_tokens(true);
        let mut spec = ModelSpec::new();
        let blueprint = Blueprint::new(&mut spec, &self.config_with_flags(), &options)?;
        Ok(Some((spec, blueprint)))
    }

    /// It has no gradients to add into peers.
    pub(crate) fn reference_options(&self) -> Options {
        self.options().transport(Transport::Collectives)
    }

    /// Refuses settings with which it could not learn.
    pub(crate) fn check_objective_learns(&self) -> Result<()> {
        if self.objective() == ObjectiveKind::Grpo {
            let remedy = "a group's samples must differ, to be compared";
            ensure!(!self.is_greedy(), "--temperature must be above 0 in training: {remedy}");
            ensure!(self.sequences_per_sample() > 1, "--grpo-group-size must be at least 2 in training: {remedy}");
        }
        Ok(())
    }

    /// Refuses GRPO without rewards.
    pub(crate) fn check_has_rewards(&self) -> Result<()> {
        let flags = &self.settings.objective;
        ensure!(
            self.objective() != ObjectiveKind::Grpo || flags.reward_command.is_some() || flags.reward_field.is_some(),
            "--objective grpo needs rewards: give --reward-field or --reward-command. A checkpoint holds no command, so a \
             resume needs that again"
        );
        Ok(())
    }
}
