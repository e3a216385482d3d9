//! Compares the saved arguments of Megatron's training script with the model, where no tensor's shape would differ.

use serde_json::Value;

use super::plan::Architecture;
use crate::error::{Error, Result, failure};

/// Switches with which the same tensors compute what no family does.
const UNCONVERTED: [&str; 5] =
    ["rotary_interleaved", "apply_residual_connection_post_layernorm", "squared_relu", "quick_geglu", "qk_l2_norm"];

/// A setting that either side leaves out is not compared.
pub(super) fn check(args: &Value, model: &Architecture) -> Result<()> {
    if let Some(name) = UNCONVERTED.iter().find(|name| args[name] == true) {
        return Err(unconverted(&name.replace('_', "-")));
    }
    if let Some(heads) = args["num_attention_heads"].as_u64().filter(|&heads| heads != model.heads as u64) {
        return Err(failure(format_args!(
            "the source has {heads} attention heads, and the model {}; give --model the model that it was trained as",
            model.heads
        )));
    }
    let config = &model.config;
    let epsilon = args["layernorm_epsilon"].as_f64().or(args["norm_epsilon"].as_f64());
    compare("norm-epsilon", epsilon, config["rms_norm_eps"].as_f64().or(config["layer_norm_epsilon"].as_f64()))?;
    check_rope(args, config)?;
    if args["num_experts"].is_number() { check_router(args, config) } else { Ok(()) }
}

fn check_rope(args: &Value, config: &Value) -> Result<()> {
    let setting = |key: &str| config[key].as_f64().or(config["rope_parameters"][key].as_f64());
    compare("rotary-base", args["rotary_base"].as_f64(), setting("rope_theta"))?;
    if args["position_embedding_type"] != "rope" {
        return Ok(());
    }
    compare("rotary-percent", args["rotary_percent"].as_f64(), setting("partial_rotary_factor").or(Some(1.0)))?;

    // Megatron scales as Llama 3 does, or else linearly. A factor of 1 is no scaling.
    let factor = if args["use_rope_scaling"] == true {
        args["rope_scaling_factor"].as_f64()
    } else {
        args["rotary_seq_len_interpolation_factor"].as_f64().or(Some(1.0))
    };
    let model_factor = config["rope_scaling"]["factor"].as_f64().or(config["rope_parameters"]["factor"].as_f64());
    compare("rope-scaling-factor", factor, model_factor.or(Some(1.0)))
}

fn check_router(args: &Value, config: &Value) -> Result<()> {
    if let Some(function) = args["moe_router_score_function"].as_str().filter(|&function| function != "softmax") {
        return Err(unconverted(&format!("moe-router-score-function {function}")));
    }
    compare("moe-router-topk", args["moe_router_topk"].as_f64(), config["num_experts_per_tok"].as_f64())?;
    // A softmax after the top k is the same as renormalising their probabilities, which Mixtral always does.
    let renormalizes = if config["model_type"] == "mixtral" { Some(true) } else { config["norm_topk_prob"].as_bool() };
    match args["moe_router_pre_softmax"].as_bool() {
        Some(pre_softmax) if renormalizes == Some(pre_softmax) => Err(failure(format_args!(
            "the source was trained {} --moe-router-pre-softmax; give it a model whose norm_topk_prob is {}",
            if pre_softmax { "with" } else { "without" },
            !pre_softmax
        ))),
        _ => Ok(()),
    }
}

fn compare(flag: &str, source: Option<f64>, model: Option<f64>) -> Result<()> {
    match (source, model) {
        // A config may have been written from an fp32 value.
        (Some(source), Some(model)) if source as f32 != model as f32 => Err(failure(format_args!(
            "the source has a --{flag} of {source}, and the model {model}; give the source's"
        ))),
        _ => Ok(()),
    }
}

fn unconverted(flag: &str) -> Error {
    failure(format_args!("the source was trained with --{flag}, which the import does not convert"))
}
