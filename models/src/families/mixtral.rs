//! Mixtral: Mistral with a mixture of experts in every block.

use flatshard_checkpoints::hf::ExpertNames;
use flatshard_kernels::Result;
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, allow_only_silu};
use crate::decoder::FeedForward;
use crate::fields::Fields;
use crate::rope::RopeReader;

pub(super) const FAMILY: Family = Family {
    model_type: "mixtral",
    architecture: "MixtralForCausalLM",
    expert_names: Some(ExpertNames { module: "block_sparse_moe", projections: ["w1", "w3", "w2"] }),
    defaults: || {
        json!({
            "max_position_embeddings": 131_072,
            "num_key_value_heads": 8,
            "rms_norm_eps": 1e-5,
            "num_experts": 8,
            "num_experts_per_tok": 2,
            "router_aux_loss_coef": 0.001,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    allow_only_silu(config)?;
    config.allow_only("router_jitter_noise", &[json!(0)])?;
    let standard = StandardConfig::read(config)?;
    let rope = RopeReader { default_theta: 1_000_000.0, ..RopeReader::new(config, standard.head_dim)? };
    let mut block = standard.block(rope.read()?);
    block.attention.window = config.optional_size("sliding_window")?;
    block.feed_forward = FeedForward::Experts(standard.read_experts(config, standard.intermediate_size)?);
    Ok(standard.model(block))
}
