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
pub(super) fn set_architecture(config: &mut Config, architecture_of: fn(&str) -> Option<&'static str>) {
    let Some(class) = config.get("model_type").and_then(Value::as_str).and_then(architecture_of) else { return };
    let named = config.get("architectures").and_then(|classes| classes[0].as_str());
    // A bare class, such as `Gemma3TextModel`, has no head, and the export has one.
    if named.is_none_or(|named| named.ends_with("Model")) {
        config.insert("architectures".into(), [class].into());
    }
}

/// Writes `rope_parameters`, which Transformers 4 ignores in silence, in that version's spelling too. Transformers 5 reads
/// both.
pub(super) fn spell_rope_for_transformers_4(config: &mut Config) {
    let Some(parameters) = config.get("rope_parameters").and_then(Value::as_object).cloned() else { return };
    // Gemma 3 has a table for each type of layer.
    if let Some(theta) = parameters.get("sliding_attention").and_then(|local| local.get("rope_theta")) {
        config.insert("rope_local_base_freq".into(), theta.clone());
    }
    let mut rope = parameters.get("full_attention").and_then(Value::as_object).unwrap_or(&parameters).clone();
    let rope_type = rope.get("rope_type").or(rope.get("type")).cloned().unwrap_or("default".into());

    let mut move_to_config = |key: &str| {
        if let Some(value) = rope.remove(key).filter(Value::is_number) {
            config.insert(key.into(), value);
        }
    };
    move_to_config("rope_theta");
    move_to_config("partial_rotary_factor");
    if rope_type == "longrope" {
        // Phi-3 takes nothing else in the table than its `type` and its two lists.
        if let Some(length) = rope.remove("original_max_position_embeddings") {
            config.entry("original_max_position_embeddings").or_insert(length);
        }
        rope.remove("rope_type");
        rope.insert("type".into(), rope_type.clone());
    }
    if rope_type != "default" && config.get("rope_scaling").is_none_or(Value::is_null) {
        config.insert("rope_scaling".into(), rope.into());
    }
}

/// Transformers 5 takes either name for the number of experts, and 4 only the one that the family had then.
pub(super) fn spell_experts_for_transformers_4(config: &mut Config) {
    let keys = ["num_local_experts", "num_experts"];
    let Some(count) = keys.iter().find_map(|key| config.get(*key).filter(|count| !count.is_null())).cloned() else {
        return;
    };
    for key in keys {
        config.insert(key.into(), count.clone());
    }
}

/// A generation config for a model that came without one.
pub(super) fn generation_config(config: &Config) -> Config {
    let ids = ["bos_token_id", "eos_token_id", "pad_token_id"].into_iter();
    ids.filter_map(|key| Some((key.into(), config.get(key).filter(|id| !id.is_null())?.clone()))).collect()
}

/// Whether the config's class writes text, or is unknown. A classifier, say, takes no generation config.
pub(super) fn may_generate(config: &Config) -> bool {
    let class = config.get("architectures").and_then(|classes| classes[0].as_str());
    let endings = ["ForCausalLM", "LMHeadModel", "ForConditionalGeneration"];
    class.is_none_or(|class| endings.iter().any(|ending| class.ends_with(ending)))
}
