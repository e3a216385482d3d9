//! The router's arithmetic on a CPU.

use std::cmp::Reverse;

use crate::ops::IGNORED;

/// Probabilities are not negative, so their bits have their order, and a NaN still picks distinct experts.
pub(super) fn top_k(probabilities: &[f32], renormalizes: bool, picks: &mut [u32], scores: &mut [f32]) {
    let mut experts = Vec::from_iter(0..probabilities.len());
    let rank = |&expert: &usize| (Reverse(probabilities[expert].to_bits()), expert);
    experts.select_nth_unstable_by_key(picks.len() - 1, rank);
    let best = &mut experts[..picks.len()];
    best.sort_unstable_by_key(rank);
    let divisor = if renormalizes { best.iter().map(|&expert| probabilities[expert]).sum() } else { 1.0 };
    for (index, &expert) in best.iter().enumerate() {
        picks[index] = expert as u32;
        scores[index] = probabilities[expert] / divisor;
    }
}

/// The values of [`Sorted`](super::Sorted).
pub(super) struct Order {
    pub offsets: Vec<u32>,
    pub counts: Vec<f32>,
    pub rows: Vec<u32>,
    pub sources: Vec<u32>,
}

impl Order {
    pub fn of(picks: &[u32], experts: usize, alignment: usize, most_rows: usize) -> Self {
        let mut counts = vec![0usize; experts];
        for &expert in picks.iter().filter(|&&expert| (expert as usize) < experts) {
            counts[expert as usize] += 1;
        }
        let mut offsets = vec![0];
        for (expert, count) in counts.iter().enumerate() {
            offsets.push(offsets[expert] + count.next_multiple_of(alignment) as u32);
        }

        let mut next_rows = offsets[..experts].to_vec();
        let mut rows = vec![IGNORED; picks.len()];
        let mut sources = vec![IGNORED; most_rows];
        for (pick, &expert) in picks.iter().enumerate() {
            if let Some(next_row) = next_rows.get_mut(expert as usize) {
                rows[pick] = *next_row;
                sources[*next_row as usize] = pick as u32;
                *next_row += 1;
            }
        }
        Self { offsets, counts: counts.into_iter().map(|count| count as f32).collect(), rows, sources }
    }
}

/// One token's row of each.
pub(super) struct Token<'a> {
    pub probabilities: &'a [f32],
    pub picks: &'a [u32],
    pub scores: &'a [f32],
    pub dots: &'a [f32],
}

impl Token<'_> {
    /// A softmax `p` with the gradient `d` has `p·d − p·Σ(p·d)` for its logits. Renormalized scores are the softmax of
    /// the picked logits alone.
    pub fn backward(&self, renormalizes: bool, balance: Option<&[f32]>, factor: f32, d_logits: &mut [f32]) {
        let all_dots: f32 = self.dots.iter().sum();
        let of_balance = |expert: usize| balance.map_or(0.0, |balance| factor * balance[expert]);
        let mut mean: f32 = self.probabilities.iter().enumerate().map(|(expert, p)| p * of_balance(expert)).sum();
        if !renormalizes {
            mean += all_dots;
        }
        for (expert, d_logit) in d_logits.iter_mut().enumerate() {
            *d_logit = self.probabilities[expert] * (of_balance(expert) - mean);
        }
        for (index, &expert) in self.picks.iter().enumerate() {
            if let Some(d_logit) = d_logits.get_mut(expert as usize) {
                *d_logit += self.dots[index] - if renormalizes { self.scores[index] * all_dots } else { 0.0 };
            }
        }
    }
}
