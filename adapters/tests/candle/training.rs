//! Whole runs of the transformer.

use candle_core::Device;
use flatshard_fsdp::{Keep, Options, OuterStrategy, Precision, Strategy};

use crate::support::{assert_close, distance, on_all};
use crate::transformer::{Method, Run, Trainer, train_plain};

pub type NewDevice = fn() -> Device;

fn cpu() -> Device {
    Device::Cpu
}

fn train(device: NewDevice, ranks: usize, options: &Options, method: Method, steps: usize) -> Run {
    let mut runs = on_all(ranks, |world| Trainer::new(world, &device(), options.clone(), method)?.train(steps));
    assert!(runs.iter().all(|run| *run == runs[0]), "the ranks disagree");
    runs.remove(0)
}

pub fn matches_plain_candle(device: NewDevice, method: Method) {
    let plain = train_plain(method, 20).unwrap();
    assert!(distance(&plain.weights, &train_plain(method, 0).unwrap().weights) > 0.05, "the weights hardly move");
    for ranks in 1..=3 {
        let run = train(device, ranks, &Options::new(), method, 20);
        let losses = distance(&run.losses, &plain.losses);
        let weights = distance(&run.weights, &plain.weights);
        println!("{method:?} on {ranks} ranks: losses differ by {losses:.1e}, weights by {weights:.1e}");
        // Adam turns the rounding of a gradient near zero into a whole step, so only its losses are comparable.
        assert!(losses <= 1e-5 && (weights <= 1e-5 || matches!(method, Method::AdamW)));
    }
}

pub fn every_setting_matches_plain_candle(device: NewDevice) {
    let plain = train_plain(Method::Sgd, 3).unwrap();
    let strategies = Strategy::ALL.iter().map(|&strategy| (2, Options::new().strategy(strategy)));
    let others = [
        (2, Options::new().fusion(false).overlap(false)),
        (3, Options::new().keep_gathered(Keep::Step).prefetch(2)),
        // One rank has no micro-batch.
        (4, Options::new().replicas(2).outer_strategy(OuterStrategy::Optim)),
    ];
    for (ranks, options) in strategies.chain(others) {
        let run = train(device, ranks, &options, Method::Sgd, 3);
        assert_close(&run.weights, &plain.weights, 1e-5, &format!("{options:?}"));
    }
}

pub fn sixteen_bits_follow_fp32(device: NewDevice) {
    let start = train_plain(Method::Sgd, 0).unwrap();
    let plain = train_plain(Method::Sgd, 4).unwrap();
    let moved = distance(&plain.weights, &start.weights);
    // The bounds are about 10 units of each type's last place.
    for (precision, share) in [(Precision::Bf16, 0.08), (Precision::Fp16, 0.01)] {
        let run = train(device, 2, &Options::new().precision(precision), Method::Sgd, 4);
        let error = distance(&run.weights, &plain.weights) / moved;
        println!("{precision}: the weights are off by {error:.1e} of their change");
        assert!(1e-5 < error && error < share);
    }
}

#[test]
fn adamw_losses_match_plain_candle_on_1_2_and_3_ranks() {
    matches_plain_candle(cpu, Method::AdamW);
}

#[test]
fn sgd_weights_match_plain_candle_on_1_2_and_3_ranks() {
    matches_plain_candle(cpu, Method::Sgd);
}

#[test]
fn every_strategy_and_switch_matches_plain_candle() {
    every_setting_matches_plain_candle(cpu);
}

#[test]
fn bf16_and_fp16_follow_fp32() {
    sixteen_bits_follow_fp32(cpu);
}

#[test]
fn evaluation_gives_the_next_steps_loss_and_changes_nothing() {
    let plain = train_plain(Method::Sgd, 2).unwrap();
    on_all(2, |world| {
        let mut trainer = Trainer::new(world, &Device::Cpu, Options::new(), Method::Sgd)?;
        trainer.step(true)?;
        assert_close(&[trainer.step(false)?], &plain.losses[1..], 1e-5, "the loss");
        assert_close(&trainer.train(1)?.weights, &plain.weights, 1e-5, "the weights");
        Ok(())
    });
}

#[test]
fn a_deterministic_run_resumes_on_other_ranks_with_the_same_bits() {
    let folder = tempfile::tempdir().unwrap();
    let options = Options::new().deterministic(true);
    on_all(3, |world| {
        let mut trainer = Trainer::new(world, &Device::Cpu, options.clone(), Method::AdamW)?;
        trainer.train(2)?;
        trainer.sharded.engine_mut().save(folder.path(), &())?;
        Ok(trainer.sharded.engine_mut().wait_for_save()?)
    });
    let resumed = on_all(2, |world| {
        let mut trainer = Trainer::new(world, &Device::Cpu, options.clone(), Method::AdamW)?;
        trainer.sharded.engine_mut().load::<()>(folder.path())?;
        trainer.train(2)
    });
    let whole = train(cpu, 1, &options, Method::AdamW, 4);
    assert_eq!((&resumed[0].losses[..], &resumed[0].weights), (&whole.losses[2..], &whole.weights));
}
