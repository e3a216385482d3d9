//! What a run saves unasked, which checkpoints stay, and the command that follows each save.

use std::fs;

use flatshard_checkpoints::list;

use crate::support::{Folder, column, running, succeed, wait_until};

const RUN: &str = "train --model @llama --data-path @tokens.npy --seq-length 8 --global-batch-size 2 --threads 1";

#[test]
fn a_run_on_ones_own_data_saves_unasked_and_the_same_command_goes_on() {
    let folder = Folder::new();
    let run = format!("{RUN} --train-iters 4 --exit-interval 2");
    assert!(folder.run(&run).contains("saving: to runs/llama-1"));
    let notes = folder.run(&format!("{run} --lr 1e-3"));
    assert!(notes.contains("saving: to runs/llama-2") && notes.contains("--load runs/llama-1 goes on"), "{notes}");
    assert!(folder.run(&format!("{run} --nproc-per-node 2")).contains("resuming after step 2"));
    folder.run("train --load runs/llama-2");
    assert_eq!([folder.steps("runs/llama-1"), folder.steps("runs/llama-2")], [[2, 4], [2, 4]]);
    // A finished run is never taken for a new one.
    assert!(folder.run(&run).contains("saving: to runs/llama-3"));
}

#[test]
fn such_a_run_goes_back_in_its_own_folder_and_any_other_is_left_as_it_is() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --train-iters 9 --save-interval 2 --exit-interval 6"));
    for _ in 0..2 {
        folder.run("train --load runs/llama-1/step-00000002 --lr 1e-3 --exit-interval 1");
    }
    assert_eq!([folder.steps("runs/llama-1"), folder.steps("runs/llama-1/abandoned-1")], [vec![2, 3, 4], vec![4, 6]]);

    folder.run(&format!("{RUN} --train-iters 2 --save named --exit-interval 1"));
    assert!(folder.run("train --load named").contains("named gets no new steps"));
    assert_eq!([folder.steps("named"), folder.steps("runs/llama-2")], [[1], [2]]);
}

#[test]
fn milestones_stay_when_their_interval_changes() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --train-iters 11 --save run --save-retain-interval 3 --exit-interval 4"));
    for _ in 0..2 {
        folder.run("train --load run --save run --save-retain-interval 5 --exit-interval 7");
    }
    assert_eq!(folder.steps("run"), [3, 5, 10, 11]);
}

#[test]
fn demonstrations_and_runs_that_say_so_keep_nothing() {
    let folder = Folder::new();
    for run in ["train --seq-length 8", "train --model @llama --mock-data --seq-length 8", &format!("{RUN} --no-save")]
    {
        folder.run(&format!("{run} --train-iters 1"));
        assert!(!folder.path("runs").exists(), "{run}");
    }
}

#[test]
fn the_timer_saves_in_bounded_space_and_a_killed_run_goes_on_from_it() {
    let folder = Folder::new();
    let run = format!("{RUN} --train-iters 1000000 --save-interval-in-mins 1e-6 --log-interval 1 --nproc-per-node 2");
    let (mut child, _) = running(&mut folder.command(&run));
    let mut seen = std::collections::BTreeSet::new();
    wait_until(|| {
        seen.extend(list(folder.path("runs/llama-1")).unwrap());
        seen.len() > 6
    });
    child.kill().unwrap();
    child.wait_with_output().unwrap();
    // The oldest goes only after the newest is committed.
    let steps = folder.steps("runs/llama-1");
    assert!((2..=3).contains(&steps.len()), "{steps:?}");
    let notes = folder.run(&format!("{run} --exit-interval 1"));
    assert!(notes.contains(&format!("resuming after step {},", steps.last().unwrap())), "{notes}");
}

