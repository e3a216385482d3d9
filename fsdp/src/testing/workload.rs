//! What each micro-batch of a case does, as plain data. The engine and the reference each carry it out in their own way.

use std::ops::Range;

use super::case::Case;
use super::exchanges::Exchange;
use crate::hash::mix;
use crate::{MeshAxis, ModelSpec, ParamId, ParamSpec, Visit};

/// The most rows of input in one operation.
const TOKENS: usize = 3;
/// The same for a large case's weight gradients: more steps of 64 than one, the last of them partial. It is below 256, so
/// a product of inputs is exact in bf16.
const LARGE_TOKENS: usize = 200;
/// Inputs start at one of this many places in the table.
pub(super) const SHIFTS: usize = 64;
/// The 16-bit elements in 16 bytes, at multiples of which TMA needs its inputs to start.
const ALIGNED_SHIFT: usize = 8;
/// A large case's table repeats after this many elements, and so do the rows and columns of its products, which spares
/// the reference most of its sums. It is a prime, so a tile in the wrong place still shows.
const LARGE_PERIOD: usize = 37;

pub(super) fn max_tokens(case: &Case) -> usize {
    if case.large { LARGE_TOKENS } else { TOKENS }
}

pub(super) fn period(case: &Case) -> usize {
    if case.large { LARGE_PERIOD } else { usize::MAX }
}

/// The table that all inputs are cut from: -1, 0 and 1.
pub(super) fn input(case: &Case, index: usize) -> f32 {
    (mix((index % period(case)) as u64) % 3) as f32 - 1.0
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
    /// Whether every rank's loss counts, and not only one of those that share the micro-batch.
    pub(super) fn is_partial_loss(&self) -> bool {
        !self.shift.is_multiple_of(3)
    }

    pub(super) fn scattered_row(&self, token: usize) -> usize {
        (self.shift + token * token) % self.rows.len()
    }
}

