//! GPT-2: LayerNorm, learned positions and GELU, with weights stored as `[in, out]`.

use flatshard_kernels::{Result, ensure};
use flatshard_layers::{
    Activation, AttentionConfig, BlockConfig, DecoderConfig, EmbeddingConfig, HeadConfig, LearnedPositions,
    LinearConfig, MlpConfig, NormConfig, NormKind, Norms,
};
use serde_json::json;

use super::family::{Family, ModelShape};
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    defaults: || {
        json!({
            "vocab_size": 50_257,
            "n_embd": 768,
            "n_head": 12,
            "n_layer": 12,
            "n_positions": 1024,
            "layer_norm_epsilon": 1e-5,
            "initializer_range": 0.02,
            "tie_word_embeddings": true,
        })
    },
    read,
};

fn read(config: Fields) -> Result<ModelShape> {
    config.allow_only("activation_function", &[json!("gelu_new"), json!("gelu_pytorch_tanh"), json!("gelu_fast")])?;
    config.allow_only("scale_attn_weights", &[json!(true)])?;
    config.allow_only("scale_attn_by_inverse_layer_idx", &[json!(false)])?;
    config.allow_only("add_cross_attention", &[json!(false)])?;
    // Transformers takes each of these under two names.
    let key = |usual: &'static str, own| if config.get(usual).is_some() { usual } else { own };
    let hidden = config.size(key("hidden_size", "n_embd"))?;
    let heads = config.size(key("num_attention_heads", "n_head"))?;
    let layers = config.layer_count(key("num_hidden_layers", "n_layer"))?;
    let positions = config.size(key("max_position_embeddings", "n_positions"))?;
    ensure!(hidden.is_multiple_of(heads), "n_embd ({hidden}) must be a multiple of n_head ({heads})");
    let inner = config.optional_size("n_inner")?.unwrap_or(4 * hidden);
    let eps = config.number("layer_norm_epsilon")? as f32;
    let init_std = config.number("initializer_range")? as f32;
    // Weights whose output joins the residual stream start smaller.
    let output_std = init_std / ((2 * layers) as f32).sqrt();

    let norm = |name| NormConfig { name, kind: NormKind::Layer, width: hidden, eps };
    let conv1d = |name, inputs, outputs, init_std| LinearConfig {
        bias: true,
        is_transposed: true,
        ..LinearConfig::new(inputs, &[(name, outputs)], init_std)
    };
    let block = BlockConfig {
        attention_norms: Norms::Pre(norm("ln_1")),
        attention: AttentionConfig {
            heads,
            kv_heads: heads,
            head_dim: hidden / heads,
            qkv: conv1d("attn.c_attn", hidden, 3 * hidden, init_std),
            qk_norm: None,
            rope: None,
            window: None,
            softmax_scale: None,
            out: conv1d("attn.c_proj", hidden, hidden, output_std),
        },
        mlp_norms: Norms::Pre(norm("ln_2")),
        mlp: MlpConfig {
            up: conv1d("mlp.c_fc", hidden, inner, init_std),
            activation: Activation::Gelu,
            down: conv1d("mlp.c_proj", inner, hidden, output_std),
        },
    };
    let decoder = DecoderConfig {
        embedding: EmbeddingConfig {
            name: "transformer.wte.weight",
            vocab_size: config.size("vocab_size")?,
            hidden_size: hidden,
            init_std,
            padding_idx: None,
            positions: Some(LearnedPositions { name: "transformer.wpe.weight", count: positions }),
            scale: None,
        },
        blocks_name: "transformer.h",
        blocks: vec![block; layers],
        head: HeadConfig {
            norm: norm("transformer.ln_f"),
            weight: "lm_head.weight",
            is_tied: config.switch("tie_word_embeddings")?,
        },
    };
    Ok(ModelShape { decoder, max_positions: positions })
}
