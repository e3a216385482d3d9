//! The same bits on any mesh, on data whose sums do depend on their order.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Write, ops};

use super::{cpu, for_all};
use crate::testing::{meshes, options, perturbations};
use crate::{AdamW, Fsdp, Init, ModelSpec, Options, Perturbation};

const MICRO_BATCHES: usize = 11;

/// The bits of every loss, norm and final weight.
fn train(options: &Options, ranks: usize, perturbation: &Perturbation) -> Vec<u64> {
    let mut spec = ModelSpec::new();
    let ids = ["first", "second"].map(|name| {
        let unit = spec.unit(name);
        (unit, spec.param(unit, name, [37, 29], Init::normal(0.3)))
    });
    let outcomes = World::run_threads(ranks, |world| {
        let device = cpu()?;
        let dtype = options.precision.dtype();
        let builder = Fsdp::builder(spec.clone()).options(options.clone()).optimizer(AdamW::new(0.01));
        let mut fsdp = builder.perturb(perturbation.clone()).build(world, &device)?;
        let noise = device.zeros(DType::F32, 4, 29)?;
        let x = device.zeros(dtype, 4, 29)?;
        let y = device.zeros(dtype, 4, 37)?;
        let mine = (world.rank()..MICRO_BATCHES).step_by(ranks);
        let mut bits = Vec::new();
        for number in 0..3 {
            let mut step = fsdp.step(mine.len())?;
            for index in mine.clone() {
                let mut pass = step.micro_batch()?;
                ops::fill_normal(pass.stream(), noise.view(), number, 1000 * index as u64, 1.0)?;
                ops::convert(pass.stream(), noise.view(), x.view(), Write::Set)?;
                pass.add_loss(noise.view())?;
                for &(unit, weight) in ids.iter().rev() {
                    pass.backward(unit, |unit| {
                        ops::matmul(unit.stream(), x.view(), unit.weight(weight)?.t(), y.view(), Write::Set)?;
                        unit.main_grad(weight)?.accumulate_matmul(y.view(), x.view())
                    })?;
                }
            }
            let report = step.finish(4 * mine.len() as u64)?;
            bits.extend([report.loss().to_bits(), report.grad_norm().to_bits()]);
        }
        for (_, weight) in ids {
            bits.extend(fsdp.read_param(weight)?.iter().map(|weight| u64::from(weight.to_bits())));
        }
        Ok(bits)
    });
    outcomes.into_iter().map(Result::unwrap).next_back().unwrap()
}

#[test]
fn deterministic_mode_gives_one_ranks_bits_on_any_mesh_with_any_options() {
    for_all(60, (options(), meshes(12), perturbations()), |(options, mesh, perturbation)| {
        let plain = Options::new().precision(options.precision).wire(options.wire).fusion(options.fusion);
        let options = options.replicas(mesh.replicas).expert_groups(mesh.expert_groups).deterministic(true);
        assert!(
            train(&options, mesh.ranks, &perturbation) == train(&plain.deterministic(true), 1, &Perturbation::new(0))
        );
    });
}

#[test]
fn without_it_the_same_run_differs_between_rank_counts() {
    assert!(train(&Options::new(), 3, &Perturbation::new(0)) != train(&Options::new(), 1, &Perturbation::new(0)));
}
