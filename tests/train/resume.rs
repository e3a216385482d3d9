//! Runs that stop, are killed or are signalled, and go on.

use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use flatshard_checkpoints::{Checkpoint, list};

use crate::support::{Folder, column, fail, succeed};

/// Shuffled data over several epochs, a cosine schedule, and a batch that no number of ranks here divides.
const RUN: &str = "train --model @llama --data-path @tokens.npy --seq-length 16 --micro-batch-size 1 --global-batch-size 7 \
                   --lr 1e-2 --lr-warmup-iters 3 --lr-decay-style cosine --deterministic-mode --threads 1";

fn train(folder: &Folder, flags: &str) -> Command {
    folder.command(&format!("{RUN} {flags}"))
}

fn notes(folder: &Folder, flags: &str) -> String {
    succeed(&mut train(folder, flags)).1
}

fn steps(folder: &Folder, name: &str) -> Vec<u64> {
    list(folder.path(name)).unwrap().iter().map(|path| Checkpoint::open(path).unwrap().step()).collect()
}

/// Every byte of every tensor of the newest checkpoint.
fn tensors(folder: &Folder, name: &str) -> Vec<Vec<u8>> {
    let checkpoint = Checkpoint::open(folder.path(name)).unwrap();
    let read = checkpoint.tensors().map(|tensor| {
        let mut bytes = vec![0; tensor.bytes() as usize];
        checkpoint.read(tensor.name, 0, &mut bytes).unwrap();
        bytes
    });
    read.collect()
}

/// Compares the run in `run` and `metrics` with an unbroken one of these flags on one rank.
fn assert_unbroken(folder: &Folder, flags: &str) {
    notes(folder, &format!("{flags} --save unbroken --metrics unbroken.jsonl"));
    for key in ["step", "loss", "grad_norm", "lr", "samples"] {
        assert_eq!(column(&folder.path("metrics"), key), column(&folder.path("unbroken.jsonl"), key), "{key}");
    }
    assert!(tensors(folder, "run") == tensors(folder, "unbroken"));
}

