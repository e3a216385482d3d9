//! Mixtures of experts. One CPU rank is checked by finite differences, and is the reference for all else.

use flatshard_collectives::World;
use flatshard_fsdp::{Fsdp, ModelSpec, Options, Precision, Sgd, Transport};
use flatshard_kernels::{Device, Result};
use flatshard_layers::{
    Batch, ExpertsConfig, Gradients, Graph, LinearConfig, Model, ModelOptions, NormConfig, RoutingReport, Shape,
};

use crate::support::{Bench, gap, on_both_devices, options, random};

const HIDDEN: usize = 16;
const TOKENS: usize = 41;

#[test]
fn gradients_match_finite_differences() -> Result<()> {
    // With all experts picked, no small step changes a pick.
    for renormalizes in [true, false] {
        let config = ExpertsConfig::new("mlp", 6, 5, 3, 3).norm_topk_prob(renormalizes);
        let device = Device::cpu_with_threads(1);
        let mut bench =
            Bench::new(&device, &options(), Options::new(), 6, |graph, start| graph.experts(start.x, &config))?;
        for param in bench.params.clone() {
            bench.check_gradient(&[param])?;
        }
    }
    Ok(())
}

/// A step of some micro-batches, dealt out in turn to the data-parallel ranks.
#[derive(Clone)]
struct Job {
    ranks: usize,
    expert: usize,
    tensor: usize,
    engine: Options,
    recompute: bool,
    micro_batches: usize,
    /// With a router of zeros, every token picks the first experts.
    is_lopsided: bool,
    top_k: usize,
    fp8: bool,
}

struct Outcome {
    gradients: Vec<Vec<f32>>,
    routing: RoutingReport,
}

impl Job {
    fn alone() -> Self {
        let engine = Options::new();
        Self {
            ranks: 1,
            expert: 1,
            tensor: 1,
            engine,
            recompute: false,
            micro_batches: 4,
            is_lopsided: false,
            top_k: 2,
            fp8: false,
        }
    }

    fn run(&self, device: &Device) -> Result<Outcome> {
        let outcomes = World::run_threads(self.ranks, |world| {
            self.on_rank(world, &if device.is_cuda() { Device::cuda(0)? } else { Device::cpu_with_threads(1) })
        });
        Ok(outcomes.into_iter().collect::<Result<Vec<_>>>()?.swap_remove(0))
    }

    fn on_rank(&self, world: &World, device: &Device) -> Result<Outcome> {
        let options = ModelOptions::new(1, TOKENS).expert_groups(self.expert).tensor_parallel(self.tensor);
        let mut spec = ModelSpec::new();
        let mut graph = Graph::new(&mut spec, &options.recompute(self.recompute).fp8(self.fp8));
        graph.unit("start");
        let input = graph.input("features", Shape::tokens(5));
        let start = LinearConfig::new("start", 5, HIDDEN).init_std(0.5).allow_fp8(false);
        let mut x = graph.linear(input, &start);
        for name in ["first", "second"] {
            graph.unit(name);
            graph.prefix(name);
            let normed = graph.norm(x, &NormConfig::rms("norm", HIDDEN, 1e-5));
            let config = ExpertsConfig::new("mlp", HIDDEN, 16, 8, self.top_k).norm_topk_prob(false).balance_loss(0.5);
            let branch = graph.experts(normed, &config.init_std(0.3));
            x = graph.add(x, branch);
        }
        let loss = graph.mse_loss(x);
        let blueprint = graph.finish()?;
        let engine = self.engine.clone().expert_groups(self.expert).tensor_parallel(self.tensor).clip_grad(0.0);
        let mut fsdp = Fsdp::builder(spec).options(engine).optimizer(Sgd::new(0.0)).build(world, device)?;
        let params = Vec::from_iter(fsdp.spec().params().cloned());
        for router in params.iter().filter(|param| self.is_lopsided && param.name().ends_with("gate.weight")) {
            fsdp.write_param(router.id(), &vec![0.0; router.elements()])?;
        }
        let model = Model::new(blueprint, &fsdp)?;

        let mesh = fsdp.mesh();
        let own = Vec::from_iter((mesh.data_parallel_rank()..self.micro_batches).step_by(mesh.data_parallel_size()));
        let mut step = fsdp.step(own.len())?;
        for &index in &own {
            let tokens = TOKENS - 5 * index;
            let features = random(index as u64, 5 * tokens, 1.0);
            let targets = random(10 + index as u64, HIDDEN * tokens, 1.0);
            let is_real = Vec::from_iter((0..tokens).map(|token| token + index < tokens));
            let batch = Batch::new(1, tokens).input(input, &features).targets(loss, &targets).attention_mask(&is_real);
            let mut pass = step.micro_batch()?;
            if index == 1 {
                // Its experts must still take the other ranks' gradients.
                model.forward(&mut pass, &batch)?;
                pass.skip_backward();
            } else if index == 2 {
                model.forward(&mut pass, &batch)?;
                model.backward(&mut pass, Gradients::new().loss(loss).balance_loss(7.0))?;
            } else {
                model.train(&mut pass, &batch)?;
            }
        }
        let report = step.finish(own.len() as u64)?;
        assert_eq!(report.untouched(), [""; 0]);
        let gradients = params.iter().map(|param| fsdp.read_main_grad(param.id())).collect::<Result<_>>()?;
        Ok(Outcome { gradients, routing: model.take_routing(world)?.unwrap() })
    }

