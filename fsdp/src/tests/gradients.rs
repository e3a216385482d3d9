//! Ways in which gradients go missing, or count twice, in silence.

use flatshard_collectives::World;
use flatshard_kernels::{DType, Device, Write, ops};

use super::{Constant, Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with, strategies};
use crate::testing::Case;
use crate::{AdamW, Fsdp, Init, MemoryKind, MeshAxis, ModelSpec, Options, Plan, Precision, Sgd, Visit, Wire};

on_cpu_and_cuda!(
    tied_weight_keeps_both_gradients,
    a_weight_used_twice_in_a_unit_visited_twice_gets_the_sum,
    all_micro_batches_count_on_one_rank,
    fusion_works_with_experts_sharded_over_several_ranks,
    a_bf16_wire_on_one_rank_gives_the_gradient_once,
    a_bf16_wire_sums_in_fp32,
    the_loss_is_the_mean_over_tokens_not_over_micro_batches,
    each_element_counts_once_in_the_norm,
    an_infinite_gradient_on_one_rank_skips_the_step_on_all,
    scalar_tiny_and_empty_parameters_train,
    frozen_parameters_take_no_training_memory_and_do_not_change,
    unwritten_elements_of_a_poisoned_bucket_count_as_zero,
);

fn tied(shape: [usize; 2]) -> (ModelSpec, [crate::UnitId; 2], crate::ParamId) {
    let (mut spec, ids) = chain(3, shape);
    let (embedding, table) = ids[0];
    let head = spec.unit("head");
    spec.opens(head, embedding);
    spec.backward_without_weights(embedding);
    (spec, [embedding, head], table)
}

fn tied_weight_keeps_both_gradients(open: Open) {
    let (spec, [embedding, head], table) = tied([257, 3]);
    for options in strategies() {
        let grad = on_ranks((open, 3), &spec, &options, |fsdp, _| {
            let constant = Constant::new(fsdp, [257, 3])?;
            let ids = fsdp.device().tensor(&[256u32], 1, 1)?;
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            pass.backward(head, |unit| constant.add(unit, table, 10.0))?;
            pass.backward(embedding, |unit| {
                let scatter = |grad: flatshard_kernels::View<'_>| {
                    ops::embedding_backward(unit.stream(), constant.x.view(), ids.view(), grad)
                };
                unit.main_grad(table)?.write_sparse(scatter)
            })?;
            step.finish(1)?;
            fsdp.read_main_grad(table)
        });
        assert_eq!(grad, [vec![30.0; 256 * 3], vec![33.0; 3]].concat());
    }
}

fn a_weight_used_twice_in_a_unit_visited_twice_gets_the_sum(open: Open) {
    let (mut spec, ids) = chain(2, [3, 5]);
    let (unit, weight) = ids[0];
    let (other, _) = ids[1];
    spec.route([Visit::Backward(unit), Visit::Backward(other), Visit::Backward(unit)]);
    for options in strategies() {
        let grad = on_ranks((open, 2), &spec, &options, |fsdp, _| {
            let constant = Constant::new(fsdp, [3, 5])?;
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            pass.backward(unit, |unit| constant.add(unit, weight, 1.0).and(constant.add(unit, weight, 10.0)))?;
            pass.backward(unit, |unit| constant.add(unit, weight, 100.0))?;
            step.finish(1)?;
            fsdp.read_main_grad(weight)
        });
        assert_eq!(grad, [222.0; 15]);
    }
}

fn summed(ranks: (Open, usize), options: &Options, values: impl Fn(usize) -> Vec<f32> + Sync) -> Vec<f32> {
    let (spec, ids) = chain(1, [3, 5]);
    on_ranks(ranks, &spec, options, |fsdp, rank| {
        // Twice, so that what the first step leaves behind would show.
        step_with(fsdp, ids[0], &values(rank))?;
        step_with(fsdp, ids[0], &values(rank))?;
        fsdp.read_main_grad(ids[0].1)
    })
}

