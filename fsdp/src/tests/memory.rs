//! The layout, and memory against its formula.

use flatshard_kernels::ops::BLOCK;
use proptest::prelude::Just;
use proptest::strategy::Strategy as _;

use super::{chain, cpu, for_all, on_ranks, step_with};
use crate::mesh::{Axis, Placement};
use crate::testing::{model_parallel_meshes, models, options};
use crate::{Keep, MemoryKind, Options, OuterStrategy, Plan, Precision, Strategy};

fn plans() -> impl proptest::strategy::Strategy<Value = Vec<Plan>> {
    (models(), options(), model_parallel_meshes(12)).prop_flat_map(|(spec, options, mesh)| {
        let options = mesh.apply(options);
        let plan = |rank| Plan::for_rank(spec.clone(), options.clone(), mesh.ranks, rank, 2).unwrap();
        Just((0..mesh.ranks).map(plan).collect::<Vec<_>>())
    })
}

#[test]
fn owned_slices_tile_each_bucket_and_parameter_exactly() {
    for_all(300, plans(), |plans| {
        let mut owners: Vec<_> = plans[0].spec.params().map(|param| vec![0; param.elements()]).collect();
        for (plan, (index, bucket)) in
            plans.iter().flat_map(|plan| plan.layout.buckets.iter().enumerate().map(move |b| (plan, b)))
        {
            let holders = plan.mesh.members(Axis::Dp(bucket.kind));
            let slices = holders.iter().map(|&rank| plans[rank].range(index, Placement::FullShard));
            let end = slices.fold(0, |end, slice| {
                assert!(slice.start == end && slice.end % BLOCK == 0 && slice.len() * holders.len() == bucket.len);
                slice.end
            });
            assert_eq!(end, bucket.len);
            for piece in plan.pieces(index, plan.range(index, Placement::FullShard)) {
                for index in plan.layout.boxes[piece.param].runs(piece.local).flat_map(|run| run.in_tensor) {
                    owners[piece.param][index] += 1;
                }
            }
            assert_eq!(plan.peak_memory_bytes(), plans[0].peak_memory_bytes());
        }
        assert!(owners.iter().flatten().all(|&count| count == 1));
    });
}

#[test]
fn padding_is_at_most_a_block_for_each_rank_and_parameter() {
    for_all(300, plans(), |plans| {
        for bucket in &plans[0].layout.buckets {
            let used: usize = bucket.params.iter().map(|&param| plans[0].layout.params[param].padded_len()).sum();
            assert!(bucket.len - used <= BLOCK * (plans.len() + bucket.params.len() - 1));
        }
    });
}

#[test]
fn lasting_memory_follows_each_strategys_formula() {
    let (spec, _) = chain(10, [64, 64]);
    let lasting = |options: Options| {
        let plan = Plan::new(&spec, &options.precision(Precision::Bf16), 8, 2).unwrap();
        MemoryKind::ALL[..4].iter().map(|&kind| plan.memory_bytes(kind)).sum::<usize>() as f64 / (10.0 * 4096.0)
    };
    let each = Strategy::ALL.iter().map(|&strategy| lasting(Options::new().strategy(strategy)));
    assert_eq!(each.collect::<Vec<_>>(), [18.0, 6.0 + 12.0 / 8.0, 2.0 + 16.0 / 8.0, 18.0 / 8.0]);
    assert_eq!(lasting(Options::new().replicas(2)), 18.0 / 4.0);
    assert_eq!(lasting(Options::new().replicas(2).outer_strategy(OuterStrategy::Optim)), 6.0 / 4.0 + 12.0 / 8.0);
}

#[test]
fn the_pool_holds_only_the_units_in_flight() {
    let spec = chain(12, [64, 64]).0;
    let weights = 2 * 4096;
    let grad = 4 * 4096;
    let pool = |options: Options, ranks| {
        Plan::new(&spec, &options.precision(Precision::Bf16), ranks, 2).unwrap().memory_bytes(MemoryKind::Buckets)
    };
    assert_eq!(pool(Options::new(), 1), 0);
    assert_eq!(pool(Options::new().overlap(false), 8), weights + grad);
    assert_eq!(pool(Options::new(), 8), 2 * weights + 2 * grad);
    assert_eq!(pool(Options::new().prefetch(2), 8), 3 * weights + 2 * grad);
    assert_eq!(pool(Options::new().keep_gathered(Keep::Step), 8), 12 * weights + 2 * grad);
}

#[test]
fn sixty_four_micro_batches_take_the_memory_of_two() {
    let (spec, ids) = chain(3, [8, 8]);
    let peak = |count| {
        on_ranks((cpu, 2), &spec, &Options::new(), |fsdp, _| {
            step_with(fsdp, ids[0], &vec![1.0; count])?;
            Ok((fsdp.device().memory().peak_bytes, fsdp.read_main_grad(ids[0].1)?[0]))
        })
    };
    assert_eq!(peak(64), (peak(2).0, 128.0));
}
