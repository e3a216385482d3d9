//! Split parameters outside a step, and the collectives within visits. `stress` covers their sums.

use std::time::Duration;

use flatshard_collectives::World;
use flatshard_kernels::{DType, Result, ops};

use super::failures::assert_all_say;
use super::{chain, cpu, on_ranks, try_ranks};
use crate::{AdamW, Element, Fsdp, Init, MeshAxis, ModelSpec, Options, Plan, Precision, Transport, Visit};

/// Each way to be split, with a frozen one, in sizes that divide by nothing.
fn split_model(rows: usize) -> ModelSpec {
    let mut spec = ModelSpec::new();
    let unit = spec.unit("unit");
    let words = spec.param(unit, "words", [rows, 37], Init::normal(1.0));
    spec.split(words, 0);
    spec.allow_new_rows(words);
    let columns = spec.param(unit, "columns", [41, 13], Init::normal(1.0));
    spec.split(columns, 1);
    let fused = spec.param(unit, "fused", [29, 11], Init::normal(1.0));
    spec.split_sections(fused, 0, &[17, 2, 10]);
    let middle = spec.param(unit, "middle", [3, 7, 5], Init::normal(1.0));
    spec.split(middle, 1);
    let frozen = spec.param(unit, "frozen", [31, 23], Init::normal(1.0));
    spec.split_sections(frozen, 1, &[9, 14]);
    spec.freeze(frozen);
    spec
}

/// Each parameter's weights, and its first moment.
fn contents(fsdp: &Fsdp) -> Result<Vec<Vec<f32>>> {
    let read = |param: &crate::ParamSpec| {
        Ok([fsdp.read_unrounded_param(param.id())?, fsdp.read_state(param.id(), "exp_avg")?].concat())
    };
    fsdp.spec().params().map(read).collect()
}

fn on_mesh<T: Send + PartialEq>(
    [ranks, tensor, context]: [usize; 3],
    rows: usize,
    body: impl Fn(&mut Fsdp) -> Result<T> + Sync,
) -> T {
    let options = Options::new().tensor_parallel(tensor).context_parallel(context).precision(Precision::Bf16);
    let outcomes = World::run_threads(ranks, |world| {
        let builder = Fsdp::builder(split_model(rows)).options(options.clone()).optimizer(AdamW::new(1.0));
        body(&mut builder.build(world, &cpu()?)?)
    });
    let mut outcomes = Vec::from_iter(outcomes.into_iter().map(Result::unwrap));
    assert!(outcomes.iter().all(|outcome| *outcome == outcomes[0]));
    outcomes.swap_remove(0)
}

#[test]
fn first_values_do_not_depend_on_the_mesh() {
    let alone = on_mesh([1, 1, 1], 19, |fsdp| contents(fsdp));
    for mesh in [[3, 3, 1], [8, 2, 2], [4, 4, 1]] {
        assert!(on_mesh(mesh, 19, |fsdp| contents(fsdp)) == alone, "{mesh:?}");
    }
}

#[test]
fn a_checkpoint_of_boxes_loads_on_any_other_mesh_and_may_grow() {
    let value = |index: usize| 1.0 + index as f32 / 4096.0;
    let fill = |_: &str, range: std::ops::Range<usize>, out: &mut [f32]| {
        out.copy_from_slice(&Vec::from_iter(range.map(value)));
        Ok(())
    };
    for saved_on in [[6, 3, 1], [8, 2, 2], [2, 1, 1]] {
        let folder = tempfile::tempdir().unwrap();
        let saved = on_mesh(saved_on, 19, |fsdp| {
            fsdp.load_weights(fill)?;
            fsdp.load_state("exp_avg", fill)?;
            fsdp.save(folder.path(), &())?;
            fsdp.wait_for_save()?;
            contents(fsdp)
        });
        for values in &saved {
            assert!(values[..values.len() / 2].iter().copied().eq((0..values.len() / 2).map(value)));
        }
        let load =
            |mesh, rows| on_mesh(mesh, rows, |fsdp| fsdp.load::<()>(folder.path()).and_then(|()| contents(fsdp)));
        for mesh in [[1, 1, 1], [4, 4, 1], [6, 3, 1], [6, 2, 1]] {
            assert!(load(mesh, 19) == saved, "from {saved_on:?} to {mesh:?}");
        }
        assert!(load([6, 3, 1], 26) == load([1, 1, 1], 26));
    }
}

