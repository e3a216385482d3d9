//! Optimizers that need more than their shard: Muon, and one of a user's own.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Result, Write, ops};

use super::{Open, meshes_of_four, on_cpu_and_cuda};
use crate::hash::mix;
use crate::{
    AdamW, Fsdp, Init, Lane, Matrices, ModelSpec, Muon, Needs, Offload, Optimizer, Options, ParamSpec, Perturbation,
    Precision, Shard, Transport,
};

on_cpu_and_cuda!(
    muon_makes_a_gradient_about_orthogonal,
    muon_and_bf16_moments_have_the_same_bits_on_any_mesh_and_under_offload,
    an_optimizer_gets_whole_matrices_and_sums_that_count_each_element_once,
);

const SHAPES: [&[usize]; 5] = [&[24, 40], &[33, 17], &[4, 8, 16], &[50], &[9, 12]];
const EXPERTS: usize = 2;
const TABLE: usize = 4;

fn gradient(step: usize, param: usize) -> Vec<f32> {
    let value = |index: usize| (mix((step << 40 | param << 32 | index) as u64) % 17) as f32 - 8.0;
    (0..SHAPES[param].iter().product()).map(value).collect()
}

/// The weights after some steps from zeros, in each of which a unit's gradients are those of [`gradient`].
fn train(
    open: Open,
    ranks: usize,
    options: &Options,
    steps: usize,
    optimizer: impl Optimizer + Clone + Sync + 'static,
) -> Vec<Vec<f32>> {
    let mut spec = ModelSpec::new();
    let units = ["first", "second"].map(|name| spec.unit(name));
    let params = [0, 1, 2, 3, 4]
        .map(|index| spec.param(units[index / 3], format!("p{index}"), SHAPES[index], Init::constant(0.0)));
    spec.experts(params[EXPERTS]);
    spec.embedding_or_output(params[TABLE]);
    let outcomes = World::run_threads(ranks, |world| {
        let device = open()?;
        let delays = Perturbation::new(1).poison(true).delay(Lane::Download, std::time::Duration::from_micros(50));
        let builder = Fsdp::builder(spec.clone()).options(options.clone().clip_grad(0.0)).perturb(delays);
        let mut fsdp = builder.optimizer(optimizer.clone()).build(world, &device)?;
        let groups = options.expert_groups;
        let giver = [0, ranks - 1].iter().position(|&rank| rank == world.rank());
        for number in 0..steps {
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            for index in [1, 0] {
                pass.backward(units[index], |unit| {
                    for param in 3 * index..SHAPES.len().min(3 * index + 3) {
                        // The first rank gives all, but for a second group's experts.
                        let parts = if param == EXPERTS { groups } else { 1 };
                        let all = gradient(number, param);
                        let Some(own) = giver.and_then(|giver| all.chunks(all.len() / parts).nth(giver)) else {
                            continue;
                        };
                        let cols = SHAPES[param][SHAPES[param].len() - 1];
                        let values = device.tensor(own, own.len() / cols, cols)?;
                        unit.main_grad(params[param])?.write_dense(|grad, write| {
                            ops::convert(unit.stream(), values.view().reshape(grad.rows(), grad.cols())?, grad, write)
                        })?;
                        unit.stream().synchronize()?;
                    }
                    Ok(())
                })?;
            }
            step.finish(u64::from(world.rank() == 0))?;
        }
        params.iter().map(|&param| fsdp.read_param(param)).collect::<Result<Vec<_>>>()
    });
    outcomes
        .into_iter()
        .map(Result::unwrap)
        .reduce(|first, other| if first == other { first } else { panic!() })
        .unwrap()
}

/// PyTorch's iterations, in f64.
fn orthogonalised(matrix: &[f32], rows: usize) -> Vec<f64> {
    let cols = matrix.len() / rows;
    let norm = matrix.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
    let mut x = Vec::from_iter(matrix.iter().map(|&value| f64::from(value) / norm));
    for _ in 0..5 {
        let entry = |at: usize| (0..cols).map(|k| x[at / rows * cols + k] * x[at % rows * cols + k]).sum();
        let gram: Vec<f64> = (0..rows * rows).map(entry).collect();
        let times_gram = |y: &[f64]| {
            let entry =
                |at: usize| (0..rows).map(|k| gram[at / cols * rows + k] * y[k * cols + at % cols]).sum::<f64>();
            Vec::from_iter((0..y.len()).map(entry))
        };
        let once = times_gram(&x);
        let twice = times_gram(&once);
        x = (0..x.len()).map(|at| 3.4445 * x[at] - 4.775 * once[at] + 2.0315 * twice[at]).collect();
    }
    x
}

