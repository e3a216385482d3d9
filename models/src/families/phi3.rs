//! Phi-3, Phi-3.5 and Phi-4: Llama with merged projections, and RoPE that may turn only part of a head.

use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, allow_only_silu};
use crate::decoder::FeedForward;
use crate::fields::Fields;
use crate::rope::RopeReader;

pub(super) const FAMILY: Family = Family {
    model_type: "phi3",
    architecture: "Phi3ForCausalLM",
    expert_names: None,
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "original_max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "pad_token_id": 32_000,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    allow_only_silu(config)?;
    let standard = StandardConfig::read(config)?;
    let rope = RopeReader { may_be_partial: true, ..RopeReader::new(config, standard.head_dim)? };
    let mut block = standard.block(rope.read()?);
    block.attention.qkv.parts = vec![("self_attn.qkv_proj".into(), block.attention.qkv.out_features())];
    block.attention.window = config.optional_size("sliding_window")?;
    let mut mlp = standard.mlp();
    mlp.up.parts = vec![("mlp.gate_up_proj".into(), mlp.up.out_features())];
    block.feed_forward = FeedForward::Mlp(mlp);
    // Its config also has an `embd_pdrop`, which Transformers' model does not use.
    block.residual_dropout = config.probability("resid_pdrop")?;
    Ok(standard.model(block))
}
