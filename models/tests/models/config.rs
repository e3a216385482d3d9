use flatshard_fsdp::{ModelSpec, Options, Plan};
use flatshard_kernels::Result;
use flatshard_models::{Blueprint, Config, ModelOptions};
use serde_json::{Value, json};

pub fn small(changes: Value) -> Result<Config> {
    let mut config = json!({
        "model_type": "llama", "vocab_size": 31, "hidden_size": 12, "intermediate_size": 20, "num_hidden_layers": 2,
        "num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.3,
        "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 6,
    });
    changes.as_object().unwrap().iter().for_each(|(key, value)| config[key] = value.clone());
    Config::from_json(&config.to_string())
}

#[test]
fn what_changes_the_math_and_is_not_supported_is_refused_by_name() {
    let cases = [
        (json!({ "model_type": "gemma" }), "model_type is \"gemma\""),
        (json!({ "hidden_act": "gelu" }), "hidden_act = \"gelu\""),
        (json!({ "rope_scaling": { "type": "dynamic", "factor": 4 } }), "rope_scaling: rope_type \"dynamic\""),
        (
            json!({ "rope_scaling": { "type": "longrope", "short_factor": [1] } }),
            "rope_scaling: short_factor must list 3",
        ),
        (json!({ "model_type": "gemma3_text", "final_logit_softcapping": 30 }), "final_logit_softcapping = 30"),
        (
            json!({ "model_type": "gemma3", "text_config": { "model_type": "gemma3_text" } }),
            "model_type is \"gemma3\", which",
        ),
        (json!({ "rope_parameters": { "rope_type": "llama3" } }), "rope_parameters: low_freq_factor is missing"),
        (json!({ "rope_theta": 1e4, "rope_parameters": { "rope_theta": 5e5 } }), "rope_theta is 10000, but 500000"),
        (
            json!({ "rope_parameters": { "rope_type": "default", "type": "yarn" } }),
            "rope_parameters: type is \"yarn\", but",
        ),
        (json!({ "partial_rotary_factor": 0.5 }), "partial_rotary_factor = 0.5"),
        (json!({ "attention_dropout": 1.5 }), "attention_dropout must be a probability"),
        (json!({ "quantization_config": {} }), "quantization_config"),
        (json!({ "num_key_value_heads": 3 }), "num_attention_heads (2) must be a multiple"),
        (json!({ "hidden_size": 0 }), "hidden_size must be a whole number"),
        (json!({ "vocab_size": null }), "vocab_size is missing"),
        (json!({ "head_dim": 512 }), "a head size (head_dim) of 512"),
        (json!({ "model_type": "mistral", "layer_types": ["linear", "linear"] }), "\"linear\" in layer_types"),
        (json!({ "model_type": "gpt2", "scale_attn_by_inverse_layer_idx": true }), "scale_attn_by_inverse_layer_idx"),
    ];
    for (changes, want) in cases {
        let message = small(changes).unwrap_err().to_string();
        assert!(message.starts_with(want), "{message}");
    }
}

/// All that the error for an unknown one lists.
pub fn model_types() -> Vec<String> {
    let message = small(json!({ "model_type": "unknown" })).unwrap_err().to_string();
    let (_, list) = message.split_once("the supported types are ").unwrap();
    list.split(", ").map(str::to_owned).collect()
}

#[test]
fn yarn_extends_the_context_that_the_config_states() {
    let config = small(json!({ "max_position_embeddings": 256, "rope_scaling": { "type": "yarn", "factor": 4 } }));
    assert_eq!(config.unwrap().max_positions(), 1024);
}

#[test]
fn published_models_have_their_published_sizes() {
    let count = |config: Value| {
        let config = Config::from_json(&config.to_string()).unwrap();
        Blueprint::new(&mut ModelSpec::new(), &config, &ModelOptions::new(1, 8)).unwrap().parameter_count()
    };
    assert_eq!(count(json!({ "model_type": "gpt2" })), 124_439_808);
    let mistral_7b = json!({
        "model_type": "mistral", "vocab_size": 32000, "hidden_size": 4096, "intermediate_size": 14336,
        "num_hidden_layers": 32, "num_attention_heads": 32,
    });
    assert_eq!(count(mistral_7b), 7_241_732_096);
    let gemma3_1b = json!({
        "model_type": "gemma3_text", "vocab_size": 262_144, "hidden_size": 1152, "intermediate_size": 6912,
        "num_hidden_layers": 26, "num_attention_heads": 4, "num_key_value_heads": 1,
    });
    assert_eq!(count(gemma3_1b), 999_885_952);
    let phi4_mini = json!({
        "model_type": "phi3", "vocab_size": 200_064, "hidden_size": 3072, "intermediate_size": 8192,
        "num_hidden_layers": 32, "num_attention_heads": 24, "num_key_value_heads": 8, "tie_word_embeddings": true,
    });
    assert_eq!(count(phi4_mini), 3_836_021_760);
    let olmo2_7b = json!({
        "model_type": "olmo2", "vocab_size": 100_352, "hidden_size": 4096, "intermediate_size": 11008,
        "num_hidden_layers": 32, "num_attention_heads": 32,
    });
    assert_eq!(count(olmo2_7b), 7_298_617_344);
    let smollm3 = json!({
        "model_type": "smollm3", "vocab_size": 128_256, "hidden_size": 2048, "intermediate_size": 11008,
        "num_hidden_layers": 36, "num_attention_heads": 16,
    });
    assert_eq!(count(smollm3), 3_075_098_624);
}

#[test]
fn no_pair_of_odd_values_makes_reading_or_planning_panic() {
    let keys = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads num_key_value_heads head_dim \
                max_position_embeddings sliding_window pad_token_id rope_theta rope_scaling layer_types n_inner \
                rope_parameters partial_rotary_factor no_rope_layers sliding_window_pattern";
    let keys: Vec<_> = keys.split_whitespace().collect();
    let values =
        [json!(0), json!(-1), json!(1), json!(1 << 24), json!(u64::MAX), json!(0.5), json!("x"), json!([]), json!({})];
    let mut outcomes = [0, 0];
    for model_type in model_types() {
        for (index, first) in keys.iter().enumerate() {
            for (second, value) in keys[index..].iter().flat_map(|key| values.iter().map(move |value| (key, value))) {
                let planned =
                    small(json!({ "model_type": model_type, *first: value, *second: value })).and_then(|config| {
                        let mut spec = ModelSpec::new();
                        Blueprint::new(&mut spec, &config, &ModelOptions::new(1, 8))?;
                        Plan::new(&spec, &Options::new(), 2, 2)
                    });
                outcomes[usize::from(planned.is_ok())] += 1;
            }
        }
    }
    assert!(outcomes.iter().all(|&count| count > 100), "{outcomes:?}");
}
