//! Megatron's blend: each sample comes from the dataset that is furthest behind its share.

use std::sync::Mutex;

/// A position depends on all before it, so the counts are kept at every so many.
const STRIDE: u64 = 4096;

#[derive(Debug)]
pub(super) struct GreedyBlend {
    weights: Vec<f64>,
    /// Each dataset's samples before each multiple of the stride, as far as was asked, one after the other.
    counts: Mutex<Vec<u64>>,
}

impl GreedyBlend {
    pub fn new(weights: Vec<f64>) -> Self {
        Self { counts: Mutex::new(vec![0; weights.len()]), weights }
    }

    /// The dataset of the sample at `position`, and how many samples that has supplied before.
    pub fn dataset_of(&self, position: u64) -> (usize, u64) {
        let datasets = self.weights.len();
        if datasets == 1 {
            return (0, position);
        }
        let mut kept = self.counts.lock().unwrap_or_else(|poisoned| poisoned.into_inner());
        let known = (kept.len() / datasets - 1).min((position / STRIDE) as usize);
        let mut counts = kept[known * datasets..][..datasets].to_vec();
        for earlier in known as u64 * STRIDE..position {
            let dataset = self.furthest_behind(earlier, &counts);
            counts[dataset] += 1;
            if earlier + 1 == (kept.len() / datasets) as u64 * STRIDE {
                kept.extend(&counts);
            }
        }
        let dataset = self.furthest_behind(position, &counts);
        (dataset, counts[dataset])
    }

    /// The first of several.
    fn furthest_behind(&self, position: u64, counts: &[u64]) -> usize {
        let lags =
            self.weights.iter().zip(counts).map(|(weight, &count)| weight * position.max(1) as f64 - count as f64);
        lags.enumerate()
            .reduce(|most, next| if next.1 > most.1 { next } else { most })
            .map_or(0, |(dataset, _)| dataset)
    }
}

/// With the bits that NumPy gives.
pub(super) fn normalize(weights: &[f64]) -> Vec<f64> {
    let sum = pairwise_sum(weights);
    weights.iter().map(|weight| weight / sum).collect()
}

fn pairwise_sum(terms: &[f64]) -> f64 {
    if terms.len() > 128 {
        let (left, right) = terms.split_at(terms.len() / 16 * 8);
        return pairwise_sum(left) + pairwise_sum(right);
    }
    let (rows, rest) = terms.as_chunks::<8>();
    let [a, b, c, d, e, f, g, h] = std::array::from_fn(|lane| rows.iter().fold(0.0, |sum, row| sum + row[lane]));
    rest.iter().fold(((a + b) + (c + d)) + ((e + f) + (g + h)), |sum, term| sum + term)
}
