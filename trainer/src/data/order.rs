//! The order of samples, as pure functions of a position: a resumed run, on any number of ranks, needs only a count.

/// SplitMix64's output function.
pub(super) fn mix(value: u64) -> u64 {
    let value = value.wrapping_add(0x9E37_79B9_7F4A_7C15);
    let value = (value ^ (value >> 30)).wrapping_mul(0xBF58_476D_1CE4_E5B9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94D0_49BB_1331_11EB);
    value ^ (value >> 31)
}

/// Element `index` of the permutation of `0..count` that `key` chooses.
pub(super) fn permute(mut index: u64, count: u64, key: u64) -> u64 {
    // A Feistel network permutes a power of four; repeating it until the result is in range permutes `0..count`.
    let half = (u64::BITS - count.leading_zeros()).div_ceil(2).max(2);
    let mask = (1 << half) - 1;
    loop {
        let (mut left, mut right) = (index >> half, index & mask);
        for round in 0..8 {
            (left, right) = (right, left ^ (mix(mix(key ^ round) ^ right) & mask));
        }
        index = left << half | right;
        if index < count {
            return index;
        }
    }
}

/// Which source supplies sample `position` of a blend, and how many samples that source supplied before.
///
/// The first source takes evenly spaced positions, and the others share the rest in the same way. So each source is
/// always within a few samples of its share.
pub(super) fn blend(mut position: u64, weights: &[u64]) -> (usize, u64) {
    let mut rest: u128 = weights.iter().map(|&weight| u128::from(weight)).sum();
    for (source, &weight) in weights.iter().enumerate().take(weights.len() - 1) {
        let taken = |samples: u64| ((u128::from(samples) * u128::from(weight) + rest / 2) / rest) as u64;
        if taken(position + 1) > taken(position) {
            return (source, taken(position));
        }
        position -= taken(position);
        rest -= u128::from(weight);
    }
    (weights.len() - 1, position)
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
    fn a_blend_keeps_its_shares_at_every_point_and_skips_no_sample() {
        let (weights, mut counts) = ([50, 1, 30, 19], [0; 4]);
        for position in 0..5000 {
            let (source, before) = blend(position, &weights);
            assert_eq!(before, counts[source]);
            counts[source] += 1;
            assert!(
                counts.iter().zip(weights).all(|(count, weight)| (100 * count).abs_diff((position + 1) * weight) < 200)
            );
        }
    }
}
