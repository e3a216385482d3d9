//! The samples that one rank trains on at once.

use std::ops::Range;

/// The target of a token whose prediction does not count.
pub const IGNORED: u32 = u32::MAX;

/// A token's place in its sample fits into this many bits.
const PLACE_BITS: u32 = 24;

/// What changes where a document ends within a sample, by the names of Megatron's flags.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize)]
pub(crate) struct DocumentEnds {
    pub reset_attention_mask: bool,
    pub reset_position_ids: bool,
    /// The token after the end does not count.
    pub eod_mask_loss: bool,
}

/// Samples laid end to end.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MicroBatchData {
    /// What the model reads.
    pub tokens: Vec<u32>,
    /// The token that follows each of them, or [`IGNORED`] where that does not count.
    pub targets: Vec<u32>,
    /// The position id of each.
    pub positions: Vec<u32>,
    /// How many of the tokens before it each one attends to.
    pub context: Vec<u32>,
    /// A number for each of the [attention spans](Self::attention_spans), which says where in the run it stands,
    /// whichever rank and micro-batch it went to. Dropout is keyed by it.
    pub sample_ids: Vec<u64>,
    /// If there is any padding: false for that, so that it reaches no router's balance loss.
    pub attention_mask: Option<Vec<bool>>,
    /// Where each chat, or each stretch of a stream, starts.
    starts: Vec<usize>,
    /// How many tokens at the end belong to no sample.
    padding: usize,
}

impl MicroBatchData {
    /// How many tokens count in the loss.
    pub fn counted(&self) -> u64 {
        self.targets.iter().filter(|&&target| target != IGNORED).count() as u64
    }

    /// The lengths of the stretches within which tokens attend to each other.
    pub fn attention_spans(&self) -> impl Iterator<Item = usize> {
        self.context.chunk_by(|_, &next| next > 0).map(<[u32]>::len)
    }

    /// Where each chat, or each stretch of a stream, lies among the tokens. Padding lies in none.
    pub fn sample_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let ends = self.starts.iter().copied().skip(1).chain([self.tokens.len() - self.padding]);
        self.starts.iter().zip(ends).map(|(&start, end)| start..end)
    }

    /// The tokens of each sample up to its last one that counts, each with whether it does.
    pub fn samples(&self) -> impl Iterator<Item = Vec<(u32, bool)>> {
        self.sample_ranges().map(|Range { start, end }| {
            let end = (start..end).rfind(|&at| self.targets[at] != IGNORED).map_or(start, |last| last + 1);
            let next = |at: usize| match self.targets[at] {
                IGNORED => (self.tokens[at + 1], false),
                target => (target, true),
            };
            [(self.tokens[start], false)].into_iter().chain((start..end).map(next)).collect()
        })
    }

    /// Appends a sample: its tokens, each with whether it counts. It takes one place less than it has tokens.
    pub(crate) fn push(&mut self, sample: &[(u32, bool)]) {
        self.starts.push(self.tokens.len());
        for (place, pair) in (0..).zip(sample.windows(2)) {
            let (next, counts) = pair[1];
            self.tokens.push(pair[0].0);
            self.targets.push(if counts { next } else { IGNORED });
            self.positions.push(place);
            self.context.push(place);
        }
    }

    /// Appends a stretch of a stream, in which a new document starts at each of the rising indices `firsts`.
    pub(crate) fn push_stream(&mut self, tokens: &[u32], firsts: &[usize], ends: DocumentEnds) {
        let start = self.tokens.len();
        self.push(&Vec::from_iter(tokens.iter().map(|&token| (token, true))));
        let places = tokens.len() - 1;
        for (number, &first) in firsts.iter().enumerate() {
            if ends.eod_mask_loss {
                self.targets[start + first - 1] = IGNORED;
            }
            let next = firsts.get(number + 1).map_or(places, |&next| next);
            for (place, at) in (0..).zip(start + first..start + next) {
                if ends.reset_attention_mask {
                    self.context[at] = place;
                }
                if ends.reset_position_ids {
                    self.positions[at] = place;
                }
            }
        }
    }

    /// Treats a padding token as Megatron does, from token `first` on.
    pub(crate) fn mask_pad_token(&mut self, first: usize, pad_token: u32) {
        for (token, target) in self.tokens[first..].iter_mut().zip(&mut self.targets[first..]) {
            if *token == pad_token {
                *token = 0;
            }
            if *target == pad_token {
                *target = IGNORED;
            }
        }
    }

    /// Gives ids to the attention spans from token `first` on, which are those of the run's sample at `position`.
    pub(crate) fn number_spans(&mut self, first: usize, position: u64) {
        let span_starts = (0..).zip(&self.context[first..]).filter(|&(_, &context)| context == 0);
        self.sample_ids.extend(span_starts.map(|(place, _)| position << PLACE_BITS | place));
    }

    /// Fills it up to `length` with tokens that attend to nothing and do not count.
    pub(crate) fn pad(&mut self, length: usize) {
        self.padding = length.saturating_sub(self.tokens.len());
        self.attention_mask = (self.padding > 0).then(|| (0..length).map(|token| token < self.tokens.len()).collect());
        self.sample_ids.resize(self.sample_ids.len() + self.padding, 0);
        self.tokens.resize(length, 0);
        self.targets.resize(length, IGNORED);
        self.positions.resize(length, 0);
        self.context.resize(length, 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn padding_is_masked_and_a_target_that_does_not_count_is_not() {
        let mut batch = MicroBatchData::default();
        batch.push(&[(5, false), (6, true), (7, false)]);
        batch.pad(2);
        assert_eq!(batch.attention_mask, None);
        batch.pad(3);
        assert_eq!(batch.attention_mask, Some(vec![true, true, false]));
    }
}
