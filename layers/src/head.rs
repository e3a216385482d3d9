//! The final norm, the logits and the cross-entropy loss.
//!
//! Logits exist for one chunk of tokens at a time, and turn into their own gradient. So a chunk's forward and backward
//! pass both run in the backward visit.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Result, View, Write, ops};

use crate::buffer::Buffer;
use crate::builder::{Builder, F32, NORMED, RESIDUAL};
use crate::context::Context;
use crate::embedding::{Embedding, EmbeddingConfig};
use crate::norm::{Norm, NormConfig};
use crate::residual::PendingAdd;

/// Rows of logits start at multiples of this many elements, as tensor cores need.
const LOGITS_ALIGNMENT: usize = 64;

/// From hidden states to logits, with the embedding's sizes and initialisation.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HeadConfig {
    /// The final norm.
    pub norm: NormConfig,
    /// The weight's name, if it has one of its own.
    pub weight: &'static str,
    /// Whether it uses the embedding's weight.
    pub is_tied: bool,
}

/// A language model's head.
#[derive(Debug)]
pub struct Head {
    pub(crate) unit: UnitId,
    norm: Norm,
    pub(crate) weight: ParamId,
    vocab_size: usize,
    /// `[tokens, hidden]`: the hidden states after the last block.
    input: Buffer,
    /// `[tokens, hidden]`
    normed: Buffer,
    /// `[tokens, hidden]`
    d_normed: Buffer,
    /// `[chunk, padded vocabulary]`. The loss turns it into its gradient in place.
    logits: Buffer,
    /// `[1, vocabulary]`, in fp32.
    last_logits: Buffer,
    /// `[tokens, 1]`
    losses: Buffer,
    /// `[tokens, 1]`
    loss_weights: Buffer,
}

impl Head {
    /// Declares its parameters in `unit`. `table` gives the sizes, and `tied_to` the weight if it has none.
    pub fn declare(
        builder: &mut Builder,
        unit: UnitId,
        config: &HeadConfig,
        table: &EmbeddingConfig,
        tied_to: Option<&Embedding>,
    ) -> Self {
        let &EmbeddingConfig { vocab_size, hidden_size, init_std, .. } = table;
        let norm = Norm::declare(builder, unit, &config.norm, hidden_size);
        let weight = match tied_to {
            None => builder.param(unit, config.weight, &[vocab_size, hidden_size], Init::normal(init_std)),
            Some(embedding) => {
                builder.spec.opens(unit, embedding.unit);
                embedding.weight
            }
        };
        let tokens = builder.settings.tokens();
        let chunks = tokens.div_ceil((builder.settings.logits_at_once / vocab_size).max(1));
        let padded_vocab = vocab_size.next_multiple_of(LOGITS_ALIGNMENT);
        Self {
            unit,
            norm,
            weight,
            vocab_size,
            input: builder.scratch("head input", hidden_size),
            normed: builder.scratch(NORMED, hidden_size),
            d_normed: builder.scratch(RESIDUAL, hidden_size),
            logits: builder.scratch_of("logits", Element::Compute, tokens.div_ceil(chunks), padded_vocab),
            last_logits: builder.scratch_of("last logits", F32, 1, vocab_size),
            losses: builder.scratch_of("losses", F32, tokens, 1),
            loss_weights: builder.scratch_of("loss weights", F32, tokens, 1),
        }
    }

    /// Runs the final norm. One of the methods below does the rest.
    pub fn forward(&self, unit: &Unit, cx: Context, hidden: PendingAdd) -> Result<()> {
        self.norm.add_forward(unit, hidden.addends(cx)?, cx.view(self.input)?, cx.view(self.normed)?)
    }

    /// Writes and returns the logits after the last token, in fp32.
    pub fn last_logits<'a>(&self, unit: &Unit, cx: Context<'a>) -> Result<View<'a>> {
        let logits = self.logits(unit, cx, cx.tokens() - 1..cx.tokens())?;
        let widened = cx.buffers.whole(self.last_logits)?;
        ops::convert(unit.stream(), logits, widened, Write::Set)?;
        Ok(widened)
    }

    /// Writes [`Self::losses`], and no gradient.
    pub fn compute_losses(&self, unit: &Unit, cx: Context) -> Result<()> {
        for tokens in self.chunks(cx) {
            self.cross_entropy(unit, cx, tokens, None, None)?;
        }
        Ok(())
    }

    /// `[tokens, 1]`: each token's loss, after [`Self::compute_losses`] or [`Self::backward`].
    pub fn losses<'a>(&self, cx: Context<'a>) -> Result<View<'a>> {
        cx.view(self.losses)
    }

    /// Writes [`Self::losses`], and runs the backward pass of their sum, each times its weight and `loss_scale`.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        weights: Option<&[f32]>,
        loss_scale: f32,
        d_input: View,
    ) -> Result<()> {
        let mut loss_weights = None;
        if let Some(weights) = weights {
            let on_device = cx.view(self.loss_weights)?;
            unit.stream().write(on_device, weights)?;
            loss_weights = Some(on_device);
        }
        let normed = cx.view(self.normed)?;
        let d_normed = cx.view(self.d_normed)?;
        for tokens in self.chunks(cx) {
            let d_logits = self.cross_entropy(unit, cx, tokens.clone(), loss_weights, Some(loss_scale))?;
            let d_chunk = d_normed.slice_rows(tokens.clone())?;
            ops::matmul(unit.stream(), d_logits, unit.weight(self.weight)?, d_chunk, Write::Set)?;
            unit.main_grad(self.weight)?.accumulate_matmul(d_logits, normed.slice_rows(tokens)?)?;
        }
        self.norm.backward(unit, cx, cx.view(self.input)?, d_normed, d_input)
    }

    fn chunks(&self, cx: Context) -> impl Iterator<Item = Range<usize>> + use<> {
        let tokens = cx.tokens();
        let chunk = self.logits.rows;
        (0..tokens).step_by(chunk).map(move |start| start..tokens.min(start + chunk))
    }

    /// The logits after `tokens`, of which there are at most one chunk.
    fn logits<'a>(&self, unit: &Unit, cx: Context<'a>, tokens: Range<usize>) -> Result<View<'a>> {
        let logits = cx.buffers.whole(self.logits)?.slice_rows(0..tokens.len())?.slice_cols(0..self.vocab_size)?;
        let normed = cx.view(self.normed)?.slice_rows(tokens)?;
        ops::matmul(unit.stream(), normed, unit.weight(self.weight)?.t(), logits, Write::Set)?;
        Ok(logits)
    }

    /// Writes a chunk's losses. With a `loss_scale`, what it returns is the gradient of the chunk's logits.
    fn cross_entropy<'a>(
        &self,
        unit: &Unit,
        cx: Context<'a>,
        tokens: Range<usize>,
        weights: Option<View>,
        loss_scale: Option<f32>,
    ) -> Result<View<'a>> {
        let logits = self.logits(unit, cx, tokens.clone())?;
        let weights = weights.map(|weights| weights.slice_rows(tokens.clone())).transpose()?;
        let targets = cx.view(cx.inputs.targets)?.slice_rows(tokens.clone())?;
        let losses = self.losses(cx)?.slice_rows(tokens)?;
        ops::cross_entropy(unit.stream(), logits, targets, weights, losses, loss_scale)?;
        Ok(logits)
    }
}
