//! Saving and loading engines whose ranks are threads.

use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;
use std::{fs, io};

use flatshard_checkpoints::disk::{Disk, Operation};
use flatshard_collectives::World;
use flatshard_kernels::internal::StreamInternals;
use flatshard_kernels::{Device, ErrorKind, Result, Write, ops};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::{Config, RngSeed};
use tempfile::tempdir;

use super::{Checkpoint, SaveOptions};
use crate::{AdamW, Fsdp, Init, Lane, ModelSpec, Options, OuterStrategy, Precision, Sgd};

const MICRO_BATCHES: usize = 5;

/// Each parameter's shape, and whether it is frozen.
type Model = Vec<(Vec<usize>, bool)>;

fn model() -> Model {
    vec![(vec![257, 3], false), (vec![], false), (vec![2], false), (vec![0, 4], false), (vec![5, 7, 9], true)]
}

fn spec(model: &Model, units: usize) -> ModelSpec {
    let mut spec = ModelSpec::new();
    let units: Vec<_> = (0..units).map(|unit| spec.unit(format!("unit.{unit}"))).collect();
    for (index, (shape, frozen)) in model.iter().enumerate() {
        let param = spec.param(units[index % units.len()], format!("p{index}"), shape, Init::normal(1.0));
        if *frozen {
            spec.freeze(param);
        }
    }
    spec
}

fn options() -> Options {
    Options::new().deterministic(true).initial_loss_scale(8.0).loss_scale_window(3)
}

fn build(world: &World, spec: ModelSpec, options: Options) -> Result<Fsdp> {
    Fsdp::builder(spec).options(options).optimizer(AdamW::new(0.1)).build(world, &Device::cpu_with_threads(1))
}

fn engine(world: &World) -> Result<Fsdp> {
    build(world, spec(&model(), 2), options())
}

/// The result of rank 0, after checking that all ranks have the same.
fn on_ranks<T: Send + PartialEq + std::fmt::Debug>(ranks: usize, body: impl Fn(&World) -> Result<T> + Sync) -> T {
    let mut results: Vec<T> = World::run_threads(ranks, body).into_iter().map(Result::unwrap).collect();
    assert!(results.iter().all(|result| *result == results[0]), "{results:?}");
    results.swap_remove(0)
}

/// A gradient is the compute weights plus data. Each parameter sits out some steps, and step 2 overflows.
fn train(fsdp: &mut Fsdp, steps: u64) -> Result<()> {
    let params = fsdp.spec().params.clone();
    let units = fsdp.spec().units.clone();
    let device = fsdp.device().clone();
    let world = fsdp.world().clone();
    for _ in 0..steps {
        let number = fsdp.steps() as usize + 1;
        let mine = (world.rank()..MICRO_BATCHES).step_by(world.size());
        let mut step = fsdp.step(mine.len())?;
        for batch in mine.clone() {
            let mut pass = step.micro_batch()?;
            for unit in units.iter().rev().map(|unit| unit.id) {
                pass.backward(unit, |visit| {
                    for param in
                        params.iter().filter(|param| param.unit == unit && !(param.index + number).is_multiple_of(4))
                    {
                        let weight = visit.weight(param.id())?;
                        let value =
                            |index| if number == 2 { f32::INFINITY } else { ((index + batch * number) as f32).sin() };
                        let data: Vec<f32> = (0..weight.len()).map(value).collect();
                        let data = device.tensor(&data, weight.rows(), weight.cols())?;
                        visit.main_grad(param.id())?.write_dense(|to, write| {
                            ops::convert(visit.stream(), weight, to, write)?;
                            ops::convert(visit.stream(), data.view(), to, Write::Add)
                        })?;
                    }
                    Ok(())
                })?;
            }
        }
        step.finish(mine.len() as u64)?;
        fsdp.set_learning_rate(fsdp.learning_rate() * 0.9);
    }
    Ok(())
}

/// Everything that decides how training goes on.
#[derive(Debug, PartialEq)]
struct Bits {
    tensors: Vec<Vec<u32>>,
    counts: (u64, Vec<u64>),
    learning_rate: f64,
    loss_scale: (f64, u64),
}

