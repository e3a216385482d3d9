//! The graph and the memory that a language model generates with.
//!
//! Note [Generation has a graph of its own]
//! It has the same layers on the same weights as the model's first graph, and keeps nothing for a backward pass. So its
//! buffers are few, and all of the first graph's memory is free for them, for the cache and for the gathered weights.

use flatshard_fsdp::{Fsdp, ModelSpec};
use flatshard_kernels::Result;
use flatshard_kernels::ops::{Draw, Sampler};

use crate::buffer::{Buffer, Buffers};
use crate::builder::{F32, U32};
use crate::graph::{Blueprint, Graph};
use crate::options::{GenerationRoom, ModelOptions};

/// How many tokens a sample may ban beyond one for each of its own.
pub(super) const EXTRA_BANS: usize = 4096;

/// The most passes that are queued before the host reads their tokens.
pub(super) const PASSES_AHEAD: usize = 8;

/// A [`Decoder`] that is declared and has no memory yet.
#[derive(Debug)]
pub struct DecoderBlueprint {
    pub(super) graph: Blueprint,
    pub(super) room: GenerationRoom,
    /// `[samples, words]`: a [`Draw`] for each.
    pub(super) draws: Buffer,
    /// The tokens that those name.
    pub(super) marked: Buffer,
    pub(super) workspace: Buffer,
    /// `[PASSES_AHEAD, samples]`: the tokens of the passes that the host has yet to read.
    pub(super) unread_tokens: Buffer,
    /// The same for their losses.
    pub(super) unread_losses: Buffer,
}

impl DecoderBlueprint {
    /// `None` if the `first` graph's options have no generation. `add_layers` must add the same layers again: a language
    /// model with causal attention and a head.
    pub fn new(
        spec: &mut ModelSpec,
        first: &Blueprint,
        vocab_size: usize,
        add_layers: impl FnOnce(&mut Graph) -> Result<()>,
    ) -> Result<Option<Self>> {
        let Some(mut room) = first.options.generation else { return Ok(None) };
        room.samples = room.samples.min(first.options.tokens());
        let logits_at_once = Some(room.samples.saturating_mul(vocab_size));
        let options = ModelOptions { forward_only: true, fp8_head: false, logits_at_once, ..first.options.clone() };
        let mut graph = Graph::new(spec, &options);
        let builder = graph.builder();
        builder.follow(&first.as_first_graph, &first.parameters);
        let draws = builder.scratch_of("draws", U32, room.samples, Draw::WORDS);
        let marked = builder.scratch_of("marked tokens", U32, room.samples, 2 * options.seq_length + EXTRA_BANS);
        let workspace =
            builder.scratch_of("sampling workspace", U32, room.samples, Sampler::workspace_cols(vocab_size));
        let unread_tokens = builder.scratch_of("unread tokens", U32, PASSES_AHEAD, room.samples);
        let unread_losses = builder.scratch_of("unread losses", F32, PASSES_AHEAD, room.samples);
        add_layers(&mut graph)?;
        Ok(Some(Self { graph: graph.finish()?, room, draws, marked, workspace, unread_tokens, unread_losses }))
    }
}

/// A language model that generates, on the engine.
#[derive(Debug)]
pub struct Decoder {
    pub(super) blueprint: DecoderBlueprint,
    pub(super) buffers: Buffers,
}

impl Decoder {
    /// Joins it to the engine that was built from the spec in which it is declared.
    pub fn new(blueprint: DecoderBlueprint, fsdp: &Fsdp) -> Result<Self> {
        let buffers = Buffers::new(&blueprint.graph.activations, fsdp)?;
        blueprint.graph.ropes.initialise(fsdp.device().stream(), &buffers)?;
        Ok(Self { blueprint, buffers })
    }

    /// What it has memory for.
    pub fn room(&self) -> GenerationRoom {
        self.blueprint.room
    }

    /// Those that it was declared with. A pass takes the tokens of a micro-batch, and a sample those of a sequence.
    pub fn options(&self) -> &ModelOptions {
        &self.blueprint.graph.options
    }

    /// The lengths after which what the cache holds of a sample is no longer right.
    pub fn lengths_that_void_the_cache(&self) -> impl Iterator<Item = usize> {
        self.blueprint.graph.ropes.short_lengths()
    }
}
