//! `flatshard plan`, settings from a file, and completions.

use flatshard::models::{Blueprint, Config, ModelOptions};
use flatshard::{ModelSpec, Options, Plan};
use serde_json::{Value, json};

use crate::support::{Folder, column, fail, fixture, succeed};

pub fn plan(folder: &Folder, flags: &str) -> Value {
    succeed(&mut folder.command(&format!("plan --json {flags}"))).0.parse().unwrap()
}

fn folder_with_12b_model() -> Folder {
    let config = json!({
        "model_type": "mistral", "vocab_size": 131_072, "hidden_size": 5120, "intermediate_size": 14336, "head_dim": 128,
        "num_hidden_layers": 40, "num_attention_heads": 32, "num_key_value_heads": 8, "tie_word_embeddings": false,
    });
    let folder = Folder::new();
    folder.write("12b.json", config.to_string());
    folder
}

#[test]
fn the_plan_is_what_a_run_allocates() {
    for flags in [
        "",
        "--model @gpt2 --mock-data --nproc-per-node 3 --precision bf16 --recompute --micro-batch-size 2",
        "--model @qwen3 --mock-data --nproc-per-node 4 --replicas 2 --deterministic-mode --optimizer sgd --freeze layers.0",
    ] {
        let folder = Folder::new();
        let flags = format!("{flags} --seq-length 16 --train-iters 1 --metrics metrics --save run");
        let plan = plan(&folder, &flags);
        assert!(!folder.path("metrics").exists() && !folder.path("run").exists());
        succeed(&mut folder.command(&format!("train {flags}")));
        assert_eq!(column(&folder.path("metrics"), "peak_memory_bytes"), [plan["peak_memory_bytes"].as_f64().unwrap()]);
        let kinds = plan["memory_bytes"].as_object().unwrap().values().map(|bytes| bytes.as_u64().unwrap());
        assert_eq!(plan["peak_memory_bytes"], kinds.sum::<u64>());
    }
}

#[test]
fn a_plan_for_the_cpu_ignores_the_gpus_memory_as_a_run_does() {
    let plan = plan(&Folder::new(), "--device cpu --gpu-memory 1KiB");
    assert!(plan["device"] == "cpu" && plan["fits"] == true, "{plan}");
}

#[test]
fn a_12b_model_takes_the_bytes_of_the_formulas_on_32_and_64_gpus() {
    let folder = folder_with_12b_model();
    let parameters = 12_247_782_400.0;
    for nodes in [4, 8] {
        let plan = plan(&folder, &format!("--model 12b.json --nproc-per-node 8 --nnodes {nodes} --gpu-memory 80"));
        let ranks = f64::from(8 * nodes);
        assert_eq!((plan["parameters"].as_f64(), plan["precision"].as_str()), (Some(parameters), Some("bf16")));
        let formulas = [
            ("no_shard", 18.0),
            ("optim", 6.0 + 12.0 / ranks),
            ("optim_grads", 2.0 + 16.0 / ranks),
            ("optim_grads_params", 18.0 / ranks),
        ];
        for (strategy, per_parameter) in formulas {
            let mut ways = plan["strategies"].as_array().unwrap().iter();
            let way = ways.find(|way| way["flags"].as_str().unwrap().ends_with(strategy)).unwrap();
            let kinds = ["compute_weights", "main_weights", "main_grad", "optimizer_state"];
            let state: f64 = kinds.iter().map(|kind| way["memory_bytes"][kind].as_f64().unwrap()).sum();
            assert!((state / parameters / per_parameter - 1.0).abs() < 1e-3, "{strategy}: {state}");
        }
    }
}

#[test]
fn the_flags_that_are_advised_fit_and_recompute_only_when_they_must() {
    let folder = folder_with_12b_model();
    let job = |memory| {
        format!(
            "--model 12b.json --nproc-per-node 8 --nnodes 4 --seq-length 4096 --global-batch-size 256 --gpu-memory {memory}"
        )
    };
    for (memory, recomputes) in [("80GiB", false), ("24GiB", true)] {
        let advice = plan(&folder, &job(memory))["fastest_flags"].as_str().unwrap().to_owned();
        assert_eq!(advice.contains("--recompute"), recomputes, "{advice}");
        assert_eq!(plan(&folder, &format!("{} {advice}", job(memory)))["fits"], true);
        assert!(succeed(&mut folder.command(&format!("plan {}", job(memory)))).0.trim_end().ends_with(&advice));
    }
    assert_eq!(plan(&folder, &job("2GiB"))["fastest_flags"], Value::Null);
    assert!(succeed(&mut folder.command(&format!("plan {}", job("2GiB")))).0.contains("none fits; "));
}

