//! The tokens of one micro-batch of a language model.

use std::ops::Range;

use flatshard_kernels::{Result, ensure};
use flatshard_layers as nn;

/// Sequences of equal length, one after the other.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Batch<'a> {
    seq_length: usize,
    pub(crate) tokens: &'a [u32],
    pub(crate) targets: &'a [u32],
    /// Each token's place within its sample.
    places: Option<&'a [u32]>,
    position_ids: Option<&'a [u32]>,
    attention_mask: Option<&'a [bool]>,
    sample_ids: Option<&'a [u64]>,
}

impl<'a> Batch<'a> {
    /// The target of a token whose prediction does not count.
    pub const IGNORED: u32 = nn::Batch::IGNORED;

    /// Sequences of `seq_length` tokens. `targets` holds the token that should follow each, or [`Batch::IGNORED`].
    pub fn new(seq_length: usize, tokens: &'a [u32], targets: &'a [u32]) -> Self {
        Self { seq_length, tokens, targets, places: None, position_ids: None, attention_mask: None, sample_ids: None }
    }

    /// Packs several samples into a sequence, without attention between them. `positions` holds each token's place
    /// within its sample, so a 0 starts a sample.
    ///
    /// Only the samples are then bound by the model's declared length. One sequence may hold all the tokens of a
    /// micro-batch, so that none is padding.
    #[must_use]
    pub fn packed(self, positions: &'a [u32]) -> Self {
        Self { places: Some(positions), ..self }
    }

    /// Gives RoPE or the position embeddings these positions, whatever each token attends to.
    #[must_use]
    pub fn position_ids(self, position_ids: &'a [u32]) -> Self {
        Self { position_ids: Some(position_ids), ..self }
    }

    /// Is false for each token that is padding, before or after its sample. Attention and the loss leave those out.
    #[must_use]
    pub fn attention_mask(self, is_real: &'a [bool]) -> Self {
        Self { attention_mask: Some(is_real), ..self }
    }

    /// A number for each sample, such as its place in the data. Dropout then treats a sample alike in whichever
    /// micro-batch and rank it lies.
    #[must_use]
    pub fn sample_ids(self, ids: &'a [u64]) -> Self {
        Self { sample_ids: Some(ids), ..self }
    }

    /// The tokens of each sample that is not all padding.
    pub(crate) fn samples(&self) -> Vec<Range<usize>> {
        let starts_sample = |token: usize| match self.places {
            Some(places) => places.get(token) == Some(&0),
            None => token.is_multiple_of(self.seq_length),
        };
        let count = self.tokens.len();
        let edges = Vec::from_iter((0..count).filter(|&token| starts_sample(token)).chain([count]));
        let is_real = |token: usize| self.attention_mask.is_none_or(|mask| mask.get(token) == Some(&true));
        edges.windows(2).map(|pair| pair[0]..pair[1]).filter(|tokens| tokens.clone().any(is_real)).collect()
    }

    /// The same sequences and samples, without any data yet, for a model of one's own layers.
    pub fn layout(&self) -> Result<nn::Batch<'a>> {
        let length = self.seq_length;
        let count = self.tokens.len();
        ensure!(count > 0 && count.is_multiple_of(length), "{count} tokens are not one or more sequences of {length}");
        let mut batch = nn::Batch::new(count / length, length);
        if let Some(places) = self.places {
            batch = batch.packed(places);
        }
        if let Some(position_ids) = self.position_ids {
            batch = batch.position_ids(position_ids);
        }
        if let Some(is_real) = self.attention_mask {
            batch = batch.attention_mask(is_real);
        }
        if let Some(ids) = self.sample_ids {
            batch = batch.sample_ids(ids);
        }
        Ok(batch)
    }
}
