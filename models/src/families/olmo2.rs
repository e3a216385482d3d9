//! OLMo 2: norms after each sublayer and not before it, and norms on all queries and on all keys.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, read_attention_bias};
use crate::decoder::Norms;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "olmo2",
    architecture: "Olmo2ForCausalLM",
    expert_names: None,
    defaults: || json!({ "max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "pad_token_id": 1 }),
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut block = standard.read_swiglu_block(config)?;
    read_attention_bias(config, &mut block.attention)?;
    block.attention = standard.with_norms_across_heads(block.attention);
    block.attention_norms = Norms::post(standard.norm("post_attention_layernorm"));
    block.mlp_norms = Norms::post(standard.norm("post_feedforward_layernorm"));
    Ok(standard.model(block))
}