fn bits(fsdp: &Fsdp) -> Result<Bits> {
    let mut tensors = Vec::new();
    for param in fsdp.spec().params().map(|param| param.id()) {
        for values in [fsdp.read_param(param), fsdp.read_state(param, "exp_avg"), fsdp.read_state(param, "exp_avg_sq")]
        {
            tensors.push(values?.into_iter().map(f32::to_bits).collect());
        }
    }
    let scale = fsdp.loss_scale;
    let fp16 = fsdp.plan().options.precision == Precision::Fp16;
    let counts = (fsdp.steps, fsdp.updates.clone());
    let loss_scale = (scale.scale, if fp16 { scale.good_steps } else { 0 });
    Ok(Bits { tensors, counts, learning_rate: fsdp.learning_rate(), loss_scale })
}

fn after_steps(steps: u64) -> Bits {
    on_ranks(1, |world| engine(world).and_then(|mut fsdp| train(&mut fsdp, steps).and_then(|()| bits(&fsdp))))
}

fn save_after_steps(folder: &Path, steps: u64) {
    on_ranks(2, |world| {
        let mut fsdp = engine(world)?;
        train(&mut fsdp, steps)?;
        fsdp.save(folder, &())?;
        fsdp.wait_for_save().map(drop)
    });
}

fn loaded(folder: &Path) -> Bits {
    on_ranks(3, |world| engine(world).and_then(|mut fsdp| fsdp.load::<()>(folder).and_then(|()| bits(&fsdp))))
}

/// A stretch of a run: its ranks, units and options.
type Leg = (usize, usize, Options);

fn assert_resumes(model: &Model, precision: Precision, legs: &[Leg], device: impl Fn() -> Device + Sync) {
    let folder = tempdir().unwrap();
    let build = |world: &World, (_, units, options): &Leg, seed| {
        let options = options.clone().precision(precision).seed(seed);
        Fsdp::builder(spec(model, *units)).options(options).optimizer(AdamW::new(0.1)).build(world, &device())
    };
    let unbroken = on_ranks(1, |world| {
        let mut fsdp = build(world, &(1, 2, options()), 0)?;
        train(&mut fsdp, 3 * legs.len() as u64)?;
        bits(&fsdp)
    });
    let resumed = legs.iter().enumerate().map(|(index, leg)| {
        on_ranks(leg.0, |world| {
            // With another seed, nothing that is not loaded can be right.
            let mut fsdp = build(world, leg, index as u64)?;
            if index > 0 {
                assert_eq!(fsdp.load::<(usize, f64)>(folder.path())?, (index - 1, 0.1));
            }
            train(&mut fsdp, 3)?;
            fsdp.save(folder.path(), &(index, 0.1))?;
            bits(&fsdp)
        })
    });
    assert_eq!(resumed.collect::<Vec<_>>().pop().unwrap(), unbroken);
}

fn uneven_legs() -> [Leg; 3] {
    let hybrid = options().replicas(2).outer_strategy(OuterStrategy::Optim);
    [(4, 2, hybrid), (3, 3, options().strategy(crate::Strategy::Optim)), (1, 1, options())]
}

#[test]
fn four_ranks_then_three_then_one_equal_an_unbroken_run() {
    for &precision in Precision::ALL {
        assert_resumes(&model(), precision, &uneven_legs(), || Device::cpu_with_threads(1));
    }
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn four_ranks_then_three_then_one_equal_an_unbroken_run_on_cuda() {
    assert_resumes(&model(), Precision::Bf16, &uneven_legs(), || Device::cuda(0).unwrap());
}

fn legs() -> impl Strategy<Value = Leg> {
    let choices =
        (1..7usize, 1..4usize, any::<Index>(), select(crate::Strategy::ALL), select(OuterStrategy::ALL), any::<bool>());
    choices.prop_map(|(ranks, units, replicas, strategy, outer, overlap)| {
        let replicas = *replicas.get(&(1..=ranks).filter(|count| ranks % count == 0).collect::<Vec<_>>());
        (ranks, units, options().strategy(strategy).replicas(replicas).outer_strategy(outer).overlap(overlap))
    })
}

proptest! {
    #![proptest_config(Config {
        cases: 24 * std::env::var("FLATSHARD_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap()),
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    })]

    #[test]
    fn any_model_resumes_on_any_mesh_with_the_same_bits(
        model in vec((vec(0..24usize, 0..4), proptest::bool::weighted(0.2)), 1..7),
        precision in select(Precision::ALL),
        legs in vec(legs(), 2..4),
    ) {
        assert_resumes(&model, precision, &legs, || Device::cpu_with_threads(1));
    }
}

