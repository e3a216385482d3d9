//! Adapters in the command. Their fixtures are PEFT's own folders, and its ten steps from each.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, assert_matches_pytorch, fixture, fixture_flags, succeed};

const DATA: &str = "--data-path @tokens.npy --seq-length 37";
const SHORT: &str = "--data-path @tokens.npy --seq-length 37 --train-iters 4 --lr 1e-2 --deterministic-mode";

fn loss(folder: &Folder, flags: &str) -> f64 {
    folder.eval(&format!("{DATA} {flags}"))["valid_loss"].as_f64().unwrap()
}

#[test]
fn training_matches_peft_alone_on_three_ranks_and_under_tensor_parallelism() {
    for (model, tensor) in [("llama3", 3), ("qwen3", 2), ("gpt2", 3), ("phi3", 3), ("olmoe", 3)] {
        let cut = format!("--nproc-per-node {tensor} --tensor-model-parallel-size {tensor}");
        for mesh in ["", "--nproc-per-node 3 --recompute --offload weights,activations", &cut] {
            let folder = Folder::new();
            folder.run(&format!("train --model @{model} --adapter @{model}/adapter {} {mesh}", fixture_flags()));
            assert_matches_pytorch(&folder.path("metrics.jsonl"), &format!("{model}/adapter"), 1e-4);
        }
    }
}

#[test]
fn a_checkpoint_holds_only_adapters_and_resumes_on_other_ranks() {
    let folder = Folder::new();
    let run = format!("train --model @llama {SHORT} --lora-rank 2 --lora-targets q_proj down_proj");
    folder.run(&format!("{run} --save whole"));
    folder.run(&format!("{run} --save parts --exit-interval 2"));
    folder.run("train --load parts --save parts --nproc-per-node 3");
    let tensors = folder.tensors("whole");
    assert!(tensors == folder.tensors("parts"));
    // Three layers, two targets, two matrices, and two moments beside each.
    assert!(tensors.len() == 36 && tensors.keys().all(|name| name.contains(".lora_")));
    assert!(folder.run(&format!("{run} --save parts")).contains("nothing is left to do"));
    assert!(folder.refusal("train --load parts --lora-rank 3").contains("--lora-rank was 2, and is now 3"));
}

#[test]
fn the_export_the_merged_model_and_the_checkpoint_are_one_model() {
    for model in ["llama3", "gpt2", "phi3", "olmoe"] {
        let folder = Folder::new();
        folder.run(&format!("train --model @{model} --adapter @{model}/adapter {SHORT} --save run"));
        folder.run("checkpoint export run adapter");
        folder.run("checkpoint export run merged --merge");
        let want = loss(&folder, "--pretrained-checkpoint run");
        assert!((want / loss(&folder, &format!("--model @{model}")) - 1.0).abs() > 1e-3);
        for flags in [&format!("--model @{model} --adapter adapter"), "--model merged"] {
            assert!((loss(&folder, flags) / want - 1.0).abs() < 1e-6, "{model}, {flags}");
        }
    }
}

/// PEFT would otherwise go on with the old table as the head.
#[test]
fn a_tied_table_that_trains_is_exported_under_both_names() {
    let folder = Folder::new();
    folder.run(&format!("train --model @llama {SHORT} --lora-rank 2 --lora-modules-to-save embed_tokens --save run"));
    folder.run("checkpoint export run adapter");
    let adapter = flatshard::nn::Adapter::open(folder.path("adapter")).unwrap();
    assert_eq!(adapter.lora().modules_to_save, ["embed_tokens", "lm_head"]);
    assert_eq!(loss(&folder, "--model @llama --adapter adapter"), loss(&folder, "--pretrained-checkpoint run"));

    let mut weights = fs::read(folder.path("adapter/adapter_model.safetensors")).unwrap();
    let first_value = 8 + u64::from_le_bytes(weights[..8].try_into().unwrap()) as usize;
    weights[first_value] ^= 1;
    folder.write("adapter/adapter_model.safetensors", weights);
    assert!(folder.refusal(&format!("eval --model @llama --adapter adapter {DATA}")).contains("with them apart"));
}

