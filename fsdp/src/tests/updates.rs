//! Optimizers, the loss scale, and whole parameters in and out.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Result};

use super::{Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with};
use crate::{AdamW, Fsdp, Init, ModelSpec, Optimizer, Options, ParamId, Precision, Sgd};

on_cpu_and_cuda!(
    adamw_and_sgd_follow_their_formulas_with_groups_and_untouched_steps,
    first_values_depend_only_on_seed_and_name,
    fp16_halves_its_scale_on_overflow_and_doubles_it_after_a_window,
);

/// A matrix, a vector, and a matrix with its own rate and decay: each is touched in two of six steps.
fn train(open: Open, optimizer: impl Optimizer + Clone + Sync + 'static) -> Vec<f32> {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let shapes = [&[20, 20][..], &[300], &[10, 30]];
    let params = shapes.map(|shape| spec.param(unit, format!("{shape:?}"), shape, Init::constant(1.0)));
    spec.learning_rate_factor(params[2], 0.5);
    spec.weight_decay(params[2], 0.3);
    let outcomes = World::run_threads(3, |world| {
        let builder = Fsdp::builder(spec.clone()).options(Options::new().clip_grad(0.0)).optimizer(optimizer.clone());
        let mut fsdp = builder.build(world, &open()?)?;
        for grad in [1.0, -2.0] {
            params.iter().try_for_each(|&param| step_with(&mut fsdp, (unit, param), &[grad]).map(drop))?;
        }
        let uniform =
            |values: Vec<f32>| if values.iter().all(|&value| value == values[0]) { values[0] } else { f32::NAN };
        params.iter().map(|&param| fsdp.read_param(param).map(uniform)).collect::<Result<Vec<_>>>()
    });
    outcomes.into_iter().next().unwrap().unwrap()
}

fn adamw_and_sgd_follow_their_formulas_with_groups_and_untouched_steps(open: Open) {
    let adamw = train(open, AdamW::new(0.1));
    let sgd = train(open, Sgd::new(0.1).momentum(0.9).weight_decay(0.1));
    for (index, (rate, decay)) in [(0.1, 0.1), (0.1, 0.0), (0.05, 0.3)].into_iter().enumerate() {
        let mut adamw_weight = 1.0;
        let mut mean = 0.0;
        let mut squares = 0.0;
        let mut sgd_weight = 1.0;
        let mut velocity = 0.0;
        for (step, grad) in [(1, 3.0f64), (2, -6.0)] {
            mean = 0.9 * mean + 0.1 * grad;
            squares = 0.95 * squares + 0.05 * grad * grad;
            let direction = mean / (1.0 - 0.9f64.powi(step)) / ((squares / (1.0 - 0.95f64.powi(step))).sqrt() + 1e-8);
            adamw_weight = adamw_weight * (1.0 - rate * decay) - rate * direction;
            velocity = 0.9 * velocity + grad + decay * sgd_weight;
            sgd_weight -= rate * velocity;
        }
        assert!((f64::from(adamw[index]) - adamw_weight).abs() < 1e-6, "{adamw:?} {adamw_weight}");
        assert!((f64::from(sgd[index]) - sgd_weight).abs() < 1e-6, "{sgd:?} {sgd_weight}");
    }
}

fn first_values_depend_only_on_seed_and_name(open: Open) {
    let values = |name: &str, ranks, options: Options, edit: fn(&mut ModelSpec, ParamId)| {
        let (mut spec, ids) = chain(1, [1, ranks]);
        let param = spec.param(ids[0].0, name, [4, 300], Init::normal(1.0));
        edit(&mut spec, param);
        on_ranks((open, ranks), &spec, &options, |fsdp, _| fsdp.read_param(param))
    };
    let plain = values("w", 1, Options::new(), |_, _| ());
    assert_eq!(values("w", 6, Options::new().replicas(2), |_, _| ()), plain);
    assert_eq!(values("w", 4, Options::new().expert_groups(2), ModelSpec::experts), plain);
    let rounded: Vec<_> = plain.iter().map(|&value| DType::BF16.round(value)).collect();
    assert_eq!(values("w", 3, Options::new().precision(Precision::Bf16), ModelSpec::freeze), rounded);
    assert_ne!(values("v", 1, Options::new(), |_, _| ()), plain);
    assert_ne!(values("w", 1, Options::new().seed(1), |_, _| ()), plain);
}

fn fp16_halves_its_scale_on_overflow_and_doubles_it_after_a_window(open: Open) {
    let (spec, ids) = chain(1, [2, 2]);
    let options = Options::new().precision(Precision::Fp16).clip_grad(0.0).initial_loss_scale(4.0).loss_scale_window(2);
    let (scales, weights) = on_ranks((open, 2), &spec, &options, |fsdp, _| {
        // A gradient of 30,000 is finite in fp16 at a scale of 2, but not of 4.
        let mut run = |_| {
            let scaled = 30_000.0 * fsdp.loss_scale.scale as f32;
            step_with(fsdp, ids[0], &[scaled]).map(|report| (report.loss_scale(), report.skipped()))
        };
        Ok(((0..5).map(&mut run).collect::<Result<Vec<_>>>()?, fsdp.read_param(ids[0].1)?))
    });
    assert_eq!(scales, [(4.0, true), (2.0, false), (2.0, false), (4.0, true), (2.0, false)]);
    assert_eq!(weights, [1.0 - 3.0 * 60_000.0; 4]);
}

#[test]
fn a_written_stack_reads_back_by_member_and_each_rank_loads_only_its_share() {
    let (mut spec, ids) = chain(1, [2, 200]);
    let second = spec.param(ids[0].0, "second", [1, 200], Init::constant(0.0));
    let stack = spec.adjacent(&[ids[0].1, second]);
    let values = (0..600).map(|value| value as f32).collect::<Vec<_>>();
    let read = on_ranks((cpu, 3), &spec, &Options::new(), |fsdp, rank| {
        let mut asked = 0;
        fsdp.load_weights(|_, range, _| {
            asked += range.len();
            Ok(())
        })?;
        assert_eq!(asked, [256, 256, 88][rank]);
        assert!(fsdp.write_param(stack, &values[1..]).is_err());
        fsdp.write_param(stack, &values)?;
        fsdp.read_param(second)
    });
    assert_eq!(read, values[400..]);
}