#[test]
fn experts_load_under_other_groups_and_another_precision_and_replicas_are_written_once() {
    let folder = tempdir().unwrap();
    let model = vec![(vec![6, 50, 3], false), (vec![70], false)];
    let build = |world: &World, options: Options| {
        let mut spec = spec(&model, 1);
        spec.experts(spec.params[0].id());
        build(world, spec, options)
    };
    let saved = on_ranks(4, |world| {
        let mut fsdp = build(world, Options::new().expert_groups(2).replicas(2).precision(Precision::Bf16))?;
        train(&mut fsdp, 3)?;
        fsdp.save(folder.path(), &())?;
        bits(&fsdp)
    });
    for (ranks, groups) in [(3, 3), (2, 1)] {
        let loaded = on_ranks(ranks, |world| {
            let mut fsdp = build(world, Options::new().expert_groups(groups).seed(9))?;
            fsdp.load::<()>(folder.path())?;
            bits(&fsdp)
        });
        assert_eq!(loaded, saved);
    }
    assert_eq!(
        Checkpoint::open(folder.path()).unwrap().0.tensors().map(|tensor| tensor.bytes()).sum::<u64>(),
        970 * 12
    );
}

#[test]
fn a_load_into_an_engine_that_has_stepped_refreshes_the_compute_weights() {
    for &strategy in crate::Strategy::ALL {
        let folder = tempdir().unwrap();
        on_ranks(3, |world| {
            let mut fsdp = build(world, spec(&model(), 2), options().strategy(strategy).precision(Precision::Bf16))?;
            train(&mut fsdp, 3)?;
            fsdp.save(folder.path(), &())?;
            train(&mut fsdp, 2)?;
            let first = bits(&fsdp)?;
            // After an evaluation no refresh is due, so only the load can ask for one.
            fsdp.evaluate(0)?.finish(0)?;
            fsdp.load::<()>(folder.path())?;
            train(&mut fsdp, 2)?;
            assert_eq!(bits(&fsdp)?, first);
            Ok(())
        });
    }
}

#[test]
fn steps_beside_a_slow_snapshot_and_a_slow_disk_do_not_reach_the_checkpoint() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut fsdp = engine(world)?;
        let gate = Arc::new(Mutex::new(()));
        let disk_gate = gate.clone();
        fsdp.saver.disk = Disk::watched(move |_| disk_gate.lock().map(drop).map_err(|_| io::ErrorKind::Other.into()));
        fsdp.prepare_save(folder.path())?;
        train(&mut fsdp, 3)?;
        let closed = gate.lock().unwrap();
        fsdp.executor.stream(Lane::Update).delay(Duration::from_millis(50))?;
        fsdp.save(folder.path(), &())?;
        train(&mut fsdp, 3)?;
        assert!(fsdp.is_saving() && Checkpoint::list(folder.path())?.is_empty());
        world.exchange("the test's gate", &[])?;
        drop(closed);
        assert_eq!(fsdp.wait_for_save()?.unwrap().step(), 3);
        Ok(())
    });
    assert_eq!(loaded(folder.path()), after_steps(3));
}

#[test]
fn a_disk_that_fills_on_one_rank_fails_the_save_on_all_and_training_goes_on() {
    let folder = tempdir().unwrap();
    on_ranks(3, |world| {
        let mut fsdp = engine(world)?;
        let full = Arc::new(AtomicBool::new(false));
        let is_full = full.clone();
        fsdp.saver.disk = Disk::watched(move |operation| match operation {
            Operation::Append(..) if is_full.load(Ordering::SeqCst) => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        });
        let keep_one = SaveOptions::new().keep_last(1);
        fsdp.save_with(folder.path(), &(), &keep_one)?;
        fsdp.wait_for_save()?;
        full.store(world.rank() == 1, Ordering::SeqCst);
        train(&mut fsdp, 1)?;
        fsdp.save_with(folder.path(), &(), &keep_one)?;
        train(&mut fsdp, 2)?;
        let error = fsdp.save(folder.path(), &()).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::Checkpoint);
        assert!(error.to_string().starts_with("step 1 was not saved: rank 1: cannot write"), "{error}");
        let survivor = Checkpoint::open(folder.path())?;
        assert_eq!((survivor.step(), survivor.verify()), (0, Ok(())));
        full.store(false, Ordering::SeqCst);
        fsdp.save_with(folder.path(), &(), &keep_one)
    });
    assert_eq!((Checkpoint::list(folder.path()).unwrap().len(), loaded(folder.path())), (1, after_steps(3)));
}

