//! The config files of an export, spelt so that Transformers 4 and 5 both read them rightly.

use serde_json::{Map, Value};

use crate::dtype::DType;

pub(super) type Config = Map<String, Value>;

/// Records the weights' type, which Transformers 5 converts them to on loading, under both its names.
pub(super) fn set_dtype(config: &mut Config, dtype: DType) {
    let name = match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    };
    for key in ["dtype", "torch_dtype"] {
        config.insert(key.into(), name.into());
    }
}

/// Names the model's class, which servers and converters go by.
pub(super) fn set_architecture(config: &mut Config) {
    let class = match config.get("model_type").and_then(Value::as_str) {
        Some("llama") => "LlamaForCausalLM",
        Some("mistral") => "MistralForCausalLM",
        Some("qwen2") => "Qwen2ForCausalLM",
        Some("qwen3") => "Qwen3ForCausalLM",
        Some("gpt2") => "GPT2LMHeadModel",
        _ => return,
    };
    if config.get("architectures").and_then(Value::as_array).is_none_or(Vec::is_empty) {
        config.insert("architectures".into(), [class].into());
    }
}

/// Writes the rotary embedding both as `rope_parameters`, which Transformers 4 ignores in silence, and as
/// `rope_theta` and `rope_scaling`. Where a config has both, they rank as they do in Transformers 5.
pub(super) fn spell_rope_both_ways(config: &mut Config) {
    let table = |key| config.get(key).and_then(Value::as_object).filter(|table| !table.is_empty());
    let mut rope = table("rope_scaling").or(table("rope_parameters")).cloned().unwrap_or_default();
    let theta = [rope.get("rope_theta"), table("rope_parameters").and_then(|table| table.get("rope_theta"))];
    let theta = theta.into_iter().chain([config.get("rope_theta")]).flatten().find(|theta| theta.is_number()).cloned();
    // A table for each kind of layer has no older spelling.
    if rope.values().any(Value::is_object) || (rope.is_empty() && theta.is_none()) {
        return;
    }
    let kind = rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or("default".into());
    rope.insert("rope_type".into(), kind.clone());
    rope.remove("rope_theta");
    config.remove("rope_scaling");
    if kind != "default" {
        config.insert("rope_scaling".into(), rope.clone().into());
    }
    if let Some(theta) = theta {
        config.insert("rope_theta".into(), theta.clone());
        rope.insert("rope_theta".into(), theta);
    }
    config.insert("rope_parameters".into(), rope.into());
}

/// A generation config for a model that came without one.
pub(super) fn generation_config(config: &Config) -> Config {
    let ids = ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter();
    ids.filter_map(|key| Some((key.into(), config.get(key).filter(|id| !id.is_null())?.clone()))).collect()
}
