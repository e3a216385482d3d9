//! OLMoE: Llama with norms on all queries and on all keys, and a mixture of experts in every block.

use flatshard_checkpoints::hf::ExpertNames;
use flatshard_kernels::Result;
use serde_json::{Value, json};

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, read_attention_bias};
use crate::decoder::FeedForward;
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "olmoe",
    architecture: "OlmoeForCausalLM",
    expert_names: Some(ExpertNames::USUAL),
    defaults: || {
        json!({
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "pad_token_id": 1,
            "num_experts": 64,
            "num_experts_per_tok": 8,
            "router_aux_loss_coef": 0.01,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    config.allow_only("clip_qkv", &[Value::Null])?;
    let standard = StandardConfig::read(config)?;
    let mut block = standard.read_swiglu_block(config)?;
    read_attention_bias(config, &mut block.attention)?;
    block.attention = standard.with_norms_across_heads(block.attention);
    let experts = standard.read_experts(config, standard.intermediate_size)?;
    block.feed_forward = FeedForward::Experts(experts.norm_topk_prob(config.switch("norm_topk_prob")?));
    Ok(standard.model(block))
}
