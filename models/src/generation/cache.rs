//! Which rows of the key-value cache are free.

use std::collections::BTreeMap;
use std::ops::Range;

/// The end of each free run, by its start. No two touch.
pub(super) struct FreeRows(BTreeMap<usize, usize>);

impl FreeRows {
    pub fn new(rows: usize) -> Self {
        Self(BTreeMap::from([(0, rows)]))
    }

    /// The first run of so many rows.
    pub fn take(&mut self, rows: usize) -> Option<Range<usize>> {
        let (&start, &end) = self.0.iter().find(|&(start, end)| end - start >= rows)?;
        self.0.remove(&start);
        if start + rows < end {
            self.0.insert(start + rows, end);
        }
        Some(start..start + rows)
    }

    pub fn give_back(&mut self, rows: Range<usize>) {
        if rows.is_empty() {
            return;
        }
        let end = self.0.remove(&rows.end).unwrap_or(rows.end);
        let before = self.0.range(..rows.start).next_back().filter(|&(_, &end)| end == rows.start);
        self.0.insert(before.map_or(rows.start, |(&start, _)| start), end);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_that_come_back_join_their_neighbours() {
        let mut free = FreeRows::new(10);
        let [a, b, c] = [3, 4, 3].map(|rows| free.take(rows).unwrap());
        free.give_back(a);
        free.give_back(c);
        assert_eq!(free.take(4), None);
        free.give_back(b);
        assert_eq!(free.take(10), Some(0..10));
    }
}