#[test]
fn ten_steps_each_on_four_three_and_one_ranks_equal_thirty_unbroken_ones() {
    for precision in ["fp32", "fp16 --initial-loss-scale 2 --loss-scale-window 7"] {
        let (folder, run) = (Folder::new(), format!("--train-iters 30 --precision {precision}"));
        let leg = |flags| {
            notes(&folder, &format!("{run} --save run --load run --exit-interval 10 --metrics metrics {flags}"))
        };
        assert!(leg("--nproc-per-node 4 --replicas 2").contains("run has no checkpoint yet, so the run starts fresh"));
        let second = leg("--nproc-per-node 3 --data-parallel-sharding-strategy optim");
        assert!(second.contains("resuming after step 10") && !second.contains("differently"), "{second}");
        leg("");
        assert!(leg("").contains("nothing is left to do"));
        assert_eq!(steps(&folder, "run"), [10, 20, 30]);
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
fn a_launchers_restart_resumes_from_save_also_where_load_names_other_weights() {
    let folder = Folder::new();
    notes(&folder, "--train-iters 5 --save base");
    let mut run = train(&folder, "--train-iters 4 --exit-interval 2 --load base --finetune --save run");
    assert!(succeed(run.env("TORCHELASTIC_RESTART_COUNT", "1")).1.contains("a new run from the weights of base"));
    assert!(succeed(run.env("TORCHELASTIC_RESTART_COUNT", "2")).1.contains("resuming after step 2"));
    assert_eq!(steps(&folder, "run"), [2, 4]);
}

#[test]
fn changed_settings_and_data_are_reported() {
    let folder = Folder::new();
    let run = |flags| {
        succeed(
            &mut folder.command(&format!("train --data-path text.txt --seq-length 8 --save run --load run {flags}")),
        )
        .1
    };
    folder.write("text.txt", "the first text ".repeat(20));
    run("--train-iters 3 --exit-interval 1 --lr 0.001");
    folder.write("text.txt", "the other text ".repeat(20));
    let notes = run("--train-iters 3 --lr 0.002");
    let changes: Vec<_> = notes.lines().filter(|line| line.contains("differently")).collect();
    assert!(
        matches!(changes[..], [lr, data] | [data, lr] if lr.ends_with("--lr was 0.001, and is now 0.002") && data.contains("--data-path")),
        "{notes}"
    );
}

#[test]
fn folders_that_are_empty_or_another_runs_are_refused_and_left_alone() {
    let folder = Folder::new();
    notes(&folder, "--train-iters 2 --save run --metrics metrics");
    notes(&folder, "--train-iters 1 --save other --seed 5");
    fs::create_dir(folder.path("empty")).unwrap();
    let before = tensors(&folder, "run");
    for (flags, cause) in [
        ("--load missing", "no checkpoint in missing: it does not exist"),
        ("--load empty --save new", "no checkpoint in empty"),
        ("--save run --nproc-per-node 2", "go on with that run with --load run"),
        ("--save run --max-restarts 1", "another run"),
        ("--load other --save run", "another run"),
        ("--load run --save run --finetune", "and no --finetune"),
        ("--load run --optimizer sgd", "another optimizer"),
        ("--save run/step-00000002", "one step's checkpoint"),
        ("--save metrics", "cannot create the folder metrics"),
    ] {
        let error = fail(&mut train(&folder, &format!("--train-iters 3 --metrics metrics {flags}")));
        assert!(error.contains(cause), "{flags}: {error}");
    }
    assert!(fail(&mut folder.command("train --model @qwen2 --mock-data --load run")).contains("holds another model"));
    assert!(steps(&folder, "run") == [2] && tensors(&folder, "run") == before);
    assert_eq!(column(&folder.path("metrics"), "step"), [1.0, 2.0]);
}

#[test]
fn a_damaged_checkpoint_is_named_with_the_flag_that_falls_back() {
    for file in ["rank-00001.safetensors", "manifest.json", "state.json", "config.json"] {
        let (folder, run) =
            (Folder::new(), "--train-iters 6 --save run --load run --metrics metrics --nproc-per-node 2");
        notes(&folder, &format!("{run} --save-interval 1 --exit-interval 4 --keep-last 2"));
        assert_eq!(steps(&folder, "run"), [3, 4]);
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

/// A run that has printed its first step, and the rest of its stdout.
fn running(command: &mut Command) -> (Child, impl Read + use<>) {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (mut out, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
    out.read_line(&mut line).unwrap();
    assert!(line.starts_with("step"), "{:?}", child.wait_with_output());
    (child, out)
}

fn signal(pid: u32, signal: i32) {
    // SAFETY: it takes no pointer, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

#[test]
fn a_signal_finishes_the_step_and_saves_and_meanwhile_no_other_run_gets_the_folder() {
    for (sent, ranks) in [(libc::SIGTERM, 2), (libc::SIGINT, 1)] {
        let (folder, run) = (Folder::new(), "--train-iters 1000000 --save run --load run --metrics metrics");
        let (child, _) = running(&mut train(&folder, &format!("{run} --nproc-per-node {ranks}")));
        if ranks == 1 {
            assert!(fail(&mut train(&folder, run)).contains(&format!("another live run (pid {}", child.id())));
        }
        signal(child.id(), sent);
        let output = child.wait_with_output().unwrap();
        assert!(
            output.status.success() && String::from_utf8_lossy(&output.stderr).contains("for a signal"),
            "{output:?}"
        );
        assert_eq!(steps(&folder, "run"), [column(&folder.path("metrics"), "step").len() as u64]);
    }
}

#[test]
fn a_second_signal_exits_without_finishing_the_step() {
    let folder = Folder::new();
    // One step of this batch would take minutes. The folder's metrics appear once signals are caught.
    let flags = "train --model @llama --mock-data --seq-length 64 --micro-batch-size 32 --global-batch-size 400000 --save run --metrics metrics";
    let mut child = folder.command(flags).stderr(Stdio::null()).spawn().unwrap();
    while !folder.path("metrics").exists() {
        assert!(child.try_wait().unwrap().is_none());
        sleep(Duration::from_millis(10));
    }
    while child.try_wait().unwrap().is_none() {
        signal(child.id(), libc::SIGINT);
        sleep(Duration::from_millis(200));
    }
    assert_eq!((child.wait().unwrap().code(), steps(&folder, "run")), (Some(130), vec![]));
}

#[test]
fn a_time_limit_saves_and_stops() {
    let folder = Folder::new();
    assert!(
        notes(&folder, "--train-iters 9 --save run --exit-duration-in-mins 1e-9 --nproc-per-node 2")
            .contains("stopped after step 1")
    );
    assert_eq!(steps(&folder, "run"), [1]);
}

/// `FLATSHARD_TEST_SCALE=10` makes it 200 kills.
#[test]
fn runs_killed_at_random_moments_end_with_the_bits_of_an_unbroken_one() {
    let kills = 20 * std::env::var("FLATSHARD_TEST_SCALE").map_or(1, |scale| scale.parse::<u64>().unwrap());
    let (folder, run) = (Folder::new(), "--train-iters 100000 --lr-decay-iters 300");
    let saving = format!("{run} --save run --load run --keep-last 2 --metrics metrics");
    let leftovers = || {
        let names = fs::read_dir(folder.path("run")).unwrap().count();
        names - 1 - list(folder.path("run")).unwrap().len()
    };
    let (mut random, mut newest, mut interrupted) = (1u64, 0, 0);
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
        let before = std::mem::replace(&mut newest, steps(&folder, "run").pop().unwrap());
        assert!(newest > before);
    }
    println!("{interrupted} of {kills} kills left a save or a removal unfinished");
    let end = format!("--exit-interval {}", newest + 2);
    notes(&folder, &format!("{saving} {end}"));
    assert_eq!((leftovers(), steps(&folder, "run")), (0, vec![newest, newest + 2]));
    assert_unbroken(&folder, &format!("{run} {end}"));
}
