//! Which samples a run takes: across changes, when steps are skipped, and as `data show` tells it.

use crate::support::{Folder, column, succeed, token_file};

const RUN: &str =
    "train --model @llama --data-path @tokens.npy --seq-length 8 --threads 1 --save run --metrics metrics";

#[test]
fn a_run_of_so_many_samples_ends_there_with_any_batch_and_its_rate_follows_the_samples() {
    for (batch, samples) in [(2, vec![16, 18, 20]), (3, vec![16, 19, 20]), (16, vec![16, 20])] {
        let folder = Folder::new();
        let flags = "--train-samples 20 --global-batch-size 8 --lr 0.02 --lr-decay-style linear --exit-interval 2";
        folder.run(&format!("{RUN} {flags}"));
        folder.run(&format!("train --load run --save run --metrics metrics --global-batch-size {batch}"));
        let samples = Vec::from_iter(samples.into_iter().map(f64::from));
        assert_eq!(column(&folder.path("metrics"), "samples")[1..], samples);
        for (rate, done) in column(&folder.path("metrics"), "lr")[2..].iter().zip(samples) {
            assert!((rate - 0.02 * (1.0 - done / 20.0)).abs() < 1e-12, "{rate} after {done} samples");
        }
    }
}

#[test]
fn an_edited_file_takes_neither_the_rate_nor_the_end_back() {
    let folder = Folder::new();
    let run = "train --model @llama --data-path a.npy --seq-length 4 --global-batch-size 5 --optimizer sgd --lr 1";
    folder.write("a.npy", token_file(0..161));
    folder.run(&format!("{run} --save run --metrics metrics --exit-interval 5"));
    folder.write("a.npy", token_file(1..162));
    folder.run("train --load run --save run --metrics metrics --allow-changed-data --exit-interval 1");
    folder.run("train --load run --save run --metrics metrics");
    assert_eq!(column(&folder.path("metrics"), "lr"), [8, 7, 6, 5, 4, 3, 2, 1].map(|left| f64::from(left) / 8.0));
}

#[test]
fn a_run_of_one_step_learns() {
    let folder = Folder::new();
    folder.run(&format!("{RUN} --train-iters 1"));
    folder.run("train --model @llama --data-path @tokens.npy --seq-length 8 --train-iters 1 --lr 0 --save still");
    assert!(folder.tensors("run")["weights/model.norm.weight"] != folder.tensors("still")["weights/model.norm.weight"]);
}

#[test]
fn a_skipped_step_changes_no_weight_and_the_next_takes_its_own_samples() {
    let [whole, skipping] = ["", "--iterations-to-skip 2-3 --nproc-per-node 2"].map(|flags| {
        let folder = Folder::new();
        folder.run(&format!("{RUN} --train-iters 4 --save-interval 1 --lr 1e-9 {flags}"));
        folder
    });
    assert!(skipping.tensors("run/step-00000001") == skipping.tensors("run/step-00000003"));
    assert!(whole.tensors("run/step-00000001") != whole.tensors("run/step-00000003"));
    // The weights all but stand still, so a loss tells its samples.
    let last_loss = |folder: &Folder| {
        let metrics = std::fs::read_to_string(folder.path("metrics")).unwrap();
        metrics.lines().last().unwrap().parse::<serde_json::Value>().unwrap()["loss"].as_f64().unwrap()
    };
    assert!((last_loss(&whole) - last_loss(&skipping)).abs() < 1e-4);
}

#[test]
fn data_show_gives_a_step_the_same_samples_before_and_after_it_is_taken_and_after_a_change() {
    let folder = Folder::new();
    folder.write("a.npy", token_file(0..200));
    let run = "--model @llama --data-path a.npy --seq-length 4 --global-batch-size 3 --train-iters 9 --save run";
    let show = |flags: &str| succeed(&mut folder.command(&format!("data show --step 3 {flags}"))).0;
    let planned = show(run);
    assert_eq!(planned.matches("--- from a.npy, tokens ").count(), 3, "{planned}");
    for flags in [run, "--load run --save run", "--load run --save run --seq-length 6 --global-batch-size 5"] {
        folder.run(&format!("train {flags} --exit-interval 2"));
        assert_eq!(show("--load run"), planned, "after {flags}");
    }
}
