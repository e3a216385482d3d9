//! What a model's memory is planned for, and which of its parameters train.

use flatshard_checkpoints::hf::{Lora, lora};
use flatshard_kernels::{Result, ensure};
use wildmatch::WildMatch;

use crate::parallel::Scope;

/// Kernels count a micro-batch's tokens in 32 bits.
const MAX_TOKENS: usize = 1 << 24;
const MAX_CACHED_TOKENS: usize = 1 << 30;
const MAX_MODEL_PARALLEL: usize = 1 << 16;

/// The largest micro-batch that a model takes, and how it spends memory on it.
#[derive(Clone, Debug, PartialEq)]
pub struct ModelOptions {
    pub(crate) sequences: usize,
    pub(crate) seq_length: usize,
    pub(crate) samples: usize,
    pub(crate) tensor_parallel: usize,
    pub(crate) context_parallel: usize,
    pub(crate) expert_groups: usize,
    pub(crate) recompute: bool,
    pub(crate) forward_only: bool,
    /// `None` if the caller has not said.
    pub(crate) fp8: Option<bool>,
    pub(crate) fp8_head: bool,
    pub(crate) allows_new_tokens: bool,
    pub(crate) logits_at_once: Option<usize>,
    pub(crate) mlp_tokens_at_once: usize,
    pub(crate) pads_widths: bool,
    pub(crate) frozen: Vec<String>,
    pub(crate) lora: Option<Lora>,
    pub(crate) generation: Option<GenerationRoom>,
    pub(crate) temperature: f32,
}

/// What a model has memory for when it generates.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct GenerationRoom {
    /// How many samples get their next token at once.
    pub samples: usize,
    /// The rows of the key-value cache.
    pub cached_tokens: usize,
}

impl ModelOptions {
    /// Room for micro-batches of up to `sequences` sequences of up to `seq_length` tokens.
    pub fn new(sequences: usize, seq_length: usize) -> Self {
        Self {
            sequences,
            seq_length,
            samples: sequences,
            tensor_parallel: 1,
            context_parallel: 1,
            expert_groups: 1,
            recompute: false,
            forward_only: false,
            fp8: None,
            fp8_head: false,
            allows_new_tokens: false,
            logits_at_once: None,
            mlp_tokens_at_once: 1 << 14,
            pads_widths: true,
            frozen: Vec::new(),
            lora: None,
            generation: None,
            temperature: 1.0,
        }
    }

    /// The most samples of a packed micro-batch, for values with a row for each sample. By default, the sequences.
    #[must_use]
    pub fn samples(self, samples: usize) -> Self {
        Self { samples, ..self }
    }

    /// Cuts attention, MLPs, embeddings, heads and the parallel linear layers across so many ranks, and the tokens between
    /// them. The engine's [`tensor_parallel`](flatshard_fsdp::Options::tensor_parallel) must be the same.
    #[must_use]
    pub fn tensor_parallel(self, tensor_parallel: usize) -> Self {
        Self { tensor_parallel, ..self }
    }

    /// Cuts the tokens across so many ranks, and in attention the heads. The engine's
    /// [`context_parallel`](flatshard_fsdp::Options::context_parallel) must be the same.
    #[must_use]
    pub fn context_parallel(self, context_parallel: usize) -> Self {
        Self { context_parallel, ..self }
    }

    /// Shares the experts of each mixture among so many ranks, which send each other their tokens. The engine's
    /// [`expert_groups`](flatshard_fsdp::Options::expert_groups) must be the same.
    #[must_use]
    pub fn expert_groups(self, expert_groups: usize) -> Self {
        Self { expert_groups, ..self }
    }

    /// Keeps only each unit's input, and computes the rest again in the backward pass. The results keep their bits,
    /// unless MLPs go [in chunks](Self::mlp_tokens_at_once).
    #[must_use]
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Freezes all parameters and keeps no activations, for a model that is only evaluated.
    #[must_use]
    pub fn forward_only(self, forward_only: bool) -> Self {
        Self { forward_only, ..self }
    }

