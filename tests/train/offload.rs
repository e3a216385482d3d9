//! Offload in the command, and when the planner takes it.

use serde_json::Value;

use crate::support::{Folder, succeed};

const ALL: &str = "--offload optimizer,weights,grads,activations";

#[test]
fn a_run_moves_between_offload_and_none_and_keeps_every_bit() {
    for (model, flags) in [
        ("qwen3_moe", "--precision fp8"),
        ("gpt2", "--optimizer muon --recompute"),
        ("llama", "--fp16 --freeze layers.1"),
    ] {
        let folder = Folder::new();
        let run = format!(
            "train --model @{model} --data-path @tokens.npy --seq-length 15 --train-iters 6 --deterministic-mode {flags}"
        );
        folder.run(&format!("{run} --save resident"));
        let run = format!("{run} --save moved --exit-interval 2");
        folder.run(&format!("{run} {ALL} --save-interval 1"));
        folder.run(&format!("{run} --nproc-per-node 2"));
        folder.run(&format!("{run} {ALL} --nproc-per-node 3 --transport peer"));
        assert!(folder.tensors("resident") == folder.tensors("moved"), "{model}");
    }
}

fn plan(flags: &str) -> String {
    let models = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/models");
    succeed(&mut Folder::new().command(&format!("plan --seq-length 2048 --model {models}/{flags}"))).0
}

#[test]
fn the_planner_offloads_only_where_nothing_else_fits() {
    let chosen = |flags: &str| {
        let plan: Value = plan(&format!("{flags} --json")).parse().unwrap();
        assert_eq!(plan["fits"], true, "{flags}");
        let flags = plan["chosen_flags"].as_str().unwrap().to_owned();
        assert_eq!(flags.contains("--offload"), plan["host_memory_bytes"] != 0);
        flags
    };
    assert!(!chosen("llama-3b.json --gpu-memory 80").contains("--offload"));
    assert!(!chosen("llama-8b.json --gpu-memory 22 --lora-rank 16").contains("--offload"));
    assert!(chosen("llama-8b.json --gpu-memory 80").contains("--offload optimizer"));
    assert!(chosen("llama-8b.json --gpu-memory 12 --lora-rank 16").contains("weights"));
    assert!(chosen("llama-3b.json --gpu-memory 12").contains("grads"));
}

#[test]
fn what_changes_the_result_is_only_suggested() {
    let text = plan("llama-8b.json --gpu-memory 80");
    assert!(text.contains("need no offload with --lora-rank 16"), "{text}");
    let text = plan("llama-8b.json --gpu-memory 80 --host-memory 70");
    assert!(text.contains("none fits") && text.contains("offload would do on hosts with"), "{text}");
    assert!(text.contains("fit with --optimizer-state-dtype bf16, or with --lora-rank 16"), "{text}");
    let text = plan("llama-8b.json --gpu-memory 80 --offload none");
    assert!(text.contains("none fits") && text.contains("it would fit with --offload optimizer"), "{text}");
}
