//! The order of samples, as pure functions of a position: a resumed run, on any number of ranks, needs only a count.

use std::cmp::Reverse;

use super::ranges::Ranges;

/// SplitMix64's output function.
pub(crate) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// Element `index` of the permutation of `0..count` that `key` chooses.
fn permute(mut index: u64, count: u64, key: u64) -> u64 {
    // A Feistel network permutes a power of four; repeating it until the result is in range permutes `0..count`.
    let half = (u64::BITS - count.leading_zeros()).div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    loop {
        let mut left = index >> half;
        let mut right = index & mask;
        for round in 0..8 {
            let mixed = left ^ (mix(mix(key ^ round) ^ right) & mask);
            left = right;
            right = mixed;
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}

/// The order of an epoch's samples.
///
/// Neighbouring samples form a lane. The epoch goes in rounds, each of which takes one sample from every lane, with the
/// lanes in a new random order. A lane gives its samples in turn, from a random one on. So what is left at any moment
/// is at most two stretches of each lane: few enough to save, and long enough to cut into samples of another length.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shuffle {
    count: u64,
    /// The samples in a lane. The last lane may have fewer.
    depth: u64,
    key: Option<u64>,
}

impl Shuffle {
    const FEWEST_LANES: u64 = 1 << 10;
    const MOST_LANES: u64 = 1 << 16;
    const USUAL_DEPTH: u64 = 256;

    /// Without a key, samples keep their order.
    pub fn new(count: u64, key: Option<u64>) -> Self {
        let depth = (count / Self::FEWEST_LANES).clamp(1, Self::USUAL_DEPTH).max(count.div_ceil(Self::MOST_LANES));
        Self { count, depth, key }
    }

    /// With a lane for each sample, every order is as likely as any other.
    pub fn uniform(count: u64, key: Option<u64>) -> Self {
        Self { count, depth: 1, key }
    }

    /// The sample that comes `index`-th.
    pub fn sample(self, index: u64) -> u64 {
        let Some(key) = self.key else { return index };
        let (round, visit) = self.round_and_visit(index);
        let lane = self.lane(key, round, visit);
        lane * self.depth + (self.first_of(key, lane) + round) % self.len_of(lane)
    }

    /// The samples that come before the `index`-th.
    pub fn before(self, index: u64) -> Ranges {
        let key = match self.key {
            Some(key) if index < self.count => key,
            _ => return (0..index).into(),
        };
        let (round, visits) = self.round_and_visit(index);
        let visited = (0..visits).map(|visit| (self.lane(key, round, visit), round + 1));
        let all = (0..self.lanes()).take_while(|_| round > 0).map(|lane| (lane, round));
        let stretches = visited.chain(all).flat_map(|(lane, taken)| {
            let start = lane * self.depth;
            let len = self.len_of(lane);
            let first = self.first_of(key, lane);
            let end = first + taken.min(len);
            [start + first..start + end.min(len), start..start + end.saturating_sub(len)]
        });
        stretches.collect()
    }

    fn lanes(self) -> u64 {
        self.count.div_ceil(self.depth)
    }

    fn len_of(self, lane: u64) -> u64 {
        self.depth.min(self.count - lane * self.depth)
    }

    fn first_of(self, key: u64, lane: u64) -> u64 {
        mix(key ^ mix(lane)) % self.len_of(lane)
    }

    /// The rounds in which the last lane still takes part.
    fn full_rounds(self) -> u64 {
        self.len_of(self.lanes() - 1)
    }

    fn round_and_visit(self, index: u64) -> (u64, u64) {
        match index.checked_sub(self.full_rounds() * self.lanes()) {
            None => (index / self.lanes(), index % self.lanes()),
            Some(rest) => (self.full_rounds() + rest / (self.lanes() - 1), rest % (self.lanes() - 1)),
        }
    }

    fn lane(self, key: u64, round: u64, visit: u64) -> u64 {
        let lanes = self.lanes() - u64::from(round >= self.full_rounds());
        permute(visit, lanes, if round == 0 { key } else { mix(key ^ mix(!round)) })
    }
}

/// Which source supplies which sample.
///
/// One source takes evenly spaced positions, and the others share the rest in the same way. Each passes its rounding on
/// to those after it, in proportion to their weights. With the heaviest first, n sources are always within
/// (1 + ln n) / 2 samples of their shares.
#[derive(Clone, Debug)]
pub(crate) struct Blend {
    /// Each source with its weight, in the order in which they choose.
    turns: Vec<(usize, u64)>,
}

impl Blend {
    pub fn new(weights: Vec<u64>) -> Self {
        let mut blend = Self::in_listed_order(weights);
        blend.turns.sort_by_key(|&(_, weight)| Reverse(weight));
        blend
    }

    /// The blend of a run that version 0.1.0 began.
    pub fn in_listed_order(weights: Vec<u64>) -> Self {
        Self { turns: weights.into_iter().enumerate().collect() }
    }

    /// Those that supply any samples.
    pub fn sources(&self) -> impl Iterator<Item = usize> {
        self.turns.iter().filter(|&&(_, weight)| weight > 0).map(|&(source, _)| source)
    }

    /// The source of sample `position`, and how many samples that source supplied before.
    pub fn source_of(&self, position: u64) -> (usize, u64) {
        let counts = self.supplied(position).into_iter().zip(self.supplied(position + 1));
        let found = counts.enumerate().find(|(_, (before, after))| after > before);
        found.map_or((0, 0), |(source, (before, _))| (source, before))
    }

    /// How many of the first `samples` each source supplies.
    pub fn supplied(&self, mut samples: u64) -> Vec<u64> {
        let mut counts = vec![0; self.turns.len()];
        let mut rest: u128 = self.turns.iter().map(|&(_, weight)| u128::from(weight)).sum();
        for &(source, weight) in &self.turns {
            counts[source] = ((u128::from(samples) * u128::from(weight) + rest / 2) / rest.max(1)) as u64;
            samples -= counts[source];
            rest -= u128::from(weight);
        }
        counts
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_key_gives_its_own_permutation() {
        for count in (1..70).chain([255, 256, 257, 1000]) {
            let order = |key| (0..count).map(|index| permute(index, count, mix(key))).collect::<Vec<_>>();
            let mut sorted = order(1);
            sorted.sort_unstable();
            assert_eq!(sorted, Vec::from_iter(0..count));
            assert!(count < 10 || order(1) != order(2) && order(1) != sorted);
        }
    }

    #[test]
    fn a_shuffle_takes_each_sample_once_and_knows_which_it_has_taken() {
        for count in [1, 7, 2047, 2048, 2049, 5000, 10_243] {
            let shuffle = Shuffle::new(count, Some(count));
            let order: Vec<u64> = (0..count).map(|index| shuffle.sample(index)).collect();
            for taken in [0, 1, count / 3, count - 1, count] {
                let want: Ranges = order[..taken as usize].iter().map(|&sample| sample..sample + 1).collect();
                assert_eq!(want.iter().flatten().count() as u64, taken);
                assert_eq!(shuffle.before(taken), want, "{taken} of {count}");
            }
            assert!(order.iter().all(|&sample| sample < count));
        }
    }

    #[test]
    fn every_stretch_of_an_epoch_stands_for_all_the_data_and_leaves_long_runs() {
        let count = 1 << 20;
        let shuffle = Shuffle::new(count, Some(5));
        for start in [0, count / 2 + 77, count - 2000] {
            let samples: Vec<u64> = (start..start + 2000).map(|index| shuffle.sample(index)).collect();
            // Sorted data, and data that alternates between kinds.
            for kind in [|sample| sample >> 18, |sample| sample % 4] {
                let of_first_kind = samples.iter().filter(|&&sample| kind(sample) == 0u64).count();
                assert!((420..580).contains(&of_first_kind), "{of_first_kind}");
            }
        }
        let left = Ranges::from(0..count).without(&shuffle.before(count / 2));
        assert!(count / 2 / left.iter().count() as u64 >= 64);
    }

    #[test]
    fn a_blend_keeps_its_shares_at_every_point_and_skips_no_sample() {
        let heavy_last = [vec![1; 100], vec![900]].concat();
        for weights in [vec![50, 1, 30, 19], heavy_last, vec![7; 100]] {
            let blend = Blend::new(weights.clone());
            let total = weights.iter().sum::<u64>() as f64;
            let bound = (1.0 + (weights.len() as f64).ln()) / 2.0;
            let mut counts = vec![0; weights.len()];
            for position in 0..3000 {
                let (source, before) = blend.source_of(position);
                assert_eq!(before, counts[source]);
                counts[source] += 1;
                for (&count, &weight) in counts.iter().zip(&weights) {
                    assert!((count as f64 - (position + 1) as f64 * weight as f64 / total).abs() <= bound);
                }
            }
        }
    }
}
