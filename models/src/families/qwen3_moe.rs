//! Qwen3-MoE: Qwen3 with a mixture of experts in most blocks.

use flatshard_checkpoints::hf::ExpertNames;
use flatshard_kernels::{Error, Result};
use serde_json::{Value, json};

use super::family::{Family, ModelShape};
use super::qwen3::read_block;
use super::standard::StandardConfig;
use crate::decoder::FeedForward;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "qwen3_moe",
    architecture: "Qwen3MoeForCausalLM",
    expert_names: Some(ExpertNames::USUAL),
    defaults: || {
        json!({
            "max_position_embeddings": 32_768,
            "num_key_value_heads": 4,
            "sliding_window": 4096,
            "intermediate_size": 6144,
            "moe_intermediate_size": 768,
            "num_experts": 128,
            "num_experts_per_tok": 8,
            "router_aux_loss_coef": 0.001,
            "decoder_sparse_step": 1,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    let standard = StandardConfig::read(config)?;
    let mut block = read_block(&standard, config)?;
    if config.switch("use_sliding_window")? {
        block.attention.window = config.nullable_size("sliding_window")?;
    }
    let experts = standard.read_experts(config, config.size("moe_intermediate_size")?)?;
    let experts = experts.norm_topk_prob(config.switch("norm_topk_prob")?);

    let mut model = standard.model(block);
    let sparse_step = config.size("decoder_sparse_step")?;
    let dense_layers = mlp_only_layers(config)?;
    for (layer, block) in model.decoder.blocks.iter_mut().enumerate() {
        if (layer + 1).is_multiple_of(sparse_step) && !dense_layers.contains(&(layer as u64)) {
            block.feed_forward = FeedForward::Experts(experts.clone());
        }
    }
    Ok(model)
}

fn mlp_only_layers(config: Fields) -> Result<Vec<u64>> {
    let Some(value) = config.get("mlp_only_layers") else { return Ok(Vec::new()) };
    let layers = value.as_array().and_then(|layers| layers.iter().map(Value::as_u64).collect());
    layers.ok_or_else(|| Error::invalid(format_args!("mlp_only_layers must list numbers of layers, not {value}")))
}
