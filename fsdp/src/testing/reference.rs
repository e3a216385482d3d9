//! What a case must compute: one whole copy of the model, plain loops and f64. It shares no code with the engine.

use std::collections::HashMap;

use flatshard_kernels::DType;

use super::case::Case;
use super::workload::{self, Batch, Kind, Task, input};
use crate::{MeshAxis, ParamSpec, Wire};

/// One `Vec` for each parameter.
pub(super) type Tensors = Vec<Vec<f64>>;

pub(super) struct Outcome {
    pub(super) loss_sum: f64,
    pub(super) tokens: u64,
    pub(super) grads: Tensors,
    pub(super) touched: Vec<bool>,
}

pub(super) struct Reference {
    /// Of each training and evaluation pass, in order.
    pub(super) passes: Vec<Outcome>,
    pub(super) weights: Tensors,
    /// Before each pass, if the case generates.
    pub(super) earlier_weights: Vec<Tensors>,
}

impl Reference {
    pub(super) fn new(case: &Case) -> Self {
        let first = |param: &ParamSpec| {
            (0..param.elements()).map(|index| f64::from(workload::first_weight(param.index, index))).collect()
        };
        let mut weights: Tensors = case.spec.params().map(first).collect();
        let mut passes = Vec::new();
        let mut earlier_weights = Vec::new();
        for (pass, &training) in case.passes.iter().enumerate() {
            earlier_weights.extend(case.generates.then(|| weights.clone()));
            let grads = zeros(case);
            let touched = vec![false; weights.len()];
            let mut outcome = Outcome { loss_sum: 0.0, tokens: 0, grads, touched };
            for rank in 0..case.ranks {
                for batch in workload::batches(case, pass, training, rank) {
                    micro_batch(case, rank, &batch, &weights, &mut outcome);
                }
            }
            for param in case.spec.params() {
                if outcome.touched[param.index] && !case.is_declined(pass) {
                    update(case, param, &mut weights[param.index]);
                }
            }
            passes.push(outcome);
        }
        Self { passes, weights, earlier_weights }
    }
}

/// The cases' optimizer: it changes every weight, and keeps it a small integer.
fn update(case: &Case, param: &ParamSpec, weights: &mut [f64]) {
    if case.whole_matrices
        && let [.., rows, cols] = param.shape[..]
    {
        for matrix in weights.chunks_mut((rows * cols).max(1)) {
            matrix.rotate_left(1);
        }
    }
    for weight in weights {
        *weight *= -2.0;
    }
}

fn zeros(case: &Case) -> Tensors {
    case.spec.params().map(|param| vec![0.0; param.elements()]).collect()
}

fn round(dtype: DType, value: f64) -> f64 {
    f64::from(dtype.round(value as f32))
}

