use clap::{CommandFactory, Parser};
use serde_json::{Value, json};

use super::*;
use crate::cli::{Cli, built_command};

const SIZES: &str = "flatshard train --lr 1 --seq-length 8 --num-layers 2 --hidden-size 192 --num-attention-heads 4 --max-position-embeddings 64 \
                     --vocab-size 1000 --global-batch-size 4";
const LLAMA: &str = "--position-embedding-type rope --swiglu --normalization RMSNorm --disable-bias-linear";

fn translated(line: &str) -> Result<Translation> {
    translate(&built_command(), line.split_whitespace().map(OsString::from).collect())
}

fn value(translation: &Translation, flag: &str) -> String {
    let start = format!("--{flag}=");
    translation.arguments.iter().find_map(|word| word.to_str()?.strip_prefix(&start)).unwrap().to_owned()
}

#[test]
fn flags_choose_the_family_and_its_sizes() {
    for (flags, want) in [
        (String::new(), json!({ "model_type": "gpt2", "n_inner": 768, "vocab_size": 1024, "eos_token_id": 999 })),
        (LLAMA.into(), json!({ "model_type": "llama", "intermediate_size": 512, "tie_word_embeddings": true })),
        (format!("{LLAMA} --num-query-groups 2"), json!({ "num_key_value_heads": 4 })),
        (format!("{LLAMA} --num-query-groups 2 --group-query-attention"), json!({ "num_key_value_heads": 2 })),
        (
            format!("{LLAMA} --tensor-model-parallel-size 3 --num-layers 5"),
            json!({ "vocab_size": 1152, "num_hidden_layers": 5 }),
        ),
        (format!("{LLAMA} --add-qkv-bias"), json!({ "model_type": "qwen2" })),
        (format!("{LLAMA} --qk-layernorm"), json!({ "model_type": "qwen3", "head_dim": 48 })),
        (format!("{LLAMA} --window-size 31,0"), json!({ "model_type": "mistral", "sliding_window": 32 })),
        (format!("{LLAMA} --num-experts 4"), json!({ "model_type": "mixtral", "sliding_window": null })),
        (
            format!("{LLAMA} --num-experts 4 --qk-layernorm"),
            json!({ "model_type": "qwen3_moe", "norm_topk_prob": true }),
        ),
    ] {
        let translation = translated(&format!("{SIZES} {flags}")).unwrap();
        let text = value(&translation, "model");
        let config: Value = text.parse().unwrap();
        assert!(want.as_object().unwrap().iter().all(|(key, value)| config[key] == *value), "{flags}: {config}");
        flatshard_models::Config::from_json(&text).unwrap();
        Cli::try_parse_from(&translation.arguments).unwrap();
    }
}

#[test]
fn megatrons_defaults_come_only_with_its_model_flags() {
    let megatron = translated(&format!("{SIZES} --use-nccl-ub --num-workers 1")).unwrap();
    let crate::cli::Command::Train(args) = Cli::try_parse_from(&megatron.arguments).unwrap().command else { panic!() };
    let flatshard_trainer::settings::Settings { optimizer, run, .. } = &args.settings;
    assert_eq!((optimizer.weight_decay, optimizer.adam_beta2), (0.01, 0.999));
    assert_eq!([run.hidden_dropout, run.attention_dropout], [Some(0.1); 2]);
    assert_eq!(value(&megatron, "precision"), "fp32");
    assert!(megatron.notes[0].ends_with(": --use-nccl-ub --num-workers"));
    assert_eq!(
        translated("flatshard train --lr 1 --use-nccl-ub").unwrap().arguments,
        ["flatshard", "train", "--lr", "1"]
    );
}

#[test]
fn the_last_of_a_repeated_list_wins_and_a_list_from_a_file_stays_whole() {
    for (flags, want) in [("--freeze a b --freeze c", &["c"][..]), ("--freeze a --freeze=b --freeze=c", &["b", "c"])] {
        let arguments = translated(&format!("{SIZES} {flags}")).unwrap().arguments;
        let crate::cli::Command::Train(args) = Cli::try_parse_from(arguments).unwrap().command else { panic!() };
        assert_eq!(args.settings.run.freeze, want);
    }
}

#[test]
fn all_that_would_change_the_result_is_refused_at_once() {
    let flags =
        "--pipeline-model-parallel-size 2 --swiglu --rotary-percent 0.5 --gradient_checkpointing --no-such-flag 3";
    let error = translated(&format!("{SIZES} {flags}")).unwrap_err().to_string();
    for reason in
        ["no pipeline stages", "is GPT-2", "--rotary-percent: no family", "give --recompute", "--no-such-flag"]
    {
        assert!(error.contains(reason), "{error}");
    }
    let first_start = SIZES.replace("--global-batch-size 4", "--load no-such-run --save no-such-run");
    assert!(translated(&first_start).unwrap_err().to_string().starts_with("--global-batch-size"));
    let one_expert = translated(&format!("{SIZES} {LLAMA} --num-experts 4 --moe-router-topk 1"));
    assert!(one_expert.unwrap_err().to_string().contains("could not learn"));
    assert!(translated("flatshard train --model x --swiglu").unwrap_err().to_string().contains("--num-layers"));
}

#[test]
fn no_table_hides_a_flag_of_our_own_or_a_slip_in_one() {
    let root = Cli::command();
    for name in root.find_subcommand("train").unwrap().get_arguments().filter_map(clap::Arg::get_long) {
        let slip = &name[..name.len() - 1];
        assert!(
            [name, slip].iter().all(|name| !matches!(tables::verdict(name, ""), Some(Verdict::Harmless))),
            "{name}"
        );
    }
}
