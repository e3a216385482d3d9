//! What each micro-batch of a case does, as plain data. The engine and the reference each carry it out in their own way.

use std::ops::Range;

use super::Case;
use crate::engine::mix;
use crate::{ModelSpec, ParamId, Visit};

/// The most rows of input in one operation.
pub(super) const MAX_TOKENS: usize = 3;
/// Inputs start at one of this many places in the table.
pub(super) const SHIFTS: usize = 64;

/// The table that all inputs are cut from: -1, 0 and 1.
pub(super) fn input(index: usize) -> f32 {
    (mix(index as u64) % 3) as f32 - 1.0
}

/// A weight's first value: -2 to 2.
pub(super) fn first_weight(param: usize, index: usize) -> f32 {
    (mix(mix(param as u64) ^ index as u64) % 5) as f32 - 2.0
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Kind {
    /// Adds the sum of `x · Wᵀ` to the loss.
    Loss,
    /// Adds `dyᵀ · x` to the gradient, where `dy = x · Wᵀ`, so that wrong weights make a wrong gradient.
    Linear,
    /// Adds `dyᵀ · x`, where `dy` comes from the table too.
    Matmul,
    /// Adds row t of `x` to the gradient's row `(shift + t²) mod rows`.
    Scatter,
    /// Adds a whole gradient, cut from the table.
    Elsewhere,
}

/// One operation on some rows of a parameter, whose `x` is `tokens` rows from the table at `shift`.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub(super) kind: Kind,
    pub(super) param: ParamId,
    pub(super) rows: Range<usize>,
    pub(super) cols: usize,
    pub(super) tokens: usize,
    pub(super) shift: usize,
}

impl Task {
    pub(super) fn scattered_row(&self, token: usize) -> usize {
        (self.shift + token * token) % self.rows.len()
    }
}

pub(super) struct Batch {
    /// Every visit that is not skipped.
    pub(super) visits: Vec<(Visit, Vec<Task>)>,
    pub(super) counted_tokens: u64,
}

struct Rng(u64);

impl Rng {
    fn below(&mut self, bound: usize) -> usize {
        self.0 = mix(self.0);
        (self.0 % bound as u64) as usize
    }
}

/// Every id of the model, stacks included.
pub(super) fn ids(spec: &ModelSpec) -> impl Iterator<Item = ParamId> {
    spec.params().map(|param| param.id()).chain(spec.stacks.iter().map(|stack| stack.id))
}

/// The rows and columns that one rank sees of a parameter or stack.
pub(super) fn matrix(case: &Case, param: ParamId) -> (usize, usize) {
    let members = case.spec.members(param).unwrap_or_default().iter().map(|&member| &case.spec.params[member]);
    members.fold((0, 0), |(rows, cols), member| {
        let share = if member.experts { case.options.expert_groups } else { 1 };
        match member.shape.split_last() {
            None => (1, cols + 1),
            Some((last, [])) => (1, cols + last / share),
            Some((&last, leading)) => (rows + leading.iter().product::<usize>() / share, last),
        }
    })
}

/// One rank's micro-batches in one pass.
pub(super) fn batches(case: &Case, pass: usize, training: bool, rank: usize) -> Vec<Batch> {
    let spec = &case.spec;
    let seed = |a: usize, b: usize| Rng(mix(mix(mix(case.seed ^ pass as u64) ^ a as u64) ^ b as u64));
    // A rank cannot sit a round out if the others wait for its collectives.
    let even = !case.ragged || spec.units.iter().any(|unit| unit.communicates);
    let count = if even { case.micro_batches } else { seed(rank, usize::MAX).below(case.micro_batches + 1) };
    let route: Vec<_> =
        spec.visits().into_iter().filter(|visit| training || matches!(visit, Visit::Forward(_))).collect();
    let batch = |round| {
        let (mut rng, mut visits) = (seed(rank, round), Vec::new());
        // The engine takes a visit to be the route's next such one, so a skip covers its twins until another visit ran.
        let mut skipped = Vec::new();
        for &visit in &route {
            let optional = case.ragged && !spec.units[visit.unit().0].communicates;
            if optional && (skipped.contains(&visit) || rng.below(4) == 0) {
                skipped.push(visit);
            } else {
                skipped.clear();
                visits.push((visit, tasks(case, visit, &mut rng)));
            }
        }
        Batch { visits, counted_tokens: 1 + rng.below(100) as u64 }
    };
    (0..count).map(batch).collect()
}

fn tasks(case: &Case, visit: Visit, rng: &mut Rng) -> Vec<Task> {
    let (spec, unit, mut tasks) = (&case.spec, &case.spec.units[visit.unit().0], Vec::new());
    let kinds: &[Kind] = match visit {
        Visit::Forward(_) => &[Kind::Loss],
        Visit::Backward(_) if unit.backward_without_weights => &[Kind::Matmul, Kind::Scatter, Kind::Elsewhere],
        Visit::Backward(_) if case.ragged => &[Kind::Linear, Kind::Linear, Kind::Scatter, Kind::Elsewhere],
        Visit::Backward(_) => &[Kind::Linear],
    };
    for param in ids(spec) {
        let owner = spec.params[spec.members(param).unwrap_or_default()[0]].unit;
        let (rows, cols) = matrix(case, param);
        if (owner != visit.unit() && !unit.opens.contains(&owner)) || rows * cols == 0 {
            continue;
        }
        for _ in 0..if case.ragged { rng.below(3) } else { 1 } {
            let (whole, first) = (!case.ragged || rng.below(3) > 0, rng.below(rows));
            let rows = if whole { 0..rows } else { first..first + 1 + rng.below(rows - first) };
            let tokens = if case.ragged { rng.below(MAX_TOKENS + 1) } else { MAX_TOKENS };
            tasks.push(Task {
                kind: kinds[rng.below(kinds.len())],
                param,
                rows,
                cols,
                tokens,
                shift: rng.below(SHIFTS),
            });
        }
    }
    tasks
}
