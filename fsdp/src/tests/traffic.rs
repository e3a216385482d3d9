//! The collectives that really run, against a formula that knows nothing of the schedule.

use flatshard_collectives::Collective::{self, AllGather, AllReduce, AllToAll, ReduceScatter};
use flatshard_kernels::DType;
use flatshard_kernels::ops::ExactSum;

use super::{chain, cpu, for_all, on_ranks};
use crate::testing::{model_parallel_meshes, options};
use crate::{Element, Keep, MeshAxis, Offload, Options, OuterStrategy, Strategy, Transport, Visit, Wire};

/// Elements of each unit: whole blocks on any number of ranks up to 8.
const LEN: usize = 128 * 840;
/// The fp32 elements that the first unit gathers along the tensor axis, and exchanges along the context axis.
const ACTIVATIONS: usize = 840;
const KINDS: [Collective; 4] = [AllGather, ReduceScatter, AllReduce, AllToAll];

/// Each kind's count and bytes in a step that follows an update. With `has_peers`, less those that peers do without.
fn formula(options: &Options, has_peers: bool, ranks: usize, units: usize, rounds: usize) -> [(u64, u64); 4] {
    let mut expected = [(0, 0); 4];
    let mut add = |kind: Collective, times: usize, group: usize, bytes: usize| {
        let entry = &mut expected[KINDS.iter().position(|&k| k == kind).unwrap()];
        let passes = 1 + usize::from(kind == AllReduce);
        if group > 1 {
            *entry = (entry.0 + times as u64, entry.1 + (times * (passes * bytes * (group - 1) / group)) as u64);
        }
    };
    let replicas = options.replicas;
    let strategy = options.strategy;
    let outer = options.outer_strategy == OuterStrategy::Optim && replicas > 1;
    let whole_state = strategy == Strategy::NoShard && !outer;
    let reach = 1 + if options.overlap { options.prefetch } else { 0 };
    let unless_peers = |times: usize| if has_peers { 0 } else { times };
    add(AllGather, unless_peers(rounds), options.tensor_parallel, 4 * ACTIVATIONS);
    add(AllToAll, rounds, options.context_parallel, 4 * ACTIVATIONS);
    for unit in 0..units {
        // Every second unit is split.
        let parts = if unit % 2 == 1 { options.tensor_parallel } else { 1 };
        let ranks = ranks / parts;
        let inner = ranks / replicas;
        let weights = LEN / parts * options.precision.dtype().size();
        let grad = LEN / parts * 4;
        let wire = if options.wire == Wire::Bf16 { grad / 2 } else { grad };
        if strategy == Strategy::OptimGradsParams {
            let through_turn = options.keep != Keep::Never || 2 * (units - unit) - 1 <= reach;
            let into_next_round = options.keep == Keep::Step || 2 * unit < reach;
            let gathers = 1 + usize::from(!through_turn) * rounds + usize::from(!into_next_round) * (rounds - 1);
            add(AllGather, unless_peers(gathers), inner, weights);
            add(AllGather, usize::from(outer), replicas, weights / inner);
        } else if outer {
            add(AllGather, 1, ranks, weights);
        } else if !whole_state {
            add(AllGather, unless_peers(1), inner, weights);
        }
        if options.deterministic {
            add(AllToAll, rounds, ranks, wire);
            add(AllGather, usize::from(whole_state), ranks, grad);
            add(AllGather, usize::from(!whole_state && !outer), replicas, grad / inner);
            continue;
        }
        match (options.wire, strategy) {
            (Wire::Bf16, _) => add(AllToAll, rounds, inner, wire),
            (_, Strategy::NoShard | Strategy::Optim) => add(ReduceScatter, 1, inner, grad),
            _ => add(ReduceScatter, unless_peers(rounds), inner, grad),
        }
        add(if outer { ReduceScatter } else { AllReduce }, 1, replicas, grad / inner);
        add(AllGather, usize::from(whole_state), inner, grad);
    }
    add(AllReduce, 1, ranks, 8 * ((1 + units) * ExactSum::LEN + 4 + units));
    expected
}

#[test]
fn the_count_and_bytes_of_collectives_match_the_formula() {
    for_all(120, (options(), model_parallel_meshes(1), 1..5usize, 1..4usize), |(options, mesh, units, rounds)| {
        let (mut spec, ids) = chain(units, [840, 128]);
        for &(_, weight) in ids.iter().skip(1).step_by(2) {
            spec.split(weight, 0);
        }
        let (first, weight) = ids[0];
        for axis in [MeshAxis::Tensor, MeshAxis::Context] {
            spec.collective(Visit::Backward(first), axis, Element::Fixed(DType::F32), ACTIVATIONS);
        }
        let mut options = mesh.apply(options);
        // The formula is for weights and gradients on the device.
        options.offload.retain(|kind| [Offload::Optimizer, Offload::Activations].contains(kind));
        let (counted, planned) = on_ranks((cpu, mesh.ranks), &spec, &options, |fsdp, _| {
            let buffers = [(); 2].map(|()| fsdp.device().zeros(DType::F32, 1, ACTIVATIONS).unwrap());
            let [send, receive] = buffers.each_ref().map(|buffer| buffer.view());
            let own = send.slice(0..ACTIVATIONS / mesh.tensor_parallel)?;
            let mut after_step = || {
                let mut step = fsdp.step(rounds)?;
                for _ in 0..rounds {
                    step.micro_batch()?.backward(first, |unit| {
                        unit.group(MeshAxis::Tensor)?.start_all_gather(own, receive)?.wait()?;
                        unit.group(MeshAxis::Context)?.start_all_to_all(send, receive)?.wait()?;
                        unit.main_grad(weight)?.write_sparse(|_| Ok(()))
                    })?;
                }
                step.finish(1)?;
                let groups = || fsdp.executor.groups.values().filter(|group| group.size() > 1).map(|g| g.traffic());
                let sums =
                    |kind| groups().fold((0, 0), |(count, bytes), t| (count + t.count(kind), bytes + t.bytes(kind)));
                Ok::<_, flatshard_kernels::Error>(KINDS.map(sums))
            };
            let first = after_step()?;
            let second = after_step()?;
            let counted = [0, 1, 2, 3].map(|kind| (second[kind].0 - first[kind].0, second[kind].1 - first[kind].1));
            Ok((counted, fsdp.plan().bytes_sent(rounds)))
        });
        assert_eq!(counted, formula(&options, options.transport == Transport::Peer, mesh.ranks, units, rounds));
        // Both transports move the same bytes.
        let by_collectives = formula(&options, false, mesh.ranks, units, rounds);
        assert_eq!(planned, by_collectives.iter().map(|kind| kind.1).sum::<u64>());
    });
}
