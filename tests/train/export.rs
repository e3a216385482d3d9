//! `flatshard checkpoint` and `flatshard generate`, on what `train` saves.

use std::fs;

use flatshard_checkpoints::hf::Weights;
use serde_json::Value;

use crate::support::{Folder, MODELS, fail, fixture, succeed};

#[test]
fn import_and_export_return_every_parameter_bit_for_bit() {
    for model in MODELS {
        let folder = Folder::new();
        let flags = "--mock-data --seq-length 8 --train-iters 1 --lr 0 --nproc-per-node 3 --save run";
        succeed(&mut folder.command(&format!("train --model @{model} {flags}")));
        succeed(&mut folder.command("checkpoint export run out --max-shard-size 10kB"));
        assert!(folder.path("out/model.safetensors.index.json").exists());
        let all = |weights: Weights| {
            let parameters = weights.tensors().iter().filter(|tensor| !tensor.name.ends_with(".attn.bias"));
            let read = parameters.map(|tensor| {
                let mut values = vec![0.0; tensor.elements()];
                weights.read_f32(&tensor.name, 0, &mut values).unwrap();
                let bits: Vec<u32> = values.into_iter().map(f32::to_bits).collect();
                (tensor.name.trim_start_matches("transformer.").to_owned(), tensor.shape.clone(), bits)
            });
            read.collect::<Vec<_>>()
        };
        assert!(
            all(Weights::open(folder.path("out")).unwrap()) == all(Weights::open(fixture(model)).unwrap()),
            "{model}"
        );
    }
}

#[test]
fn a_model_learns_a_reply_which_its_checkpoint_and_its_export_both_give() {
    let folder = Folder::new();
    let chat = r#"{"messages": [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "Grüß 🦀"}]}"#;
    folder.write("chat.jsonl", format!("{chat}\n").repeat(4));
    let flags = "--data-path chat.jsonl --seq-length 40 --global-batch-size 1 --train-iters 40 --nproc-per-node 1";
    succeed(&mut folder.command(&format!("train {flags} --save run")));
    succeed(&mut folder.command("checkpoint export run model"));
    let generate = |flags: &str| succeed(&mut folder.command(&format!("generate {flags}"))).0;
    for model in ["run", "run/step-00000040", "model", "model --precision bf16"] {
        assert_eq!(generate(&format!("--prompt hi --model {model}")), "Grüß 🦀\n", "{model}");
    }
    assert_eq!(generate("--prompt hi --load run --max-new-tokens 2"), "Gr\n");
    folder.write("prompt.txt", "\u{FEFF}user: hi<|end|>assistant: Gr\r\n");
    let piped =
        succeed(folder.command("generate --model run --raw").stdin(fs::File::open(folder.path("prompt.txt")).unwrap()));
    assert_eq!(piped.0, "üß 🦀\n");

    // As after training on token files.
    fs::create_dir(folder.path("bare")).unwrap();
    for name in ["config.json", "model.safetensors"] {
        fs::copy(folder.path("model").join(name), folder.path("bare").join(name)).unwrap();
    }
    assert!(fail(&mut folder.command("generate --prompt hi --model bare")).contains("--tokenizer-model"));
    assert_eq!(generate("--prompt hi --model bare --tokenizer-model model"), "Grüß 🦀\n");

    let sample = |seed| generate(&format!("--prompt hi --model run --temperature 5 --max-new-tokens 12 --seed {seed}"));
    assert!(sample(1) == sample(1) && sample(1) != sample(2));
    for (flags, cause) in [
        (format!("--model run --prompt {}", "x".repeat(200)), "the model was made for 128"),
        ("--model model/config.json --prompt x".into(), "only a config"),
        ("--model . --prompt x".into(), "no checkpoint in ."),
        ("--model run --prompt x --top-p 2".into(), "at most 1"),
    ] {
        let error = fail(&mut folder.command(&format!("generate {flags}")));
        assert!(error.contains(cause), "{error}");
    }
}

#[test]
fn a_tokenizers_files_come_out_as_they_went_in_and_inspect_lists_them() {
    let folder = Folder::new();
    succeed(&mut folder.command("train --seq-length 8 --train-iters 1 --save first"));
    succeed(&mut folder.command("checkpoint export first model"));
    let windows = fs::read_to_string(folder.path("model/tokenizer.json")).unwrap().replace('\n', "\r\n");
    folder.write("model/tokenizer.json", windows);
    folder.write("model/tokenizer.model", b"\0\xFF\r\n");
    succeed(
        &mut folder
            .command("train --model model --mock-data --seq-length 8 --train-iters 2 --exit-interval 1 --save run"),
    );
    succeed(&mut folder.command("train --mock-data --seq-length 8 --train-iters 2 --load run --save run"));
    succeed(&mut folder.command("checkpoint export run out"));
    for name in ["tokenizer.json", "tokenizer_config.json", "tokenizer.model", "generation_config.json"] {
        assert!(
            fs::read(folder.path("out").join(name)).unwrap() == fs::read(folder.path("model").join(name)).unwrap(),
            "{name}"
        );
    }

    let (text, _) = succeed(&mut folder.command("checkpoint inspect run --tensors"));
    for part in ["run/step-00000002", "tokenizer.model", "step-00000001", "weights/model.norm.weight  F32 [128]"] {
        assert!(text.contains(part), "{text}");
    }
    let json: Value = succeed(&mut folder.command("checkpoint inspect run/step-00000001 --json")).0.parse().unwrap();
    assert_eq!(
        [&json["step"], &json["state"]["position"]["samples"], &json["engine"]["updates"]["model.norm.weight"]],
        [1, 8, 1]
    );
}

