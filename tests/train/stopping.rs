//! Any end that a run can see coming saves first, and no log ends a run.

use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use libc::{SIGHUP, SIGINT, SIGTERM, SIGUSR1, SIGUSR2, SIGXCPU};

use crate::support::{Folder, column, fail, fixture, outcome, running, signal, succeed, token_file, wait_until};

const RUN: &str = "train --model @llama --seq-length 8 --global-batch-size 2 --threads 1 --save run --metrics metrics";

fn endless(folder: &Folder, flags: &str) -> Command {
    folder.command(&format!("{RUN} --mock-data --train-iters 1000000 {flags}"))
}

fn assert_last_step_is_saved(folder: &Folder) {
    assert_eq!(folder.steps("run"), [column(&folder.path("metrics"), "step").len() as u64]);
}

#[test]
fn a_signal_finishes_the_step_and_saves_and_is_in_the_status() {
    for (sent, ranks) in [(SIGTERM, 2), (SIGINT, 1), (SIGHUP, 1), (SIGHUP, 2), (SIGUSR1, 2), (SIGUSR2, 2), (SIGXCPU, 2)]
    {
        let folder = Folder::new();
        let (child, _) = running(&mut endless(&folder, &format!("--nproc-per-node {ranks}")));
        signal(&child, sent);
        let (status, notes) = outcome(child);
        assert!(status == Some(128 + sent) && notes.contains("for a signal"), "{status:?}: {notes}");
        assert_last_step_is_saved(&folder);
    }
}

#[test]
fn a_second_signal_exits_without_finishing_the_step() {
    let folder = Folder::new();
    // One step of this batch would take minutes.
    let flags = "train --model @llama --mock-data --seq-length 64 --micro-batch-size 32 --global-batch-size 400000 --save run --metrics metrics";
    let mut child = folder.command(flags).stderr(Stdio::null()).spawn().unwrap();
    wait_until(|| folder.path("metrics").exists());
    while child.try_wait().unwrap().is_none() {
        signal(&child, SIGINT);
        std::thread::sleep(Duration::from_millis(200));
    }
    assert_eq!((child.wait().unwrap().code(), folder.steps("run")), (Some(130), vec![]));
}

#[test]
fn a_time_limit_saves_and_stops() {
    let folder = Folder::new();
    let notes = folder.run(&format!("{RUN} --mock-data --exit-duration-in-mins 1e-9 --nproc-per-node 2"));
    assert!(notes.contains("stopped after step 1"), "{notes}");
    assert_eq!(folder.steps("run"), [1]);
}

#[test]
fn a_data_file_that_is_cut_short_under_the_run_ends_it_with_a_save() {
    for ranks in [1, 2] {
        let folder = Folder::new();
        folder.write("a.npy", token_file((0..9000).map(|index| index % 250)));
        let flags = format!("{RUN} --data-path a.npy --train-iters 1000000 --nproc-per-node {ranks}");
        let (child, _) = running(&mut folder.command(&flags));
        File::options().write(true).open(folder.path("a.npy")).unwrap().set_len(200).unwrap();
        let (status, notes) = outcome(child);
        assert!(status == Some(1) && notes.contains("a.npy was changed"), "{status:?}: {notes}");
        assert_last_step_is_saved(&folder);
    }
}

/// Each of 300 sources has only its start checked before the run, so the bad token at its end is met in a step.
fn file_with_a_late_bad_token(folder: &Folder) -> String {
    folder.write("data/000.npy", token_file((0..60_000).map(|index| if index == 59_000 { 9999 } else { 5 })));
    for file in 1..300 {
        folder.write(&format!("data/{file:03}.npy"), token_file([1, file % 250, file / 250]));
    }
    "train --model @llama --seq-length 64 --micro-batch-size 16 --freeze layers --no-shuffle --save run".to_owned()
}

#[test]
fn a_bad_token_saves_the_steps_before_it_and_can_be_skipped() {
    let folder = Folder::new();
    let run = file_with_a_late_bad_token(&folder);
    // Skipped steps read nothing, which brings the run near the token quickly.
    let flags =
        "--data-path data --global-batch-size 2 --train-iters 462 --iterations-to-skip 2-458 --nproc-per-node 2";
    let error = fail(&mut folder.command(&format!("{run} {flags}")));
    assert!(error.contains("token 9999") && error.ends_with("--iterations-to-skip 461"), "{error}");
    assert_eq!(folder.steps("run"), [460]);
    folder.run("train --load run --save run --iterations-to-skip 461");
    assert_eq!(folder.steps("run"), [460, 462]);
}

#[test]
fn an_error_in_the_last_evaluation_loses_no_step() {
    let folder = Folder::new();
    let run = file_with_a_late_bad_token(&folder);
    let flags =
        "--data-path @tokens.npy --valid-data-path data --train-iters 2 --eval-iters 1000 --global-batch-size 2000";
    let error = fail(&mut folder.command(&format!("{run} {flags} --iterations-to-skip 1-2")));
    assert!(error.contains("the evaluation failed") && error.contains("token 9999"), "{error}");
    assert_eq!(folder.steps("run"), [2]);
}