#[test]
fn the_base_model_may_move_and_must_not_change() {
    let folder = Folder::new();
    folder.copy(&fixture("llama"), "base");
    folder.run(&format!("train --model base {SHORT} --lora-rank 2 --save run --exit-interval 2"));
    fs::rename(folder.path("base"), folder.path("moved")).unwrap();
    assert!(folder.refusal("train --load run").contains("needs its base model"));

    folder.copy(&folder.path("moved"), "base");
    let mut weights = fs::read(folder.path("base/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    folder.write("base/model.safetensors", weights);
    for command in ["train --load run", "eval --load run", "checkpoint export run out --merge"] {
        assert!(folder.refusal(command).contains("another base model"), "{command}");
    }
    folder.run("train --load run --save run --model moved");
    folder.run("checkpoint export run out --merge");
    assert!(folder.refusal("checkpoint export run moved --merge --overwrite").contains("is the base model"));
}

#[test]
fn adapters_go_on_a_checkpoint_and_a_new_run_goes_on_from_them() {
    let folder = Folder::new();
    folder.run("train --train-iters 3 --save full --nproc-per-node 1");
    folder.run("train --pretrained-checkpoint full --lora-rank 2 --train-iters 3 --save first");
    let second = "train --pretrained-checkpoint first --train-iters 4 --save second --exit-interval 2";
    folder.run(second);
    assert!(folder.run(second).contains("resuming after step 2"));
    assert!(folder.refusal("train --pretrained-checkpoint first --lora-alpha 9").contains("holds adapters"));

    folder.run("checkpoint export second merged --merge");
    folder.run("checkpoint export second adapter");
    let text =
        |flags: &str| succeed(&mut folder.command(&format!("generate --prompt The --max-new-tokens 12 {flags}"))).0;
    let step = format!("second/step-{:08}", folder.steps("second").pop().unwrap());
    let want = text("--model merged");
    for adapters in ["second", &step] {
        assert_eq!(text(&format!("--model {adapters}")), want, "{adapters}");
    }
    for adapters in ["second", &step, "adapter"] {
        assert_eq!(text(&format!("--model full --adapter {adapters}")), want, "{adapters}");
    }
    for adapters in ["second", &step] {
        assert!(
            folder.refusal(&format!("eval --model @llama --adapter {adapters} {DATA}")).contains("give it to --load")
        );
    }
    assert!(folder.refusal("eval --load full --adapter adapter").contains("the weights of --adapter"));
    assert!(folder.refusal("eval --load second/step-00000099").contains("its run has no such step"));
}

#[test]
fn a_peft_folder_brings_the_template_that_it_was_trained_with() {
    let folder = Folder::new();
    let chat =
        json!({ "messages": [{ "role": "user", "content": "Hi" }, { "role": "assistant", "content": "Hello" }] });
    folder.write("chats.jsonl", format!("{chat}\n").repeat(4));
    folder.write("own.jinja", "{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}");
    folder.run("train --train-iters 1 --save first");
    folder.run("checkpoint export first base");
    let job = "--model base --data-path chats.jsonl";
    folder.run(&format!("train {job} --chat-template own.jinja --lora-rank 2 --train-iters 2 --lr 1e-2 --save run"));
    folder.run("checkpoint export run adapter");
    let loss = |flags: &str| folder.eval(flags)["valid_loss"].clone();
    assert_eq!(loss(&format!("{job} --adapter adapter")), loss("--pretrained-checkpoint run --data-path chats.jsonl"));

    let more = format!("train {job} --adapter adapter --train-iters 2 --exit-interval 1 --save more");
    folder.run(&more);
    assert!(folder.run(&more).contains("resuming after step 1"));
    let template = |path: &str| fs::read_to_string(folder.path(path)).unwrap();
    assert_eq!(template("more/step-00000002/chat_template.jinja"), template("own.jinja"));
}

#[test]
fn a_new_run_from_adapters_keeps_their_tokens_and_template_when_the_base_model_has_moved() {
    let folder = Folder::new();
    folder.copy(&fixture("../../../docs/tutorial/chats.jsonl"), "chats.jsonl");
    for name in ["base", "grown"] {
        folder.copy(&fixture("../chat-model"), name);
    }
    let mut tokenizer: Value = fs::read_to_string(folder.path("grown/tokenizer.json")).unwrap().parse().unwrap();
    let mut token = tokenizer["added_tokens"][0].clone();
    (token["id"], token["content"]) = (json!(257), json!("<|new|>"));
    tokenizer["added_tokens"].as_array_mut().unwrap().push(token);
    folder.write("grown/tokenizer.json", tokenizer.to_string());
    folder.write("own.jinja", "{% for m in messages %}<|new|>{{ m.content }}{{ eos_token }}{% endfor %}");
    let job = "--data-path chats.jsonl --train-iters 2";
    let own = "--tokenizer-model grown --chat-template own.jinja --lora-modules-to-save embed_tokens";
    folder.run(&format!("train --model base {own} {job} --lora-rank 2 --lr 1e-2 --save first"));
    folder.run(&format!("train --pretrained-checkpoint first {job} --save before"));

    fs::rename(folder.path("base"), folder.path("moved")).unwrap();
    let after = format!("train --pretrained-checkpoint first --model moved {job} --save after --exit-interval 1");
    folder.run(&after);
    assert!(folder.run(&after).contains("resuming after step 1"));
    assert!(folder.tensors("after") == folder.tensors("before"));
}

#[test]
fn a_pretended_world_goes_on_from_adapters() {
    let folder = Folder::new();
    folder.run(&format!("train --model @llama {SHORT} --lora-rank 2 --save run --exit-interval 2"));
    assert!(folder.run("train --load run --pretend-world 2").contains("resuming after step 2"));
}

/// As PEFT saves them once the vocabulary has grown.
#[test]
fn spare_copies_of_an_embedding_are_passed_over() {
    let folder = Folder::new();
    folder.run(&format!("train --model @llama {SHORT} --lora-rank 2 --lora-modules-to-save embed_tokens --save run"));
    folder.run("checkpoint export run adapter");
    let want = loss(&folder, "--model @llama --adapter adapter");

    let file = fs::read(folder.path("adapter/adapter_model.safetensors")).unwrap();
    let (header, data) = file[8..].split_at(u64::from_le_bytes(file[..8].try_into().unwrap()) as usize);
    let mut header: Value = serde_json::from_slice(header).unwrap();
    let mut data = data.to_vec();
    for copy in ["modules_to_save", "original_module"] {
        let mut entry = header["base_model.model.lm_head.weight"].clone();
        let [start, end] = [0, 1].map(|side| entry["data_offsets"][side].as_u64().unwrap() as usize);
        entry["data_offsets"] = json!([data.len(), data.len() + end - start]);
        data.resize(data.len() + end - start, 0);
        header[format!("base_model.model.lm_head.{copy}.weight")] = entry;
    }
    let header = header.to_string().into_bytes();
    folder.write(
        "adapter/adapter_model.safetensors",
        [&(header.len() as u64).to_le_bytes(), &header[..], &data].concat(),
    );
    assert_eq!(loss(&folder, "--model @llama --adapter adapter"), want);
}

#[test]
fn what_cannot_work_is_refused_by_name() {
    let refusal = |flags: &str| Folder::new().refusal(&format!("train --mock-data {flags}"));
    assert!(refusal("--lora-alpha 4").contains("--lora-rank"));
    assert!(refusal("--model @llama --lora-rank 2 --lora-targets query").contains("q_proj"));
    assert!(refusal("--model @llama --lora-rank 2 --lora-modules-to-save embed").contains("no module \"embed\""));
    assert!(refusal("--model @llama --lora-rank 2 --lora-modules-to-save lm_head").contains("is tied"));
    assert!(refusal("--adapter @qwen3/adapter").contains("--model qwen3"));
    assert!(refusal("--model @qwen3/adapter").contains("--adapter"));
    assert!(refusal("--model @llama --adapter @qwen3/adapter").contains("the model that it was trained on"));
    for (key, value) in [
        ("use_dora", json!(true)),
        ("rank_pattern", json!({ "q_proj": 2 })),
        ("bias", json!("all")),
        ("init_lora_weights", json!("pissa")),
        ("lora_dropout", json!(0.1)),
    ] {
        let folder = Folder::new();
        folder.copy(&fixture("qwen3/adapter"), "adapter");
        let mut config: Value =
            fs::read_to_string(folder.path("adapter/adapter_config.json")).unwrap().parse().unwrap();
        config[key] = value;
        folder.write("adapter/adapter_config.json", config.to_string());
        assert!(folder.refusal("train --mock-data --model @qwen3 --adapter adapter").contains(key), "{key}");
    }
}
