//! The activations that a model declares, and their memory during one micro-batch.

use flatshard_fsdp::{ActivationId, Element, ModelSpec};
use flatshard_kernels::ops::{self, Attention, Positions};
use flatshard_kernels::{DType, Result, Tensor, View};

use crate::layers::fp8;
use crate::{Batch, Config, ModelOptions};

/// Rows of logits start at multiples of this many elements, as tensor cores need.
const LOGITS_ALIGNMENT: usize = 64;

/// Names one activation.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Slot(usize);

/// Declares activations in a spec, and keeps their ids.
pub(crate) struct Slots<'a> {
    pub spec: &'a mut ModelSpec,
    pub ids: Vec<ActivationId>,
    /// The tokens of a full micro-batch.
    pub tokens: usize,
}

impl Slots<'_> {
    pub fn add(&mut self, name: &str, element: Element, rows: usize, cols: usize) -> Slot {
        self.ids.push(self.spec.activation(name, element, rows, cols));
        Slot(self.ids.len() - 1)
    }

    /// One row for each token, in the compute precision.
    pub fn per_token(&mut self, name: &str, cols: usize) -> Slot {
        self.add(name, Element::Compute, self.tokens, cols)
    }

    pub fn f32(&mut self, name: &str, rows: usize, cols: usize) -> Slot {
        self.add(name, Element::Fixed(DType::F32), rows, cols)
    }

    fn ids(&mut self, name: &str) -> Slot {
        self.add(name, Element::Fixed(DType::U32), self.tokens, 1)
    }
}

/// What all units share: the batch, and values that live for less than a unit or pass from one to the next.
#[derive(Debug)]
pub(crate) struct Shared {
    pub tokens: Slot,
    pub targets: Slot,
    pub positions: Slot,
    /// For each token, where its sample starts in the sequence.
    pub starts: Slot,
    pub rope_table: Slot,
    /// A norm's output, or its gradient.
    pub normed: Slot,
    /// Forward, what attention or the MLP adds to the residual stream. Backward, the gradient of that stream.
    pub residual: Slot,
    /// The input of the MLP's second matmul, or its gradient.
    pub activated: Slot,
    /// Queries and keys after their own norms and RoPE, in a model that has such norms.
    pub normed_qk: Slot,
    pub logits: Slot,
    pub last_logits: Slot,
    pub losses: Slot,
    pub loss_weights: Slot,
    pub d_attended: Slot,
    pub d_qkv: Slot,
    pub attention_workspace: Slot,
    pub norm_partials: Slot,
    pub fp8: fp8::Shared,
}

impl Shared {
    pub fn declare(slots: &mut Slots, config: &Config, options: &ModelOptions) -> Self {
        let (tokens, qk_width) = (slots.tokens, config.q_width() + config.kv_width());
        let only_if = |needed: bool, size: usize| if needed { size } else { 0 };
        let backward = |size: usize| only_if(!options.forward_only, size);
        let partials = |cols: usize, width: usize| ops::Norm::partial_rows(tokens, cols, width) * width;
        let head_partials = only_if(config.qk_norm, partials(config.q_width(), config.head_dim));
        let most_partials = partials(config.hidden, config.hidden).max(head_partials);
        let chunk = tokens.div_ceil(tokens.div_ceil((options.logits_at_once / config.vocab).max(1)));
        let workspace = attention(config, options.sequences, options.seq_length).workspace_len();
        Self {
            tokens: slots.ids("tokens"),
            targets: slots.ids("targets"),
            positions: slots.ids("positions"),
            starts: slots.ids("sample starts"),
            rope_table: slots.f32("rope table", options.seq_length, only_if(config.rope.is_some(), config.head_dim)),
            normed: slots.per_token("normed", config.hidden),
            residual: slots.per_token("residual", config.hidden),
            activated: slots.per_token("activated", config.intermediate),
            normed_qk: slots.per_token("normed queries and keys", only_if(config.qk_norm, qk_width)),
            logits: slots.add("logits", Element::Compute, chunk, config.vocab.next_multiple_of(LOGITS_ALIGNMENT)),
            last_logits: slots.f32("last logits", 1, config.vocab),
            losses: slots.f32("losses", tokens, 1),
            loss_weights: slots.f32("loss weights", tokens, 1),
            d_attended: slots.per_token("gradient of attended", backward(config.q_width())),
            d_qkv: slots.per_token("gradient of qkv", backward(qk_width + config.kv_width())),
            attention_workspace: slots.f32("attention workspace", 1, backward(workspace)),
            norm_partials: slots.f32("norm partials", 1, backward(most_partials)),
            fp8: fp8::Shared::declare(slots, config, options),
        }
    }
}

pub(crate) fn attention(config: &Config, sequences: usize, seq_length: usize) -> Attention<'static> {
    Attention::new(sequences, seq_length, config.heads, config.kv_heads, config.head_dim)
}

/// One micro-batch, and the memory in which it is computed.
#[derive(Clone, Copy)]
pub(crate) struct Frame<'a> {
    pub config: &'a Config,
    pub shared: &'a Shared,
    pub batch: Batch<'a>,
    pub tensors: &'a [Tensor],
}

impl<'a> Frame<'a> {
    pub fn whole(self, slot: Slot) -> View<'a> {
        self.tensors[slot.0].view()
    }

    /// The rows that this batch's tokens take.
    pub fn rows(self, slot: Slot) -> Result<View<'a>> {
        self.whole(slot).slice_rows(0..self.batch.tokens.len())
    }

    pub fn positions(self) -> Result<Positions<'a>> {
        Ok(match self.batch.positions() {
            Some(_) => Positions::PerToken(self.rows(self.shared.positions)?),
            None => Positions::Sequences(self.batch.seq_length),
        })
    }

    pub fn attention(self, window: Option<usize>) -> Result<Attention<'a>> {
        let starts = self.batch.places.map(|_| self.rows(self.shared.starts)).transpose()?;
        Ok(attention(self.config, self.batch.sequences(), self.batch.seq_length).window(window).starts(starts))
    }
}

impl Slot {
    pub fn of(self, tensors: &[Tensor]) -> View<'_> {
        tensors[self.0].view()
    }
}
