//! `--precision fp8`, which a CPU computes with the same roundings as a GPU.

use crate::support::{Folder, column, fixture, fixture_flags, succeed};

/// The losses and the gradient norms of ten steps.
fn results(flags: &str) -> [Vec<f64>; 2] {
    let folder = Folder::new();
    succeed(&mut folder.command(&format!("train {flags}")));
    ["loss", "grad_norm"].map(|key| column(&folder.path("metrics.jsonl"), key))
}

fn train(model: &str, flags: &str) -> [Vec<f64>; 2] {
    results(&format!("--model @{model} {} {flags}", fixture_flags()))
}

/// Each step's gradient norm, from the weights that the fp32 run had before it. Two runs' own weights drift apart, and
/// a bound on roundings holds only at one point.
fn norms_at_fp32_weights(model: &str, flags: &str) -> Vec<f64> {
    let folder = Folder::new();
    let new_run = format!("train --model @{model} {}", fixture_flags());
    succeed(&mut folder.command(&format!("{new_run} --save fp32 --save-interval 1")));
    let resumes = (1..10).map(|step| format!("train --load fp32/step-{step:08} --metrics metrics.jsonl"));
    let last_norm = |start: String| {
        succeed(&mut folder.command(&format!("{start} {flags} --no-save --exit-interval 1")));
        column(&folder.path("metrics.jsonl"), "grad_norm").pop().unwrap()
    };
    [new_run].into_iter().chain(resumes).map(last_norm).collect()
}

fn largest_gap(got: &[f64], want: &[f64]) -> f64 {
    assert_eq!((got.len(), want.len()), (10, 10));
    got.iter().zip(want).map(|(got, want)| (got / want - 1.0).abs()).fold(0.0, f64::max)
}

#[test]
fn fp8_stays_near_fp32_and_is_not_bf16() {
    // Qwen2 has biases, Qwen3 has head norms, and GPT-2 stores its weights the other way round. Gemma 3 and OLMo 2
    // have norms after their sublayers, and Phi-4 turns only part of a head.
    for (model, flags) in [
        ("llama", ""),
        ("qwen2", "--no-gradient-accumulation-fusion"),
        ("qwen3", "--recompute"),
        ("gpt2", "--nproc-per-node 2"),
        ("gemma3", "--recompute"),
        ("olmo2", ""),
        ("gpt2", "--fp8-head --nproc-per-node 2 --transport peer"),
        ("phi4", ""),
    ] {
        let [losses, _] = train(model, &format!("--precision fp8 {flags}"));
        let norms = norms_at_fp32_weights(model, &format!("--precision fp8 {flags}"));
        let [want_losses, want_norms] =
            ["loss", "grad_norm"].map(|key| column(&fixture(model).join("pytorch.jsonl"), key));
        let gaps = [largest_gap(&losses, &want_losses), largest_gap(&norms, &want_norms)];
        // One FP8 rounding is off by up to 6%.
        assert!(gaps[0] < 0.01 && gaps[1] < 0.06, "{model}: {gaps:?}");
        assert_ne!(losses[0], train(model, "--precision bf16")[0][0]);
    }
}

#[test]
fn an_fp8_head_works_in_any_precision_and_is_kept_by_a_resume() {
    let flags = "--precision fp32 --deterministic-mode";
    let [losses, _] = train("llama", &format!("{flags} --fp8-head"));
    let gap = largest_gap(&losses, &column(&fixture("llama").join("pytorch.jsonl"), "loss"));
    assert!((1e-4..0.01).contains(&gap), "{gap}");

    let folder = Folder::new();
    let first = format!("train --model @llama {} {flags} --fp8-head --nproc-per-node 2", fixture_flags());
    succeed(&mut folder.command(&format!("{first} --save run --exit-interval 5")));
    succeed(&mut folder.command("train --load run --metrics metrics.jsonl"));
    assert_eq!(column(&folder.path("metrics.jsonl"), "loss"), losses);
}

#[test]
fn frozen_layers_mix_with_fp8_ones() {
    // The weights all but stand still, so that each step compares two gradients at one point.
    let flags =
        "--model @llama --data-path @tokens.npy --seq-length 37 --train-iters 10 --lr 1e-9 --metrics metrics.jsonl";
    let frozen = "--freeze layers.0.mlp.down_proj layers.1.mlp.*_proj layers.2.self_attn.k_proj";
    let [fp8, fp32] = ["fp8", "fp32"].map(|precision| results(&format!("{flags} {frozen} --precision {precision}")));
    assert!(largest_gap(&fp8[0], &fp32[0]) < 0.01 && largest_gap(&fp8[1], &fp32[1]) < 0.06, "{fp8:?} {fp32:?}");
}

#[test]
fn deterministic_fp8_has_the_same_bits_on_any_ranks() {
    let alone = train("llama", "--precision fp8 --deterministic-mode");
    for flags in [
        "2 --data-parallel-sharding-strategy optim",
        "3 --recompute",
        "4 --replicas 2 --outer-dp-sharding-strategy optim",
    ] {
        assert_eq!(
            train("llama", &format!("--precision fp8 --deterministic-mode --nproc-per-node {flags}")),
            alone,
            "{flags}"
        );
    }
}

#[test]
fn a_run_resumes_in_fp8_exactly_and_changes_to_and_from_bf16() {
    let legs = |precisions: [&str; 2]| {
        let folder = Folder::new();
        let train =
            format!("train --model @llama {} --deterministic-mode --save run --exit-interval 5", fixture_flags());
        succeed(&mut folder.command(&format!("{train} --precision {} --nproc-per-node 2", precisions[0])));
        succeed(&mut folder.command(&format!("{train} --precision {} --load run", precisions[1])));
        column(&folder.path("metrics.jsonl"), "loss")
    };
    let [unbroken, _] = train("llama", "--precision fp8 --deterministic-mode");
    assert_eq!(legs(["fp8", "fp8"]), unbroken);
    for precisions in [["fp8", "bf16"], ["bf16", "fp8"]] {
        assert!(largest_gap(&legs(precisions), &unbroken) < 0.01, "{precisions:?}");
    }
}