    fn check(&self, device: &Device, tolerance: f64) -> Result<Outcome> {
        let Self { micro_batches, is_lopsided, top_k, .. } = *self;
        let exact = Self { micro_batches, is_lopsided, top_k, ..Self::alone() }.run(&Device::cpu())?;
        let found = self.run(device)?;
        for (number, (found, exact)) in found.gradients.iter().zip(&exact.gradients).enumerate() {
            let Self { ranks, expert, tensor, .. } = self;
            let gap = gap(found, exact);
            assert!(gap < tolerance, "{ranks} ranks, expert {expert}, tensor {tensor}, parameter {number}: {gap}");
        }
        assert_eq!(found.routing.picks(), exact.routing.picks());
        assert!((found.routing.balance_loss() / exact.routing.balance_loss() - 1.0).abs() < tolerance);
        Ok(found)
    }
}

/// Ranks, and the expert-parallel and tensor-parallel sizes.
const MESHES: [[usize; 3]; 7] = [[1, 1, 1], [3, 1, 1], [2, 2, 1], [6, 2, 1], [4, 4, 2], [4, 1, 2], [8, 8, 1]];

fn each_mesh() -> impl Iterator<Item = Job> {
    MESHES.into_iter().enumerate().map(|(index, [ranks, expert, tensor])| {
        let engine = Options::new().transport(Transport::ALL[index % 2]).fusion(index % 3 != 2);
        Job { ranks, expert, tensor, engine, recompute: index % 3 != 0, ..Job::alone() }
    })
}

fn any_mesh_gives_one_ranks_gradients_though_some_ranks_are_idle(device: &Device) -> Result<()> {
    each_mesh().try_for_each(|job| job.check(device, 2e-5).map(drop))
}

/// That is far more than a rank has room for in one turn.
fn all_tokens_may_go_to_one_expert(device: &Device) -> Result<()> {
    for job in each_mesh() {
        let outcome = Job { is_lopsided: true, top_k: 1, recompute: !job.recompute, ..job }.check(device, 2e-5)?;
        assert_eq!(outcome.routing.busiest_share(), 1.0);
        let down_proj = outcome.gradients.last().unwrap();
        let (used, unused) = down_proj.split_at(down_proj.len() / 8);
        assert!(used.iter().any(|&value| value != 0.0) && unused.iter().all(|&value| value == 0.0));
    }
    Ok(())
}

/// All experts are picked, since rounding would change some picks. On Hopper this takes the grouped kernels.
fn sixteen_bits_stay_near_fp32(device: &Device) -> Result<()> {
    for job in each_mesh().take(5) {
        let engine = job.engine.clone().precision(Precision::Bf16);
        Job { engine, top_k: 8, ..job }.check(device, 3e-2)?;
    }
    Ok(())
}

/// Each row and each expert has its own scale, so the mesh changes no rounding to FP8.
fn fp8_stays_near_fp32_and_is_alike_on_any_mesh(device: &Device) -> Result<()> {
    let in_fp8 = |job: Job| Job {
        engine: job.engine.clone().precision(Precision::Fp8).fusion(true),
        top_k: 8,
        fp8: true,
        ..job
    };
    let alone = in_fp8(Job::alone()).check(device, 0.2)?;
    let in_bf16 = Job { engine: Options::new().precision(Precision::Bf16), top_k: 8, ..Job::alone() }.run(device)?;
    assert!(gap(alone.gradients.last().unwrap(), in_bf16.gradients.last().unwrap()) > 1e-2, "it must be in FP8");
    for job in each_mesh().skip(1) {
        let Job { ranks, expert, .. } = job;
        for (found, alone) in in_fp8(job).run(device)?.gradients.iter().zip(&alone.gradients) {
            assert!(gap(found, alone) < 1e-4, "{ranks} ranks, expert {expert}: {}", gap(found, alone));
        }
    }
    Ok(())
}

on_both_devices!(
    fp8_stays_near_fp32_and_is_alike_on_any_mesh,
    any_mesh_gives_one_ranks_gradients_though_some_ranks_are_idle,
    all_tokens_may_go_to_one_expert,
    sixteen_bits_stay_near_fp32
);

#[test]
fn mistakes_name_their_remedy() {
    let error_of = |config: ExpertsConfig, model: ModelOptions| {
        let bench =
            Bench::new(&Device::cpu(), &model, Options::new(), 6, |graph, start| graph.experts(start.x, &config));
        bench.err().unwrap().to_string()
    };
    let config = || ExpertsConfig::new("mlp", 6, 5, 6, 2);
    assert!(error_of(config(), options().expert_groups(4)).contains("the sizes that work are 1, 2, 3, 6"));
    assert!(error_of(config(), options().expert_groups(0)).contains("the sizes that work"));
    assert!(error_of(config(), options().expert_groups(2)).contains("Options::expert_groups"));
    assert!(error_of(ExpertsConfig::new("mlp", 6, 5, 2, 3), options()).contains("to 3 of 2 experts"));
    assert!(error_of(config().balance_loss(f32::NAN), options()).contains("coefficient"));
}
