//! A stock model on an engine, and what can be done with one micro-batch of it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_fsdp::{Fsdp, MicroBatch, Unit};
use flatshard_kernels::{Result, ensure};
use flatshard_layers::{Batch, Buffers, Context, Decoder};

use crate::blueprint::Blueprint;
use crate::weights;

/// A decoder-only transformer on the engine. Each method takes the pass of one micro-batch.
#[derive(Debug)]
pub struct LanguageModel {
    blueprint: Blueprint,
    buffers: Buffers,
    /// The hash of the micro-batch whose activations wait for [`Self::backward`], or 0.
    waiting: AtomicU64,
}

impl LanguageModel {
    /// Joins a model to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: Blueprint, fsdp: &Fsdp) -> Result<Self> {
        let buffers = Buffers::new(&blueprint.activations, fsdp)?;
        blueprint.decoder.initialise(fsdp.device().stream(), &buffers)?;
        Ok(Self { blueprint, buffers, waiting: AtomicU64::new(0) })
    }

    /// Loads the safetensors files of a model folder. Each rank reads only its own shards, and refuses a weight that is
    /// not finite. Other parameters of the engine, such as a head of one's own, keep their values.
    pub fn load_weights(&self, fsdp: &mut Fsdp, folder: impl AsRef<Path>) -> Result<()> {
        weights::load(&self.blueprint, fsdp, folder.as_ref())
    }

    /// Runs the forward and backward pass of the cross-entropy loss, and adds that loss to the step's.
    pub fn train(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        let cx = self.context(batch)?;
        self.forward(pass, cx, |_| Ok(()))?;
        self.decoder().backward(pass, cx, None)
    }

    /// Runs the forward pass, and adds the cross-entropy loss to that of the evaluation.
    pub fn evaluate(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        let cx = self.context(batch)?;
        let head = self.decoder().head();
        self.forward(pass, cx, |unit| head.compute_losses(unit, cx))?;
        pass.add_loss(head.losses(cx)?)
    }

    /// Runs the forward pass, waits for it, and returns the log-probability of each target: 0 for an ignored one.
    /// For a loss of one's own, follow it with [`Self::backward`] in the same pass.
    pub fn log_probabilities(&self, pass: &mut MicroBatch, batch: Batch) -> Result<Vec<f32>> {
        let cx = self.context(batch)?;
        let head = self.decoder().head();
        let losses = self.forward(pass, cx, |unit| {
            head.compute_losses(unit, cx)?;
            unit.stream().read::<f32>(head.losses(cx)?)
        })?;
        if pass.is_training() {
            self.waiting.store(hash(pass, batch), Ordering::Relaxed);
        }
        Ok(losses.into_iter().map(|loss| 0.0 - loss).collect())
    }

    /// Runs the backward pass that belongs to [`Self::log_probabilities`] of the same `batch`. `gradients` holds the
    /// derivative of the loss by each log-probability. The step divides by the count that its `finish` is given.
    pub fn backward(&self, pass: &mut MicroBatch, batch: Batch, gradients: &[f32]) -> Result<()> {
        let cx = self.context(batch)?;
        let tokens = cx.tokens();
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
        self.decoder().backward(pass, cx, Some(&weights))
    }

    /// Runs the forward pass of one sequence, waits for it, and returns the logits of the token after it.
    pub fn next_logits(&self, pass: &mut MicroBatch, tokens: &[u32]) -> Result<Vec<f32>> {
        let cx = self.context(Batch::new(tokens.len(), tokens, tokens))?;
        self.forward(pass, cx, |unit| unit.stream().read(self.decoder().head().last_logits(unit, cx)?))
    }

    fn decoder(&self) -> &Decoder {
        &self.blueprint.decoder
    }

    fn context<'a>(&'a self, batch: Batch<'a>) -> Result<Context<'a>> {
        self.decoder().context(&self.buffers, batch)
    }

    fn forward<T>(&self, pass: &mut MicroBatch, cx: Context, at_head: impl FnOnce(&Unit) -> Result<T>) -> Result<T> {
        self.waiting.store(0, Ordering::Relaxed);
        self.decoder().forward(pass, cx, at_head)
    }
}

fn hash(pass: &MicroBatch, batch: Batch) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one((pass.id(), batch)) | 1
}