    /// Lets linear layers, attention's projections and MLPs multiply in FP8 if that is the engine's precision, and plans the memory for it.
    #[must_use]
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8: Some(fp8), ..self }
    }

    /// Lets a trained head multiply in FP8 for its cross-entropy and that loss's gradient, whatever the engine's
    /// precision. Evaluation, and logits that the caller asks for, stay as they are.
    #[must_use]
    pub fn fp8_head(self, fp8_head: bool) -> Self {
        Self { fp8_head, ..self }
    }

    /// Lets weights and checkpoints with a smaller vocabulary load. Each new token starts as the mean of the others.
    #[must_use]
    pub fn allow_new_tokens(self, allows_new_tokens: bool) -> Self {
        Self { allows_new_tokens, ..self }
    }

    /// How many logits may exist at once: by default 2²⁹, or up to twice that for 4,096 rows of them. Fewer save memory,
    /// and make the head's matmuls smaller.
    #[must_use]
    pub fn logits_at_once(self, logits_at_once: usize) -> Self {
        Self { logits_at_once: Some(logits_at_once), ..self }
    }

    /// How many tokens an MLP takes at once if its activations are not kept, as with recomputation: 16,384 by default.
    /// Fewer save memory, and change how gradients are rounded.
    #[must_use]
    pub fn mlp_tokens_at_once(self, tokens: usize) -> Self {
        Self { mlp_tokens_at_once: tokens.max(1), ..self }
    }

    /// Whether layers of odd widths compute with zeros added, as they do by default. A GPU needs that for its fast
    /// kernels, and for FP8; a CPU does not. It changes no checkpoint, and results only in their rounding.
    #[must_use]
    pub fn pad_widths(self, pads_widths: bool) -> Self {
        Self { pads_widths, ..self }
    }

    /// Freezes the parameters whose names hold `pattern` between dots, where `*` stands for any text and `?` for one
    /// character. `layers.1` freezes that block but not `layers.10`, and `*norm` freezes all norms.
    #[must_use]
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.frozen.push(pattern.into());
        self
    }

    /// Gives linear layers adapters, and trains only those. All else is a
    /// [base weight](flatshard_fsdp::ModelSpec::base_weight), which checkpoints leave out. ExpertsConfig, routers, embeddings
    /// and heads take no adapter.
    #[must_use]
    pub fn lora(self, lora: Lora) -> Self {
        Self { lora: Some(lora), ..self }
    }

    /// Lets a stock model generate, up to `samples` at once, with a key-value cache of `cached_tokens`. A sample holds
    /// those of its prompt, which its group shares, and room for all its new ones. The cache and the gathered weights lie
    /// in the memory of the training activations, and take more only if they need more.
    #[must_use]
    pub fn generation(self, samples: usize, cached_tokens: usize) -> Self {
        Self { generation: Some(GenerationRoom { samples, cached_tokens }), ..self }
    }

    /// Divides a stock model's logits by this, for its loss, its log-probabilities and its generation alike. GRPO samples
    /// at this temperature.
    #[must_use]
    pub fn temperature(self, temperature: f32) -> Self {
        Self { temperature, ..self }
    }

    /// The most tokens of a sequence.
    pub fn seq_length(&self) -> usize {
        self.seq_length
    }

    /// The tokens of a full micro-batch.
    pub fn tokens(&self) -> usize {
        self.sequences.saturating_mul(self.seq_length)
    }

    /// The ranks that work on each micro-batch together.
    pub(crate) fn model_parallel_size(&self) -> usize {
        self.tensor_parallel.saturating_mul(self.context_parallel)
    }

    /// The room that a scope needs for so many rows, their padding included.
    pub(crate) fn rows_in(&self, scope: Scope, rows: usize) -> usize {
        let parts = match scope {
            Scope::Own => 1,
            Scope::Gathered => self.tensor_parallel,
            Scope::Whole => self.model_parallel_size(),
        };
        rows.div_ceil(self.model_parallel_size().max(1)).saturating_mul(parts)
    }

    pub(crate) fn has_backward(&self) -> bool {
        !self.forward_only
    }

    pub(crate) fn recomputes(&self) -> bool {
        self.recompute && self.has_backward()
    }

    pub(crate) fn is_base(&self, name: &str) -> bool {
        self.lora.as_ref().is_some_and(|adapters| lora::is_base(adapters, name))
    }

    pub(crate) fn freezes(&self, name: &str) -> bool {
        self.forward_only || self.is_base(name) || self.frozen.iter().any(|pattern| matches(pattern, name))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let Self { sequences, seq_length, samples, .. } = self;
        ensure!(
            (1..=MAX_TOKENS).contains(&self.tokens()),
            "a micro-batch must hold 1 to {MAX_TOKENS} tokens, not {sequences} x {seq_length}"
        );
        ensure!(
            (1..=self.tokens()).contains(samples),
            "a micro-batch of {sequences} x {seq_length} tokens cannot hold {samples} samples"
        );
        ensure!(
            (1..=MAX_MODEL_PARALLEL).contains(&self.model_parallel_size()),
            "the tensor-parallel size of {} times the context-parallel size of {} must be from 1 to {MAX_MODEL_PARALLEL}",
            self.tensor_parallel,
            self.context_parallel
        );
        let temperature = self.temperature;
        ensure!(temperature.is_normal() && temperature > 0.0, "the temperature must be positive, not {temperature}");
        if let Some(GenerationRoom { samples, cached_tokens }) = self.generation {
            ensure!(
                samples > 0 && (1..MAX_CACHED_TOKENS).contains(&cached_tokens),
                "generation needs room for a sample and for 1 to {MAX_CACHED_TOKENS} tokens, not {samples} and {cached_tokens}"
            );
        }
        self.lora.as_ref().map_or(Ok(()), lora::check)
    }

    /// Refuses a pattern that freezes none of the parameters with these `names`.
    pub(crate) fn check_patterns(&self, names: &[&str]) -> Result<()> {
        for pattern in &self.frozen {
            let examples = Vec::from_iter(names.iter().step_by(3).take(2).copied());
            ensure!(
                names.iter().any(|name| matches(pattern, name)),
                "no parameter to freeze matches {pattern:?}; names look like {}",
                examples.join(" and ")
            );
        }
        Ok(())
    }
}

/// What the stock models read back.
pub trait ModelOptionsInternals {
    /// What [`ModelOptions::temperature`] was given, or 1.
    fn logit_temperature(&self) -> f32;

    /// Whether it has adapters, and trains nothing else.
    fn has_only_adapters(&self) -> bool;

    /// Whether weights with a smaller vocabulary may load.
    fn allows_new_tokens(&self) -> bool;
}

impl ModelOptionsInternals for ModelOptions {
    fn logit_temperature(&self) -> f32 {
        self.temperature
    }

    fn has_only_adapters(&self) -> bool {
        self.lora.as_ref().is_some_and(|lora| lora.modules_to_save.is_empty())
    }

    fn allows_new_tokens(&self) -> bool {
        self.allows_new_tokens
    }
}

/// Matches whole parts of a name, between its dots.
fn matches(pattern: &str, name: &str) -> bool {
    WildMatch::new(&format!("*.{}.*", pattern.trim_matches('.'))).matches(&format!(".{name}."))
}
