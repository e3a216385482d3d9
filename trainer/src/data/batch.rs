//! The rows that one rank trains on at once.

use flatshard_kernels::Result;
use flatshard_kernels::ops::IGNORED;

/// Rows of `seq_length` places, one after the other.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MicroBatch {
    /// The places in a row.
    pub seq_length: usize,
    /// What the model reads.
    pub tokens: Vec<u32>,
    /// The token that follows each of them, or [`IGNORED`] where that does not count.
    pub targets: Vec<u32>,
    /// Each token's place within its own sample.
    pub positions: Vec<u32>,
    /// Whether some row holds more than one sample.
    pub packed: bool,
}

impl MicroBatch {
    /// How many tokens count in the loss.
    pub fn counted(&self) -> u64 {
        self.targets.iter().filter(|&&target| target != IGNORED).count() as u64
    }

    /// The tokens of each sample up to its last one that counts, each with whether it does.
    pub fn samples(&self) -> impl Iterator<Item = Vec<(u32, bool)>> {
        let starts = (0..self.tokens.len()).filter(|&at| self.positions[at] == 0);
        starts.map(|start| {
            let places = (start..self.tokens.len()).take_while(|&at| at == start || self.positions[at] > 0);
            let last = places.filter(|&at| self.targets[at] != IGNORED).last();
            let next = |at: usize| match self.targets[at] {
                IGNORED => (self.tokens[at + 1], false),
                target => (target, true),
            };
            [(self.tokens[start], false)]
                .into_iter()
                .chain((start..last.map_or(start, |last| last + 1)).map(next))
                .collect()
        })
    }

    /// Appends a sample: its tokens, each with whether it counts. It takes one place less than it has tokens.
    pub(super) fn push(&mut self, sample: impl Iterator<Item = Result<(u32, bool)>>) -> Result<()> {
        self.packed |= !self.tokens.len().is_multiple_of(self.seq_length);
        let mut previous = None;
        for (index, next) in sample.enumerate() {
            let (token, counts) = next?;
            if let Some(previous) = previous.replace(token) {
                self.tokens.push(previous);
                self.targets.push(if counts { token } else { IGNORED });
                self.positions.push(index as u32 - 1);
            }
        }
        Ok(())
    }

    /// Fills the last row. The padding continues its last sample, which, attention being causal, never sees it.
    pub(super) fn pad_row(&mut self) {
        let length = self.tokens.len().next_multiple_of(self.seq_length);
        let next = self.positions.last().map_or(0, |last| last + 1);
        self.positions.extend((next..).take(length - self.tokens.len()));
        self.tokens.resize(length, 0);
        self.targets.resize(length, IGNORED);
    }
}
