//! An operation reaches only what it has declared. See Note [Declared accesses].

use std::sync::Arc;

use flatshard_collectives::World;
use flatshard_kernels::{DType, Result};

use super::{chain, cpu};
use crate::plan::{PassKind, Region};
use crate::schedule::{Access, Action, Schedule, Segment};
use crate::{AdamW, Element, Fsdp, Lane, ModelSpec, Options, ParamId, Plan, Precision, Unit, UnitId, Wire};

const SIDE: usize = 16;

fn model() -> (ModelSpec, Vec<(UnitId, ParamId)>) {
    let (mut spec, ids) = chain(2, [SIDE, SIDE]);
    for &(_, param) in &ids {
        spec.allow_fp8(param);
    }
    spec.activation("hidden", Element::Compute, 1, SIDE);
    (spec, ids)
}

/// One step whose visits use all that a visit can, with the access of one of rank 0's operations replaced.
fn step_with_access(options: &Options, ranks: usize, index: usize, access: &Access) -> Result<()> {
    let (spec, ids) = model();
    let mut outcomes = World::run_threads(ranks, |world| {
        let device = cpu()?;
        let builder = Fsdp::builder(spec.clone()).options(options.clone()).optimizer(AdamW::new(0.1));
        let mut fsdp = builder.build(world, &device)?;
        if world.rank() == 0 {
            let mut schedule = Schedule::new(fsdp.plan(), PassKind::Training, Segment::whole(1));
            schedule.ops[index].access = access.clone();
            fsdp.executor.schedules = vec![Arc::new(schedule)];
        }
        let ones = device.tensor(&[1.0f32; SIDE], 1, SIDE)?;
        let transposed = device.zeros(DType::F8E4M3, SIDE, SIDE)?;
        let use_weights = |unit: &Unit<'_>, param| {
            unit.weight(param)?;
            if unit.weight_scale(param)?.is_some() {
                unit.transposed_weight(param, transposed.view())?;
            }
            unit.add_loss(ones.view())
        };
        let mut step = fsdp.step(1)?;
        let mut batch = step.micro_batch()?;
        for &(id, param) in &ids {
            batch.forward(id, |unit| use_weights(unit, param))?;
        }
        for &(id, param) in ids.iter().rev() {
            batch.backward(id, |unit| {
                use_weights(unit, param)?;
                unit.main_grad(param)?.accumulate_matmul(ones.view(), ones.view())
            })?;
        }
        step.finish(1).map(drop)
    });
    outcomes.swap_remove(0)
}

/// The access without each of its regions in turn, and with each write declared as a mere read.
fn lesser_accesses(plan: &Plan, access: &Access) -> Vec<(Region, Access)> {
    let mut lesser = Vec::new();
    for &region in &access.reads {
        let mut without = access.clone();
        without.reads.retain(|&other| other != region);
        // An in-place collective sends from what it receives into.
        if !without.may_read(region) {
            lesser.push((region, without));
        }
    }
    // The caller holds the activations, and a release is written only to poison it.
    let is_needed = |region: &&Region| **region != plan.activations.resident && !access.reads.contains(region);
    for &region in access.writes.iter().filter(is_needed) {
        let mut without = access.clone();
        without.writes.retain(|&other| other != region);
        lesser.push((region, without.clone()));
        without.reads.push(region);
        lesser.push((region, without));
    }
    lesser
}

#[test]
fn an_operation_that_leaves_out_a_region_cannot_run() {
    let fp8 = Options::new().precision(Precision::Fp8);
    let bf16 = Options::new().precision(Precision::Bf16).wire(Wire::Bf16);
    let mut tried = 0;
    for (options, ranks) in [(fp8.clone().fusion(false), 1), (fp8, 2), (bf16, 2)] {
        let plan = Plan::new(&model().0, &options, ranks, 2).unwrap();
        let schedule = Schedule::new(&plan, PassKind::Training, Segment::whole(1));
        step_with_access(&options, ranks, 0, &schedule.ops[0].access).unwrap();
        for (index, op) in schedule.ops.iter().enumerate() {
            for (region, access) in lesser_accesses(&plan, &op.access) {
                let name = schedule.describe(&plan, op, 0);
                let Err(error) = step_with_access(&options, ranks, index, &access) else {
                    panic!("{name} ran without declaring {region:?}");
                };
                assert!(error.to_string().contains("which it has not declared"), "{name}: {error}");
                tried += 1;
            }
        }
    }
    assert!(tried > 150, "only {tried} declarations were tried");
}

#[test]
fn every_visit_declares_the_activations() {
    let plan = Plan::new(&model().0, &Options::new(), 2, 2).unwrap();
    let schedule = Schedule::new(&plan, PassKind::Training, Segment::whole(1));
    let declaring = schedule.ops.iter().filter(|op| op.access.may_write(plan.activations.regions[0]));
    assert!(declaring.clone().all(|op| op.lane == Lane::Compute));
    assert_eq!(declaring.filter(|op| matches!(op.action, Action::Visit { .. })).count(), 4);
}
