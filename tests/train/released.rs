//! Runs that version 0.1.0 saved, which every later one must go on with. Never write their files again.
//!
//! `NAME.jsonl` holds the steps that 0.1.0 itself took when it resumed `NAME`. Any other sample gives another loss.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard_checkpoints::hf::Weights;
use serde_json::Value;

use crate::support::{Folder, fail, succeed};

fn released(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/released").join(name)
}

/// A folder with copies of these files and folders.
fn folder_with(names: &[&str]) -> Folder {
    let folder = Folder::new();
    for name in names {
        folder.copy(&released(name), name);
    }
    folder
}

fn assert_same_steps(folder: &Folder, name: &str) {
    let lines =
        |path| Vec::from_iter(fs::read_to_string(path).unwrap().lines().map(|line| line.parse::<Value>().unwrap()));
    let got = lines(folder.path("metrics"));
    let want = lines(released(name));
    assert_eq!(got.len(), want.len());
    for (got, want) in got.iter().zip(&want) {
        // That release evaluated some samples of a blend twice, and others never.
        let is_comparable = |key: &str| key != "valid_loss" || got["valid_losses"].is_null();
        for (key, want) in want.as_object().unwrap().iter().filter(|(key, _)| is_comparable(key)) {
            let gap = got[key].as_f64().unwrap() / want.as_f64().unwrap() - 1.0;
            assert!(gap.abs() <= 1e-4, "{key} is not {want} in {got}");
        }
    }
}

#[test]
fn a_token_file_goes_on_at_the_right_sample_and_into_the_next_epoch() {
    let folder = folder_with(&["run"]);
    let resume = "train --load run --save run --metrics metrics";
    let flags = "--data-path @tokens.npy --train-iters 36 --lr-decay-style constant --exit-interval 20";
    assert!(succeed(&mut folder.command(&format!("{resume} {flags}"))).1.contains("resuming after step 3"));
    succeed(&mut folder.command(&format!("{resume} --nproc-per-node 2")));
    assert_same_steps(&folder, "run.jsonl");
}

#[test]
fn a_blend_of_text_and_packed_completions_keeps_its_order() {
    let folder = folder_with(&["blend", "notes.jsonl", "sums.jsonl"]);
    let resume = "train --load blend --save blend --metrics metrics";
    let data = "--data-path 2 notes.jsonl 1 sums.jsonl --pack --split 70,20,10 --eval-interval 4";
    succeed(&mut folder.command(&format!("{resume} {data} --exit-interval 8")));
    succeed(&mut folder.command(resume));
    assert_same_steps(&folder, "blend.jsonl");
}

#[test]
fn chats_in_a_blend_of_three_with_the_heaviest_last_keep_their_order() {
    let folder = folder_with(&["chats", "notes.jsonl", "sums.jsonl", "talks.jsonl"]);
    let resume = "train --load chats --save chats --metrics metrics";
    folder
        .run(&format!("{resume} --data-path 1 sums.jsonl 2 talks.jsonl 4 notes.jsonl --split 80,20 --exit-interval 8"));
    folder.run(resume);
    assert_same_steps(&folder, "chats.jsonl");
}

#[test]
fn text_chats_and_tokens_keep_what_they_held_out() {
    for (run, data) in [("held-text", "notes.jsonl"), ("held-chats", "talks.jsonl"), ("held-tokens", "@tokens.npy")] {
        let folder = folder_with(&[run, "notes.jsonl", "talks.jsonl"]);
        let resume = format!("train --load {run} --save {run} --metrics metrics");
        folder.run(&format!("{resume} --data-path {data} --split 70,20,10 --eval-interval 6 --exit-interval 8"));
        folder.run(&resume);
        assert_same_steps(&folder, &format!("{run}.jsonl"));
    }
}

#[test]
fn an_export_holds_every_saved_weight_bit_for_bit() {
    for run in ["run", "blend", "chats"] {
        let folder = folder_with(&[run]);
        folder.run(&format!("checkpoint export {run} out"));
        let export = Weights::open(folder.path("out")).unwrap();
        let mut saved = folder.tensors(run);
        saved.retain(|name, _| name.starts_with("weights/"));
        assert_eq!(export.tensors().len(), saved.len());
        for tensor in export.tensors() {
            let mut values = vec![0.0; tensor.elements()];
            export.read_f32(&tensor.name, 0, &mut values).unwrap();
            let bytes = Vec::from_iter(values.into_iter().flat_map(f32::to_le_bytes));
            assert!(bytes == saved[&format!("weights/{}", tensor.name)], "{run}: {}", tensor.name);
        }
        folder.run("train --model out --mock-data --seq-length 8 --train-iters 1");
    }
}

#[test]
fn other_data_than_such_a_run_had_is_refused() {
    let folder = folder_with(&["blend", "notes.jsonl", "sums.jsonl"]);
    let error = fail(&mut folder.command("train --load blend --save blend --data-path notes.jsonl"));
    assert!(error.contains("--allow-changed-data"), "{error}");
    let error = fail(&mut folder.command("train --load blend --save blend --allow-changed-data"));
    assert!(error.contains("--data-path"), "{error}");
}
