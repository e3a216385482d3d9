//! Generation, DPO and GRPO against what `scripts/objectives.py` recorded, and their runs.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard::models::{
    Blueprint, Completion, Config, Grpo, LanguageModel, ModelOptions, Prompt, Reference, Sampling,
};
use flatshard::{AdamW, Device, Fsdp, ModelSpec, Result, World};
use serde_json::{Value, json};

use crate::support::{Folder, MODELS, column, fail, fixture, succeed};

fn recorded(name: &str) -> PathBuf {
    fixture("../objectives").join(name)
}

fn lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

fn read_lines(path: &Path) -> Vec<Value> {
    lines(&fs::read_to_string(path).unwrap())
}

fn ids(value: &Value) -> Vec<u32> {
    serde_json::from_value(value.clone()).unwrap()
}

fn assert_close(got: &[f64], name: &str, key: &str) {
    let want = column(&recorded(name), key);
    let is_close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= 1e-4 * want.abs());
    assert!(is_close && got.len() == want.len(), "{name}, {key}: {got:?} is not {want:?}");
}

fn load(world: &World, device: &Device, model: &str, options: &ModelOptions) -> Result<(Fsdp, LanguageModel)> {
    let config = Config::from_json(&fs::read_to_string(fixture(model).join("config.json")).unwrap())?;
    let mut spec = ModelSpec::new();
    let blueprint = Blueprint::new(&mut spec, &config, options)?;
    let mut fsdp =
        Fsdp::builder(spec).optimizer(AdamW::new(1e-3).betas(0.9, 0.95).weight_decay(0.1)).build(world, device)?;
    let stock = LanguageModel::new(blueprint, &fsdp)?;
    stock.load_weights(&mut fsdp, fixture(model))?;
    Ok((fsdp, stock))
}

fn check_greedy(device: &Device) -> Result<()> {
    let all = read_lines(&recorded("greedy.jsonl"));
    for name in MODELS {
        let want = Vec::from_iter(
            all.iter().filter(|line| line["model"] == name).map(|line| [ids(&line["prompt"]), ids(&line["tokens"])]),
        );
        let (mut fsdp, model) = load(&World::alone(), device, name, &ModelOptions::new(1, 96).generation(3, 200))?;
        let mut sampling = Sampling::new(24);
        sampling.temperature = 0.0;
        sampling.repetition_penalty = 1.5;
        let prompts = Vec::from_iter(want.iter().map(|[tokens, _]| Prompt::new(tokens, 0)));
        let got = model.generate(&mut fsdp, &prompts, &sampling)?;
        assert_eq!(got.len(), 4);
        for (got, [_, want]) in got.iter().zip(&want) {
            assert_eq!(got.tokens, *want, "{name}");
        }
    }
    Ok(())
}