fn muon_makes_a_gradient_about_orthogonal(open: Open) {
    let weights = train(open, 3, &Options::new(), 1, Muon::new(AdamW::new(1.0)));
    for (param, shape) in SHAPES.iter().enumerate() {
        let gradient = gradient(0, param);
        let want = match *shape {
            &[.., rows, cols] if param != TABLE => {
                let rate = 0.2 * (rows.max(cols) as f64).sqrt();
                let matrices = gradient.chunks(rows * cols).flat_map(|matrix| orthogonalised(matrix, rows));
                Vec::from_iter(matrices.map(|value| -rate * value))
            }
            // AdamW's first step.
            _ => gradient.iter().map(|&value| -f64::from(value) / (f64::from(value).abs() + 1e-8)).collect(),
        };
        let error: f64 = weights[param].iter().zip(&want).map(|(&got, want)| (f64::from(got) - want).powi(2)).sum();
        let gap = (error / want.iter().map(|value| value * value).sum::<f64>()).sqrt();
        assert!(gap < 0.03, "{shape:?}: {gap}");
    }
}

fn other_ways() -> impl Iterator<Item = Options> {
    let offloads = Offload::ALL.iter().map(std::slice::from_ref).chain([Offload::ALL]).cycle();
    let offloaded = meshes_of_four().zip(offloads).map(|(options, kinds)| options.offload(kinds));
    meshes_of_four().chain(offloaded).chain([Options::new().transport(Transport::Peer)])
}

fn muon_and_bf16_moments_have_the_same_bits_on_any_mesh_and_under_offload(open: Open) {
    let muon = Muon::new(AdamW::new(0.1).moments(DType::BF16));
    let alone = train(open, 1, &Options::new().precision(Precision::Bf16), 3, muon.clone());
    for options in other_ways() {
        let options = options.precision(Precision::Bf16).deterministic(true);
        assert!(train(open, 4, &options, 3, muon.clone()) == alone, "{options:?}");
    }
}

/// Each weight becomes its gradient, times the sum of all, and in a matrix times its first element too.
#[derive(Clone, Debug)]
struct Products;

impl Optimizer for Products {
    fn state_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn learning_rate(&self) -> f64 {
        1.0
    }

    fn needs(&self, param: &ParamSpec) -> Needs {
        if param.shape().len() > 1 { Needs::new().sums(1).whole_matrices(0) } else { Needs::new().sums(1) }
    }

    fn prepare(&mut self, shard: &Shard<'_>) -> Result<()> {
        shard.add_to_sum(0, shard.grad())?;
        shard.stream().copy(shard.grad(), shard.direction()?)
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        let rows = matrices.values().rows() / matrices.indices().len();
        (0..matrices.indices().len()).try_for_each(|index| {
            let matrix = matrices.values().slice_rows(index * rows..(index + 1) * rows)?;
            ops::scale(matrices.stream(), matrix, matrices.stream().read::<f32>(matrix)?[0])
        })
    }

    fn update(&mut self, shard: &Shard<'_>) -> Result<()> {
        ops::convert(shard.stream(), shard.direction()?, shard.weights(), Write::Set)?;
        ops::scale(shard.stream(), shard.weights(), shard.sum(0)? as f32)
    }
}

fn an_optimizer_gets_whole_matrices_and_sums_that_count_each_element_once(open: Open) {
    let want = Vec::from_iter(SHAPES.iter().enumerate().map(|(param, shape)| {
        let gradient = gradient(0, param);
        let sum: f32 = gradient.iter().sum();
        let first = |index: usize| match *shape {
            &[.., rows, cols] => gradient[index - index % (rows * cols)],
            _ => 1.0,
        };
        Vec::from_iter(gradient.iter().enumerate().map(|(index, value)| value * first(index) * sum))
    }));
    assert!(train(open, 1, &Options::new(), 1, Products) == want);
    for options in other_ways() {
        assert!(train(open, 4, &options, 1, Products) == want, "{options:?}");
    }
}
