//! Weights that are kept and gathered in FP8.

use flatshard_collectives::Collective::AllGather;
use flatshard_kernels::{DType, Result, View, ops};

use super::{Open, chain, cpu, on_cpu_and_cuda, on_ranks, step_with, strategies};
use crate::{Fsdp, Init, MemoryKind, ModelSpec, Options, ParamId, Plan, Precision, UnitId};

/// The scale and the values of a weight, as a forward visit sees them.
fn seen(fsdp: &mut Fsdp, unit: UnitId, param: ParamId) -> Result<(Vec<f32>, Vec<f32>)> {
    let device = fsdp.device().clone();
    let mut evaluation = fsdp.evaluate(1)?;
    let seen = evaluation.micro_batch()?.forward(unit, |unit| {
        let weight = unit.weight(param)?;
        let scale = unit.weight_scale(param)?.unwrap();
        let values = device.zeros(DType::F32, weight.rows(), weight.cols())?;
        ops::dequantize(unit.stream(), weight, scale, values.view())?;
        Ok((unit.stream().read(scale)?, unit.stream().read(values.view())?))
    })?;
    evaluation.finish(1).map(|_| seen)
}

fn adjacent_tensors_cut_across_ranks_have_one_scale_that_follows_them(open: Open) {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let [small, large] = ["small", "large"].map(|name| spec.param(unit, name, [5, 77], Init::constant(1.1)));
    let both = spec.adjacent(&[small, large]);
    spec.allow_fp8(both);
    for options in strategies() {
        on_ranks((open, 3), &spec, &options.precision(Precision::Fp8), |fsdp, _| {
            // FP8 has three bits after the point.
            assert_eq!(seen(fsdp, unit, both)?, (vec![1.0 / 256.0], vec![1.125; 770]));

            // Only the last rank owns the huge value. Beside it, 1.1 is nearest to one step of 2⁻⁹ · 1024.
            let mut values = vec![1.1; 385];
            values[384] = 448.0 * 1024.0;
            fsdp.write_param(large, &values)?;
            assert_eq!(seen(fsdp, unit, small)?, (vec![1024.0], vec![2.0; 385]));
            assert_eq!(fsdp.read_param(small)?, [1.1; 385]);

            fsdp.write_param(both, &[0.0; 770])?;
            assert_eq!(seen(fsdp, unit, both)?.1, [0.0; 770]);
            step_with(fsdp, (unit, both), &[1.0])?;
            assert_eq!(seen(fsdp, unit, both)?, (vec![1.0 / 128.0], vec![-3.0; 770]));
            Ok(())
        });
    }
}

fn a_transposed_weight_follows_every_change(open: Open) {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let [upper, lower] = ["upper", "lower"].map(|name| spec.param(unit, name, [5, 77], Init::normal(1.0)));
    let both = spec.adjacent(&[upper, lower]);
    spec.allow_fp8(both);
    let check = |fsdp: &mut Fsdp| -> Result<()> {
        let buffer = fsdp.device().zeros(DType::F8E4M3, 1, 800)?;
        let mut evaluation = fsdp.evaluate(1)?;
        evaluation.micro_batch()?.forward(unit, |unit| {
            let codes = |view: View| unit.stream().read::<u8>(view.reinterpret(DType::U8)?);
            for param in [both, lower, both] {
                let weight = unit.weight(param)?;
                let transposed = unit.transposed_weight(param, buffer.view())?;
                let rows = weight.rows();
                let plain = codes(weight)?;
                let expected: Vec<u8> = (0..plain.len()).map(|i| plain[i % rows * 77 + i / rows]).collect();
                assert!(transposed.cols() == rows && codes(transposed)? == expected);
            }
            let error = unit.transposed_weight(both, buffer.view().slice(0..769)?).unwrap_err();
            assert!(error.to_string().contains("cannot go to"), "{error}");
            Ok(())
        })?;
        evaluation.finish(1).map(drop)
    };
    for options in strategies() {
        on_ranks((open, 2), &spec, &options.precision(Precision::Fp8), |fsdp, _| {
            check(fsdp)?;
            step_with(fsdp, (unit, both), &[1.0])?;
            check(fsdp)?;
            fsdp.write_param(lower, &[0.0; 385])?;
            check(fsdp)
        });
    }
}

on_cpu_and_cuda!(
    adjacent_tensors_cut_across_ranks_have_one_scale_that_follows_them,
    a_transposed_weight_follows_every_change
);

#[test]
fn only_weights_that_stay_whole_keep_their_transposes() {
    let (mut spec, ids) = chain(4, [64, 64]);
    for &(_, param) in &ids {
        spec.allow_fp8(param);
    }
    let bytes = |ranks| {
        Plan::new(&spec, &Options::new().precision(Precision::Fp8), ranks, 2)
            .unwrap()
            .memory_bytes(MemoryKind::ComputeWeights)
    };
    // The scales take one aligned block.
    assert_eq!([bytes(1), bytes(2)], [2 * 4 * 4096 + 256, 4 * 4096 / 2 + 256]);
}

#[test]
fn gathered_bytes_are_halved_at_the_price_of_one_small_collective() {
    let (mut spec, ids) = chain(4, [64, 64]);
    for &(_, param) in &ids {
        spec.allow_fp8(param);
    }
    let [(count, bytes), fp8] = [Precision::Bf16, Precision::Fp8].map(|precision| {
        on_ranks((cpu, 2), &spec, &Options::new().precision(precision), |fsdp, _| {
            step_with(fsdp, ids[0], &[1.0, 1.0])?;
            let traffic = fsdp.executor.groups.values().map(|group| group.traffic());
            Ok(traffic.fold((0, 0), |sum, sent| (sum.0 + sent.count(AllGather), sum.1 + sent.bytes(AllGather))))
        })
    });
    assert_eq!(fp8, (count + 1, bytes / 2 + 4 * ops::FP8_MULTIPLE as u64));
}

#[test]
fn frozen_weights_stay_in_bf16() {
    let (mut spec, ids) = chain(1, [4, 4]);
    let (unit, param) = ids[0];
    spec.allow_fp8(param);
    spec.freeze(param);
    let found = on_ranks((cpu, 2), &spec, &Options::new().precision(Precision::Fp8), |fsdp, _| {
        let mut evaluation = fsdp.evaluate(1)?;
        let mut pass = evaluation.micro_batch()?;
        let found =
            pass.forward(unit, |unit| Ok((unit.weight(param)?.dtype(), unit.weight_scale(param)?.is_some())))?;
        evaluation.finish(1).map(|_| found)
    });
    assert_eq!(found, (DType::BF16, false));
}

#[test]
fn padded_experts_share_one_scale() {
    let mut spec = crate::ModelSpec::new();
    let unit = spec.unit("unit");
    let experts = spec.param(unit, "experts", [12, 1], crate::Init::constant(0.0));
    spec.experts(experts);
    spec.allow_fp8(experts);
    let padded = spec.adjacent_with_padding(&[(experts, 1)]);
    let plan = crate::Plan::new(&spec, &Options::new().precision(Precision::Fp8), 1, 0).unwrap();
    assert_eq!(plan.param_info(padded).unwrap().scale_count, 1);
}