#[test]
fn retention_keeps_every_nth_step_and_the_best_across_resumes() {
    let folder = Folder::new();
    // At this rate the validation loss falls, and then rises.
    let flags =
        "--split 90,10 --eval-interval 1 --lr 0.03 --lr-decay-style constant --save-retain-interval 5 --keep-best 2";
    folder.run(&format!("{RUN} {flags} --train-iters 13 --save run --metrics metrics --exit-interval 7"));
    folder.run("train --load run --save run --metrics metrics --nproc-per-node 2");

    let losses = column(&folder.path("metrics"), "valid_loss");
    let mut want = Vec::from_iter(1..=13);
    want.sort_by(|&a: &u64, &b| losses[a as usize - 1].total_cmp(&losses[b as usize - 1]));
    let (shown, _) = succeed(&mut folder.command("checkpoint inspect run"));
    assert!(shown.contains(&format!("run/step-{:08}, with validation loss", want[0])), "{shown}");
    want.splice(2.., [5, 10, 13]);
    want.sort_unstable();
    want.dedup();
    assert!(want.len() > 3, "{losses:?}");
    assert_eq!(folder.steps("run"), want);
}

#[test]
fn keep_best_leaves_no_step_but_the_best_and_the_last() {
    let folder = Folder::new();
    // At this rate the validation loss falls in each step.
    let flags = "--split 90,10 --eval-interval 1 --eval-iters 2 --lr 0.001 --keep-best 1";
    folder.run(&format!("{RUN} {flags} --train-iters 5 --save run"));
    assert_eq!(folder.steps("run"), [5]);
}

#[test]
fn a_damaged_newer_step_does_not_count_among_those_that_stay() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --train-iters 9 --save run --save-interval 2 --exit-interval 6"));
    fs::remove_file(folder.path("run/step-00000006/rank-00000.safetensors")).unwrap();
    folder.run("train --load run --save run --load-fallback --keep-last 1 --exit-interval 5");
    assert_eq!(folder.steps("run"), [5]);
    folder.run("checkpoint verify run");
}

#[test]
fn a_command_sees_each_checkpoint_whole_and_its_failure_ends_nothing() {
    let folder = Folder::new();
    let flags = "--train-iters 3 --save run;x --save-interval 1 --keep-last 1 --nproc-per-node 2 --post-save-command";
    let mut run = folder.command(&format!("{RUN} {flags}"));
    run.arg(r#"sleep 0.3; cp -R "$1" "copy-$FLATSHARD_STEP"; exit 3"#).env("PATH", std::env::var_os("PATH").unwrap());
    let (_, notes) = succeed(&mut run);
    assert_eq!(notes.matches("--post-save-command failed").count(), 3, "{notes}");
    assert_eq!(folder.steps("run;x"), [3]);
    for step in 1..=3 {
        folder.run(&format!("checkpoint verify copy-{step}"));
    }
    // A checkpoint may come from anyone, so it never brings a command along.
    assert!(!folder.run("train --load run;x --save run;x --train-iters 4").contains("--post-save-command"));
}

#[test]
fn a_checkpoint_that_could_not_be_written_is_refused_before_the_first_step() {
    let folder = Folder::new();
    folder.write("runs", "");
    let error = folder.refusal(RUN);
    assert!(error.contains("could not save") && error.contains("--no-save"), "{error}");
}

#[test]
fn metrics_have_the_time_of_day_the_slowest_rank_and_each_units_norm() {
    let folder = Folder::new();
    let now = || std::time::UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
    let begun = now();
    let flags = "--mock-data --seq-length 8 --train-iters 2";
    folder.run(&format!("train --model @llama {flags} --metrics metrics --nproc-per-node 2"));
    let line: serde_json::Value =
        fs::read_to_string(folder.path("metrics")).unwrap().lines().last().unwrap().parse().unwrap();
    assert!((begun - 1.0..now() + 1.0).contains(&line["time"].as_f64().unwrap()), "{line}");
    assert!(
        line["slowest_rank"].as_u64().unwrap() < 2 && line["slowest_rank_lag_s"].as_f64().unwrap() >= 0.0,
        "{line}"
    );
    let squares: f64 =
        line["unit_grad_norms"].as_object().unwrap().values().map(|norm| norm.as_f64().unwrap().powi(2)).sum();
    assert!((squares.sqrt() / line["grad_norm"].as_f64().unwrap() - 1.0).abs() < 1e-5, "{line}");
}