#[test]
fn every_family_writes_the_tokens_of_transformers() -> Result<()> {
    check_greedy(&Device::cpu_with_threads(1))
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn every_family_writes_the_tokens_of_transformers_on_cuda() -> Result<()> {
    check_greedy(&Device::cuda(0)?)
}

#[test]
fn grpo_matches_pytorch_on_fixed_samples() -> Result<()> {
    let samples = read_lines(&recorded("samples.jsonl"));
    let train = |world: &World| {
        let device = Device::cpu_with_threads(1);
        let options = ModelOptions::new(2, 40).temperature(0.8);
        let (mut fsdp, model) = load(world, &device, "llama3", &options)?;
        let (mut frozen, reference) = load(world, &device, "llama3", &options.forward_only(true))?;
        let mut reports = Vec::new();
        for step in samples.chunks(8) {
            let bytes = |sample: &Value| Vec::from_iter(sample["prompt"].as_str().unwrap().bytes().map(u32::from));
            let prompts = Vec::from_iter(step.iter().step_by(4).map(bytes));
            let prompts = Vec::from_iter(prompts.iter().map(|tokens| Prompt::new(tokens, 0)));
            let completions = Vec::from_iter(step.iter().map(|sample| {
                let log_probabilities = serde_json::from_value(sample["log_probabilities"].clone()).unwrap();
                Completion::new(ids(&sample["tokens"]), log_probabilities)
            }));
            let rewards = Vec::from_iter(step.iter().map(|sample| sample["reward"].as_f64().unwrap()));
            let reference = Some(Reference::Frozen(&mut frozen, &reference));
            let grpo = Grpo::new().kl_beta(0.5).iterations(2);
            reports.push(grpo.update(&mut fsdp, &model, reference, &prompts, &completions, &rewards)?.report);
        }
        Ok(reports)
    };
    for reports in [1, 3].into_iter().flat_map(|ranks| World::run_threads(ranks, train)) {
        let reports = reports?;
        assert_close(&Vec::from_iter(reports.iter().map(|report| report.loss())), "grpo.jsonl", "loss");
        assert_close(&Vec::from_iter(reports.iter().map(|report| report.grad_norm())), "grpo.jsonl", "grad_norm");
    }
    Ok(())
}

/// With `model`: a fixture whose tokens are bytes.
fn folder_with_model() -> Folder {
    let folder = Folder::new();
    folder.copy(&fixture("llama3"), "model");
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        folder.copy(&fixture("../../released/chats/step-00000005").join(name), "model");
    }
    let mut config: Value = fs::read_to_string(folder.path("model/config.json")).unwrap().parse().unwrap();
    config["eos_token_id"] = json!(256);
    folder.write("model/config.json", config.to_string());
    folder
}

const DPO: &str = "train --model model --objective dpo --data-path @../objectives/pairs.jsonl --no-shuffle --lr 1e-3 \
                   --global-batch-size 3 --lr-decay-style constant --metrics metrics.jsonl";

#[test]
fn dpo_matches_pytorch_also_after_a_resume_on_another_mesh() {
    for (name, flags, later) in [
        ("dpo.jsonl", "--micro-batch-size 2", "--nproc-per-node 3 --tensor-model-parallel-size 3 --recompute"),
        ("dpo-lora.jsonl", "--adapter model/adapter --nproc-per-node 2", "--offload weights"),
    ] {
        let folder = folder_with_model();
        folder.run(&format!("{DPO} {flags} --save run --exit-interval 2"));
        folder.run(&format!("train --load run --save run --metrics metrics.jsonl {later}"));
        for key in ["loss", "grad_norm"] {
            assert_close(&column(&folder.path("metrics.jsonl"), key), name, key);
        }
        let planned = lines(&succeed(&mut folder.command("plan --json --load run")).0.replace('\n', "")).remove(0);
        assert_eq!(planned["memory_bytes"]["reference"].is_u64(), name == "dpo.jsonl");
        assert!(folder.eval("--load run")["valid_accuracy"].as_f64().unwrap() > 0.7);
    }
}

#[test]
fn a_resume_refuses_another_reference_and_another_objective() {
    let folder = folder_with_model();
    folder.run(&format!("{DPO} --save run --exit-interval 1"));
    assert!(folder.refusal("train --load run --save run --objective sft").contains("--objective dpo"));
    let mut weights = fs::read(folder.path("model/model.safetensors")).unwrap();
    *weights.last_mut().unwrap() ^= 1;
    folder.write("model/model.safetensors", weights);
    assert!(folder.refusal("train --load run --save run").contains("other weights than the run began with"));
}