fn micro_batch(case: &Case, rank: usize, batch: &Batch, weights: &Tensors, outcome: &mut Outcome) {
    let options = &case.options;
    let mut own = zeros(case);
    let replica_ranks = case.ranks / options.replicas;
    let group_ranks = replica_ranks / options.expert_groups;
    let is_first_in_context = case.index(MeshAxis::Context, rank) == 0;
    let is_first = is_first_in_context && case.index(MeshAxis::Tensor, rank) == 0;
    let counts = |param: &ParamSpec| {
        param.has_partial_gradient || param.experts || is_first || (param.split.is_some() && is_first_in_context)
    };
    for exchange in batch.visits.iter().flat_map(|(_, _, exchanges)| exchanges) {
        outcome.loss_sum += exchange.expected_loss(case, rank);
    }
    for task in batch.visits.iter().flat_map(|(_, tasks, _)| tasks) {
        if task.kind == Kind::Loss && !task.is_partial_loss() && !is_first {
            continue;
        }
        let places = places(case, task, rank);
        let weight = |place: &Place| place.map_or(0.0, |(param, index)| weights[param][index]);
        let is_exact = workload::padded_members(&case.spec, task.param).any(|(member, _)| member.keep_f32);
        let dtype = if is_exact { DType::F32 } else { options.precision.dtype() };
        let input = |index: usize| f64::from(input(case, index));
        let x = |token: usize, col: usize| input(task.shift + token * task.cols + col);
        let period = workload::period(case);
        if task.kind == Kind::Loss {
            // The sum of `x · Wᵀ` needs only the sums of the columns of `x`.
            let x_sums: Vec<f64> =
                (0..task.cols).map(|col| (0..task.tokens).map(|token| x(token, col)).sum()).collect();
            for (place, x_sum) in places.iter().zip(x_sums.iter().cycle()) {
                outcome.loss_sum += x_sum * weight(place);
            }
            continue;
        }
        let is_rounded = !options.fusion && matches!(task.kind, Kind::Linear | Kind::Matmul);
        let mut known_rows: HashMap<usize, Vec<f64>> = HashMap::new();
        for (row, places) in places.chunks(task.cols).enumerate() {
            let y = |token| places.iter().enumerate().map(|(col, place)| x(token, col) * weight(place)).sum::<f64>();

            // One period of a row of the gradient.
            let gradient = || {
                let cols = 0..task.cols.min(period);
                let tokens = 0..task.tokens;
                let dy: Vec<_> = match task.kind {
                    Kind::Loss | Kind::Elsewhere => return cols.map(|col| x(row, col)).collect(),
                    Kind::Linear => tokens.map(|token| round(dtype, y(token))).collect(),
                    Kind::Matmul => tokens.map(|token| input(token * task.rows.len() + row)).collect(),
                    Kind::Scatter => tokens.map(|token| f64::from(task.scattered_row(token) == row)).collect(),
                };
                let products = cols.map(|col| dy.iter().enumerate().map(|(token, dy)| dy * x(token, col)).sum());
                products.map(|product| if is_rounded { round(dtype, product) } else { product }).collect()
            };
            let like_row = if task.kind == Kind::Matmul { row % period } else { row };
            let gradient = known_rows.entry(like_row).or_insert_with(gradient);
            for (&place, value) in places.iter().zip(gradient.iter().cycle()) {
                if let Some((param, index)) = place
                    && !case.spec.params[param].frozen
                    && counts(&case.spec.params[param])
                {
                    own[param][index] += value;
                    outcome.touched[param] = true;
                }
            }
        }
    }
    for (param, (sums, own)) in case.spec.params().zip(outcome.grads.iter_mut().zip(own)) {
        let shards = match param.split {
            Some(_) => replica_ranks / options.tensor_parallel,
            None if param.experts => group_ranks,
            None => replica_ranks,
        };
        let travels = options.deterministic || shards > 1;
        let wire = if options.wire == Wire::Bf16 && travels { DType::BF16 } else { DType::F32 };
        for (sum, own) in sums.iter_mut().zip(own) {
            *sum += round(wire, own);
        }
    }
    outcome.tokens += if is_first { batch.counted_tokens } else { 0 };
}

/// An element's parameter and its index there, or `None` for padding.
type Place = Option<(usize, usize)>;

/// The elements of a parameter that `rank` holds, in its order.
pub(super) fn held_elements(case: &Case, param: &ParamSpec, rank: usize) -> Vec<usize> {
    let mut elements = vec![0];
    for (indices, size) in workload::held_indices(case, param, rank).iter().zip(&param.shape) {
        elements = elements.iter().flat_map(|outer| indices.iter().map(move |index| outer * size + index)).collect();
    }
    elements
}

/// Of each element of a task's rows, on this rank.
fn places(case: &Case, task: &Task, rank: usize) -> Vec<Place> {
    let mut all = Vec::new();
    for (param, zeros) in workload::padded_members(&case.spec, task.param) {
        all.extend(held_elements(case, param, rank).into_iter().map(|index| Some((param.index, index))));
        all.resize(all.len() + zeros * if param.shape.len() > 1 { task.cols } else { 1 }, None);
    }
    all[task.rows.start * task.cols..task.rows.end * task.cols].to_vec()
}
