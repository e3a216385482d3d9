//! A stock model on an engine, and what can be done with one micro-batch of it.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher, Hash};
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_collectives::World;
use flatshard_fsdp::{Fsdp, MicroBatch};
use flatshard_kernels::{Result, ensure};
use flatshard_layers::internal::Decoder;
use flatshard_layers::{self as nn, Gradients, Loss, ModelOptions, RoutingReport};

use crate::backbone::Backbone;
use crate::batch::Batch;
use crate::blueprint::Blueprint;
use crate::config::Config;

/// A decoder-only transformer on the engine. Each method takes the pass of one micro-batch.
///
/// For its hidden states, all its logits, or heads of one's own, build a graph on a [`Backbone`].
#[derive(Debug)]
pub struct LanguageModel {
    backbone: Backbone,
    head: Loss,
    model: nn::Model,
    pub(crate) decoder: Option<Decoder>,
    pub(crate) options: ModelOptions,
    /// The hash of the micro-batch whose activations wait for [`Self::backward`], or 0.
    waiting: AtomicU64,
}

impl LanguageModel {
    /// Joins a model to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: Blueprint, fsdp: &Fsdp) -> Result<Self> {
        let Blueprint { backbone, head, graph, decoder, options } = blueprint;
        let model = nn::Model::new(graph, fsdp)?;
        let decoder = decoder.map(|decoder| Decoder::new(decoder, fsdp)).transpose()?;
        Ok(Self { backbone, head, model, decoder, options, waiting: AtomicU64::new(0) })
    }

    /// Loads the safetensors files of a model folder. Each rank reads only its own shards, and refuses a weight that is
    /// not finite. Other parameters of the engine, such as a head of one's own, are loaded if the folder has them, and
    /// otherwise keep their values.
    pub fn load_weights(&self, fsdp: &mut Fsdp, folder: impl AsRef<Path>) -> Result<()> {
        self.backbone.load_weights(fsdp, folder)
    }

    /// As [`nn::Model::load_adapter`]. Collective.
    pub fn load_adapter(&self, fsdp: &mut Fsdp, adapter: &nn::Adapter) -> Result<()> {
        self.model.load_adapter(fsdp, adapter)
    }

    /// Runs the forward and backward pass of the cross-entropy loss, and adds that loss to the step's.
    pub fn train(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        self.model.train(pass, &self.begin(batch)?)
    }

    /// Runs the forward pass, and adds the cross-entropy loss to that of the evaluation.
    pub fn evaluate(&self, pass: &mut MicroBatch, batch: Batch) -> Result<()> {
        self.model.evaluate(pass, &self.begin(batch)?)
    }

    /// Runs the forward pass, waits for it, and returns the log-probability of each target: 0 for an ignored one.
    /// For a loss of one's own, follow it with [`Self::backward`] in the same pass.
    pub fn log_probabilities(&self, pass: &mut MicroBatch, batch: Batch) -> Result<Vec<f32>> {
        self.log_probabilities_with(pass, batch, true)
    }

    pub(crate) fn log_probabilities_with(&self, pass: &mut MicroBatch, batch: Batch, adapts: bool) -> Result<Vec<f32>> {
        let inputs = self.begin(batch)?;
        self.model.forward(pass, &if adapts { inputs } else { inputs.without_adapters() })?;
        let losses = self.model.losses(self.head)?;
        if pass.is_training() {
            self.waiting.store(hash(pass, batch), Ordering::Relaxed);
        }
        Ok(losses.into_iter().map(|loss| 0.0 - loss).collect())
    }

    /// Runs the backward pass that belongs to [`Self::log_probabilities`] of the same `batch`. `gradients` holds the
    /// derivative of the loss by each log-probability. The step divides by the count that its `finish` is given.
    /// No balance loss is added.
    pub fn backward(&self, pass: &mut MicroBatch, batch: Batch, gradients: &[f32]) -> Result<()> {
        self.backward_with_balance(pass, batch, gradients, 0)
    }

    /// The same with any balance loss, for a micro-batch that adds `counted` to the step's count.
    pub(crate) fn backward_with_balance(
        &self,
        pass: &mut MicroBatch,
        batch: Batch,
        gradients: &[f32],
        counted: usize,
    ) -> Result<()> {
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
        let of_losses: Vec<f32> = gradients.iter().map(|gradient| -gradient).collect();
        self.model.backward(pass, Gradients::new().of_losses(self.head, &of_losses).balance_loss(counted as f32))
    }

    /// Runs the forward pass of one sequence, waits for it, and returns the logits of the token after it.
    pub fn next_logits(&self, pass: &mut MicroBatch, tokens: &[u32]) -> Result<Vec<f32>> {
        self.waiting.store(0, Ordering::Relaxed);
        let batch = Batch::new(tokens.len(), tokens, &[]).layout()?.ids(self.backbone.tokens(), tokens);
        self.model.forward_with_logits(pass, &batch, self.head, |logits| logits.read(tokens.len() - 1..tokens.len()))
    }

    /// As [`nn::Model::take_routing`]. Collective.
    pub fn take_routing(&self, world: &World) -> Result<Option<RoutingReport>> {
        self.model.take_routing(world)
    }

    pub(crate) fn config(&self) -> &Config {
        &self.backbone.config
    }

    /// Forgets the activations that a forward pass of `batch` will overwrite.
    fn begin<'a>(&self, batch: Batch<'a>) -> Result<nn::Batch<'a>> {
        self.waiting.store(0, Ordering::Relaxed);
        self.backbone.batch(batch)
    }
}

fn hash(pass: &MicroBatch, batch: Batch) -> u64 {
    hash_of(&(pass.id(), batch)) | 1
}

/// The same on every rank.
pub(crate) fn hash_of(value: &(impl Hash + ?Sized)) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}