fn all_micro_batches_count_on_one_rank(open: Open) {
    for options in strategies() {
        assert_eq!(summed((open, 1), &options, |_| vec![1.0, 2.0, 4.0, 8.0]), [15.0; 15]);
        assert_eq!(summed((open, 2), &options, |_| vec![1.0, 2.0, 4.0, 8.0]), [30.0; 15]);
    }
}

fn a_bf16_wire_on_one_rank_gives_the_gradient_once(open: Open) {
    for options in strategies().flat_map(|options| [options.clone(), options.deterministic(true)]) {
        assert_eq!(summed((open, 1), &options.wire(Wire::Bf16), |_| vec![3.0]), [3.0; 15]);
    }
}

fn a_bf16_wire_sums_in_fp32(open: Open) {
    let values = |rank| (0..16).map(|round| if (rank, round) == (0, 0) { 256.0 } else { 1.0 }).collect();
    for options in strategies().flat_map(|options| [options.clone(), options.replicas(2)]) {
        assert_eq!(summed((open, 4), &options.precision(Precision::Bf16).wire(Wire::Bf16), values), [319.0; 15]);
    }
}

fn fusion_works_with_experts_sharded_over_several_ranks(open: Open) {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("mixture");
    let router = spec.param(unit, "router", [3, 50], Init::constant(0.0));
    let experts = [4, 3, 50];
    let experts = spec.param(unit, "experts", experts, Init::constant(0.0));
    spec.experts(experts);
    spec.communicates(unit);
    for (options, ranks) in strategies().flat_map(|options| [(options.clone(), 2), (options, 4)]) {
        let options = options.expert_groups(2).precision(Precision::Bf16);
        let grads = on_ranks((open, ranks), &spec, &options, |fsdp, rank| {
            let constant = Constant::new(fsdp, [3, 50])?;
            let group = fsdp.mesh().index(MeshAxis::Expert);
            // Each rank has one token for each expert but the last: its dy is (rank + 1) × 10^(expert mod 2).
            let sent: Vec<_> = (0..12).map(|index| (rank + 1) as f32 * [1.0, 10.0][index / 3 % 2]).collect();
            let send = fsdp.device().tensor(&sent, 2, 6)?;
            let receive = fsdp.device().zeros(DType::F32, 2, 6)?;
            let dy = fsdp.device().zeros(DType::BF16, 2, 6)?;
            let x = fsdp.device().zeros(DType::BF16, 2, 50)?;
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            pass.forward(unit, |unit| unit.all_to_all(send.view(), receive.view()))?;
            pass.backward(unit, |unit| {
                ops::convert(unit.stream(), receive.view(), dy.view(), Write::Set)?;
                ops::fill(unit.stream(), x.view(), 1.0)?;
                for local in 0..2 {
                    let tokens = 0..if (group, local) == (1, 1) { 0 } else { 2 };
                    let rows = local * 3..local * 3 + 3;
                    let dy = dy.view().slice_rows(tokens.clone())?;
                    let x = x.view().slice_rows(tokens)?;
                    unit.main_grad(experts)?.slice_rows(rows.clone())?.accumulate_matmul(dy.slice_cols(rows)?, x)?;
                }
                constant.add(unit, router, 1.0)
            })?;
            step.finish(1)?;
            Ok((fsdp.read_main_grad(router)?, fsdp.read_main_grad(experts)?))
        });
        let sum = (ranks * (ranks + 1) / 2) as f32;
        assert_eq!(grads, (vec![ranks as f32; 150], [sum, 10.0 * sum, sum, 0.0].map(|value| [value; 150]).concat()));
        Case::new(&spec, &options, ranks).ragged(true).run(open).unwrap();
    }
}

fn the_loss_is_the_mean_over_tokens_not_over_micro_batches(open: Open) {
    let (spec, ids) = chain(1, [1, 1]);
    let (unit, weight) = ids[0];
    let (loss, weights) = on_ranks((open, 3), &spec, &Options::new().clip_grad(0.0), |fsdp, rank| {
        let (tokens, each) = [(3, 103.0), (100, 206.0), (0, 0.0)][rank];
        let constant = Constant::new(fsdp, [1, 1])?;
        let losses = fsdp.device().tensor(&vec![each; tokens], 1, tokens)?;
        let mut step = fsdp.step(1)?;
        let mut pass = step.micro_batch()?;
        pass.add_loss(losses.view())?;
        pass.backward(unit, |unit| constant.add(unit, weight, each * tokens as f32))?;
        Ok((step.finish(tokens as u64)?.loss(), fsdp.read_param(weight)?))
    });
    assert!((loss - 203.0).abs() < 1e-12 && (weights[0] + 202.0).abs() < 1e-4, "{loss} {weights:?}");
}

