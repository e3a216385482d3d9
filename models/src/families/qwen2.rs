//! Qwen2 and Qwen2.5: Llama with biases on queries, keys and values.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::StandardConfig;
use crate::fields::Fields;
use crate::windows::set_windows;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen2",
    architecture: "Qwen2ForCausalLM",
    expert_names: None,
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 32,
            "sliding_window": 4096,
            "max_window_layers": 28,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut block = standard.read_swiglu_block(config)?;
    block.attention.qkv.bias = true;
    let mut model = standard.model(block);
    read_windows(config, &mut model)?;
    Ok(model)
}

/// The first `max_window_layers` blocks see all tokens, and the rest a window.
pub(super) fn read_windows(config: Fields, model: &mut ModelShape) -> Result<()> {
    if !config.switch("use_sliding_window")? {
        return Ok(());
    }
    let full_layers = config.number("max_window_layers")? as usize;
    set_windows(config, &mut model.decoder.blocks, |layer| layer >= full_layers)
}