#[test]
fn another_model_optimizer_or_state_is_explained_and_changes_nothing() {
    let folder = tempdir().unwrap();
    save_after_steps(folder.path(), 1);
    on_ranks(2, |world| {
        let mut other = spec(&model(), 2);
        other.params[0].shape = vec![3, 257];
        other.params[2].name = "renamed".into();
        let mut fsdp = build(world, other, options())?;
        let before = bits(&fsdp)?;
        let error = fsdp.load::<()>(folder.path()).unwrap_err().to_string();
        let differences = [
            "  p0 is [257, 3] in the checkpoint, and [3, 257] in the model",
            "  renamed [2] is not in the checkpoint",
            "  p2 [2] is not in the model",
        ];
        assert_eq!((error.lines().skip(1).collect::<Vec<_>>(), bits(&fsdp)?), (differences.to_vec(), before));

        let mut sgd = Fsdp::builder(spec(&model(), 2)).optimizer(Sgd::new(0.1)).build(world, &Device::cpu())?;
        assert!(sgd.load::<()>(folder.path()).unwrap_err().to_string().contains("load only the weights"));
        sgd.load_checkpoint_weights(folder.path())?;
        assert!(engine(world)?.load::<u64>(folder.path()).unwrap_err().to_string().contains("another state"));
        Ok(())
    });
}

#[test]
fn after_a_load_that_fails_half_way_all_ranks_refuse_to_work_until_one_succeeds() {
    let good = tempdir().unwrap();
    let bad = tempdir().unwrap();
    save_after_steps(good.path(), 3);
    save_after_steps(bad.path(), 1);
    let shard = bad.path().join("step-00000001/rank-00001.safetensors");
    let mut bytes = fs::read(&shard).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(&shard, bytes).unwrap();
    let resumed = on_ranks(3, |world| {
        let mut fsdp = engine(world)?;
        let error = fsdp.load::<()>(bad.path()).unwrap_err();
        assert!(error.kind() == ErrorKind::DamagedCheckpoint && error.to_string().contains(shard.to_str().unwrap()));
        for refusal in [fsdp.step(0).map(drop), fsdp.evaluate(0).map(drop), fsdp.save(good.path(), &())] {
            assert!(refusal.unwrap_err().to_string().contains("failed half-way"));
        }
        fsdp.load::<()>(good.path())?;
        train(&mut fsdp, 1)?;
        bits(&fsdp)
    });
    assert_eq!(resumed, after_steps(4));
}

#[test]
fn weights_alone_start_a_new_run_that_cannot_overwrite_the_old() {
    let folder = tempdir().unwrap();
    save_after_steps(folder.path(), 3);
    let started = on_ranks(3, |world| {
        let mut fsdp = engine(world)?;
        fsdp.load::<()>(folder.path())?;
        fsdp.prepare_save(folder.path())?;
        train(&mut fsdp, 1)?;
        fsdp.load_checkpoint_weights(folder.path())?;
        assert!(fsdp.save(folder.path(), &()).unwrap_err().to_string().contains("another run"));
        bits(&fsdp)
    });
    let trained = after_steps(3);
    let new = after_steps(0);
    for (index, tensor) in started.tensors.iter().enumerate() {
        assert_eq!(tensor, &if index % 3 == 0 { &trained } else { &new }.tensors[index]);
    }
    assert_eq!(started.counts, new.counts);
}

#[test]
fn parameters_may_be_frozen_and_thawed_between_runs() {
    let folder = tempdir().unwrap();
    save_after_steps(folder.path(), 3);
    let swapped: Model = model().into_iter().map(|(shape, frozen)| (shape, !frozen)).collect();
    let loaded = on_ranks(2, |world| {
        let mut fsdp = build(world, spec(&swapped, 2), options().seed(9))?;
        train(&mut fsdp, 1)?;
        fsdp.load::<()>(folder.path())?;
        bits(&fsdp)
    });
    assert!(loaded.tensors.iter().step_by(3).eq(after_steps(3).tensors.iter().step_by(3)));
    assert!(loaded.counts.1[4] == 0 && loaded.tensors[13].iter().all(|&moment| moment == 0));
}