fn bytelevel() -> std::path::PathBuf {
    fixture("../../../data/tests/fixtures/bytelevel")
}

fn exported(folder: &Folder, file: &str) -> Value {
    fs::read_to_string(folder.path(&format!("out/{file}"))).unwrap().parse().unwrap()
}

#[test]
fn a_base_model_stops_where_its_chats_did_and_its_resume_is_the_same_run() {
    let folder = Folder::new();
    folder.copy(&bytelevel(), "model");
    let chat = |number| {
        format!(
            r#"{{"conversations": [{{"from": "human", "value": "{number}"}}, {{"from": "gpt", "value": "Ahoy"}}]}}"#
        )
    };
    folder.write("chats.jsonl", Vec::from_iter((0..9).map(chat)).join("\n"));
    folder.write("chatml.jinja", "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}");
    let run = "train --model model/config.json --chat-template chatml.jinja --data-path chats.jsonl --seq-length 16 \
               --global-batch-size 2 --train-iters 4";
    folder.run(&format!("{run} --save unbroken"));
    folder.run(&format!("{run} --save run --exit-interval 1"));
    folder.run(&format!("{run} --save run --exit-interval 2"));
    folder.run("train --load run --save run --nproc-per-node 1");
    assert!(folder.tensors("run") == folder.tensors("unbroken"));

    folder.run("checkpoint export run out");
    assert_eq!(exported(&folder, "generation_config.json")["eos_token_id"], serde_json::json!([0, 3]));
    assert_eq!(exported(&folder, "config.json")["architectures"][0], "LlamaForCausalLM");

    // So does a PEFT folder, on a base model that knows nothing of that token.
    folder.run("train --model model/config.json --mock-data --seq-length 8 --train-iters 1 --save first");
    folder.run("checkpoint export first base");
    folder.run("train --model base --chat-template chatml.jinja --data-path chats.jsonl --lora-rank 2 --save lora");
    folder.run("checkpoint export lora adapter");
    folder.run("train --model base --adapter adapter --mock-data --seq-length 8 --train-iters 1 --save again");
    folder.run("checkpoint export again out --merge --overwrite");
    assert_eq!(exported(&folder, "generation_config.json")["eos_token_id"], serde_json::json!([0, 3]));
}

#[test]
fn another_tokenizer_brings_its_own_end_and_padding_tokens() {
    let folder = Folder::new();
    let mut config: Value = fs::read_to_string(bytelevel().join("config.json")).unwrap().parse().unwrap();
    config["eos_token_id"] = 77.into();
    config["pad_token_id"] = 78.into();
    folder.write("model/config.json", config.to_string());
    folder.write("model/generation_config.json", r#"{"eos_token_id": [77, 79]}"#);
    folder.copy(&bytelevel(), "other");
    folder.write("other/tokenizer_config.json", r#"{"eos_token": "<|im_end|>", "pad_token": "<|end|>"}"#);
    folder.write("a.txt", "some text ".repeat(9));
    let run =
        "train --model model/config.json --tokenizer-model other --data-path a.txt --seq-length 8 --train-iters 2";
    for _ in 0..2 {
        folder.run(&format!("{run} --save run --exit-interval 1"));
    }
    folder.run("checkpoint export run out");
    let config = exported(&folder, "config.json");
    assert_eq!([&config["eos_token_id"], &config["pad_token_id"]], [3, 0]);
    assert_eq!(exported(&folder, "generation_config.json")["eos_token_id"], 3);
}

#[test]
fn training_past_the_context_leaves_ropes_scaling_as_it_was() {
    // LongRoPE's attention factor follows from the context length, which the export raises.
    let folder = Folder::new();
    let data = "--data-path @tokens.npy --seq-length 150";
    folder.run(&format!("train --model @phi4 {data} --train-iters 1 --lr 0 --global-batch-size 1 --save run"));
    folder.run("checkpoint export run out");
    assert_eq!(exported(&folder, "config.json")["max_position_embeddings"], 150);
    let loss = |model: &str| folder.eval(&format!("--model {model} {data}"))["valid_loss"].clone();
    assert_eq!(loss("out"), loss("@phi4"));
}

#[test]
fn generate_takes_a_runs_newest_step_over_an_export_in_its_folder() {
    let folder = Folder::new();
    folder.run("train --train-iters 12 --exit-interval 1 --save run");
    folder.run("checkpoint export run run");
    folder.run("checkpoint export run first");
    folder.run("train --load run --save run --exit-interval 12");
    let text = |model: &str| {
        succeed(&mut folder.command(&format!("generate --prompt The --temperature 1 --seed 1 --model {model}"))).0
    };
    assert_ne!(text("first"), text("run/step-00000012"));
    assert_eq!(text("run"), text("run/step-00000012"));
}
