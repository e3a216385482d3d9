//! The tokens of one micro-batch.

use std::ops::Range;

use flatshard_kernels::ops::IGNORED;
use flatshard_kernels::{Result, ensure};

/// Sequences of equal length, one after the other.
#[derive(Clone, Copy, Debug, Hash)]
pub struct Batch<'a> {
    pub(crate) seq_length: usize,
    pub(crate) tokens: &'a [u32],
    pub(crate) targets: &'a [u32],
    /// Each token's place within its sample.
    pub(crate) places: Option<&'a [u32]>,
    position_ids: Option<&'a [u32]>,
}

impl<'a> Batch<'a> {
    /// The target of a token whose prediction does not count.
    pub const IGNORED: u32 = IGNORED;

    /// Sequences of `seq_length` tokens. `targets` holds the token that should follow each, or [`Batch::IGNORED`].
    pub fn new(seq_length: usize, tokens: &'a [u32], targets: &'a [u32]) -> Self {
        Self { seq_length, tokens, targets, places: None, position_ids: None }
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

    /// `None` if they count up in each sequence.
    pub(crate) fn positions(&self) -> Option<&'a [u32]> {
        self.position_ids.or(self.places)
    }

    pub(crate) fn sequences(&self) -> usize {
        self.tokens.len() / self.seq_length
    }

    /// Each token's place in its sequence.
    pub(crate) fn columns(&self) -> impl Iterator<Item = u32> + use<> {
        (0..self.seq_length as u32).cycle().take(self.tokens.len())
    }

    /// The tokens of each sample, which attend only to each other.
    pub(crate) fn samples(&self) -> Vec<Range<usize>> {
        let is_start = |&token: &usize| match self.places {
            Some(places) => places[token] == 0,
            None => token.is_multiple_of(self.seq_length),
        };
        let count = self.tokens.len();
        let edges: Vec<usize> = (0..count).filter(is_start).chain([count]).collect();
        edges.windows(2).map(|pair| pair[0]..pair[1]).collect()
    }

    pub(crate) fn check(&self, vocab: usize, most_sequences: usize, longest: usize) -> Result<()> {
        let length = self.seq_length;
        let count = self.tokens.len();
        ensure!(count > 0 && count.is_multiple_of(length), "{count} tokens are not one or more sequences of {length}");
        let fits_as_rows = length <= longest && self.sequences() <= most_sequences;
        let fits_end_to_end = self.places.is_some() && length == count && count <= most_sequences * longest;
        ensure!(
            fits_as_rows || fits_end_to_end,
            "a batch of {} x {length} tokens exceeds the {most_sequences} x {longest} that the model was declared for",
            self.sequences()
        );
        ensure!(self.targets.len() == count, "the batch has {count} tokens and {} targets", self.targets.len());
        let targets = self.targets.iter().filter(|&&target| target != IGNORED);
        let highest = self.tokens.iter().chain(targets).max().map_or(0, |&id| id as usize);
        ensure!(highest < vocab, "token {highest} is outside the model's vocabulary of {vocab}");

        let counts_up = |row: &[u32]| row[0] == 0 && row.windows(2).all(|pair| pair[1] == 0 || pair[1] == pair[0] + 1);
        ensure!(
            self.places.is_none_or(|places| places.len() == count && places.chunks(length).all(counts_up)),
            "there must be one position for each token, counting up from 0 in each sequence and each sample"
        );
        let Some(positions) = self.positions() else { return Ok(()) };
        ensure!(positions.len() == count, "the batch has {count} tokens and {} position ids", positions.len());
        let last = positions.iter().max().map_or(0, |&last| last as usize);
        ensure!(last < longest, "position {last} is past the length of {longest} that the model was declared for");
        Ok(())
    }
}