#[test]
fn what_could_not_be_saved_or_loaded_again_is_refused_at_once() {
    let folder = tempdir().unwrap();
    let local_disks = [tempdir().unwrap(), tempdir().unwrap()];
    on_ranks(2, |world| {
        let mut fsdp = engine(world)?;
        let folder = folder.path();
        let options = SaveOptions::new;
        let best_loss = if world.rank() == 1 { f64::INFINITY } else { 1.0 };
        for (refusal, cause) in [
            (fsdp.save(folder, &best_loss), "no NaN or infinity"),
            (fsdp.save_with(folder, &(), &options().keep_last(0)), "at least 1"),
            (fsdp.save_with(folder, &(), &options().file("../x", "")), "no plain file name"),
            (fsdp.save_with(folder, &(), &options().file("state.json", "")), "taken"),
            (fsdp.load::<()>(folder), "there is no checkpoint"),
            (fsdp.prepare_save(local_disks[world.rank()].path()), "all nodes share"),
        ] {
            assert!(refusal.as_ref().unwrap_err().to_string().contains(cause), "{refusal:?}");
        }
        fsdp.save_with(folder, &7, &options().file("notes.txt", "mine"))
    });
    let checkpoint = Checkpoint::open(folder.path()).unwrap();
    assert_eq!((checkpoint.state(), checkpoint.file("notes.txt")), (Ok(7), Ok(Some(b"mine".to_vec()))));
}

#[test]
fn a_folder_that_was_removed_during_the_run_is_made_again() {
    let root = tempdir().unwrap();
    let mut fsdp = engine(&World::alone()).unwrap();
    let folder = root.path().join("run");
    fsdp.prepare_save(&folder).unwrap();
    fs::remove_dir_all(&folder).unwrap();
    fsdp.save(&folder, &()).unwrap();
    assert_eq!(fsdp.wait_for_save().unwrap().unwrap().path(), folder.join("step-00000000"));
}

fn steps_in(folder: &Path) -> Vec<u64> {
    Checkpoint::list(folder).unwrap().iter().map(|path| Checkpoint::open(path).unwrap().step()).collect()
}

#[test]
fn one_run_saves_to_two_folders_and_goes_on_from_either() {
    let root = tempdir().unwrap();
    let [latest, best] = ["latest", "best"].map(|name| root.path().join(name));
    on_ranks(2, |world| {
        let mut fsdp = engine(world)?;
        train(&mut fsdp, 3)?;
        fsdp.save(&latest, &())?;
        train(&mut fsdp, 2)?;
        fsdp.save(&best, &())?;
        drop(fsdp);

        let mut fsdp = engine(world)?;
        fsdp.load::<()>(&latest)?;
        train(&mut fsdp, 1)?;
        fsdp.save_with(&best, &(), &SaveOptions::new().keep_last(1))?;
        fsdp.save(&latest, &())?;
        fsdp.wait_for_save().map(drop)
    });
    assert_eq!([steps_in(&latest), steps_in(&best), steps_in(&best.join("abandoned-1"))], [&[3, 4][..], &[4], &[5]]);
    assert_eq!(loaded(&best), after_steps(4));
}

#[test]
fn diverged_weights_never_cost_the_last_good_checkpoint() {
    let folder = tempdir().unwrap();
    on_ranks(2, |world| {
        let mut fsdp = engine(world)?;
        let keep_one = SaveOptions::new().keep_last(1);
        train(&mut fsdp, 1)?;
        fsdp.save_with(folder.path(), &(), &keep_one)?;
        // Step 2 overflows.
        train(&mut fsdp, 1)?;
        fsdp.save_with(folder.path(), &(), &keep_one)?;
        train(&mut fsdp, 1)?;
        fsdp.write_param(fsdp.spec().params[2].id(), &[1.0, f32::NAN])?;
        fsdp.save_with(folder.path(), &(), &keep_one)?;
        let error = fsdp.wait_for_save().unwrap_err().to_string();
        assert!(error.contains("weights/p2 holds a value that is not finite"), "{error}");
        Ok(())
    });
    assert_eq!(steps_in(folder.path()), [1, 2]);
}

