//! GPT-2: LayerNorm, learned positions and GELU, with weights stored as `[in, out]`.

use flatshard_kernels::{Result, ensure};
use flatshard_layers::{Activation, AttentionConfig, EmbeddingConfig, LinearConfig, MlpConfig, NormConfig};
use serde_json::json;

use super::family::{Family, ModelShape};
use super::standard::lm_head;
use crate::decoder::{BlockConfig, DecoderConfig, FeedForward, Norms};
use crate::fields::Fields;

pub(super) const FAMILY: Family = Family {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    expert_names: None,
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
            "attn_pdrop": 0.1,
            "embd_pdrop": 0.1,
            "resid_pdrop": 0.1,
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

    let norm = |name| NormConfig::layer(name, hidden, eps);
    let conv1d =
        |name, inputs, outputs, init_std| LinearConfig::new(name, inputs, outputs).transposed(true).init_std(init_std);
    let mut attention = AttentionConfig::causal("attn", hidden, heads).dropout(config.probability("attn_pdrop")?);
    attention.qkv = conv1d("attn.c_attn", hidden, 3 * hidden, init_std);
    attention.out = conv1d("attn.c_proj", hidden, hidden, output_std);
    let mut mlp = MlpConfig::new("mlp", hidden, inner, Activation::GeluTanh);
    mlp.up = conv1d("mlp.c_fc", hidden, inner, init_std);
    mlp.down = conv1d("mlp.c_proj", inner, hidden, output_std);
    let block = BlockConfig {
        attention_norms: Norms::pre(norm("ln_1")),
        attention,
        mlp_norms: Norms::pre(norm("ln_2")),
        feed_forward: FeedForward::Mlp(mlp),
        residual_dropout: config.probability("resid_pdrop")?,
    };

    let table = |name, rows| EmbeddingConfig::new(name, rows, hidden).init_std(init_std);
    let embedding = table("transformer.wte", config.size("vocab_size")?);
    let decoder = DecoderConfig {
        head: lm_head(&embedding, config.switch("tie_word_embeddings")?),
        embedding,
        positions: Some(table("transformer.wpe", positions)),
        embedding_dropout: config.probability("embd_pdrop")?,
        blocks_name: "transformer.h",
        blocks: vec![block; layers],
        final_norm: norm("transformer.ln_f"),
    };
    Ok(ModelShape { decoder, max_positions: positions })
}
