//! The happens-before checker across ranks. It follows flags, and counts on no order that collectives bring.

use std::collections::HashMap;

use flatshard_kernels::{Error, Result, ensure};

use crate::Plan;
use crate::plan::Region;
use crate::schedule::{Action, Flag, LANES, Op, Schedule};

/// For each rank's each lane, one more than the index of its latest operation that has surely ended.
type Clock = Vec<[usize; LANES]>;

fn join(into: &mut Clock, other: &Clock) {
    for (mine, theirs) in into.iter_mut().flatten().zip(other.iter().flatten()) {
        *mine = (*mine).max(*theirs);
    }
}

/// An operation, by its rank and its index there.
#[derive(Clone, Copy)]
struct At {
    rank: usize,
    index: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum Use {
    Read,
    Write,
    /// Atomically, so adds do not race each other.
    Add,
}

struct Job<'a> {
    plans: &'a [Plan],
    schedules: &'a [Schedule],
    /// By rank and index: what has ended when that operation has, itself included.
    clocks: Vec<Vec<Clock>>,
    /// By rank: where each flag was signalled.
    signals: Vec<HashMap<Flag, usize>>,
}

/// Fails if a wait for a flag can last for ever, or if two ranks can touch the same bytes at once.
pub(super) fn check_peers(plans: &[Plan], schedules: &[Schedule]) -> Result<()> {
    if !plans[0].has_peers() {
        return Ok(());
    }
    let ranks = plans.len();
    let mut job = Job { plans, schedules, clocks: vec![Vec::new(); ranks], signals: vec![HashMap::new(); ranks] };
    job.play()?;
    job.check_races()
}

impl Job<'_> {
    fn op(&self, at: At) -> &Op {
        &self.schedules[at.rank].ops[at.index]
    }

    fn name(&self, at: At) -> String {
        format!("{} on rank {}", self.schedules[at.rank].describe(&self.plans[at.rank], self.op(at), 0), at.rank)
    }

    fn next(&self, rank: usize) -> Option<At> {
        let index = self.clocks[rank].len();
        (index < self.schedules[rank].ops.len()).then_some(At { rank, index })
    }

    /// The rank that is peer number `peer` to `rank`.
    fn rank_of(&self, rank: usize, peer: usize) -> usize {
        rank - self.plans[rank].mesh.peer_index() + peer
    }

    /// Runs each rank's operations one at a time, as a driver with one queue for all streams would.
    fn play(&mut self) -> Result<()> {
        while let Some(first) = (0..self.plans.len()).find_map(|rank| self.next(rank)) {
            let ready = (0..self.plans.len()).find_map(|rank| self.ready_together(self.next(rank)?));
            let ready =
                ready.ok_or_else(|| Error::invalid(format_args!("deadlock: {} never ends", self.name(first))))?;
            for at in ready {
                self.run(at);
            }
        }
        Ok(())
    }

    /// This operation if it can run now, with those of other ranks that must run beside it.
    fn ready_together(&self, at: At) -> Option<Vec<At>> {
        let op = self.op(at);
        let axis = match op.action {
            Action::Await(flag) => return self.signals_for(at.rank, flag).map(|_| vec![at]),
            Action::Collective(call) | Action::Refresh(call) => call.axis,
            _ => return Some(vec![at]),
        };
        let members = self.plans[at.rank].mesh.members(axis);
        let queued = |rank: usize| self.schedules[rank].ops[..self.clocks[rank].len()].iter();
        let collectives = |rank: usize| queued(rank).filter(|op| op.access.communicates).count();
        let is_there =
            |other: &At| self.op(*other).access.communicates && collectives(other.rank) == collectives(at.rank);
        members.into_iter().map(|member| self.next(member).filter(is_there)).collect()
    }

    /// The other ranks' signals that a wait on `rank` is for, if all have been given.
    fn signals_for(&self, rank: usize, flag: Flag) -> Option<Vec<At>> {
        let others = flag
            .peers(&self.plans[rank])
            .into_iter()
            .map(|peer| self.rank_of(rank, peer))
            .filter(|&other| other != rank);
        others.map(|other| Some(At { rank: other, index: *self.signals[other].get(&flag)? })).collect()
    }

    fn run(&mut self, at: At) {
        let op = &self.schedules[at.rank].ops[at.index];
        let previous_on_lane = self.schedules[at.rank].ops[..at.index].iter().rposition(|other| other.lane == op.lane);
        let mut earlier =
            Vec::from_iter(op.waits.iter().copied().chain(previous_on_lane).map(|index| At { index, ..at }));
        match op.action {
            Action::Await(flag) => earlier.extend(self.signals_for(at.rank, flag).into_iter().flatten()),
            Action::Signal(flag) => _ = self.signals[at.rank].insert(flag, at.index),
            _ => {}
        }
        let mut clock = vec![[0; LANES]; self.plans.len()];
        for before in earlier {
            join(&mut clock, &self.clocks[before.rank][before.index]);
        }
        clock[at.rank][op.lane as usize] = at.index + 1;
        self.clocks[at.rank].push(clock);
    }

    fn is_before(&self, first: At, second: At) -> bool {
        self.clocks[second.rank][second.index][first.rank][self.op(first).lane as usize] > first.index
    }

    /// For each rank, all uses of its memory.
    fn uses(&self) -> Vec<Vec<(At, Use, Region)>> {
        let mut uses = vec![Vec::new(); self.plans.len()];
        for (rank, schedule) in self.schedules.iter().enumerate() {
            // A signal declares what it vouches for, and touches nothing.
            for (index, op) in schedule.ops.iter().enumerate().filter(|(_, op)| !matches!(op.action, Action::Signal(_)))
            {
                let at = At { rank, index };
                let access = &op.access;
                let only_adds = |region: &Region| access.peer_adds.iter().any(|(_, shard)| shard == region);
                uses[rank].extend(access.reads.iter().map(|&region| (at, Use::Read, region)));
                let writes = access.writes.iter().filter(|region| !only_adds(region));
                uses[rank].extend(writes.map(|&region| (at, Use::Write, region)));
                for (how, regions) in [(Use::Read, &access.peer_reads), (Use::Add, &access.peer_adds)] {
                    for &(peer, region) in regions {
                        uses[self.rank_of(rank, peer)].push((at, how, region));
                    }
                }
            }
        }
        uses
    }

    fn check_races(&self) -> Result<()> {
        for (owner, mut uses) in self.uses().into_iter().enumerate() {
            uses.sort_by_key(|(.., region)| region.offset);
            for (place, &(first, first_use, region)) in uses.iter().enumerate() {
                let meeting = uses[place + 1..].iter().take_while(|(.., other)| other.offset < region.bytes().end);
                for &(second, second_use, _) in meeting.filter(|(second, ..)| second.rank != first.rank) {
                    let commute = first_use == second_use && first_use != Use::Write;
                    ensure!(
                        commute || self.is_before(first, second) || self.is_before(second, first),
                        "race: {} and {} can touch the memory of rank {owner} at once",
                        self.name(first),
                        self.name(second)
                    );
                }
            }
        }
        Ok(())
    }
}