const SETTINGS: &str = "mock-data = true\nnproc_per_node = 2\nno_overlap = false\nfreeze = ['layers.0', '*norm']\n\n\
                        [training] # ü\ntrain_iters = 3e0\nseq-length = 1_6\nlr = 1e-3\nmetrics = '-$(m) 1.jsonl'";

#[test]
fn a_file_of_settings_equals_its_flags_and_the_command_line_wins() {
    let folder = Folder::new();
    folder.write("run.toml", SETTINGS);
    let flags = "--mock-data --nproc-per-node 2 --freeze layers.0 *norm --seq-length 16 --metrics flags.jsonl";
    for (on_top, same) in
        [("", "--train-iters 3 --lr 1e-3"), ("--train-samples 16 --lr=0.01", "--train-iters 2 --lr 0.01")]
    {
        succeed(&mut folder.command(&format!("train --config run.toml {on_top}")));
        succeed(&mut folder.command(&format!("train {flags} {same}")));
        assert_eq!(column(&folder.path("-$(m) 1.jsonl"), "loss"), column(&folder.path("flags.jsonl"), "loss"));
    }
    // With a size given, since the free memory changes between two calls.
    let plan = |flags: &str| plan(&folder, &format!("--gpu-memory 80 {flags}"));
    assert_eq!(
        plan("--freeze embed_tokens --config=run.toml"),
        plan("--nproc-per-node 2 --seq-length 16 --freeze embed_tokens")
    );

    let windows = format!("\u{FEFF}{}\r\n\r\n", SETTINGS.replace('\n', "\r\n"));
    let clean = plan(flags);
    for saved in [windows.encode_utf16().flat_map(u16::to_le_bytes).collect(), windows.into_bytes()] {
        folder.write("saved.toml", saved);
        assert_eq!(plan("--config saved.toml"), clean);
    }
}

#[test]
fn a_bad_file_of_settings_is_explained_with_its_line() {
    let folder = Folder::new();
    for (line, cause) in [
        ("seq-lenght = 8", "did you mean \"seq-length\"?"),
        ("lr = -1", "invalid value '-1' for '--lr"),
        ("lr = [1, 2]", "one value, not a list"),
        ("pack = 'yes'", "true or false"),
        ("seed = true", "a number or a text"),
        ("train_iters = 4", "set twice"),
        ("epochs = 1", "cannot be used with"),
        ("config = 'bad.toml'", "no setting"),
        ("model = gpt2", "quoted"),
        (&format!("lr = {}", "[".repeat(100_000)), ""),
    ] {
        folder.write("bad.toml", format!("train-iters = 3\n{line}"));
        let error = fail(&mut folder.command("train --config bad.toml"));
        assert!(error.contains("bad.toml, line 2: ") && error.contains(cause), "{error}");
    }
    assert!(fail(&mut folder.command("train --config missing.toml")).contains("missing.toml"));
}

#[test]
fn completions_know_the_commands_and_their_flags() {
    for shell in ["bash", "zsh", "fish"] {
        let (script, _) = succeed(&mut Folder::new().command(&format!("completions {shell}")));
        assert!(
            ["save-interval", "max-shard-size", "optim_grads_params"].iter().all(|word| script.contains(word)),
            "{shell}"
        );
    }
}

#[test]
fn the_benchmark_models_have_under_a_thousandth_of_padding_on_8_ranks() {
    for size in ["135m", "1b", "3b", "8b"] {
        let path = format!("{}/benches/models/llama-{size}.json", env!("CARGO_MANIFEST_DIR"));
        let config = Config::from_json(&std::fs::read_to_string(path).unwrap()).unwrap();
        let mut spec = ModelSpec::new();
        Blueprint::new(&mut spec, &config, &ModelOptions::new(1, 8)).unwrap();
        let padding = Plan::new(&spec, &Options::new(), 8, 2).unwrap().padding();
        assert!(padding < 1e-3, "{size}: {padding}");
    }
}

#[test]
fn a_settings_file_finds_paths_in_the_home_folder() {
    let folder = Folder::new();
    folder.copy(&fixture("llama"), "base");
    folder.write("a.toml", "model = '~/base'");
    let (text, _) = succeed(folder.command("plan --config a.toml --json").env("HOME", folder.path("")));
    assert_eq!(text.parse::<Value>().unwrap()["memory_bytes"], plan(&folder, "--model base")["memory_bytes"]);
}
