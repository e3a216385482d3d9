//! A run never turns into another: its settings, its line of checkpoints, and its folder.

use std::fs;
use std::net::TcpListener;
use std::process::Stdio;

use crate::support::{Folder, column, fail, fixture, outcome, running, signal, token_file};

const RUN: &str = "train --model @llama --data-path @tokens.npy --seq-length 8 --global-batch-size 2 --threads 1";

fn changes(notes: &str) -> Vec<&str> {
    notes.lines().filter_map(|line| Some(line.split_once("goes on differently: ")?.1)).collect()
}

#[test]
fn a_resume_with_no_flags_is_the_same_run() {
    let flags = "--train-iters 6 --lr 0.01 --min-lr 0.002 --lr-warmup-iters 2 --lr-decay-style linear --weight-decay 0.3 \
                 --adam-beta1 0.7 --adam-beta2 0.8 --adam-eps 1e-4 --clip-grad 0.4 --seed 9 --precision bf16 --split 80,20 \
                 --freeze layers.1 --deterministic-mode --micro-batch-size 2 --iterations-to-skip 5";
    let folder = Folder::new();
    folder.run(&format!("{RUN} {flags} --save unbroken"));
    folder.run(&format!("{RUN} {flags} --save run --exit-interval 3"));
    let notes = folder.run("train --load run --save run --nproc-per-node 2");
    assert!(changes(&notes).is_empty(), "{notes}");
    assert!(folder.tensors("run") == folder.tensors("unbroken"));
}

#[test]
fn each_change_of_a_resume_is_said() {
    let folder = Folder::new();
    folder.write("valid.npy", fs::read(fixture("tokens.npy")).unwrap());
    folder
        .run(&format!("{RUN} --train-iters 9 --valid-data-path valid.npy --eval-iters 1 --save run --exit-interval 1"));
    let resume = |flags: &str| folder.run(&format!("train --load run --save run --exit-interval 1 {flags}"));
    for (flags, want) in [
        ("--lr 0.002", "--lr was 0.00002, and is now 0.002"),
        ("--gradient-wire bf16", "--gradient-wire was fp32, and is now bf16"),
        ("--gradient-wire fp32", "--gradient-wire was bf16, and is now fp32"),
        ("--train-iters 20", "--train-iters was 9, and is now 20, so the rate decays until step 20"),
    ] {
        assert_eq!(changes(&resume(flags)), [want]);
    }
    assert!(changes(&resume("--deterministic-mode")).contains(&"--deterministic-mode was off, and is now on"));
    folder.write("valid.npy", token_file(0..100));
    assert_eq!(changes(&resume("")), ["the files of --valid-data-path have changed"]);
}

#[test]
fn a_longer_run_stretches_a_decay_that_was_not_given() {
    for (flags, want) in [("", [1.0, 0.5, 0.5, 0.25]), ("--lr-decay-iters 2", [1.0, 0.5, 0.0, 0.0])] {
        let folder = Folder::new();
        let schedule = "--optimizer sgd --lr 1 --lr-decay-style linear";
        folder.run(&format!("{RUN} {schedule} --train-iters 2 --save run --metrics metrics {flags}"));
        folder.run("train --load run --save run --metrics metrics --train-iters 4");
        assert_eq!(column(&folder.path("metrics"), "lr"), want);
    }
}

#[test]
fn an_edit_of_one_byte_is_refused_and_an_equal_copy_goes_on() {
    let folder = Folder::new();
    let mut tokens = token_file((0..2_000_000).map(|index| (index % 250) as u16));
    folder.write("a.npy", &tokens);
    folder.write("copy.npy", &tokens);
    folder.run("train --model @llama --data-path a.npy --seq-length 8 --train-iters 9 --save run --exit-interval 1");
    tokens[1_234_566] ^= 1;
    folder.write("a.npy", &tokens);
    let resume = "train --load run --save run --exit-interval 1 --nproc-per-node 2";
    let error = folder.refusal(resume);
    assert!(error.contains("a.npy is edited") && error.contains("--allow-changed-data"), "{error}");
    assert!(changes(&folder.run(&format!("{resume} --data-path copy.npy"))).is_empty());
    folder.run(&format!("{resume} --data-path a.npy --allow-changed-data"));
    assert_eq!(folder.steps("run"), [1, 2, 3]);
}

#[test]
fn what_would_make_another_run_of_it_is_refused_and_changes_nothing() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --train-iters 3 --exit-interval 2 --save-interval 1 --save run --metrics metrics"));
    folder.run(&format!("{RUN} --train-iters 3 --exit-interval 1 --save other --seed 5"));
    fs::create_dir(folder.path("empty")).unwrap();
    for (flags, cause) in [
        ("--load missing", "no checkpoint in missing: it does not exist"),
        ("--load empty --save new", "no checkpoint in empty"),
        (
            "--save run --seed 1 --nproc-per-node 2",
            "--seed was 1234, and is now 1); go on with that run with --load run",
        ),
        ("--save run --seed 1 --max-restarts 1", "another run"),
        ("--load other --save run", "another run"),
        ("--pretrained-checkpoint other --save run", "another run"),
        ("--load run --save run --finetune", "and no --finetune"),
        ("--load run --optimizer sgd", "another optimizer"),
        ("--load run --split 50,50", "--split differs"),
        ("--save run/step-00000002", "one step's checkpoint"),
        ("--load run/step-00000001 --save run --tensorboard-dir metrics", "metrics is a file"),
        ("--load run/step-00000001 --save run --trace metrics/trace", "lies below a file"),
        ("--save metrics", "metrics is a file"),
    ] {
        let error = folder.refusal(&format!("{RUN} --train-iters 3 --metrics metrics {flags}"));
        assert!(error.contains(cause), "{flags}: {error}");
    }
    for model in ["@qwen2", "@llama3", "some/name"] {
        let error = folder.refusal(&format!("train --model {model} --load run --save run"));
        assert!(error.contains("holds another model") && error.contains("--pretrained-checkpoint"), "{error}");
    }
}

