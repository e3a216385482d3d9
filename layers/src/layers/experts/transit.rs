//! Which row goes where under expert parallelism. It follows from the ranks' counts alone, so all agree.
//!
//! A rank's picks are sorted by expert, so those for each other rank are one run. A **turn** moves the next `capacity`
//! rows of every run, and its all-to-all has parts as long as the longest of those. A load within the plan takes one turn.

use std::ops::Range;

use flatshard_kernels::ops::IGNORED;

/// What a rank tells the others after routing.
#[derive(Clone, Debug)]
pub(super) struct Load {
    /// Where each expert's picks start among its sorted ones, and the last one's end.
    pub offsets: Vec<u32>,
    /// The most rows that it can take from one rank at a time.
    pub capacity: usize,
}

#[derive(Clone, Debug)]
pub(super) struct Transit {
    /// By rank.
    loads: Vec<Load>,
    own_rank: usize,
    experts_per_rank: usize,
    capacity: usize,
    longest_run: usize,
}

/// One rank's view of a turn.
pub(super) struct Turn {
    /// The rows of each part of the all-to-all.
    pub part: usize,
    /// For each rank, the sorted picks that go there. They are the first rows of its part.
    pub leaving: Vec<Range<usize>>,
    /// Where each own expert's rows start, with their padding.
    pub offsets: Vec<u32>,
    /// For each of those rows, the one that arrived.
    pub sources: Vec<u32>,
    /// The reverse.
    pub rows: Vec<u32>,
}

impl Transit {
    pub fn new(loads: Vec<Load>, own_rank: usize) -> Self {
        let ranks = loads.len();
        let experts_per_rank = (loads[0].offsets.len() - 1) / ranks;
        let capacity = loads.iter().map(|load| load.capacity).min().unwrap_or(0).max(1);
        let mut this = Self { loads, own_rank, experts_per_rank, capacity, longest_run: 0 };
        let runs = (0..ranks).flat_map(|from| (0..ranks).map(move |to| (from, to)));
        this.longest_run = runs.map(|(from, to)| this.run(from, to).len()).max().unwrap_or(0);
        this
    }

    /// At least one, so that experts without a token get their gradient of zeros.
    pub fn turns(&self) -> usize {
        self.longest_run.div_ceil(self.capacity).max(1)
    }

    /// Each expert's rows are padded to a multiple of `alignment`.
    pub fn turn(&self, number: usize, alignment: usize) -> Turn {
        let ranks = self.loads.len();
        let earlier = number * self.capacity;
        let part = (self.longest_run - earlier).clamp(1, self.capacity);
        let moving = |from, to| {
            let run = self.run(from, to);
            run.end.min(run.start + earlier)..run.end.min(run.start + earlier + part)
        };

        let mut offsets = vec![0];
        let mut sources = Vec::new();
        let mut rows = vec![IGNORED; ranks * part];
        for expert in self.own_rank * self.experts_per_rank..(self.own_rank + 1) * self.experts_per_rank {
            for from in 0..ranks {
                let arriving = moving(from, self.own_rank);
                let picks = self.picks(from, expert..expert + 1);
                for pick in picks.start.max(arriving.start)..picks.end.min(arriving.end) {
                    let arrived = from * part + pick - arriving.start;
                    rows[arrived] = sources.len() as u32;
                    sources.push(arrived as u32);
                }
            }
            sources.resize(sources.len().next_multiple_of(alignment), IGNORED);
            offsets.push(sources.len() as u32);
        }
        Turn { part, leaving: (0..ranks).map(|to| moving(self.own_rank, to)).collect(), offsets, sources, rows }
    }

    /// The sorted picks of one rank that go to another.
    fn run(&self, from: usize, to: usize) -> Range<usize> {
        self.picks(from, to * self.experts_per_rank..(to + 1) * self.experts_per_rank)
    }

    fn picks(&self, rank: usize, experts: Range<usize>) -> Range<usize> {
        let offsets = &self.loads[rank].offsets;
        offsets[experts.start] as usize..offsets[experts.end] as usize
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_pick_reaches_its_expert_once_and_within_the_capacity() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..300 {
            let ranks = rng.usize(1..5);
            let per_rank = rng.usize(1..4);
            let alignment = rng.usize(1..5);
            let loads = Vec::from_iter((0..ranks).map(|_| {
                let most = rng.u32(0..12);
                let mut offsets = vec![0];
                for expert in 0..ranks * per_rank {
                    offsets.push(offsets[expert] + rng.u32(0..=most));
                }
                Load { offsets, capacity: rng.usize(1..20) }
            }));
            let transits = Vec::from_iter((0..ranks).map(|rank| Transit::new(loads.clone(), rank)));

            let mut arrivals = Vec::new();
            for number in 0..transits[0].turns() {
                let turns = Vec::from_iter(transits.iter().map(|transit| transit.turn(number, alignment)));
                for (rank, turn) in turns.iter().enumerate() {
                    assert!(turn.part == turns[0].part && turn.part <= loads[rank].capacity);
                    assert!(turn.offsets.iter().all(|&offset| (offset as usize).is_multiple_of(alignment)));
                    for (row, &arrived) in (0..).zip(&turn.sources).filter(|&(_, &arrived)| arrived != IGNORED) {
                        assert_eq!(turn.rows[arrived as usize], row);
                        let from = arrived as usize / turn.part;
                        let pick = turns[from].leaving[rank].clone().nth(arrived as usize % turn.part).unwrap();
                        let expert = rank * per_rank + turn.offsets.partition_point(|&offset| offset <= row) - 1;
                        assert!(
                            (loads[from].offsets[expert]..loads[from].offsets[expert + 1]).contains(&(pick as u32))
                        );
                        arrivals.push((from, pick));
                    }
                }
            }
            arrivals.sort_unstable();
            let picks_of =
                |from: usize| (0..loads[from].offsets[ranks * per_rank] as usize).map(move |pick| (from, pick));
            assert_eq!(arrivals, Vec::from_iter((0..ranks).flat_map(picks_of)));
        }
    }
}
