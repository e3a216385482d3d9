//! Qwen3: Llama with a norm on each head's queries and keys.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::qwen2::read_windows;
use super::standard::{StandardConfig, read_attention_bias};
use crate::decoder::BlockConfig;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3",
    architecture: "Qwen3ForCausalLM",
    expert_names: None,
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 32,
            "sliding_window": 4096,
            "max_window_layers": 28,
            "head_dim": 128,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut model = standard.model(read_block(&standard, config)?);
    read_windows(config, &mut model)?;
    Ok(model)
}

pub(super) fn read_block(standard: &StandardConfig, config: Fields) -> Result<BlockConfig> {
    let mut block = standard.read_swiglu_block(config)?;
    read_attention_bias(config, &mut block.attention)?;
    block.attention = standard.with_norms_per_head(block.attention);
    Ok(block)
}