pub(super) struct Batch {
    /// Every visit that is not skipped.
    pub(super) visits: Vec<(Visit, Vec<Task>, Vec<Exchange>)>,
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

/// The members of a parameter or stack, each with the zeros that follow it there: rows, or a vector's elements.
pub(super) fn padded_members(spec: &ModelSpec, param: ParamId) -> impl Iterator<Item = (&ParamSpec, usize)> {
    let padding = spec.stacks.iter().find(|stack| stack.id == param).map_or(&[0][..], |stack| &stack.padding);
    let members = spec.members(param).unwrap_or_default().iter().map(|&member| &spec.params[member]);
    members.zip(padding.iter().copied())
}

/// The indices along each dimension of a parameter that `rank` holds.
pub(super) fn held_indices(case: &Case, param: &ParamSpec, rank: usize) -> Vec<Vec<usize>> {
    let mut indices = Vec::from_iter(param.shape.iter().map(|&size| Vec::from_iter(0..size)));
    let (axis, dim, sections) = match &param.split {
        Some(split) => (MeshAxis::Tensor, split.dim, &split.sections[..]),
        None if param.experts => (MeshAxis::Expert, 0, &param.shape[..1]),
        None => return indices,
    };
    let (_, ranks) = case.line(axis);
    // Each rank gets as many of a section as dealing them out in turn would give it.
    let owners = sections
        .iter()
        .flat_map(|&size| (0..ranks).flat_map(move |owner| (owner..size).step_by(ranks).map(move |_| owner)));
    indices[dim] =
        owners.enumerate().filter(|&(_, owner)| owner == case.index(axis, rank)).map(|(index, _)| index).collect();
    indices
}

/// The rows and columns that a rank sees of a parameter or stack.
pub(super) fn matrix(case: &Case, param: ParamId, rank: usize) -> (usize, usize) {
    padded_members(&case.spec, param).fold((0, 0), |(rows, cols), (member, zeros)| {
        let shape = Vec::from_iter(held_indices(case, member, rank).iter().map(Vec::len));
        match shape.split_last() {
            None => (1, cols + 1 + zeros),
            Some((last, [])) => (1, cols + last + zeros),
            Some((&last, leading)) => (rows + leading.iter().product::<usize>() + zeros, last),
        }
    })
}

/// Whether such a task gives any padding of `param` a gradient of zeros, as it must.
fn respects_padding(spec: &ModelSpec, param: ParamId, kind: Kind) -> bool {
    let is_safe = |member: &ParamSpec| kind == Kind::Loss || (kind == Kind::Linear && member.shape.len() > 1);
    padded_members(spec, param).all(|(member, zeros)| zeros == 0 || is_safe(member))
}

/// One rank's micro-batches in one pass. Ranks that share them make the same visits, but each with tasks of its own, which
/// shows whose are counted.
pub(super) fn batches(case: &Case, pass: usize, training: bool, rank: usize) -> Vec<Batch> {
    let spec = &case.spec;
    let seed = |a: usize, b: usize| Rng(mix(mix(mix(case.seed ^ pass as u64) ^ a as u64) ^ b as u64));
    // A rank cannot sit a round out if the others wait for its collectives.
    let even = !case.ragged || spec.units.iter().any(|unit| unit.communicates_along(MeshAxis::Expert));
    let data_rank = rank / case.line(MeshAxis::Shard).0;
    let count = if even { case.micro_batches } else { seed(data_rank, usize::MAX).below(case.micro_batches + 1) };
    let route: Vec<_> =
        spec.visits().into_iter().filter(|visit| training || matches!(visit, Visit::Forward(_))).collect();
    let batch = |round| {
        let mut rng = seed(data_rank, round);
        let mut own_rng = seed(case.ranks + rank, round);
        let mut visits = Vec::new();
        // The engine takes a visit to be the route's next such one, so a skip covers its twins until another visit ran.
        let mut skipped = Vec::new();
        for (position, &visit) in route.iter().enumerate() {
            let unit = &spec.units[visit.unit().0];
            let optional = case.ragged && !unit.communicates_along(MeshAxis::Expert);
            if optional && (skipped.contains(&visit) || rng.below(4) == 0) {
                skipped.push(visit);
            } else {
                skipped.clear();
                let axes = MeshAxis::IN_VISITS.into_iter().filter(|&axis| unit.communicates_along(axis));
                let exchanges = axes.map(|axis| Exchange::new(axis, mix(seed(position, round).0 ^ axis as u64)));
                visits.push((visit, tasks(case, visit, rank, &mut own_rng), exchanges.collect()));
            }
        }
        Batch { visits, counted_tokens: 1 + rng.below(100) as u64 }
    };
    (0..count).map(batch).collect()
}

fn tasks(case: &Case, visit: Visit, rank: usize, rng: &mut Rng) -> Vec<Task> {
    let spec = &case.spec;
    let unit = &case.spec.units[visit.unit().0];
    let mut tasks = Vec::new();
    let kinds: &[Kind] = match visit {
        Visit::Forward(_) => &[Kind::Loss],
        // `Linear` would send long sums through a 16-bit output, which a GPU may round on the way.
        Visit::Backward(_) if case.large && case.ragged => {
            &[Kind::Matmul, Kind::Matmul, Kind::Scatter, Kind::Elsewhere]
        }
        Visit::Backward(_) if case.large => &[Kind::Matmul],
        Visit::Backward(_) if unit.backward_without_weights => &[Kind::Matmul, Kind::Scatter, Kind::Elsewhere],
        Visit::Backward(_) if case.ragged => &[Kind::Linear, Kind::Linear, Kind::Scatter, Kind::Elsewhere],
        Visit::Backward(_) => &[Kind::Linear],
    };
    for param in ids(spec) {
        let owner = spec.params[spec.members(param).unwrap_or_default()[0]].unit;
        let (rows, cols) = matrix(case, param, rank);
        let is_open = owner == visit.unit() || unit.opens.contains(&owner);
        if !is_open || rows * cols == 0 {
            continue;
        }
        let count = match visit {
            _ if case.ragged => rng.below(3),
            // The first sets the gradient, and the second adds to it.
            Visit::Backward(_) if case.large => 2,
            _ => 1,
        };
        for _ in 0..count {
            let is_whole = !case.ragged || rng.below(3) > 0;
            let first = rng.below(rows);
            let rows = if is_whole { 0..rows } else { first..first + 1 + rng.below(rows - first) };
            let tokens = if case.ragged { rng.below(TOKENS + 1) } else { TOKENS };
            let kind = kinds[rng.below(kinds.len())];
            let mut task = Task { kind, param, rows, cols, tokens, shift: rng.below(SHIFTS) };
            if case.large && kind == Kind::Matmul {
                task.tokens = LARGE_TOKENS - rng.below(LARGE_TOKENS / 2);
                task.shift -= task.shift % ALIGNED_SHIFT;
            }
            if respects_padding(spec, param, kind) {
                tasks.push(task);
            }
        }
    }
    tasks
}