fn each_element_counts_once_in_the_norm(open: Open) {
    let (spec, [embedding, head], table) = tied([20, 20]);
    for options in strategies() {
        let (norm, weights) = on_ranks((open, 4), &spec, &options.replicas(2).clip_grad(2.0), |fsdp, rank| {
            let constant = Constant::new(fsdp, [20, 20])?;
            let mut step = fsdp.step(1)?;
            let mut pass = step.micro_batch()?;
            pass.backward(head, |unit| constant.add(unit, table, 1.0))?;
            pass.backward(embedding, |unit| constant.add(unit, table, 2.0))?;
            Ok((step.finish(u64::from(rank == 0))?.grad_norm(), fsdp.read_param(table)?))
        });
        assert_eq!(norm, 12.0 * 20.0);
        assert!(weights.iter().all(|weight| (weight - 0.9).abs() < 1e-6), "{weights:?}");
    }
}

fn an_infinite_gradient_on_one_rank_skips_the_step_on_all(open: Open) {
    let (spec, ids) = chain(1, [3, 5]);
    for options in strategies() {
        let outcomes = on_ranks((open, 3), &spec, &options, |fsdp, rank| {
            let mut run = |value| Ok((step_with(fsdp, ids[0], &[value])?.skipped(), fsdp.read_param(ids[0].1)?));
            Ok([run(if rank == 1 { f32::INFINITY } else { 1.0 })?, run(1.0)?])
        });
        assert_eq!(outcomes, [(true, vec![1.0; 15]), (false, vec![-2.0; 15])]);
    }
}

fn scalar_tiny_and_empty_parameters_train(open: Open) {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let shapes = [&[][..], &[2], &[0, 4]];
    let params = shapes.map(|shape| spec.param(unit, format!("{shape:?}"), shape, Init::constant(1.0)));
    for options in strategies() {
        let weights = on_ranks((open, 5), &spec, &options, |fsdp, _| {
            let mut weights = Vec::new();
            for param in params {
                step_with(fsdp, (unit, param), &[1.0])?;
                weights.push(fsdp.read_param(param)?);
            }
            Ok(weights)
        });
        assert_eq!(weights, [vec![-4.0], vec![-4.0; 2], vec![]]);
    }
}

fn frozen_parameters_take_no_training_memory_and_do_not_change(open: Open) {
    let (mut spec, ids) = chain(6, [16, 16]);
    let beside = spec.param(ids[0].0, "beside", [16, 16], Init::constant(3.0));
    for param in ids[1..].iter().map(|ids| ids.1).chain([beside]) {
        spec.freeze(param);
    }
    let options = Options::new().precision(Precision::Bf16).clip_grad(0.0);
    let plan = Plan::new(&spec, &options, 2, 2).unwrap();
    let kinds = [MemoryKind::MainWeights, MemoryKind::MainGrad, MemoryKind::OptimizerState];
    assert_eq!(kinds.map(|kind| plan.memory_bytes(kind)), [128 * 4, 128 * 4, 128 * 8]);
    // At most the first unit's two buckets and its gradient, and one frozen unit beside them.
    assert_eq!(plan.memory_bytes(MemoryKind::Buckets), 2 * 512 + 1024 + 512);

    let weights = on_ranks((open, 2), &spec, &options, |fsdp, _| {
        for visit in [ids[0], (ids[0].0, beside), ids[3]] {
            step_with(fsdp, visit, &[1.0])?;
        }
        [ids[0].1, beside, ids[3].1].map(|param| fsdp.read_param(param)).into_iter().collect::<Result<Vec<_>, _>>()
    });
    assert_eq!(weights, [[-1.0; 256], [3.0; 256], [1.0; 256]]);
}

