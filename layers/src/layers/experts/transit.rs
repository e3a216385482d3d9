//! Which row goes where under expert parallelism. It follows from the ranks' counts alone, so all agree.
//!
//! A rank's picks are sorted by expert, so those for each other rank are one run. A **turn** moves the next `capacity`
//! rows of every run, and a load within the plan takes one turn. A turn has one **leg**, or several that each serve some of
//! every rank's experts, so that one leg's rows travel while another's are multiplied.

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

/// One rank's view of a leg.
pub(super) struct Leg {
    /// The rows that each rank sends to each.
    pub splits: Vec<Vec<usize>>,
    /// For each rank, the sorted picks that go there.
    pub leaving: Vec<Range<usize>>,
    /// Where those lie among the rows that leave in the turn.
    pub sent: Range<usize>,
    /// The same for those that arrive.
    pub received: Range<usize>,
    /// Counted among this rank's.
    pub first_expert: usize,
    /// Where its experts' rows lie among those of all. That does not depend on the number of legs.
    pub rows: Range<usize>,
    /// Where each expert starts among those rows, with their padding.
    pub offsets: Vec<u32>,
    /// For each of those rows, the one that arrived.
    pub sources: Vec<u32>,
    /// The reverse.
    pub rows_of_arrivals: Vec<u32>,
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

    /// A turn in at most so many legs. Each expert's rows are padded to a multiple of `alignment`.
    pub fn legs(&self, turn: usize, most_legs: usize, alignment: usize) -> Vec<Leg> {
        let experts_per_leg = self.experts_per_rank.div_ceil(most_legs);
        let mut legs: Vec<Leg> = Vec::new();
        for first in (0..self.experts_per_rank).step_by(experts_per_leg) {
            let experts = first..self.experts_per_rank.min(first + experts_per_leg);
            legs.push(self.leg(turn, experts, alignment, legs.last()));
        }
        legs
    }

    fn leg(&self, turn: usize, experts: Range<usize>, alignment: usize, before: Option<&Leg>) -> Leg {
        let ranks = 0..self.loads.len();
        let moving = |from, to| self.moving(turn, from, to, experts.clone());
        let sent_by = |from| Vec::from_iter(ranks.clone().map(|to| moving(from, to).len()));
        let splits = Vec::from_iter(ranks.clone().map(sent_by));
        let received_len = splits.iter().map(|sent| sent[self.own_rank]).sum();

        let mut offsets = vec![0];
        let mut sources = Vec::new();
        let mut rows_of_arrivals = vec![IGNORED; received_len];
        for expert in experts.clone() {
            let mut part_start = 0;
            for from in ranks.clone() {
                let part = moving(from, self.own_rank);
                for pick in self.moving(turn, from, self.own_rank, expert..expert + 1) {
                    let arrived = part_start + pick - part.start;
                    rows_of_arrivals[arrived] = sources.len() as u32;
                    sources.push(arrived as u32);
                }
                part_start += part.len();
            }
            sources.resize(sources.len().next_multiple_of(alignment), IGNORED);
            offsets.push(sources.len() as u32);
        }

        let [sent, received, rows] = before.map_or([0; 3], |leg| [leg.sent.end, leg.received.end, leg.rows.end]);
        Leg {
            leaving: ranks.clone().map(|to| moving(self.own_rank, to)).collect(),
            sent: sent..sent + splits[self.own_rank].iter().sum::<usize>(),
            received: received..received + received_len,
            first_expert: experts.start,
            rows: rows..rows + sources.len(),
            splits,
            offsets,
            sources,
            rows_of_arrivals,
        }
    }

    /// The sorted picks of one rank that go to some of another's own `experts` in a turn.
    fn moving(&self, turn: usize, from: usize, to: usize, experts: Range<usize>) -> Range<usize> {
        let first_of_turn = self.run(from, to).start + turn * self.capacity;
        let within_turn = |pick: usize| pick.clamp(first_of_turn, first_of_turn + self.capacity);
        let first_expert = to * self.experts_per_rank;
        let picks = self.picks(from, first_expert + experts.start..first_expert + experts.end);
        within_turn(picks.start).min(picks.end)..within_turn(picks.end).min(picks.end)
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
            for turn in 0..transits[0].turns() {
                let most_legs = rng.usize(1..4);
                let legs = Vec::from_iter(transits.iter().map(|transit| transit.legs(turn, most_legs, alignment)));
                for (rank, own) in legs.iter().enumerate() {
                    let last = own.last().unwrap();
                    assert!(last.sent.end.max(last.received.end) <= ranks * loads[rank].capacity);
                    let offsets =
                        own.iter().flat_map(|leg| leg.offsets[1..].iter().map(|end| leg.rows.start as u32 + end));
                    assert_eq!(Vec::from_iter(offsets), transits[rank].legs(turn, 1, alignment)[0].offsets[1..]);
                    for (number, leg) in own.iter().enumerate() {
                        assert_eq!(leg.splits, legs[0][number].splits);
                        assert!(leg.offsets.iter().all(|&offset| (offset as usize).is_multiple_of(alignment)));
                        let sent = |from: usize| legs[from][number].leaving[rank].clone().map(move |pick| (from, pick));
                        let received = Vec::from_iter((0..ranks).flat_map(sent));
                        for (row, &arrived) in (0..).zip(&leg.sources).filter(|&(_, &arrived)| arrived != IGNORED) {
                            assert_eq!(leg.rows_of_arrivals[arrived as usize], row);
                            let (from, pick) = received[arrived as usize];
                            let within_leg = leg.offsets.partition_point(|&offset| offset <= row) - 1;
                            let expert = rank * per_rank + leg.first_expert + within_leg;
                            let picks = loads[from].offsets[expert]..loads[from].offsets[expert + 1];
                            assert!(picks.contains(&(pick as u32)));
                            arrivals.push((from, pick));
                        }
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
