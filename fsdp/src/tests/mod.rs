//! The engine's behaviour, mostly on gradients that are small integers, which must come out exactly.

mod accesses;
mod callers;
mod cancelling;
mod determinism;
mod dropout_keys;
mod ema;
mod failures;
mod fp8;
mod gradients;
mod host_loss;
mod ids;
mod memory;
mod model_parallel;
mod non_finite;
mod order;
mod own_kernels;
mod peers;
mod programs;
mod rank_states;
mod silence;
mod states;
mod streams;
mod traffic;
mod updates;
mod whole_tensors;

use flatshard_collectives::World;
use flatshard_kernels::{Device, Result, Tensor, ops};
use proptest::strategy::Strategy as Generator;
use proptest::test_runner::{Config, RngSeed, TestRunner};

use crate::{
    BackwardUnit, Fsdp, Init, ModelSpec, Options, OuterStrategy, ParamId, Perturbation, Sgd, Strategy, UnitId,
};

pub(crate) type Open = fn() -> Result<Device>;

pub(crate) fn cpu() -> Result<Device> {
    Ok(Device::cpu_with_threads(1))
}

/// Makes a CPU test and an ignored GPU test of each function that takes an [`Open`].
macro_rules! on_cpu_and_cuda {
    ($($test:ident),+ $(,)?) => {$(
        mod $test {
            #[test]
            fn cpu() {
                super::$test($crate::tests::cpu);
            }

            #[test]
            #[ignore = "needs a CUDA GPU"]
            fn cuda() {
                super::$test(|| flatshard_kernels::Device::cuda(0));
            }
        }
    )+};
}
use on_cpu_and_cuda;

/// A seeded property test, which panics with the shrunk value.
pub(crate) fn for_all<G: Generator>(cases: u32, values: G, property: impl Fn(G::Value)) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), max_shrink_iters: 200, ..Config::default() };
    let mut runner = TestRunner::new(Config { failure_persistence: None, ..config });
    let outcome = runner.run(&values, |value| {
        property(value);
        Ok(())
    });
    outcome.unwrap_or_else(|failure| panic!("{failure}"));
}

/// Units in a row, each with one parameter of ones.
pub(crate) fn chain(units: usize, shape: [usize; 2]) -> (ModelSpec, Vec<(UnitId, ParamId)>) {
    let mut spec = ModelSpec::new();
    let ids = (0..units).map(|index| {
        let unit = spec.unit(format!("unit{index}"));
        (unit, spec.param(unit, format!("weight{index}"), shape, Init::constant(1.0)))
    });
    let ids = ids.collect();
    (spec, ids)
}

fn strategies() -> impl Iterator<Item = Options> {
    Strategy::ALL.iter().map(|&strategy| Options::new().strategy(strategy).clip_grad(0.0))
}

/// Options for four ranks: every strategy, and each way to use replicas and expert groups.
fn meshes_of_four() -> impl Iterator<Item = Options> {
    let plain = Options::new().clip_grad(0.0);
    strategies().chain([
        plain.clone().replicas(2),
        plain.clone().replicas(2).outer_strategy(OuterStrategy::Optim),
        plain.clone().expert_groups(2),
        plain.expert_groups(2).replicas(2),
    ])
}

/// Runs `body` on every rank, with SGD at a rate of 1 and poisoned buckets.
fn try_ranks<T: Send>(
    (open, ranks): (Open, usize),
    spec: &ModelSpec,
    options: &Options,
    body: impl Fn(&mut Fsdp, usize) -> Result<T> + Sync,
) -> Vec<Result<T>> {
    World::run_threads(ranks, |world| {
        let builder = Fsdp::builder(spec.clone()).options(options.clone()).optimizer(Sgd::new(1.0));
        body(&mut builder.perturb(Perturbation::new(0).poison(true)).build(world, &open()?)?, world.rank())
    })
}

/// As [`try_ranks`], where all must succeed with one result.
fn on_ranks<T: Send + PartialEq + std::fmt::Debug>(
    ranks: (Open, usize),
    spec: &ModelSpec,
    options: &Options,
    body: impl Fn(&mut Fsdp, usize) -> Result<T> + Sync,
) -> T {
    let results = try_ranks(ranks, spec, options, body).into_iter().map(Result::unwrap);
    results.reduce(|first, other| if first == other { first } else { panic!("{first:?} != {other:?}") }).unwrap()
}

/// Inputs whose matmul adds one value to every element of a gradient.
struct Constant {
    dy: Tensor,
    x: Tensor,
}

impl Constant {
    fn new(fsdp: &Fsdp, [rows, cols]: [usize; 2]) -> Result<Self> {
        let device = fsdp.device();
        let dtype = fsdp.plan().options.precision.dtype();
        let dy = device.zeros(dtype, 1, rows)?;
        let x = device.zeros(dtype, 1, cols)?;
        ops::fill(device.stream(), x.view(), 1.0)?;
        Ok(Self { dy, x })
    }

    fn add(&self, unit: &BackwardUnit<'_>, param: ParamId, value: f32) -> Result<()> {
        ops::fill(unit.stream(), self.dy.view(), value)?;
        unit.main_grad(param)?.accumulate_matmul(self.dy.view(), self.x.view())
    }
}

/// One step of one token, in which each of this rank's micro-batches adds one of `values` to the parameter's gradient.
fn step_with(fsdp: &mut Fsdp, (unit, param): (UnitId, ParamId), values: &[f32]) -> Result<crate::Report> {
    let info = fsdp.plan().param_info(param)?;
    let constant = Constant::new(fsdp, [info.rows, info.cols])?;
    let tokens = u64::from(fsdp.world().rank() == 0);
    let mut step = fsdp.step(values.len())?;
    for &value in values {
        step.micro_batch()?.backward(unit, |unit| constant.add(unit, param, value))?;
    }
    step.finish(tokens)
}
