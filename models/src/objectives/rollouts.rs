//! Lays prompts with their completions end to end, in micro-batches.

use std::ops::Range;

use crate::{Batch, Completion, Prompt};

/// One micro-batch.
#[derive(Default)]
pub(super) struct Rollouts {
    tokens: Vec<u32>,
    targets: Vec<u32>,
    positions: Vec<u32>,
    is_real: Vec<bool>,
    /// Each completion's index, and the rows that predict its tokens.
    pub completions: Vec<(usize, Range<usize>)>,
}

impl Rollouts {
    pub fn push(&mut self, index: usize, prompt: &Prompt, completion: &Completion) {
        let start = self.tokens.len();
        self.tokens.extend(prompt.tokens.iter().chain(&completion.tokens));
        self.tokens.pop();
        self.targets.resize(start + prompt.tokens.len() - 1, Batch::IGNORED);
        self.completions.push((index, self.targets.len()..self.tokens.len()));
        self.targets.extend(&completion.tokens);
        self.positions.extend(0..(self.tokens.len() - start) as u32);
        self.is_real.resize(self.tokens.len(), true);
    }

    /// Fills it up to a multiple of so many tokens, or to `capacity`.
    pub fn pad(&mut self, multiple: usize, capacity: usize) {
        let length = self.tokens.len().next_multiple_of(multiple).min(capacity);
        self.tokens.resize(length, 0);
        self.targets.resize(length, Batch::IGNORED);
        self.positions.resize(length, 0);
        self.is_real.resize(length, false);
    }

    pub fn batch(&self) -> Batch<'_> {
        Batch::new(self.tokens.len(), &self.tokens, &self.targets).packed(&self.positions).attention_mask(&self.is_real)
    }

    /// The tokens of its completions.
    pub fn counted(&self) -> usize {
        self.completions.iter().map(|(_, rows)| rows.len()).sum()
    }
}

/// Cuts samples of these `lengths`, in their order, into runs of about equal size that fill rounds of so many `ranks`.
pub(super) fn cut(lengths: &[usize], capacity: usize, ranks: usize) -> Vec<Range<usize>> {
    let runs_of = |most: usize| {
        let mut runs: Vec<Range<usize>> = Vec::new();
        let mut free = 0;
        for (index, &length) in lengths.iter().enumerate() {
            match runs.last_mut() {
                Some(run) if length <= free => run.end += 1,
                _ => {
                    runs.push(index..index + 1);
                    free = most;
                }
            }
            free = free.saturating_sub(length);
        }
        runs
    };
    let count = runs_of(capacity).len().next_multiple_of(ranks);
    let sizes = Vec::from_iter(1..capacity);
    runs_of(1 + sizes.partition_point(|&most| runs_of(most).len() > count))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_are_even_and_as_many_as_the_rounds_have_room_for() {
        assert_eq!(cut(&[5; 6], 25, 1), [0..3, 3..6]);
        assert_eq!(cut(&[5; 6], 25, 3), [0..2, 2..4, 4..6]);
        assert_eq!(cut(&[9, 1, 9], 9, 1), [0..1, 1..2, 2..3]);
        assert_eq!(cut(&[], 9, 2), []);
    }
}
