//! Mixtures of experts in the command. Two of their fixtures have a balance loss, and Mixtral's has none.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, MIXTURES, assert_matches_pytorch, column, fixture, fixture_flags, succeed};

const EXPERT: &str = "--expert-model-parallel-size";

fn assert_matches(folder: &Folder, model: &str, tolerance: f64) {
    let metrics = folder.path("metrics.jsonl");
    assert_matches_pytorch(&metrics, model, tolerance);
    // Without a balance loss, uneven samples are dealt to micro-batches by the ranks, and the metric follows those.
    if model == "mixtral" {
        return;
    }
    let [got, want] = [metrics, fixture(model).join("pytorch.jsonl")].map(|path| column(&path, "balance_loss"));
    assert!(got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= tolerance * want), "{got:?}, {want:?}");
}

/// A step has four micro-batches, so on six ranks two only serve their experts.
#[test]
fn every_mixture_matches_pytorch_under_expert_parallelism() {
    let meshes = [
        format!("6 {EXPERT} 2"),
        format!("4 {EXPERT} 4 --recompute --context-parallel-size 2"),
        format!("6 {EXPERT} 2 --transport peer --tensor-model-parallel-size 3"),
    ];
    for model in MIXTURES {
        for mesh in &meshes {
            let folder = Folder::new();
            folder.run(&format!("train --model @{model} {} --nproc-per-node {mesh}", fixture_flags()));
            assert_matches(&folder, model, 1e-4);
        }
    }
}

#[test]
fn a_run_goes_from_mesh_to_mesh_and_its_export_is_the_same_model() {
    let folder = Folder::new();
    let run = format!("train --model @olmoe {} --save run --load run", fixture_flags());
    folder.run(&format!("{run} --exit-interval 4 --nproc-per-node 4 {EXPERT} 4"));
    folder.run(&format!("{run} --exit-interval 4 --nproc-per-node 3"));
    folder.run(&format!("{run} --nproc-per-node 4 {EXPERT} 2 --replicas 2"));
    assert_matches(&folder, "olmoe", 1e-4);

    folder.run("checkpoint export run exported --dtype fp32");
    let loss = |flags: &str| {
        folder.eval(&format!("--data-path @tokens.npy --seq-length 37 {flags}"))["valid_loss"].as_f64().unwrap()
    };
    assert!((loss(&format!("--load run --nproc-per-node 4 {EXPERT} 4")) / loss("--model exported") - 1.0).abs() < 1e-6);
}

#[test]
fn a_deterministic_run_with_expert_groups_says_when_its_ranks_change() {
    let folder = Folder::new();
    let flags = "--mock-data --seq-length 8 --global-batch-size 4 --deterministic-mode";
    folder.run(&format!("train --model @olmoe {flags} --save run --exit-interval 1 --nproc-per-node 2 {EXPERT} 2"));
    let resume = |ranks| folder.run(&format!("train --load run --save run --exit-interval 1 --nproc-per-node {ranks}"));
    assert!(!resume(2).contains("goes on differently"));
    assert!(resume(4).contains("it had 2 ranks and has 4"));
}

#[test]
fn the_flag_replaces_the_configs_balance_loss() {
    let folder = Folder::new();
    let mut config: Value = fs::read_to_string(fixture("olmoe/config.json")).unwrap().parse().unwrap();
    config["output_router_logits"] = false.into();
    folder.write("model/config.json", config.to_string());
    folder.write("model/model.safetensors", fs::read(fixture("olmoe/model.safetensors")).unwrap());
    let run = format!("train --model model {} --no-save", fixture_flags());
    folder.run(&format!("{run} --moe-aux-loss-coeff 0.1"));
    assert_matches(&folder, "olmoe", 1e-4);

    let with = column(&folder.path("metrics.jsonl"), "balance_loss")[9];
    fs::remove_file(folder.path("metrics.jsonl")).unwrap();
    folder.run(&run);
    assert!(column(&folder.path("metrics.jsonl"), "balance_loss")[9] > 1.01 * with);
}

#[test]
fn a_mixture_from_scratch_has_its_configs_balance_loss_unasked() {
    let grad_norm = |flags: &str| {
        let folder = Folder::new();
        folder
            .run(&format!("train --model @mixtral/config.json --mock-data --train-iters 1 --metrics metrics {flags}"));
        column(&folder.path("metrics"), "grad_norm")
    };
    assert_eq!(grad_norm(""), grad_norm("--moe-aux-loss-coeff 0.1"));
    assert_ne!(grad_norm(""), grad_norm("--moe-aux-loss-coeff 0"));
}

#[test]
fn deterministic_mode_keeps_its_bits_on_any_number_of_ranks() {
    let folder = Folder::new();
    let run = "train --model @qwen3_moe --data-path @tokens.npy --seq-length 15 --train-iters 3 --deterministic-mode";
    folder.run(&format!("{run} --precision fp8 --save first"));
    folder.run(&format!("{run} --precision fp8 --save second --nproc-per-node 3 --transport peer --recompute"));
    assert!(folder.tensors("first") == folder.tensors("second"));
}

#[test]
fn sizes_that_cannot_work_are_refused_with_their_remedy() {
    let refusal = |flags: &str| Folder::new().refusal(&format!("train --mock-data {flags}"));
    assert!(refusal(&format!("--model @mixtral {EXPERT} 2")).contains("--nproc-per-node 2"));
    assert!(refusal(&format!("--model @mixtral {EXPERT} 3 --nproc-per-node 3")).contains("that work are 1, 2, 4"));
    assert!(refusal("--model @llama --moe-aux-loss-coeff 0.1").contains("has no experts"));
}

#[test]
fn published_mixtures_have_their_sizes_and_a_plan_that_shares_their_experts() {
    let mixtral = json!({
        "model_type": "mixtral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32, "num_local_experts": 8,
    });
    let olmoe = json!({
        "model_type": "olmoe", "vocab_size": 50304, "hidden_size": 2048, "intermediate_size": 1024,
        "num_hidden_layers": 16, "num_attention_heads": 16, "clip_qkv": null,
    });
    let qwen = fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/benches/models/qwen3-30b-a3b.json")).unwrap();
    let published =
        [(mixtral.to_string(), 46_702_792_704u64), (olmoe.to_string(), 6_919_161_856), (qwen, 30_532_122_624)];
    for (config, parameters) in published {
        let folder = Folder::new();
        folder.write("config.json", config);
        let flags = "--model config.json --gpu-memory 140 --nproc-per-node 8 --seq-length 4096 --micro-batch-size 1";
        let plan: Value = succeed(&mut folder.command(&format!("plan --json {flags}"))).0.parse().unwrap();
        assert_eq!(plan["parameters"], parameters);
        assert!(plan["fits"] == true && plan["chosen_flags"].as_str().unwrap().contains(EXPERT), "{}", plan["flags"]);
    }
}
