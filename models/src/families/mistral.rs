//! Mistral: Llama with a sliding window.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::StandardConfig;
use crate::fields::Fields;
use crate::windows::set_windows;

pub(super) const FAMILY: Family = Family {
    model_type: "mistral",
    architecture: "MistralForCausalLM",
    expert_names: None,
    defaults: || json!({ "max_position_embeddings": 131_072, "num_key_value_heads": 8, "sliding_window": 4096 }),
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut model = standard.model(standard.read_swiglu_block(config)?);
    set_windows(config, &mut model.decoder.blocks, |_| true)?;
    Ok(model)
}
