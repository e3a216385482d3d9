//! Gemma 3's text model: norms on both sides of each sublayer, GeGLU, and five local blocks to each global one.

use flatshard_kernels::{Result, ensure};
use flatshard_layers::{Activation, NormKind, RopeConfig};
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::{StandardConfig, read_attention_bias};
use crate::decoder::{FeedForward, Norms};
use crate::fields::Fields;
use crate::rope::RopeReader;
use crate::windows::set_windows;

pub(super) const FAMILY: Family = Family {
    model_type: "gemma3_text",
    architecture: "Gemma3ForCausalLM",
    expert_names: None,
    defaults: || {
        json!({
            "vocab_size": 262_208,
            "num_attention_heads": 8,
            "num_key_value_heads": 4,
            "head_dim": 256,
            "max_position_embeddings": 131_072,
            "tie_word_embeddings": true,
            "pad_token_id": 0,
            "query_pre_attn_scalar": 256,
            "sliding_window": 4096,
            "sliding_window_pattern": 6,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    config.allow_only("hidden_activation", &[json!("gelu_pytorch_tanh"), json!("gelu_new")])?;
    config.allow_only("attn_logit_softcapping", &[json!(null)])?;
    config.allow_only("final_logit_softcapping", &[json!(null)])?;
    config.allow_only("use_bidirectional_attention", &[json!(false)])?;
    let standard = StandardConfig { norm_kind: NormKind::ZeroCenteredRms, ..StandardConfig::read(config)? };
    let [global_rope, local_rope] = ropes(config, standard.head_dim)?;

    let mut block = standard.block(global_rope);
    let sandwich = |pre, post| Norms { pre: Some(standard.norm(pre)), post: Some(standard.norm(post)) };
    block.attention_norms = sandwich("input_layernorm", "post_attention_layernorm");
    block.mlp_norms = sandwich("pre_feedforward_layernorm", "post_feedforward_layernorm");
    read_attention_bias(config, &mut block.attention)?;
    block.attention = standard.with_norms_per_head(block.attention);
    block.attention.softmax_scale = Some(config.positive("query_pre_attn_scalar")?.sqrt().recip() as f32);
    let mut mlp = standard.mlp();
    mlp.activation = Activation::GeluTanh;
    block.feed_forward = FeedForward::Mlp(mlp);

    let mut model = standard.model(block);
    model.decoder.embedding.scale = Some((standard.hidden_size as f32).sqrt());
    ensure!(!config.is_null("sliding_window"), "sliding_window must be a number, not null");
    let pattern = config.size("sliding_window_pattern")?;
    set_windows(config, &mut model.decoder.blocks, |layer| !(layer + 1).is_multiple_of(pattern))?;
    for block in &mut model.decoder.blocks {
        if block.attention.window.is_some() {
            block.attention.rope = Some(local_rope.clone());
        }
    }
    Ok(model)
}

/// The RoPE of the global blocks, and that of the local ones.
fn ropes(config: Fields, head_dim: usize) -> Result<[RopeConfig; 2]> {
    let usual = RopeReader::new(config, head_dim)?;
    let is_flat = usual.parameters.is_some_and(|table| table.get("rope_type").or(table.get("rope_theta")).is_some());
    ensure!(!is_flat, "rope_parameters must hold one table for full_attention and one for sliding_attention");
    let table_of = |layer_type| usual.parameters.map_or(Ok(None), |tables| tables.object(layer_type));
    let global = RopeReader { parameters: table_of("full_attention")?, default_theta: 1_000_000.0, ..usual };
    let local = RopeReader {
        parameters: table_of("sliding_attention")?,
        scaling: None,
        theta_key: "rope_local_base_freq",
        ..usual
    };
    Ok([global.read()?, local.read()?])
}
