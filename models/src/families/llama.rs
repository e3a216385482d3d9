//! Llama, from the first to 3.3, and the many models that use its config, such as SmolLM2.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, read_attention_bias};
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    expert_names: None,
    defaults: || json!({ "max_position_embeddings": 2048 }),
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut block = standard.read_swiglu_block(config)?;
    read_attention_bias(config, &mut block.attention)?;
    block.feed_forward = standard.read_mlp(config)?;
    Ok(standard.model(block))
}