#[test]
fn the_plan_knows_a_checkpoints_size() {
    for &precision in Precision::ALL {
        let folder = tempdir().unwrap();
        let planned = on_ranks(3, |world| {
            let mut fsdp = build(world, spec(&model(), 2), options().precision(precision))?;
            fsdp.save(folder.path(), &()).map(|()| fsdp.plan().checkpoint_bytes())
        });
        assert_eq!(
            Checkpoint::open(folder.path()).unwrap().0.tensors().map(|tensor| tensor.bytes()).sum::<u64>(),
            planned
        );
    }
}

#[test]
fn a_checkpoint_without_an_optimizer_leaves_the_builders_rate_and_may_lack_a_new_head() -> Result<()> {
    let folder = tempdir().unwrap();
    let world = World::alone();
    let mut frozen = Fsdp::builder(spec(&model(), 2)).build(&world, &Device::cpu_with_threads(1))?;
    frozen.save(folder.path(), &())?;
    frozen.wait_for_save()?;

    let mut larger = spec(&model(), 2);
    let unit = larger.unit("value");
    let head = larger.param(unit, "head", [3], Init::constant(7.0));
    assert!(build(&world, larger.clone(), options())?.load::<()>(folder.path()).is_err());
    larger.allow_missing(head);
    let mut fsdp = build(&world, larger, options())?;
    fsdp.load::<()>(folder.path())?;
    assert_eq!((fsdp.learning_rate(), fsdp.read_param(head)?), (0.1, vec![7.0; 3]));
    Ok(())
}

#[test]
fn an_infinity_that_json_would_turn_into_none_fails_the_save() {
    let folder = tempdir().unwrap();
    let error = engine(&World::alone()).unwrap().save(folder.path(), &(1, vec![Some(f32::INFINITY)])).unwrap_err();
    assert!(error.to_string().contains("JSON has no NaN or infinity"), "{error}");
}

#[test]
fn a_failed_save_that_nobody_waits_for_fails_the_rank_or_panics() {
    let folder = tempdir().unwrap();
    let save_and_forget = |world: &World| {
        let mut fsdp = engine(world)?;
        fsdp.saver.disk = Disk::watched(|operation| match operation {
            Operation::Append(_, bytes) if bytes != b"probe" => Err(io::ErrorKind::StorageFull.into()),
            _ => Ok(()),
        });
        fsdp.save(folder.path(), &())
    };
    for outcome in World::run_threads(2, save_and_forget) {
        assert!(outcome.unwrap_err().to_string().contains("step 0 was not saved"));
    }
    let panic = std::panic::catch_unwind(|| save_and_forget(&World::alone())).unwrap_err();
    assert!(flatshard_kernels::panic_message(&*panic).contains("step 0 was not saved"));
}

#[test]
fn a_stop_waits_for_the_save_and_does_not_hide_its_failure() {
    for (is_full, cause, steps) in [(false, "stopped by SIGTERM", vec![0]), (true, "step 0 was not saved", vec![])] {
        let folder = tempdir().unwrap();
        let outcomes = World::run_threads(2, |world| -> Result<()> {
            let mut fsdp = engine(world)?;
            fsdp.saver.disk = Disk::watched(move |operation| match operation {
                Operation::Append(_, bytes) if is_full && bytes != b"probe" => Err(io::ErrorKind::StorageFull.into()),
                _ => {
                    std::thread::sleep(Duration::from_millis(5));
                    Ok(())
                }
            });
            fsdp.save(folder.path(), &())?;
            Err(world.stop(15))
        });
        assert!(
            outcomes.iter().all(|outcome| outcome.clone().unwrap_err().to_string().contains(cause)),
            "{outcomes:?}"
        );
        assert_eq!(steps_in(folder.path()), steps);
    }
}

#[test]
fn a_disk_that_renames_no_folder_is_refused_before_the_first_step() {
    let folder = tempdir().unwrap();
    let mut fsdp = engine(&World::alone()).unwrap();
    fsdp.saver.disk = Disk::watched(|operation| match operation {
        Operation::Rename(from, _) if from.is_dir() => Err(io::ErrorKind::Unsupported.into()),
        _ => Ok(()),
    });
    assert!(fsdp.prepare_save(folder.path()).unwrap_err().to_string().contains("object store's mount"));
}
