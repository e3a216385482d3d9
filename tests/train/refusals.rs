//! Each mistake gives one message that names it, however many ranks there are.

use std::fs;

use serde_json::{Value, json};

use crate::support::{Folder, fail, fixture};

fn changed_config(changes: Value) -> String {
    let mut config: Value = fs::read_to_string(fixture("llama/config.json")).unwrap().parse().unwrap();
    changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    config.to_string()
}

#[test]
fn mistakes_in_flags_and_files_are_named() {
    let folder = Folder::new();
    folder.write("few.json", changed_config(json!({ "vocab_size": 100 })));
    folder.write(
        "huge.json",
        changed_config(json!({ "hidden_size": 65536, "intermediate_size": 1 << 20, "num_hidden_layers": 100 })),
    );
    folder.write("other/config.json", changed_config(json!({ "intermediate_size": 96 })));
    folder.write("other/model.safetensors", fs::read(fixture("llama/model.safetensors")).unwrap());
    folder.write("a.txt", "some text");
    folder.write("texts/a.txt", "some text");
    let cases = [
        ("--data-path missing.txt", "cannot open missing.txt"),
        ("--model ./missing/config.json --mock-data", "cannot open ./missing/config.json"),
        ("--model some/name --mock-data", "HF_HUB_OFFLINE is set"),
        ("--model few.json --data-path @tokens.npy", "is outside the model's vocabulary of 100"),
        ("--train-iters 5 --lr-warmup-iters 5", "must end before the decay"),
        ("--keep-best", "--keep-best needs a validation loss"),
        (
            "--model @llama --data-path @tokens.npy --seq-length 8 --split 9,1 --keep-best --eval-iters 0",
            "turns evaluation off",
        ),
        ("--iterations-to-skip 7-3", "--iterations-to-skip"),
        ("--pretrained-checkpoint missing", "no checkpoint in missing"),
        ("--seq-length 0", "--seq-length"),
        ("--micro-batch-size 0", "--micro-batch-size"),
        ("--global-batch-size 0", "--global-batch-size"),
        ("--train-iters 0", "--train-iters"),
        ("--lr nan", "--lr"),
        ("--model huge.json --mock-data", "of memory on each rank"),
        ("--device cuda", "or pass --device cpu"),
        ("--model @llama", "--model needs data"),
        ("--model @llama --data-path a.txt", "name one with --tokenizer-model"),
        ("--model other --mock-data", "model.layers.0.mlp.gate_proj.weight is [104, 48], not [96, 48]"),
        ("--model @gpt2 --mock-data --seq-length 129", "embeddings for 128 positions"),
        ("--freeze layers.9", "no parameter to freeze matches \"layers.9\""),
        ("--freeze *", "every parameter is frozen"),
        ("--split 0.9", "such as 98,2"),
        ("--eval-interval 5", "give --split or --valid-data-path"),
        ("--replicas 3", "replicas"),
        ("--metrics a.txt/metrics", "a.txt"),
        ("--metrics a.txt", "a.txt holds something else than metrics"),
        ("--data-path texts --metrics texts/log.jsonl", "would be read as data"),
        ("--trace a.txt", "a.txt holds something else than trace"),
        ("--global-batch-size 4000000000", "lower --global-batch-size"),
        ("--pipeline-model-parallel-size 2", "no pipeline stages"),
        ("--context-parallel-size 3", "--nproc-per-node 3"),
    ];
    for (flags, want) in cases {
        for ranks in [1, 2] {
            let message = fail(&mut folder.command(&format!("train --nproc-per-node {ranks} {flags}")));
            assert!(message.contains(want), "{flags}: {message}");
        }
    }
}

#[test]
fn a_resume_with_another_config_names_the_keys_that_matter() {
    let folder = Folder::new();
    folder.write("model.json", changed_config(json!({})));
    folder.run("train --model model.json --mock-data --seq-length 8 --train-iters 1 --save run");
    folder.write("model.json", changed_config(json!({ "rms_norm_eps": 0.5, "transformers_version": "0" })));
    let error = folder.refusal("train --model model.json --load run --save run");
    assert!(error.contains("another config than the run's model, model.json, in rms_norm_eps. "), "{error}");
}

#[test]
fn commands_that_start_no_ranks_refuse_a_job_of_none() {
    for command in ["plan --gpu-memory 80", "data show"] {
        for flag in ["--nnodes", "--nproc-per-node"] {
            assert!(Folder::new().refusal(&format!("{command} {flag} 0")).contains("there are no ranks"));
        }
    }
}

#[test]
fn a_template_that_would_take_all_time_memory_or_stack_is_an_error() {
    let folder = Folder::new();
    folder.write("a.jsonl", r#"{"instruction": "q", "output": "a"}"#);
    let doubling = "{% set ns = namespace(s='x') %}{% for i in range(60) %}{% set ns.s = ns.s ~ ns.s %}{% endfor %}";
    let circle = "{% set ns = namespace() %}{% set ns.own = ns %}{{ ns | tojson }}";
    let endless = "{% for i in range(99999) %}{% for j in range(99999) %}{% endfor %}{% endfor %}";
    for template in [doubling, circle, endless, &format!("{{{{ 1{} }}}}", "+1".repeat(200_000))] {
        folder.write("a.jinja", template);
        let error = folder.refusal("data prepare --data-path a.jsonl --chat-template a.jinja");
        assert!(error.ends_with("name another with --chat-template"), "{error}");
    }
}

#[test]
fn a_broken_link_in_a_models_folder_is_not_taken_for_an_absent_file() {
    let folder = Folder::new();
    folder.copy(&fixture("llama"), "model");
    std::os::unix::fs::symlink("../blobs/1", folder.path("model/chat_template.jinja")).unwrap();
    let error = fail(&mut folder.command("train --model model --mock-data"));
    assert!(error.contains("chat_template.jinja is a link to nothing"), "{error}");
}
