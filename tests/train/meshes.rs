//! Tensor and context parallelism in the command: checkpoints, packed samples, traces and plans.

use serde_json::Value;

use crate::support::{Folder, assert_matches_pytorch, column, fixture_flags, succeed};

const TENSOR: &str = "--tensor-model-parallel-size";
const CONTEXT: &str = "--context-parallel-size";

#[test]
fn a_run_goes_from_mesh_to_mesh_and_its_export_is_the_same_model() {
    // GPT-2's fused projections give a rank several boxes of one tensor.
    for model in ["gpt2", "phi3"] {
        let folder = Folder::new();
        let run = format!("train --model @{model} {} --save run --load run", fixture_flags());
        folder.run(&format!("{run} --exit-interval 3 --nproc-per-node 6 {TENSOR} 3"));
        folder.run(&format!("{run} --exit-interval 3 --nproc-per-node 4 {CONTEXT} 2"));
        folder.run(&format!("{run} --exit-interval 3"));
        folder.run(&format!("{run} --nproc-per-node 6 {TENSOR} 3 {CONTEXT} 2 --transport peer"));
        assert_matches_pytorch(&folder.path("metrics.jsonl"), model, 1e-4);

        folder.run("checkpoint export run exported --dtype fp32");
        let loss = |flags: &str| {
            folder.eval(&format!("--data-path @tokens.npy --seq-length 37 {flags}"))["valid_loss"].as_f64().unwrap()
        };
        let exported = loss("--model exported");
        assert!((loss(&format!("--load run --nproc-per-node 3 {TENSOR} 3")) / exported - 1.0).abs() < 1e-6);
    }
}

#[test]
fn deterministic_mode_keeps_its_bits_on_any_data_parallel_size_and_transport() {
    let folder = Folder::new();
    let run = format!(
        "train --model @qwen3 --data-path @tokens.npy --seq-length 15 --train-iters 3 --deterministic-mode {TENSOR} 2"
    );
    folder.run(&format!("{run} --bf16 --save first --nproc-per-node 2"));
    folder.run(&format!("{run} --bf16 --save second --nproc-per-node 6 --transport peer --recompute"));
    assert!(folder.tensors("first") == folder.tensors("second"));

    folder.run(&format!("{run} --bf16 --save stopped --nproc-per-node 2 --exit-interval 2"));
    let resume = "train --load stopped --save stopped";
    assert!(folder.refusal(resume).contains("--nproc-per-node 2"));
    folder.eval("--load stopped");
    folder.run(&format!("{resume} --nproc-per-node 2"));
    assert!(folder.tensors("first") == folder.tensors("stopped"));
}

#[test]
fn records_of_uneven_length_dropout_and_frozen_weights_give_one_ranks_losses() {
    let folder = Folder::new();
    let record = |index: usize| {
        let ids = Vec::from_iter((0..2 + index * 7 % 23).map(|place| (index * 31 + place * 5) % 257));
        format!("{}\n", serde_json::json!({"input_ids": ids, "labels": ids}))
    };
    folder.write("records.jsonl", String::from_iter((0..40).map(record)));
    let run = "train --model @qwen3 --data-path records.jsonl --seq-length 31 --train-iters 3 --no-save --lr 1e-3 \
               --global-batch-size 3 --hidden-dropout 0.1 --attention-dropout 0.1 --freeze k_proj --freeze layers.0.mlp";
    for packs in ["--micro-batch-size 2", "--pack"] {
        folder.run(&format!("{run} {packs} --metrics alone"));
        folder.run(&format!("{run} {packs} --metrics cut --nproc-per-node 8 {TENSOR} 2 {CONTEXT} 2"));
        for key in ["loss", "grad_norm", "counted_tokens"] {
            let [alone, cut] = ["alone", "cut"].map(|name| column(&folder.path(name), key));
            assert!(
                cut.len() == 3 && alone.iter().zip(&cut).all(|(a, b)| (a - b).abs() < 1e-5 * a),
                "{key}: {alone:?}, {cut:?}"
            );
        }
        ["alone", "cut"].into_iter().for_each(|name| std::fs::remove_file(folder.path(name)).unwrap());
    }
}

#[test]
fn heads_that_do_not_divide_are_refused_with_the_sizes_that_work() {
    let error = Folder::new().refusal(&format!("train --model @llama --mock-data --nproc-per-node 2 {TENSOR} 2"));
    assert!(error.contains("the sizes that work are 1, 3"), "{error}");
}

/// Each block has two all-gathers and two reduce-scatters in each pass, and gathers its inputs again. The embedding and the
/// head have one of each, and the head gathers its statistics too.
#[test]
fn a_simulated_step_runs_the_collectives_that_the_plan_counts() {
    let folder = Folder::new();
    let job = format!("--model @qwen3 --mock-data --seq-length 32 --global-batch-size 2 --pretend-world 4 {TENSOR} 2");
    folder.run(&format!("train {job} --train-iters 1 --trace trace --metrics metrics"));
    assert!(column(&folder.path("metrics"), "loss")[0].is_finite());
    let trace: Value = std::fs::read_to_string(folder.path("trace")).unwrap().parse().unwrap();
    let events = trace["traceEvents"].as_array().unwrap();
    let stream = &events.iter().find(|event| event["args"]["name"] == "activations").unwrap()["tid"];
    let collectives = events.iter().filter(|event| event["tid"] == *stream && event["cat"] == "collective");
    assert_eq!(collectives.count(), 2 * 10 + 4 + 1);
    assert!(trace["summary"]["exposed_seconds_by_axis"]["tensor"].is_number());

    let plan: Value = succeed(&mut folder.command(&format!("plan --json {job}"))).0.parse().unwrap();
    let half_of_hidden_states = 32 * 48 * 4 / 2;
    assert_eq!(plan["tensor_bytes_sent_per_step"], (2 * 10 + 4) * half_of_hidden_states + 32 * 2 * 4);
}
