//! What a model keeps and gains when it is trained with more tokens, a longer context or frozen parts.

use std::fs;

use flatshard_checkpoints::hf::Weights;
use serde_json::{Value, json};

use crate::support::{Folder, fixture};

const EMBEDDING: &str = "model.embed_tokens.weight";

fn floats(bytes: &[u8]) -> Vec<f32> {
    bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()
}

fn json_file(folder: &Folder, name: &str) -> Value {
    fs::read_to_string(folder.path(name)).unwrap().parse().unwrap()
}

/// A trained `run` and its export `model`, and `more`: their tokenizer with two added tokens. Returns the old vocabulary.
fn folder_with_added_tokens() -> (Folder, usize) {
    let folder = Folder::new();
    folder.write("chats.jsonl", r#"{"prompt": "a <x>", "completion": "b <y>"}"#.repeat(16));
    folder.run("train --data-path chats.jsonl --global-batch-size 2 --save run --exit-interval 2 --nproc-per-node 1");
    folder.run("checkpoint export run model");
    let vocab_size = json_file(&folder, "model/config.json")["vocab_size"].as_u64().unwrap() as usize;
    let mut tokenizer = json_file(&folder, "model/tokenizer.json");
    let added = tokenizer["added_tokens"].as_array_mut().unwrap();
    for (id, content) in (vocab_size..).zip(["<x>", "<y>"]) {
        let mut token = added[0].clone();
        token["id"] = json!(id);
        token["content"] = json!(content);
        added.push(token);
    }
    folder.copy(&folder.path("model"), "more");
    folder.write("more/tokenizer.json", tokenizer.to_string());
    (folder, vocab_size)
}

#[test]
fn added_tokens_start_as_the_mean_and_a_resume_keeps_the_old_rows_with_their_state() {
    let (folder, vocab_size) = folder_with_added_tokens();
    let old = folder.tensors("run");
    let skip = "--iterations-to-skip 3 --exit-interval 3 --nproc-per-node 3";
    let notes = folder.run(&format!("train --load run --save run --tokenizer-model more {skip}"));
    assert!(notes.contains(&format!("from {vocab_size} to {}", vocab_size + 2)), "{notes}");
    folder.run("train --model more --data-path chats.jsonl --save tuned --iterations-to-skip 1 --exit-interval 1");

    let weights = format!("weights/{EMBEDDING}");
    let rows = floats(&old[&weights]);
    let width = rows.len() / vocab_size;
    let new = folder.tensors("run");
    assert!(folder.tensors("tuned")[&weights] == new[&weights]);
    for (name, old) in &old {
        let (kept, added) = new[name].split_at(old.len());
        assert!(kept == old && (added.len() == 8 * width || !name.ends_with(EMBEDDING)), "{name}");
        if name.starts_with("optimizer/") {
            assert!(added.iter().all(|&byte| byte == 0), "{name}");
        }
    }
    for (at, value) in floats(&new[&weights])[rows.len()..].iter().enumerate() {
        let mean = rows.iter().skip(at % width).step_by(width).sum::<f32>() / vocab_size as f32;
        assert!((value - mean).abs() < 1e-7);
    }

    folder.run("train --load run --save run");
    folder.run("train --model more --data-path chats.jsonl --save tuned --iterations-to-skip 1");
    folder.run("checkpoint export run out");
    assert_eq!(json_file(&folder, "out/config.json")["vocab_size"], vocab_size + 2);
    folder.run("generate --model out --prompt <x> --max-new-tokens 2");
}

#[test]
fn an_export_states_the_longest_context_that_was_trained() {
    let folder = Folder::new();
    let run = "train --model @llama --data-path @tokens.npy --global-batch-size 1 --train-iters 3 --save run";
    folder.run(&format!("{run} --seq-length 700 --exit-interval 1"));
    folder.run(&format!("{run} --seq-length 700 --exit-interval 2"));
    folder.run(&format!("{run} --seq-length 16 --load run"));
    folder.run("checkpoint export run out");
    assert_eq!(json_file(&folder, "out/config.json")["max_position_embeddings"], 700);
}

#[test]
fn frozen_weights_keep_the_bits_that_the_compute_type_rounds_away() {
    let folder = Folder::new();
    let run = "train --model @llama --data-path @tokens.npy --seq-length 16 --train-iters 4 --lr 1e-2 --save run";
    folder.run(&format!("{run} --exit-interval 1"));
    folder.run("checkpoint export run first");
    let frozen = "--load run --precision bf16 --freeze embed_tokens mlp";
    folder.run(&format!("{run} {frozen} --exit-interval 2 --nproc-per-node 3"));
    folder.run("train --load run --save run --nproc-per-node 2 --data-parallel-sharding-strategy no_shard");
    folder.run("checkpoint export run last");
    let [first, last] = ["first", "last"].map(|name| Weights::open(folder.path(name)).unwrap());
    for tensor in first.tensors() {
        let [before, after] = [&first, &last].map(|weights| {
            let mut values = vec![0.0; tensor.elements()];
            weights.read_f32(&tensor.name, 0, &mut values).unwrap();
            values
        });
        assert_eq!(before == after, tensor.name == EMBEDDING || tensor.name.contains(".mlp."), "{}", tensor.name);
    }
}

#[test]
fn a_tied_models_head_must_equal_its_embedding_to_the_last_element() {
    let folder = Folder::new();
    let mut config: Value = fs::read_to_string(fixture("llama/config.json")).unwrap().parse().unwrap();
    config["vocab_size"] = json!((1 << 21) / config["hidden_size"].as_u64().unwrap());
    config["tie_word_embeddings"] = json!(false);
    folder.write("config.json", config.to_string());
    folder.run("train --model config.json --mock-data --seq-length 2 --train-iters 1 --optimizer sgd --save run");
    folder.run("checkpoint export run model");
    config["tie_word_embeddings"] = json!(true);
    folder.write("model/config.json", config.to_string());

    let mut file = fs::read(folder.path("model/model.safetensors")).unwrap();
    let data = 8 + u64::from_le_bytes(*file.first_chunk().unwrap()) as usize;
    let header: Value = serde_json::from_slice(&file[8..data]).unwrap();
    let offset = |name: &str, end: usize| data + header[name]["data_offsets"][end].as_u64().unwrap() as usize;
    file.copy_within(offset(EMBEDDING, 0)..offset(EMBEDDING, 1), offset("lm_head.weight", 0));
    folder.write("model/model.safetensors", &file);
    let eval = "eval --model model --mock-data --seq-length 2 --eval-iters 1";
    folder.run(eval);
    file[offset("lm_head.weight", 1) - 2] ^= 1;
    folder.write("model/model.safetensors", &file);
    assert!(folder.refusal(eval).contains("differs from the embedding"));
}

#[test]
fn a_resume_takes_the_added_tokens_of_a_tokenizer_whose_rules_were_rewritten_and_keeps_its_own_rules() {
    let (folder, vocab_size) = folder_with_added_tokens();
    let mut tokenizer = json_file(&folder, "more/tokenizer.json");
    tokenizer["normalizer"] = json!({ "type": "Lowercase" });
    folder.write("more/tokenizer.json", tokenizer.to_string());
    folder.run("train --load run --save run --tokenizer-model more --exit-interval 3");
    folder.run("checkpoint export run grown");
    assert_eq!(json_file(&folder, "grown/config.json")["vocab_size"], vocab_size + 2);
    let normalizer = |name: &str| json_file(&folder, &format!("{name}/tokenizer.json"))["normalizer"].clone();
    assert_eq!(normalizer("grown"), normalizer("model"));
}
