//! Samples that lie end to end train as they would alone.

use serde_json::json;

use crate::support::{Folder, column, token_file};

/// Records of 13 to 24 places, so that at a length of 24 no two share a micro-batch of one.
fn folder_with_records() -> Folder {
    let folder = Folder::new();
    let mut random = fastrand::Rng::with_seed(3);
    let record = |_| {
        let ids = Vec::from_iter((0..random.usize(14..=25)).map(|_| random.i64(0..60)));
        let labels = Vec::from_iter(ids.iter().enumerate().map(|(at, &id)| if at < 5 { -100 } else { id }));
        json!({ "input_ids": ids, "labels": labels }).to_string()
    };
    folder.write("data.jsonl", Vec::from_iter((0..33).map(record)).join("\n"));
    folder
}

const RUN: &str = "train --data-path data.jsonl --seq-length 24 --global-batch-size 11 --lr 3e-3";

#[test]
fn losses_and_gradients_do_not_depend_on_which_samples_share_a_micro_batch() {
    let folder = folder_with_records();
    // Phi-4 turns the samples of more than 16 tokens by other angles.
    for model in ["llama", "gpt2", "mistral", "phi4"] {
        let run = |flags: &str| {
            folder.run(&format!("{RUN} --model @{model} --no-save --metrics metrics {flags}"));
            ["loss", "grad_norm", "counted_tokens"].map(|key| column(&folder.path("metrics"), key)).concat()
        };
        let alone = run("--micro-batch-size 1");
        for flags in ["--micro-batch-size 11", "--micro-batch-size 3 --nproc-per-node 2 --recompute"] {
            let packed = run(flags);
            let is_close = packed.iter().zip(&alone).all(|(packed, alone)| (packed / alone - 1.0).abs() < 1e-5);
            assert!(is_close && packed.len() == 9, "{model} {flags}: {packed:?} is not {alone:?}");
        }
    }
}

#[test]
fn deterministic_mode_keeps_its_bits_on_any_number_of_ranks() {
    let folder = folder_with_records();
    let run = |ranks: usize| {
        let flags = format!("--model @llama --micro-batch-size 3 --deterministic-mode --nproc-per-node {ranks}");
        folder.run(&format!("{RUN} {flags} --save run{ranks}"));
        folder.tensors(&format!("run{ranks}"))
    };
    let alone = run(1);
    assert!(run(2) == alone && run(5) == alone);
}

#[test]
fn a_documents_loss_does_not_depend_on_its_neighbour() {
    let folder = Folder::new();
    let documents = [vec![3, 9, 27, 14, 1], vec![8, 8, 20, 5, 41, 7, 1], vec![30, 2, 1]];
    let sum = |model: &str, documents: &[Vec<u32>]| {
        let lines = documents.iter().map(|ids| json!({ "input_ids": ids }).to_string());
        folder.write("data.jsonl", Vec::from_iter(lines).join("\n"));
        let result = folder.eval(&format!("--model @{model} --data-path data.jsonl --eod-mask-loss"));
        result["valid_loss"].as_f64().unwrap() * result["counted_tokens"].as_f64().unwrap()
    };
    for model in ["llama", "gpt2"] {
        let alone: f64 = documents.chunks(1).map(|document| sum(model, document)).sum();
        assert!((sum(model, &documents) / alone - 1.0).abs() < 1e-6);
    }
}

/// Together they are as long as a sequence for which attention's backward pass takes more room.
#[test]
fn many_short_samples_with_heads_of_64_fit_end_to_end() {
    let folder = Folder::new();
    let config = r#"{"model_type": "llama", "vocab_size": 16, "hidden_size": 64, "intermediate_size": 16,
        "num_hidden_layers": 1, "num_attention_heads": 1}"#;
    folder.write("config.json", config);
    folder.write("tokens.npy", token_file((0..6300).map(|index| index % 13)));
    let loss = |size: usize| {
        let flags = format!("--seq-length 64 --global-batch-size 99 --micro-batch-size {size} --metrics {size}.jsonl");
        folder.run(&format!("train --model config.json --data-path tokens.npy --no-save --train-iters 2 {flags}"));
        column(&folder.path(&format!("{size}.jsonl")), "loss")[1]
    };
    assert!((loss(99) / loss(9) - 1.0).abs() < 1e-5);
}
