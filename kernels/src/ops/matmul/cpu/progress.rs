//! How far a thread has come with its part, so that an idle one can take over some of the rest.
//!
//! Cores differ in speed, and those of a virtual machine from moment to moment. Small parts would even that out too, but
//! each packs the right side again.

use std::ops::Range;

/// Rows change hands in multiples of this, which is also about how many rows take as long as packing the right side.
const GRAIN: usize = 24;

/// Rows and columns of the output, and the passes over them that are still to come. A pass adds one stretch of the depth.
#[derive(Clone, Debug, Default)]
pub(super) struct Part {
    pub(super) rows: Range<usize>,
    pub(super) cols: Range<usize>,
    pub(super) passes: Range<usize>,
}

/// A part that a thread is at. Its first pass is the present one.
#[derive(Default)]
pub(super) struct Progress {
    part: Part,
    /// The rows that the thread is computing. Those before them have had the present pass.
    busy: Range<usize>,
}

impl Progress {
    pub(super) fn new(part: Part) -> Self {
        Self { busy: part.rows.start..part.rows.start, part }
    }

    /// Declares the last rows finished, and returns up to `count` more with their pass.
    pub(super) fn advance(&mut self, count: usize) -> Option<(Range<usize>, usize)> {
        let Part { rows, passes, .. } = &mut self.part;
        let mut start = self.busy.end;
        if start == rows.end {
            passes.next();
            start = rows.start;
        }
        self.busy = start..rows.end.min(start + count);
        (passes.start < passes.end && rows.start < rows.end).then(|| (self.busy.clone(), passes.start))
    }

    /// The rows that [`Self::advance`] will probably return next, with their pass.
    pub(super) fn peek(&self, count: usize) -> Option<(Range<usize>, usize)> {
        Self { part: self.part.clone(), busy: self.busy.clone() }.advance(count)
    }

    /// Up to half of what is left, if that is worth handing over: either the last rows from the present pass on, or the
    /// first ones from the next pass on. So every element still gets its passes in their order.
    pub(super) fn spare(&self) -> Option<Part> {
        let Part { rows, cols, passes } = &self.part;
        let later = self.part.passes.len().checked_sub(1)?;
        let finished = self.busy.start.saturating_sub(rows.start);
        let waiting = rows.end - self.busy.end;
        let share = |passes: usize, available: usize| {
            let half = (waiting + later * rows.len()).checked_div(passes).unwrap_or(0).saturating_sub(GRAIN) / 2;
            half.min(available) / GRAIN * GRAIN
        };
        let first = share(later, finished);
        let last = share(later + 1, waiting);
        let (rows, passes) = if first * later > last * (later + 1) {
            (rows.start..rows.start + first, passes.start + 1..passes.end)
        } else {
            (self.busy.end + (waiting - last) / GRAIN * GRAIN..rows.end, passes.clone())
        };
        (first > 0 || last > 0).then(|| Part { rows, cols: cols.clone(), passes })
    }

    /// Hands over what is [spare](Self::spare).
    pub(super) fn give(&mut self) -> Option<Part> {
        let given = self.spare()?;
        let rows = &mut self.part.rows;
        if given.passes == self.part.passes {
            rows.end = given.rows.start;
        } else {
            rows.start = given.rows.end;
        }
        Some(given)
    }
}

impl Part {
    pub(super) fn work(&self) -> usize {
        self.rows.len() * self.cols.len() * self.passes.len()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_row_gets_its_passes_once_and_in_order_whoever_takes_over() {
        let mut state = 1u64;
        let mut handovers = [0, 0];
        let mut random = |count: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (state >> 33) as usize % count
        };
        for _ in 0..2000 {
            let rows = 1 + random(700);
            let passes = 1 + random(5);
            let count = [6, 8, 48][random(3)];
            let mut threads = vec![(Progress::new(Part { rows: 0..rows, cols: 0..1, passes: 0..passes }), 0..0)];
            let mut had = vec![0; rows];
            while !threads.is_empty() {
                let index = random(threads.len());
                let (progress, busy) = &mut threads[index];
                if random(8) == 0 {
                    if let Some(part) = progress.give() {
                        handovers[usize::from(part.passes == progress.part.passes)] += 1;
                        threads.push((Progress::new(part), 0..0));
                    }
                    continue;
                }
                had[busy.clone()].iter_mut().for_each(|passes| *passes += 1);
                match progress.advance(count) {
                    Some((rows, pass)) => {
                        assert!(!rows.is_empty() && had[rows.clone()].iter().all(|&had| had == pass));
                        *busy = rows;
                    }
                    None => drop(threads.swap_remove(index)),
                }
            }
            assert!(had.iter().all(|&had| had == passes));
        }
        assert!(handovers.iter().all(|&count| count > 100), "{handovers:?}");
    }
}
