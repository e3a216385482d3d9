//! What a model's memory is planned for, and which of its parameters train.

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
    pub(crate) frozen: Vec<String>,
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
