//! Muon and bf16 moments in the command.

use crate::support::{Folder, assert_matches_pytorch, column, fixture_flags};

/// Both sides round each of Muon's matrix products to bf16, and not in the same order.
const MUONS_ROUNDING: f64 = 1.0 / 256.0;

#[test]
fn muon_follows_pytorchs_on_any_mesh() {
    for (model, mesh) in [
        ("llama3", "1"),
        ("llama3", "6 --tensor-model-parallel-size 3"),
        ("gpt2", "3 --tensor-model-parallel-size 3 --transport peer"),
        ("olmoe", "4 --expert-model-parallel-size 2"),
    ] {
        let folder = Folder::new();
        folder.run(&format!("train --model @{model} --optimizer muon {} --nproc-per-node {mesh}", fixture_flags()));
        assert_matches_pytorch(&folder.path("metrics.jsonl"), &format!("{model}/muon"), MUONS_ROUNDING);
    }
}

#[test]
fn deterministic_mode_keeps_their_bits_through_resumes_on_other_ranks() {
    for flags in ["--optimizer muon", "--optimizer-state-dtype bf16 --bf16"] {
        let folder = Folder::new();
        let run = format!(
            "train --model @olmoe --data-path @tokens.npy --seq-length 15 --train-iters 4 --deterministic-mode {flags}"
        );
        folder.run(&format!("{run} --save whole"));
        folder.run(&format!("{run} --save parts --exit-interval 2 --nproc-per-node 3"));
        folder.run("train --load parts --save parts --nproc-per-node 4 --replicas 2");
        assert!(folder.tensors("whole") == folder.tensors("parts"), "{flags}");
    }
}

#[test]
fn bf16_moments_take_half_and_a_run_can_change_their_type() {
    let folder = Folder::new();
    let run = format!("train --model @llama {} --save run --load run --exit-interval 4", fixture_flags());
    let moments = || {
        folder
            .tensors("run")
            .iter()
            .filter(|(name, _)| name.contains("exp_avg"))
            .map(|(_, bytes)| bytes.len())
            .sum::<usize>()
    };
    folder.run(&run);
    let wide = moments();
    folder.run(&format!("{run} --optimizer-state-dtype bf16"));
    assert!(wide > 0 && 2 * moments() == wide);
    folder.run(&format!("{run} --optimizer-state-dtype fp32"));
    assert_eq!(column(&folder.path("metrics.jsonl"), "loss").len(), 10);
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama", 2e-3);
}

#[test]
fn a_flag_of_another_optimizer_is_said_to_do_nothing() {
    let run = "train --model @llama --mock-data --seq-length 8 --train-iters 1 --muon-momentum 0.9";
    assert!(Folder::new().run(run).contains("without --optimizer muon, nothing uses --muon-momentum"));
    assert!(!Folder::new().run(&format!("{run} --optimizer muon")).contains("nothing uses"));
}
