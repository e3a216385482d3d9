//! A micro-batch of data, and the form in which a stock model takes it.

use std::ops::Range;

use flatshard_data::IGNORED;
use flatshard_models::Batch;

/// Samples laid end to end, which one rank computes at once. A sample's last token is only a target.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct MicroBatchData {
    inner: flatshard_data::MicroBatchData,
    row_length: usize,
}

impl MicroBatchData {
    pub(crate) fn new(inner: flatshard_data::MicroBatchData, row_length: usize) -> Self {
        Self { inner, row_length }
    }

    /// What a stock model takes, if it was declared for the loader's `model_options`.
    ///
    /// To the model each span of attention is a sample, and so has its own row after pooling: each chat, each document
    /// or part of one, and each token of padding.
    pub fn batch(&self) -> Batch<'_> {
        model_batch(&self.inner, self.row_length)
    }

    /// What the model reads.
    pub fn tokens(&self) -> &[u32] {
        &self.inner.tokens
    }

    /// The token that follows each of them, or [`Batch::IGNORED`] where that does not count.
    pub fn targets(&self) -> &[u32] {
        &self.inner.targets
    }

    /// The position id of each.
    pub fn positions(&self) -> &[u32] {
        &self.inner.positions
    }

    /// How many of the tokens before it each one attends to. A 0 starts a span of attention.
    pub fn context(&self) -> &[u32] {
        &self.inner.context
    }

    /// A number for each span of attention, which says where in the run it stands, whichever rank and micro-batch it went
    /// to. Dropout is keyed by it.
    pub fn sample_ids(&self) -> &[u64] {
        &self.inner.sample_ids
    }

    /// Where each chat, or each stretch of text, lies among the tokens. What follows the last one is padding.
    pub fn sample_ranges(&self) -> impl Iterator<Item = Range<usize>> {
        self.inner.sample_ranges()
    }

    /// How many targets count in the loss.
    pub fn counted_tokens(&self) -> u64 {
        self.inner.counted()
    }
}

/// Full samples of one document each are plain rows, for which attention is fastest. Any others are one packed sequence.
pub fn model_batch(batch: &flatshard_data::MicroBatchData, row_length: usize) -> Batch<'_> {
    const { assert!(IGNORED == Batch::IGNORED) };
    let flatshard_data::MicroBatchData { tokens, targets, positions, context, sample_ids, attention_mask, .. } = batch;
    let plain = if batch.attention_spans().all(|span| span == row_length) {
        Batch::new(row_length, tokens, targets)
    } else {
        Batch::new(tokens.len(), tokens, targets).packed(context)
    };
    let numbered = plain.sample_ids(sample_ids);
    let masked = attention_mask.as_ref().map_or(numbered, |mask| numbered.attention_mask(mask));
    if positions == context { masked } else { masked.position_ids(positions) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_model_is_told_which_tokens_are_padding() {
        let mask = [true, false];
        let mut data = flatshard_data::MicroBatchData::default();
        data.attention_mask = Some(mask.to_vec());
        let expected = Batch::new(2, &[], &[]).sample_ids(&[]).attention_mask(&mask);
        assert_eq!(format!("{:?}", model_batch(&data, 2)), format!("{expected:?}"));
    }
}
