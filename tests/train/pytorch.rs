//! Ten steps against PyTorch's, which `scripts/make_fixtures.py` recorded.

use std::fs;

use serde_json::Value;

use crate::support::{Folder, MIXTURES, MODELS, assert_matches_pytorch, fixture, fixture_flags, succeed};

fn check(model: &str, flags: &str, tolerance: f64) {
    let folder = Folder::new();
    succeed(&mut folder.command(&format!("train --model @{model} {} {flags}", fixture_flags())));
    assert_matches_pytorch(&folder.path("metrics.jsonl"), model, tolerance);
}

#[test]
fn every_architecture_matches_alone() {
    MODELS.into_iter().for_each(|model| check(model, "", 1e-4));
}

#[test]
fn every_architecture_matches_on_three_ranks_with_recomputation() {
    MODELS.into_iter().for_each(|model| check(model, "--nproc-per-node 3 --recompute", 1e-4));
}

/// Most fixtures have three heads and one key head. `scripts/check_meshes.py` has models with four.
#[test]
fn every_architecture_matches_under_tensor_and_context_parallelism() {
    let dense = MODELS.into_iter().filter(|model| !MIXTURES.contains(model));
    for (index, model) in dense.chain(["bidirectional"]).enumerate() {
        let tensor = if model == "qwen3" { 4 } else { 3 };
        let [first, second] = if index % 2 == 0 { ["collectives", "peer"] } else { ["peer", "collectives"] };
        let ranks = format!("--nproc-per-node {}", 2 * tensor);
        check(model, &format!("{ranks} --tensor-model-parallel-size {tensor} --transport {first}"), 1e-4);
        check(model, &format!("--nproc-per-node 2 --context-parallel-size 2 --transport {second} --recompute"), 1e-4);
    }
    let both = "--nproc-per-node 8 --tensor-model-parallel-size 2 --context-parallel-size 2";
    for flags in ["--recompute", "--transport peer", "--replicas 2 --no-overlap --no-gradient-accumulation-fusion"] {
        check("qwen3", &format!("{both} {flags}"), 1e-4);
    }
    check("qwen3", &format!("{both} --bf16"), 2e-2);
    check("qwen3", &format!("{both} --fp16"), 5e-3);
}

#[test]
fn attention_looks_both_ways_if_the_config_says_so() {
    check("bidirectional", "", 1e-4);
    check("bidirectional", "--nproc-per-node 3 --recompute", 1e-4);
}

#[test]
fn the_engines_options_change_nothing() {
    let options = [
        "--nproc-per-node 2",
        "--nproc-per-node 2 --data-parallel-sharding-strategy no_shard --no-gradient-accumulation-fusion",
        "--nproc-per-node 2 --data-parallel-sharding-strategy optim --no-overlap",
        "--nproc-per-node 5 --data-parallel-sharding-strategy optim_grads --deterministic-mode",
        "--nproc-per-node 4 --replicas 2 --outer-dp-sharding-strategy optim --keep-gathered step --prefetch 2",
        "--use-megatron-fsdp --overlap-grad-reduce --overlap-param-gather --tensor-model-parallel-size 1",
    ];
    options.into_iter().for_each(|flags| check("llama", flags, 1e-4));
}

#[test]
fn sixteen_bits_stay_near_fp32() {
    for model in ["llama", "qwen3", "gpt2", "gemma3", "olmo2"] {
        check(model, "--nproc-per-node 2 --bf16 --grad-reduce-in-bf16", 2e-2);
        check(model, "--fp16", 5e-3);
    }
}

#[test]
fn an_old_config_saved_on_windows_means_the_same() {
    let folder = Folder::new();
    let mut config: Value = fs::read_to_string(fixture("llama3/config.json")).unwrap().parse().unwrap();
    config["rope_scaling"] = config["rope_parameters"].take();
    config["rope_theta"] = config["rope_scaling"]["rope_theta"].take();
    let text = format!("\u{feff}{config:#}").replace('\n', "\r\n");
    folder.write("old/config.json", text.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>());
    folder.write("old/model.safetensors", fs::read(fixture("llama3/model.safetensors")).unwrap());
    succeed(&mut folder.command(&format!("train --model old {}", fixture_flags())));
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "llama3", 1e-4);
}

#[test]
fn gemmas_config_in_the_spelling_of_transformers_4_means_the_same() {
    let folder = Folder::new();
    let mut config: Value = fs::read_to_string(fixture("gemma3/config.json")).unwrap().parse().unwrap();
    let mut tables = config["rope_parameters"].take();
    config["rope_theta"] = tables["full_attention"]["rope_theta"].take();
    config["rope_scaling"] = tables["full_attention"].take();
    config["rope_local_base_freq"] = tables["sliding_attention"]["rope_theta"].take();
    config["layer_types"] = Value::Null;
    config["sliding_window_pattern"] = 2.into();
    folder.write("old/config.json", config.to_string());
    folder.write("old/model.safetensors", fs::read(fixture("gemma3/model.safetensors")).unwrap());
    succeed(&mut folder.command(&format!("train --model old {}", fixture_flags())));
    assert_matches_pytorch(&folder.path("metrics.jsonl"), "gemma3", 1e-4);
}
