//! A whole model's way through the engine's units.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_fsdp::{Fsdp, MicroBatch, Unit};
use flatshard_kernels::{Result, Tensor, Write, ensure, ops};

use crate::buffers::Frame;
use crate::{Batch, Blueprint};

/// A decoder-only transformer on the engine. Each method takes the pass of one micro-batch.
#[derive(Debug)]
pub struct LanguageModel {
    pub(crate) blueprint: Blueprint,
    tensors: Vec<Tensor>,
    /// The hash of the micro-batch whose activations wait for [`Self::backward`], or 0.
    waiting: AtomicU64,
}

impl LanguageModel {
    /// Joins a model to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: Blueprint, fsdp: &Fsdp) -> Result<Self> {
        let tensors = blueprint.activations.iter().map(|&id| fsdp.activation(id)).collect::<Result<Vec<_>>>()?;
        if let Some(rope) = &blueprint.config.rope {
            let table = rope.table(blueprint.options.seq_length, blueprint.config.head_dim);
            fsdp.device().stream().write(blueprint.shared.rope_table.of(&tensors), &table)?;
        }
        Ok(Self { blueprint, tensors, waiting: AtomicU64::new(0) })
    }

    /// Runs the forward and backward pass of the cross-entropy loss, and adds that loss to the step's.
    pub fn train(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        let frame = self.frame(batch)?;
        self.forward(pass, frame, |_| Ok(()))?;
        self.backward_from_head(pass, frame, None)
    }

    /// Runs the forward pass, and adds the cross-entropy loss to that of the evaluation.
    pub fn evaluate(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        let frame = self.frame(batch)?;
        self.forward(pass, frame, |unit| self.blueprint.head.losses(unit, frame))?;
        pass.add_loss(frame.rows(frame.shared.losses)?)
    }

    /// Runs the forward pass, waits for it, and returns the log-probability of each target: 0 for an ignored one.
    /// For a loss of one's own, follow it with [`Self::backward`] in the same pass.
    pub fn log_probabilities(&self, pass: &mut MicroBatch, batch: Batch) -> Result<Vec<f32>> {
        let frame = self.frame(batch)?;
        let losses = self.forward(pass, frame, |unit| {
            self.blueprint.head.losses(unit, frame)?;
            unit.stream().read::<f32>(frame.rows(frame.shared.losses)?)
        })?;
        self.waiting.store(if pass.is_training() { hash(pass, batch) } else { 0 }, Ordering::Relaxed);
        Ok(losses.into_iter().map(|loss| 0.0 - loss).collect())
    }

    /// Runs the backward pass that belongs to [`Self::log_probabilities`] of the same `batch`. `gradients` holds the
    /// derivative of the loss by each log-probability. The step divides by the count that its `finish` is given.
    pub fn backward(&self, pass: &mut MicroBatch, batch: Batch, gradients: &[f32]) -> Result<()> {
        let tokens = batch.tokens.len();
        ensure!(
            gradients.len() == tokens,
            "the batch has {tokens} tokens, and there are {} gradients",
            gradients.len()
        );
        ensure!(
            self.waiting.swap(0, Ordering::Relaxed) == hash(pass, batch),
            "backward must follow log_probabilities of the same batch, in the same micro-batch of a step"
        );
        let weights: Vec<f32> = gradients.iter().map(|gradient| -gradient).collect();
        self.backward_from_head(pass, self.frame(batch)?, Some(&weights))
    }

    /// Runs the forward pass of one sequence, waits for it, and returns the logits of the token after it.
    pub fn next_logits(&self, pass: &mut MicroBatch, tokens: &[u32]) -> Result<Vec<f32>> {
        let frame = self.frame(Batch::new(tokens.len(), tokens, tokens))?;
        self.forward(pass, frame, |unit| {
            let logits = self.blueprint.head.logits(unit, frame, tokens.len() - 1..tokens.len())?;
            let widened = frame.whole(frame.shared.last_logits);
            ops::convert(unit.stream(), logits, widened, Write::Set)?;
            unit.stream().read(widened)
        })
    }

    fn frame<'a>(&'a self, batch: Batch<'a>) -> Result<Frame<'a>> {
        let Blueprint { config, options, shared, .. } = &self.blueprint;
        batch.check(config.vocab, options.sequences, options.seq_length)?;
        Ok(Frame { config, shared, batch, tensors: &self.tensors })
    }

    /// Visits each unit, and runs `at_head` after the final norm.
    fn forward<T>(&self, pass: &mut MicroBatch, frame: Frame, at_head: impl FnOnce(&Unit) -> Result<T>) -> Result<T> {
        let Blueprint { embedding, blocks, head, head_input, .. } = &self.blueprint;
        self.waiting.store(0, Ordering::Relaxed);
        pass.forward(embedding.unit, |unit| embedding.forward(unit, frame, frame.rows(blocks[0].1.input)?))?;
        let mut previous = None;
        for (block, saved) in blocks {
            pass.forward(block.unit, |unit| block.forward(unit, frame, saved, previous))?;
            previous = Some(saved);
        }
        pass.forward(head.unit, |unit| {
            head.forward(unit, frame, frame.rows(blocks[blocks.len() - 1].1.middle)?, frame.rows(*head_input)?)?;
            at_head(unit)
        })
    }

    /// With `weights` on the tokens' losses, the caller has its own loss and reports it.
    fn backward_from_head(&self, pass: &mut MicroBatch, frame: Frame, weights: Option<&[f32]>) -> Result<()> {
        let Blueprint { embedding, blocks, head, head_input, options, frozen_units, .. } = &self.blueprint;
        ensure!(!options.forward_only, "the model was declared as forward_only, so it has no backward pass");
        let (scale, on_device) = (pass.loss_scale(), frame.rows(frame.shared.loss_weights)?);
        pass.backward(head.unit, |unit| {
            weights.map_or(Ok(()), |weights| unit.stream().write(on_device, weights))?;
            head.backward(unit, frame, frame.rows(*head_input)?, weights.map(|_| on_device), scale)
        })?;
        if weights.is_none() {
            pass.add_loss(frame.rows(frame.shared.losses)?)?;
        }
        for (layer, (block, saved)) in blocks.iter().enumerate().skip(frozen_units.saturating_sub(1)).rev() {
            pass.backward(block.unit, |unit| {
                // The shared activations still hold the last block's values.
                if options.recompute && layer + 1 < blocks.len() {
                    block.recompute(unit, frame, saved)?;
                }
                block.backward(unit, frame, saved)
            })?;
        }
        if *frozen_units > 0 { Ok(()) } else { pass.backward(embedding.unit, |unit| embedding.backward(unit, frame)) }
    }
}

fn hash(pass: &MicroBatch, batch: Batch) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((pass.id(), batch)) | 1
}
