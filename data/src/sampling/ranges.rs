//! Sets of token or record numbers.

use std::ops::Range;

use serde::{Deserialize, Serialize};

/// Ranges in rising order that are not empty and do not touch. In JSON, each is a pair of its start and its end.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(from = "Vec<[u64; 2]>", into = "Vec<[u64; 2]>")]
pub(crate) struct Ranges(Vec<Range<u64>>);

impl Ranges {
    pub fn iter(&self) -> impl Iterator<Item = Range<u64>> + '_ {
        self.0.iter().cloned()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn union(&self, other: &Self) -> Self {
        self.iter().chain(other.iter()).collect()
    }

    pub fn without(&self, other: &Self) -> Self {
        let mut left = Vec::new();
        for range in self.iter() {
            let mut start = range.start;
            for hole in other.within(range.clone()) {
                left.push(start..hole.start);
                start = hole.end;
            }
            left.push(start..range.end);
        }
        left.into_iter().collect()
    }

    /// The parts that lie inside `window`.
    pub fn within(&self, window: Range<u64>) -> impl Iterator<Item = Range<u64>> + '_ {
        let first = self.0.partition_point(|range| range.end <= window.start);
        let overlapping = self.0[first..].iter().take_while(move |range| range.start < window.end);
        overlapping.map(move |range| range.start.max(window.start)..range.end.min(window.end))
    }

    /// The parts that lie inside `window`, counted from its start.
    pub fn relative_to(&self, window: Range<u64>) -> Self {
        let start = window.start;
        self.within(window).map(|range| range.start - start..range.end - start).collect()
    }
}

impl FromIterator<Range<u64>> for Ranges {
    fn from_iter<I: IntoIterator<Item = Range<u64>>>(ranges: I) -> Self {
        let mut ranges: Vec<_> = ranges.into_iter().filter(|range| !range.is_empty()).collect();
        ranges.sort_unstable_by_key(|range| range.start);
        ranges.dedup_by(|next, kept| {
            let touches = next.start <= kept.end;
            if touches {
                kept.end = kept.end.max(next.end);
            }
            touches
        });
        Self(ranges)
    }
}

impl From<Range<u64>> for Ranges {
    fn from(range: Range<u64>) -> Self {
        std::iter::once(range).collect()
    }
}

impl From<Vec<[u64; 2]>> for Ranges {
    fn from(pairs: Vec<[u64; 2]>) -> Self {
        pairs.into_iter().map(|[start, end]| start..end).collect()
    }
}

impl From<Ranges> for Vec<[u64; 2]> {
    fn from(ranges: Ranges) -> Self {
        ranges.iter().map(|range| [range.start, range.end]).collect()
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use proptest::prelude::*;

    use super::*;

    fn members(ranges: &Ranges) -> BTreeSet<u64> {
        assert!(ranges.0.windows(2).all(|pair| pair[0].end < pair[1].start));
        ranges.iter().flatten().collect()
    }

    fn pairs() -> impl Strategy<Value = Vec<[u64; 2]>> {
        prop::collection::vec((0..40u64, 0..8u64).prop_map(|(start, len)| [start, start + len]), 0..6)
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn ranges_behave_as_sets_do(a in pairs(), b in pairs()) {
            let [set_a, set_b] = [&a, &b].map(|pairs| pairs.iter().flat_map(|pair| pair[0]..pair[1]).collect::<BTreeSet<_>>());
            let [a, b] = [a, b].map(Ranges::from);
            prop_assert_eq!(members(&a.union(&b)), &set_a | &set_b);
            prop_assert_eq!(members(&a.without(&b)), &set_a - &set_b);
            prop_assert_eq!(members(&a.relative_to(10..30)), set_a.range(10..30).map(|member| member - 10).collect());
        }
    }
}
