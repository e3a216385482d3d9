//! A run that goes on from a checkpoint has the bits of an unbroken one.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Command;
use std::thread::sleep;
use std::time::Instant;

use flatshard_checkpoints::{Checkpoint, list};

use crate::support::{Folder, column, fail, running, succeed, test_scale};

/// Shuffled data over several epochs, a cosine schedule, and a batch that no number of ranks here divides.
const RUN: &str = "train --model @llama --data-path @tokens.npy --seq-length 16 --micro-batch-size 1 --global-batch-size 7 \
                   --lr 1e-2 --lr-warmup-iters 1 --lr-decay-style cosine --deterministic-mode --threads 1";

fn train(folder: &Folder, flags: &str) -> Command {
    folder.command(&format!("{RUN} {flags}"))
}

fn notes(folder: &Folder, flags: &str) -> String {
    succeed(&mut train(folder, flags)).1
}

/// Compares the run in `run` and `metrics` with an unbroken one of these flags on one rank.
fn assert_unbroken(folder: &Folder, flags: &str) {
    notes(folder, &format!("{flags} --save unbroken --metrics unbroken.jsonl"));
    for key in ["step", "loss", "grad_norm", "lr", "samples"] {
        assert_eq!(column(&folder.path("metrics"), key), column(&folder.path("unbroken.jsonl"), key), "{key}");
    }
    assert!(folder.tensors("run") == folder.tensors("unbroken"));
}

#[test]
fn ten_steps_each_on_four_three_and_one_ranks_equal_thirty_unbroken_ones() {
    for precision in ["fp32", "fp16 --initial-loss-scale 2 --loss-scale-window 7"] {
        let folder = Folder::new();
        let run = format!("--train-iters 30 --precision {precision}");
        let leg = |flags| {
            notes(&folder, &format!("{run} --save run --load run --exit-interval 10 --metrics metrics {flags}"))
        };
        assert!(leg("--nproc-per-node 4 --replicas 2").contains("run has no checkpoint yet, so the run starts fresh"));
        let second = leg("--nproc-per-node 3 --data-parallel-sharding-strategy optim");
        assert!(second.contains("resuming after step 10") && !second.contains("differently"), "{second}");
        leg("");
        assert!(leg("").contains("nothing is left to do"));
        assert_eq!(folder.steps("run"), [10, 20, 30]);
        assert_unbroken(&folder, &run);
    }
}

#[test]
fn the_same_command_on_other_ranks_keeps_its_default_batch_size_and_needs_no_model() {
    let folder = Folder::new();
    let run =
        "train --mock-data --seq-length 8 --micro-batch-size 4 --train-iters 2 --save run --load run --metrics metrics";
    succeed(&mut folder.command(&format!("{run} --model @llama --nproc-per-node 3 --exit-interval 1")));
    let (_, notes) = succeed(&mut folder.command(run));
    assert!(!notes.contains("differently"), "{notes}");
    assert_eq!(column(&folder.path("metrics"), "samples"), [12.0, 24.0]);
}

#[test]
fn a_damaged_checkpoint_is_named_with_the_flag_that_falls_back() {
    for file in ["rank-00001.safetensors", "manifest.json", "state.json", "config.json"] {
        let folder = Folder::new();
        let run = "--train-iters 6 --save run --load run --metrics metrics --nproc-per-node 2";
        notes(&folder, &format!("{run} --save-interval 1 --exit-interval 4 --keep-last 2"));
        assert_eq!(folder.steps("run"), [3, 4]);
        let path = folder.path("run/step-00000004").join(file);
        let mut bytes = fs::read(&path).unwrap();
        *bytes.last_mut().unwrap() ^= 1;
        fs::write(&path, bytes).unwrap();

        let error = fail(&mut train(&folder, run));
        assert!(error.contains(file) && error.ends_with("--load-fallback goes back to run/step-00000003"), "{error}");
        assert!(fail(&mut folder.command("checkpoint verify run")).contains(file));
        assert!(notes(&folder, &format!("{run} --load-fallback --save-interval 2")).contains("resuming after step 3"));
        succeed(&mut folder.command("checkpoint verify run"));
        assert_unbroken(&folder, "--train-iters 6");
    }
}

#[test]
fn finetune_starts_at_step_one_from_the_saved_weights() {
    let folder = Folder::new();
    notes(&folder, "--train-iters 3 --save run");
    succeed(&mut folder.command("checkpoint export run model"));
    notes(&folder, "--train-iters 2 --load run --finetune --metrics metrics --nproc-per-node 2");
    succeed(&mut folder.command(&format!("{} --train-iters 2 --metrics exported", RUN.replace("@llama", "model"))));
    assert_eq!(column(&folder.path("metrics"), "loss"), column(&folder.path("exported"), "loss"));
}

/// `FLATSHARD_TEST_SCALE=10` makes it 200 kills.
#[test]
fn runs_killed_at_random_moments_end_with_the_bits_of_an_unbroken_one() {
    let kills = 20 * test_scale();
    let folder = Folder::new();
    let run = "--train-iters 100000 --lr-decay-iters 300";
    let saving = format!("{run} --save run --load run --keep-last 2 --metrics metrics");
    let leftovers = || {
        let names = fs::read_dir(folder.path("run")).unwrap().count();
        names - 1 - list(folder.path("run")).unwrap().len()
    };
    let mut random = 1u64;
    let mut newest = 0;
    let mut interrupted = 0;
    for kill in 0..kills {
        let (mut child, mut out) =
            running(&mut train(&folder, &format!("{saving} --save-interval 1 --nproc-per-node {}", 1 + kill % 3)));
        // The moment is a random share of the time of two steps with their saves, however fast the machine is.
        let begun = Instant::now();
        BufReader::new(&mut out).lines().take(2).for_each(drop);
        random = random.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        sleep(begun.elapsed().mul_f64((random >> 11) as f64 / (1u64 << 53) as f64));
        child.kill().unwrap();
        // The pipes close when the last rank has gone too.
        child.wait_with_output().unwrap();

        interrupted += u64::from(leftovers() > 0);
        for checkpoint in list(folder.path("run")).unwrap().iter().map(|path| Checkpoint::open(path).unwrap()) {
            assert_eq!(checkpoint.verify(&mut |_| ()), []);
        }
        let before = std::mem::replace(&mut newest, folder.steps("run").pop().unwrap());
        assert!(newest > before);
    }
    println!("{interrupted} of {kills} kills left a save or a removal unfinished");
    let end = format!("--exit-interval {}", newest + 2);
    notes(&folder, &format!("{saving} {end}"));
    assert_eq!((leftovers(), folder.steps("run")), (0, vec![newest + 1, newest + 2]));
    assert_unbroken(&folder, &format!("{run} {end}"));
}
