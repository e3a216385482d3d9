//! A model as shapes only: its units, parameters and activations, declared in a spec.

use flatshard_fsdp::{ActivationId, ModelSpec};
use flatshard_kernels::{Error, Result, ensure};
use wildmatch::WildMatch;

use crate::Config;
use crate::buffers::{Shared, Slot, Slots};
use crate::config::Family;
use crate::layers::{Block, Embedding, Head, Parameter, Parameters, Saved};

/// Kernels count a micro-batch's tokens in 32 bits.
const MAX_TOKENS: usize = 1 << 24;

/// The largest micro-batch that a model takes, and how it spends memory on it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ModelOptions {
    pub(crate) sequences: usize,
    pub(crate) seq_length: usize,
    pub(crate) recompute: bool,
    pub(crate) forward_only: bool,
    pub(crate) fp8: bool,
    pub(crate) allows_new_tokens: bool,
    pub(crate) logits_at_once: usize,
    frozen: Vec<String>,
}

impl ModelOptions {
    /// Room for micro-batches of up to `sequences` sequences of up to `seq_length` tokens.
    pub fn new(sequences: usize, seq_length: usize) -> Self {
        Self {
            sequences,
            seq_length,
            recompute: false,
            forward_only: false,
            fp8: false,
            allows_new_tokens: false,
            logits_at_once: 1 << 29,
            frozen: Vec::new(),
        }
    }

    /// Keeps only each block's input, and computes the rest again in the backward pass. The results keep their bits.
    #[must_use]
    pub fn recompute(self, recompute: bool) -> Self {
        Self { recompute, ..self }
    }

    /// Freezes all parameters and keeps no activations, for a model that is only evaluated.
    #[must_use]
    pub fn forward_only(self, forward_only: bool) -> Self {
        Self { forward_only, ..self }
    }

    /// Lets the blocks' matmuls run in FP8 if that is the engine's precision, and plans the memory for it.
    #[must_use]
    pub fn fp8(self, fp8: bool) -> Self {
        Self { fp8, ..self }
    }

    /// Lets weights and checkpoints with a smaller vocabulary load. Each new token starts as the mean of the others.
    #[must_use]
    pub fn allow_new_tokens(self, allows_new_tokens: bool) -> Self {
        Self { allows_new_tokens, ..self }
    }

    /// How many logits may exist at once: 2²⁹ by default. Fewer save memory, and make the head's matmuls smaller.
    #[must_use]
    pub fn logits_at_once(self, logits_at_once: usize) -> Self {
        Self { logits_at_once, ..self }
    }

    /// Freezes the parameters whose names hold `pattern` between dots, where `*` stands for any text and `?` for one
    /// character. `layers.1` freezes that block but not `layers.10`, and `*norm` freezes all norms.
    #[must_use]
    pub fn freeze(mut self, pattern: impl Into<String>) -> Self {
        self.frozen.push(pattern.into());
        self
    }
}

/// A model that is declared and has no memory yet. [`LanguageModel::new`](crate::LanguageModel::new) joins it to the
/// engine that was built from its spec.
#[derive(Debug)]
pub struct Blueprint {
    pub(crate) config: Config,
    pub(crate) options: ModelOptions,
    pub(crate) parameters: Vec<Parameter>,
    /// How many units, from the embedding on, are wholly frozen. They need no backward pass.
    pub(crate) frozen_units: usize,
    pub(crate) embedding: Embedding,
    pub(crate) blocks: Vec<(Block, Saved)>,
    pub(crate) head: Head,
    pub(crate) head_input: Slot,
    pub(crate) shared: Shared,
    pub(crate) activations: Vec<ActivationId>,
}

impl Blueprint {
    /// Declares a model in `spec`, with the names and shapes that Transformers gives its parameters.
    pub fn new(spec: &mut ModelSpec, config: &Config, options: &ModelOptions) -> Result<Self> {
        let &ModelOptions { sequences, seq_length, .. } = options;
        let tokens = sequences.saturating_mul(seq_length);
        ensure!(
            (1..=MAX_TOKENS).contains(&tokens),
            "a micro-batch must hold 1 to {MAX_TOKENS} tokens, not {sequences} x {seq_length}"
        );
        ensure!(
            config.family != Family::Gpt2 || seq_length <= config.max_positions,
            "the model has embeddings for {} positions (n_positions), too few for a sequence length of {seq_length}",
            config.max_positions
        );

        let patterns =
            options.frozen.iter().map(|pattern| WildMatch::new(&format!("*.{}.*", pattern.trim_matches('.'))));
        let patterns: Vec<_> = patterns.collect();
        let matches = |pattern: &WildMatch, name: &str| pattern.matches(&format!(".{name}."));
        let is_frozen = |name: &str| options.forward_only || patterns.iter().any(|pattern| matches(pattern, name));
        let mut params = Parameters { spec, config, is_frozen: &is_frozen, fp8: options.fp8, list: Vec::new() };
        let embedding = Embedding::declare(&mut params);
        let (mut blocks, mut ends) = (Vec::new(), vec![params.list.len()]);
        for layer in 0..config.layers() {
            blocks.push(Block::declare(&mut params, layer));
            ends.push(params.list.len());
        }
        let head = Head::declare(&mut params, &embedding);
        let parameters = params.list;
        if options.allows_new_tokens {
            spec.allow_new_rows(embedding.tokens);
            spec.allow_new_rows(head.weight);
        }
        for (pattern, text) in patterns.iter().zip(&options.frozen) {
            if !parameters.iter().any(|parameter| matches(pattern, &parameter.name)) {
                let [a, b] = [0, 3].map(|index| &parameters[index].name);
                return Err(Error::invalid(format_args!(
                    "no parameter to freeze matches {text:?}; names look like {a} and {b}"
                )));
            }
        }
        ensure!(
            options.forward_only || parameters.iter().any(|parameter| parameter.trained),
            "every parameter is frozen"
        );

        let first_trained = parameters.iter().take_while(|parameter| !parameter.trained).count();
        let frozen_units = ends.partition_point(|&end| end <= first_trained);
        for unit in [embedding.unit].into_iter().chain(blocks.iter().map(|block| block.unit)).take(frozen_units) {
            spec.forward_only(unit);
        }

        let mut slots = Slots { spec, ids: Vec::new(), tokens };
        let blocks = blocks.into_iter().zip(Saved::declare(&mut slots, config, options)).collect();
        let (head_input, shared) =
            (slots.per_token("head input", config.hidden), Shared::declare(&mut slots, config, options));
        let (config, options) = (config.clone(), options.clone());
        Ok(Self {
            config,
            options,
            parameters,
            frozen_units,
            embedding,
            blocks,
            head,
            head_input,
            shared,
            activations: slots.ids,
        })
    }

    /// The elements of all parameters.
    pub fn parameter_count(&self) -> u64 {
        self.parameters.iter().map(elements).sum()
    }

    /// The elements of the parameters that are not frozen.
    pub fn trained_parameter_count(&self) -> u64 {
        self.parameters.iter().filter(|parameter| parameter.trained).map(elements).sum()
    }
}

fn elements(parameter: &Parameter) -> u64 {
    parameter.shape.iter().product::<usize>() as u64
}