/// The second rank joins the collective only after the first has done work that it queued behind the start.
#[test]
fn a_visit_computes_while_its_collective_is_under_way() {
    for &transport in Transport::ALL {
        let (mut spec, ids) = chain(1, [4, 4]);
        spec.collective(Visit::Forward(ids[0].0), MeshAxis::Tensor, Element::Compute, 2);
        let (done, heard) = std::sync::mpsc::channel();
        let heard = std::sync::Mutex::new(heard);
        on_ranks((cpu, 2), &spec, &Options::new().tensor_parallel(2).transport(transport), |fsdp, rank| {
            let [own, whole, other] = [1, 2, 1].map(|len| fsdp.device().zeros(DType::F32, 1, len).unwrap());
            let mut step = fsdp.evaluate(1)?;
            step.micro_batch()?.forward(ids[0].0, |unit| {
                if rank == 1 {
                    heard.lock().unwrap().recv_timeout(Duration::from_secs(60)).unwrap();
                }
                let gather = unit.group(MeshAxis::Tensor)?.start_all_gather(own.view(), whole.view())?;
                ops::fill(unit.stream(), other.view(), 1.0)?;
                unit.stream().synchronize()?;
                done.send(()).unwrap();
                gather.wait()
            })?;
            step.finish(0).map(drop)
        });
    }
}

#[test]
fn ranks_that_share_micro_batches_must_agree_on_them() {
    let (spec, _) = chain(1, [4, 4]);
    let options = Options::new().context_parallel(2);
    let counts = try_ranks((cpu, 4), &spec, &options, |fsdp, rank| fsdp.step(usize::from(rank == 3))?.finish(0));
    assert_all_say(counts, &["[0, 1] micro-batches", "data_parallel_rank"]);
    let tokens = try_ranks((cpu, 4), &spec, &options, |fsdp, rank| fsdp.step(0)?.finish(rank as u64));
    assert_all_say(tokens, &["different tokens", "data_parallel_rank"]);
}

#[test]
fn peers_that_exchange_different_sizes_get_an_error() {
    let (mut spec, ids) = chain(1, [4, 4]);
    spec.collective(Visit::Forward(ids[0].0), MeshAxis::Tensor, Element::Compute, 8);
    let options = Options::new().tensor_parallel(2).transport(Transport::Peer);
    let outcomes = try_ranks((cpu, 2), &spec, &options, |fsdp, rank| {
        let [own, whole] = [1, 2].map(|parts| fsdp.device().zeros(DType::F32, parts, 1 + rank).unwrap());
        let mut step = fsdp.evaluate(1)?;
        step.micro_batch()?.forward(ids[0].0, |unit| {
            unit.group(MeshAxis::Tensor)?.start_all_gather(own.view(), whole.view())?.wait()
        })?;
        step.finish(0)
    });
    assert_all_say(outcomes, &["different data"]);
}

#[test]
fn impossible_meshes_and_splits_are_refused_by_name() {
    let refuses = |words: &str, options: Options, edit: fn(&mut ModelSpec, crate::UnitId, crate::ParamId)| {
        let (mut spec, ids) = chain(1, [3, 4]);
        edit(&mut spec, ids[0].0, ids[0].1);
        assert_all_say(vec![Plan::new(&spec, &options, 6, 2).map(drop)], &[words]);
    };
    refuses("must divide 6", Options::new().tensor_parallel(2).context_parallel(2), |_, _, _| ());
    refuses("must divide 3", Options::new().replicas(2).tensor_parallel(2), |_, _, _| ());
    refuses("size of 0", Options::new().tensor_parallel(0), |_, _, _| ());
    refuses("no dimension 2", Options::new(), |spec, _, weight| spec.split(weight, 2));
    refuses("do not make up", Options::new(), |spec, _, weight| spec.split_sections(weight, 1, &[1, 2]));
    refuses("shard axis", Options::new(), |spec, unit, _| {
        spec.collective(Visit::Forward(unit), MeshAxis::Shard, Element::Compute, 1)
    });
}