fn unwritten_elements_of_a_poisoned_bucket_count_as_zero(open: Open) {
    let (mut spec, ids) = chain(1, [5, 3]);
    let (unit, table) = ids[0];
    let skipped = spec.param(ids[0].0, "skipped", [7], Init::constant(1.0));
    let grads = on_ranks((open, 2), &spec, &Options::new(), |fsdp, _| {
        let constant = Constant::new(fsdp, [5, 3])?;
        let ids = fsdp.device().tensor(&[1u32], 1, 1)?;
        let mut step = fsdp.step(2)?;
        for _ in 0..2 {
            step.micro_batch()?.backward(unit, |unit| {
                let grad = unit.main_grad(table)?;
                grad.write_sparse(|grad| ops::embedding_backward(unit.stream(), constant.x.view(), ids.view(), grad))
            })?;
        }
        let report = step.finish(1)?;
        Ok((fsdp.read_main_grad(table)?, fsdp.read_main_grad(skipped)?, report.untouched().to_vec()))
    });
    assert_eq!(grads, ([0.0, 4.0, 0.0, 0.0, 0.0].map(|row| [row; 3]).concat(), vec![0.0; 7], vec!["skipped".into()]));
}

const HUGE: [usize; 2] = [1 << 16, (1 << 15) + 8];

fn huge_model() -> (ModelSpec, crate::UnitId, [crate::ParamId; 2]) {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("huge");
    let params =
        [("huge", HUGE), ("tail", [3, 5])].map(|(name, shape)| spec.param(unit, name, shape, Init::constant(3.0)));
    (spec, unit, params)
}

#[test]
fn offsets_beyond_two_to_the_31_are_right() {
    let (spec, _, [_, tail]) = huge_model();
    let plan = Plan::for_rank(spec, Options::new(), 3, 2, 0).unwrap();
    assert_eq!(plan.param_info(tail).unwrap().offset, 2_148_007_936);
    let pieces = plan.pieces(0, plan.buffers[0].main.range()).map(|piece| piece.local);
    assert_eq!(pieces.collect::<Vec<_>>(), [1_432_005_376..2_148_007_936, 0..15]);
}

/// Both optimizers take a first step of 1 on a gradient of 1.
fn train_huge_bucket(options: Options, optimizer: impl crate::Optimizer + 'static, device: &Device) {
    let (spec, unit, [huge, tail]) = huge_model();
    let mut fsdp = Fsdp::builder(spec)
        .options(options.clip_grad(0.0))
        .optimizer(optimizer)
        .build(&World::alone(), device)
        .unwrap();
    let report = step_with(&mut fsdp, (unit, huge), &[-1.0, 2.0]).unwrap();
    assert_eq!(report.grad_norm(), ((HUGE[0] * HUGE[1]) as f64).sqrt());
    step_with(&mut fsdp, (unit, tail), &[1.0]).unwrap();
    assert_eq!(fsdp.read_param(tail).unwrap(), [2.0; 15]);

    let last_row = device.zeros(DType::F32, 1, HUGE[1]).unwrap();
    let mut pass = fsdp.evaluate(1).unwrap();
    let read = |unit: &crate::Unit<'_>| {
        ops::convert(unit.stream(), unit.weight(huge)?.slice_rows(HUGE[0] - 1..HUGE[0])?, last_row.view(), Write::Set)
    };
    pass.micro_batch().unwrap().forward(unit, read).unwrap();
    pass.finish(1).unwrap();
    assert!(device.stream().read::<f32>(last_row.view()).unwrap() == vec![2.0; HUGE[1]]);
}

#[test]
#[ignore = "needs 17 GiB of memory"]
fn a_bucket_beyond_two_to_the_31_trains_on_the_cpu() {
    train_huge_bucket(Options::new(), Sgd::new(1.0), &cpu().unwrap());
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn a_bucket_beyond_two_to_the_31_trains_on_cuda() {
    let options = Options::new().precision(Precision::Bf16).deterministic(true);
    train_huge_bucket(options, AdamW::new(1.0).weight_decay(0.0), &Device::cuda(0).unwrap());
}