#[test]
fn pairs_are_read_in_the_forms_that_people_have() {
    let folder = Folder::new();
    let [user, good, bad] = [("user", "Hi"), ("assistant", "Yes"), ("assistant", "No")]
        .map(|(role, content)| json!({ "role": role, "content": content }));
    for record in [
        json!({ "prompt": [user], "chosen": [good], "rejected": [bad] }),
        json!({ "prompt": "Hi", "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "chosen": [user, good], "rejected": [user, bad] }),
        json!({ "prompt": [user], "chosen": "Yes", "rejected": "No" }),
        json!({ "instruction": "Hi", "chosen": "Yes", "rejected": "No" }),
        json!({ "conversations": [{ "from": "human", "value": "Hi" }], "chosen": good, "rejected": bad }),
    ] {
        folder.write("pairs.jsonl", record.to_string());
        let shown = succeed(&mut folder.command("data show --objective dpo --data-path pairs.jsonl")).0;
        let sides = ["Yes", "No"].map(|reply| format!("user: Hi<|end|>assistant: ⟦{reply}<|end|>⟧\n"));
        assert!(shown.ends_with(&sides.concat()), "{record}: {shown}");
    }
    assert!(folder.refusal("train --data-path pairs.jsonl --no-save").contains("--objective dpo"));

    let show = "data show --objective dpo --data-path pairs.jsonl";
    folder.write("pairs.jsonl", r#"{"chosen": "A: Hello", "rejected": "A: Hell no"}"#);
    assert!(succeed(&mut folder.command(show)).0.ends_with("A:⟦ Hello<|end|>⟧\nA:⟦ Hell no<|end|>⟧\n"));
    assert!(folder.refusal(&format!("{show} --data-columns prompt=qestion")).contains("no record has the field"));
    folder.write("pairs.jsonl", r#"{"question": "Hi", "chosen": "Yes", "rejected": "No"}"#);
    assert!(folder.refusal(show).contains("the record has no prompt"));
}

/// With prompts, and a command that rewards short completions and copies what it reads to `seen.jsonl`.
fn folder_with_prompts() -> Folder {
    let folder = folder_with_model();
    let record = |number: usize| {
        json!({ "prompt": format!("$(touch x) {}", "ab".repeat(number)), "answer": number }).to_string() + "\n"
    };
    folder.write("prompts.jsonl", String::from_iter((0..7).map(record)));
    folder.write(
        "reward",
        "#!/bin/sh\nwhile read -r line; do printf '%s\\n' \"$line\" >> seen.jsonl; echo -${#line}; done\n",
    );
    fs::set_permissions(folder.path("reward"), std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

const GRPO: &str = "train --model model --objective grpo --data-path prompts.jsonl --global-batch-size 3 --grpo-group-size 4 \
                    --max-new-tokens 6 --lr 1e-2";

#[test]
fn deterministic_grpo_has_no_gap_and_the_same_bits_through_a_resume_on_three_ranks() {
    let folder = folder_with_prompts();
    let run = format!(
        "{GRPO} --reward-command ./reward --deterministic-mode --train-iters 4 --grpo-kl-beta 0.1 --grpo-iterations 2 \
         --temperature 0.9 --seq-length 40"
    );
    folder.run(&format!("{run} --save one --metrics one.jsonl --completions samples.jsonl"));
    let seen = read_lines(&folder.path("seen.jsonl"));
    folder.run(&format!("{run} --save three --metrics three.jsonl --nproc-per-node 3 --exit-interval 2"));
    assert!(folder.refusal("train --load three --save three").contains("--reward-command"));
    folder.run("train --load three --save three --metrics three.jsonl --nproc-per-node 2 --reward-command ./reward");
    assert!(folder.tensors("one") == folder.tensors("three") && folder.steps("one") == [4]);
    for key in ["loss", "reward", "kl"] {
        assert_eq!(column(&folder.path("one.jsonl"), key), column(&folder.path("three.jsonl"), key));
    }
    assert_eq!(column(&folder.path("three.jsonl"), "logprob_gap"), [0.0; 4]);

    let samples = read_lines(&folder.path("samples.jsonl"));
    assert!(samples.len() == 48 && seen.len() == 48 && !folder.path("x").exists());
    for (sample, seen) in samples.iter().zip(&seen) {
        assert!(
            ["prompt", "completion", "record"].iter().all(|&key| sample[key] == seen[key])
                && seen["record"]["answer"].is_u64()
        );
    }
    let rewards = samples[..12].iter().map(|sample| sample["reward"].as_f64().unwrap());
    assert_eq!(column(&folder.path("one.jsonl"), "reward")[0], rewards.sum::<f64>() / 12.0);
}

#[test]
fn a_reward_command_is_no_rank_of_the_job() {
    let folder = folder_with_prompts();
    let mut command = folder.command(&format!("{GRPO} --no-save --train-iters 1 --nproc-per-node 2 --metrics metrics"));
    succeed(command.args(["--reward-command", "while read -r line; do echo ${WORLD_SIZE:-7}; done"]));
    assert_eq!(column(&folder.path("metrics"), "reward"), [7.0]);
}

#[test]
fn a_reward_command_that_fails_ends_the_run_after_a_save() {
    let folder = folder_with_prompts();
    let first_step = "for _ in $(seq 12); do read -r line; echo ${#line}; done; read -r line";
    for (number, (then, cause)) in [
        ("exit 3", "ended (exit status: 3)"),
        ("exec sleep 60", "no answer in 1s"),
        ("echo nan", "\"nan\", which is no finite number"),
        ("yes 1", "more lines than it read"),
    ]
    .into_iter()
    .enumerate()
    {
        let mut command = folder
            .command(&format!("{GRPO} --save run{number} --reward-timeout 1 --nproc-per-node {}", 1 + number % 2));
        let error = fail(command.arg("--reward-command").arg(format!("{first_step}; {then}")));
        assert!(error.contains(cause) && folder.steps(&format!("run{number}")) == [1], "{error}");
    }
    assert!(folder.refusal(&format!("{GRPO} --no-save --reward-field solution")).contains("[\"prompt\", \"answer\"]"));
    folder.write(
        "prompts.jsonl",
        "{\"prompt\": \"a\", \"answer\": 1}\n".repeat(50) + r#"{"prompt": "b", "answer": null}"#,
    );
    let late = folder.refusal(&format!("{GRPO} --no-save --reward-field answer --no-shuffle --train-iters 1"));
    assert!(late.contains("line 51: the field answer of --reward-field is null"), "{late}");
    assert!(folder.refusal("train --reward-field answer").contains("without --objective grpo"));
}

#[test]
fn a_file_of_prompts_gets_the_same_samples_on_any_ranks() {
    let folder = folder_with_prompts();
    let generate = |flags: &str| {
        succeed(&mut folder.command(&format!(
            "generate --model model --prompts prompts.jsonl --samples 2 --seed 1 --max-new-tokens 9 {flags}"
        )))
        .0
    };
    let alone = generate("--samples-at-once 3");
    let samples = lines(&alone);
    assert!(
        samples.len() == 14
            && samples[13]["record"]["answer"] == 6
            && samples[0]["completion"] != samples[1]["completion"]
    );
    assert_eq!(generate("--nproc-per-node 2"), alone);
    assert_eq!(generate("--nproc-per-node 3 --tensor-model-parallel-size 3"), alone);
}

#[test]
fn generate_takes_the_templates_variables_from_its_flag_the_record_or_the_run() {
    let folder = Folder::new();
    let refuses = "{% if mood != 'calm' %}{{ raise_exception('the mood is ' ~ mood) }}{% endif %}";
    let turns = "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}";
    folder.write("t.jinja", [refuses, turns, "{% if add_generation_prompt %}assistant: {% endif %}"].concat());
    folder.write("a.jsonl", r#"{"instruction": "Hi", "output": "Ahoy"}"#);
    let train = "train --model @../chat-model --data-path a.jsonl --save run --chat-template t.jinja";
    folder.run(&format!(r#"{train} --chat-template-kwargs {{"mood":"calm"}}"#));

    let generate = "generate --model run --max-new-tokens 1";
    folder.run(&format!("{generate} --prompt Hi"));
    let refusal = folder.refusal(&format!(r#"{generate} --prompt Hi --chat-template-kwargs {{"mood":"wild"}}"#));
    assert!(refusal.contains("the mood is wild"), "{refusal}");
    folder.write("b.jsonl", r#"{"prompt": "Hi", "chat_template_kwargs": {"mood": "grim"}}"#);
    let refusal = folder.refusal(&format!("{generate} --prompts b.jsonl"));
    assert!(refusal.contains("the mood is grim"), "{refusal}");
}