#[test]
fn going_back_starts_a_line_that_resumes_exports_and_copies_follow_and_harms_no_other() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --deterministic-mode --train-iters 9 --save run --save-interval 2 --exit-interval 6"));
    let abandoned = [4, 6].map(|step| folder.tensors(&format!("run/step-{step:08}")));
    folder.run("train --load run/step-00000002 --save straight --lr 0.01");

    let back = "train --load run/step-00000002 --save run --lr 0.01 --keep-last 2";
    folder.run(&format!("{back} --exit-interval 3"));
    assert_eq!(folder.steps("run"), [2, 3]);
    folder.run("checkpoint export run live");
    folder.run("checkpoint export run/step-00000003 third");
    assert!(folder.contents("live").into_values().eq(folder.contents("third").into_values()));
    folder.copy(&folder.path("run"), "copy");
    // A requeue of the command that went back does not go back again.
    assert!(folder.run(back).contains("resuming after step 3"));
    assert!(folder.run("train --load copy --save copy").contains("resuming after step 3"));
    for name in ["run", "copy"] {
        assert!(folder.steps(name) == [8, 9] && folder.tensors(name) == folder.tensors("straight"));
        assert!([4, 6].map(|step| folder.tensors(&format!("{name}/abandoned-1/step-{step:08}"))) == abandoned);
    }
}

#[test]
fn a_requeued_command_goes_on_from_its_own_progress() {
    for start in ["--load base --train-iters 6", "--load base --finetune", "--pretrained-checkpoint base"] {
        let folder = Folder::new();
        folder.run(&format!("{RUN} --train-iters 1 --save base"));
        let length = if start.contains("--train-iters") { "" } else { "--train-iters 6" };
        let run = format!("{RUN} {start} {length} --save run --exit-interval 3");
        folder.run(&run);
        fs::remove_dir_all(folder.path("base")).unwrap();
        assert!(folder.run(&run).contains("resuming after step 3"), "{start}");
        assert_eq!(folder.steps("run"), [3, 6]);
    }
}

#[test]
fn a_second_job_does_not_get_the_folder() {
    let folder = Folder::new();
    let run = format!("{RUN} --train-iters 1000000 --save run --metrics metrics");
    let (first, _) = running(&mut folder.command(&run));
    let error = fail(&mut folder.command(&run));
    assert!(error.contains(&format!("another live run (pid {}", first.id())), "{error}");
    signal(&first, libc::SIGTERM);
    outcome(first);
    let steps = column(&folder.path("metrics"), "step");
    assert_eq!(folder.steps("run"), [steps.len() as u64]);
}

#[test]
fn ranks_of_two_scripts_on_one_port_do_not_pair_up() {
    let first = "--model a --data-path a.npy --save run";
    for (own, other) in [("--model a", "--model b"), ("a.npy", "b.npy"), ("run", "other")] {
        let second = &first.replace(own, other);
        let folder = Folder::new();
        folder.write("a.npy", token_file(0..100));
        folder.write("b.npy", token_file(1..101));
        let mut weights = fs::read(fixture("llama/model.safetensors")).unwrap();
        for name in ["a", "b"] {
            folder.write(&format!("{name}/config.json"), fs::read(fixture("llama/config.json")).unwrap());
            folder.write(&format!("{name}/model.safetensors"), &weights);
            *weights.last_mut().unwrap() ^= 1;
        }
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port().to_string();
        let start = |rank: usize, flags: &str| {
            let mut command = folder.command(&format!("train --seq-length 8 --train-iters 2 {flags}"));
            command.envs([("MASTER_ADDR", "127.0.0.1"), ("MASTER_PORT", &port), ("WORLD_SIZE", "2")]);
            command.env("RANK", rank.to_string()).stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap()
        };
        for (status, notes) in [start(0, first), start(1, second)].map(outcome) {
            assert_eq!(status, Some(1), "{first}, {second}: {notes}");
        }
        assert!(!folder.contents(".").keys().any(|name| name.contains("step-")));
    }
}

#[test]
fn another_runs_metrics_and_abandoned_steps_are_set_aside() {
    let folder = Folder::new();
    let losses = |name: &str| column(&folder.path(name), "loss");
    folder.run(&format!("{RUN} --train-iters 3 --no-save --metrics metrics.jsonl"));
    let first = losses("metrics.jsonl");
    folder.run(&format!("{RUN} --train-iters 4 --seed 1 --save run --save-interval 2 --metrics metrics.jsonl"));
    let second = losses("metrics.jsonl");
    folder.run("train --load run/step-00000002 --save run --lr 0.01 --metrics metrics.jsonl");
    assert_eq!([losses("metrics.old-1.jsonl"), losses("metrics.old-2.jsonl")], [&first[..], &second[2..]]);
    assert_eq!(column(&folder.path("metrics.jsonl"), "step"), [1.0, 2.0, 3.0, 4.0]);
}
