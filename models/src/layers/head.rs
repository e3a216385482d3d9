//! The last unit: the final norm, the logits and the loss.
//!
//! Logits exist for one chunk of tokens at a time, and turn into their own gradient. So a chunk's forward and backward
//! pass both run in the backward visit.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Result, View, Write, ops};

use super::fp8::residual_gradient;
use super::norm::Norm;
use super::{Embedding, Parameters};
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(crate) struct Head {
    pub unit: UnitId,
    norm: Norm,
    pub weight: ParamId,
}

impl Head {
    pub fn declare(params: &mut Parameters, embedding: &Embedding) -> Self {
        let (config, unit) = (params.config, params.spec.unit("head"));
        let name = if config.family == Family::Llama { "model.norm" } else { "transformer.ln_f" };
        let norm = Norm::declare(params, unit, name, config.hidden);
        let weight = if config.tied {
            params.spec.opens(unit, embedding.unit);
            embedding.tokens
        } else {
            params.add(unit, "lm_head.weight".to_owned(), &[config.vocab, config.hidden], Init::normal(config.init_std))
        };
        Self { unit, norm, weight }
    }

    /// Completes the residual stream, from the last block's `middle`, in `input`, and leaves its norm in `normed`.
    pub fn forward(&self, unit: &Unit, frame: Frame, middle: View, input: View) -> Result<()> {
        let (residual, normed) = (frame.rows(frame.shared.residual)?, frame.rows(frame.shared.normed)?);
        self.norm.op(unit)?.add_forward(unit.stream(), residual, middle, input, normed)
    }

    /// The logits after `tokens`, of which there are at most one chunk.
    pub fn logits<'a>(&self, unit: &Unit, frame: Frame<'a>, tokens: Range<usize>) -> Result<View<'a>> {
        let logits = frame.whole(frame.shared.logits).slice_rows(0..tokens.len())?.slice_cols(0..frame.config.vocab)?;
        let normed = frame.rows(frame.shared.normed)?.slice_rows(tokens)?;
        ops::matmul(unit.stream(), normed, unit.weight(self.weight)?.t(), logits, Write::Set)?;
        Ok(logits)
    }

    /// Writes each token's loss, and no gradient.
    pub fn losses(&self, unit: &Unit, frame: Frame) -> Result<()> {
        chunks(frame).try_for_each(|tokens| self.chunk_losses(unit, frame, tokens, None, None).map(drop))
    }

    /// Writes each token's loss, and starts the backward pass of their sum, times `weights` and `scale`.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        frame: Frame,
        input: View,
        weights: Option<View>,
        scale: f32,
    ) -> Result<()> {
        let (normed, d_residual) = (frame.rows(frame.shared.normed)?, frame.rows(frame.shared.residual)?);
        for tokens in chunks(frame) {
            let d_logits = self.chunk_losses(unit, frame, tokens.clone(), weights, Some(scale))?;
            ops::matmul(
                unit.stream(),
                d_logits,
                unit.weight(self.weight)?,
                d_residual.slice_rows(tokens.clone())?,
                Write::Set,
            )?;
            unit.main_grad(self.weight)?.accumulate_matmul(d_logits, normed.slice_rows(tokens)?)?;
        }
        self.norm.backward_into(unit, frame, input, d_residual, residual_gradient(frame, frame.config.layers())?)
    }

    fn chunk_losses<'a>(
        &self,
        unit: &Unit,
        frame: Frame<'a>,
        tokens: Range<usize>,
        weights: Option<View>,
        scale: Option<f32>,
    ) -> Result<View<'a>> {
        let logits = self.logits(unit, frame, tokens.clone())?;
        let weights = weights.map(|weights| weights.slice_rows(tokens.clone())).transpose()?;
        let targets = frame.rows(frame.shared.targets)?.slice_rows(tokens.clone())?;
        let losses = frame.rows(frame.shared.losses)?.slice_rows(tokens)?;
        ops::cross_entropy(unit.stream(), logits, targets, weights, losses, scale)?;
        Ok(logits)
    }
}

fn chunks(frame: Frame) -> impl Iterator<Item = Range<usize>> {
    let (tokens, chunk) = (frame.batch.tokens.len(), frame.whole(frame.shared.logits).rows());
    (0..tokens).step_by(chunk).map(move |start| start..tokens.min(start + chunk))
}