#[test]
fn a_closed_or_full_log_ends_no_run() {
    let closed = || Stdio::from(std::io::pipe().unwrap().1);
    let full = || Stdio::from(File::create("/dev/full").unwrap());
    for (log, ranks) in [(closed as fn() -> Stdio, 1), (closed, 2), (full, 1), (full, 2)] {
        let folder = Folder::new();
        let mut run = folder.command(&format!("{RUN} --mock-data --train-iters 3 --nproc-per-node {ranks}"));
        assert!(run.stdout(log()).stderr(log()).status().unwrap().success());
        assert_eq!(folder.steps("run"), [3]);
    }
}

#[test]
fn a_log_that_closes_with_the_signal_loses_no_save() {
    let folder = Folder::new();
    let (mut child, out) = running(&mut endless(&folder, "--nproc-per-node 2"));
    drop((out, child.stderr.take()));
    signal(&child, SIGINT);
    assert_eq!(child.wait().unwrap().code(), Some(130));
    assert_last_step_is_saved(&folder);
}

#[test]
fn a_full_disk_under_the_metrics_tensorboard_or_the_trace_ends_no_run() {
    let folder = Folder::new();
    let tiny = r#"{"model_type": "gpt2", "vocab_size": 8, "n_embd": 4, "n_layer": 1, "n_head": 1, "n_positions": 8}"#;
    folder.write("tiny.json", tiny);
    // No file may outgrow 16 KiB, which only the checkpoint's files stay under.
    let script = r#"ulimit -f 32; exec "$0" train --model tiny.json --mock-data --no-shuffle --train-iters 150 --save run \
                    --metrics metrics --tensorboard-dir board --trace trace.json"#;
    let mut shell = Command::new("sh");
    shell.args(["-c", script, env!("CARGO_BIN_EXE_flatshard"), ""]).current_dir(folder.path("."));
    let (_, notes) = succeed(shell.env("CUDA_VISIBLE_DEVICES", ""));
    for name in ["metrics", "board", "trace.json"] {
        assert!(notes.lines().any(|line| line.starts_with("warn") && line.contains(name)), "{name}: {notes}");
    }
    assert_eq!(folder.steps("run"), [150]);
}

#[test]
fn weights_that_blew_up_are_an_error_and_the_last_good_checkpoint_stays() {
    for flags in ["--train-iters 3", "--train-iters 30 --save-interval 1 --keep-last 1 --nproc-per-node 2"] {
        let folder = Folder::new();
        folder.run(&format!("{RUN} --mock-data --train-iters 2"));
        let good = folder.contents("run/step-00000002");
        let error = fail(&mut folder.command(&format!("{RUN} --load run --lr 1e38 {flags}")));
        assert!(error.contains("lower the learning rate") && !error.contains("fp16"), "{error}");
        assert!(folder.steps("run") == [2] && folder.contents("run/step-00000002") == good, "{flags}");
    }
}

#[test]
fn a_nan_in_pretrained_weights_is_named() {
    let folder = Folder::new();
    folder.copy(&fixture("llama"), "model");
    let mut weights = fs::read(folder.path("model/model.safetensors")).unwrap();
    let end = weights.len();
    weights[end - 4..].fill(0xff);
    folder.write("model/model.safetensors", weights);
    let error = folder.refusal("train --model model --mock-data --seq-length 8 --train-iters 1 --save run");
    assert!(error.contains("model.norm.weight"), "{error}");
}

#[test]
fn a_wait_for_the_cache_is_announced_and_a_signal_ends_it_cleanly() {
    for ranks in [1, 2] {
        let folder = Folder::new();
        folder.write("a.txt", "some text ".repeat(50));
        folder.run("data prepare --data-path a.txt --data-cache-path cache");
        let entries = || fs::read_dir(folder.path("cache")).unwrap().map(|entry| entry.unwrap().path());
        let entry = entries().find(|path| path.is_dir()).unwrap();
        fs::remove_dir_all(&entry).unwrap();
        fs::write(entry.with_extension("claim"), "1 another machine").unwrap();

        let mut run =
            folder.command(&format!("train --data-path a.txt --data-cache-path cache --nproc-per-node {ranks}"));
        let mut child = run.stderr(File::create(folder.path("log")).unwrap()).spawn().unwrap();
        let log = || fs::read_to_string(folder.path("log")).unwrap();
        wait_until(|| log().contains("waiting for"));
        signal(&child, SIGUSR1);
        assert_eq!(child.wait().unwrap().code(), Some(128 + SIGUSR1), "{}", log());
        assert!(!folder.path("runs").exists());
    }
}

#[test]
fn escape_codes_in_names_stay_text() {
    let folder = Folder::new();
    let name = "a\x1b[2Jb";
    folder.write(&format!("{name}.txt"), "some text ".repeat(50));
    for words in [
        format!("train --data-path {name}.txt --seq-length 8 --train-iters 1 --save {name}"),
        format!("train --data-path {name}.missing"),
        format!("checkpoint inspect {name}"),
        format!("checkpoint verify {name}"),
        format!("data show --load {name} --step 1"),
    ] {
        let output = folder.command(&words).output().unwrap();
        let text = String::from_utf8([output.stdout, output.stderr].concat()).unwrap();
        assert!(text.contains("[2Jb") && !text.contains('\x1b'), "{text:?}");
    }
}
