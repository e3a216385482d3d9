//! The settings and tensor names that Llama brought, and that most families since have kept.

use flatshard_kernels::{Result, ensure};
use flatshard_layers::{
    Activation, AttentionConfig, EmbeddingConfig, ExpertsConfig, LmHeadConfig, MlpConfig, NormConfig, NormKind,
    RopeConfig,
};
use serde_json::{Value, json};

use super::family::ModelShape;
use crate::decoder::{BlockConfig, DecoderConfig, FeedForward, Norms};
use crate::fields::Fields;
use crate::rope::RopeReader;

/// The fields have the names of Transformers' settings.
pub(super) struct StandardConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_hidden_layers: usize,
    pub num_attention_heads: usize,
    pub num_key_value_heads: usize,
    pub head_dim: usize,
    pub max_position_embeddings: usize,
    pub rms_norm_eps: f32,
    pub initializer_range: f32,
    /// Not Transformers': that of the weights whose output joins the residual stream, which Megatron makes smaller.
    pub output_layer_init_std: f32,
    pub tie_word_embeddings: bool,
    pub pad_token_id: Option<u32>,
    pub attention_dropout: f32,
    pub norm_kind: NormKind,
}

impl StandardConfig {
    pub fn read(config: Fields) -> Result<Self> {
        config.allow_only("rope_interleaved", &[json!(false)])?;
        let vocab_size = config.size("vocab_size")?;
        let hidden_size = config.size("hidden_size")?;
        let num_attention_heads = config.size("num_attention_heads")?;
        let initializer_range = config.optional_number("initializer_range")?.unwrap_or(0.02);
        Ok(Self {
            vocab_size,
            hidden_size,
            intermediate_size: config.size("intermediate_size")?,
            num_hidden_layers: config.layer_count("num_hidden_layers")?,
            num_attention_heads,
            num_key_value_heads: config.nullable_size("num_key_value_heads")?.unwrap_or(num_attention_heads),
            head_dim: config.optional_size("head_dim")?.unwrap_or(hidden_size / num_attention_heads),
            max_position_embeddings: config.size("max_position_embeddings")?,
            rms_norm_eps: config.optional_number("rms_norm_eps")?.unwrap_or(1e-6) as f32,
            initializer_range: initializer_range as f32,
            output_layer_init_std: config.optional_number("output_layer_init_std")?.unwrap_or(initializer_range) as f32,
            tie_word_embeddings: config.switch("tie_word_embeddings")?,
            pad_token_id: pad_token_id(config, vocab_size as i64),
            attention_dropout: config.probability("attention_dropout")?,
            norm_kind: NormKind::Rms,
        })
    }

    /// A norm on the hidden states.
    pub fn norm(&self, name: &str) -> NormConfig {
        self.norm_of_width(name, self.hidden_size)
    }

    /// Adds norms on each head's queries and keys.
    pub fn with_norms_per_head(&self, attention: AttentionConfig) -> AttentionConfig {
        self.with_qk_norm(attention, self.head_dim, self.head_dim)
    }

    /// Adds one norm on all queries, and one on all keys.
    pub fn with_norms_across_heads(&self, attention: AttentionConfig) -> AttentionConfig {
        let q_width = attention.q_width();
        let k_width = attention.kv_width();
        self.with_qk_norm(attention, q_width, k_width)
    }

    fn with_qk_norm(&self, attention: AttentionConfig, q_width: usize, k_width: usize) -> AttentionConfig {
        let q = self.norm_of_width("self_attn.q_norm", q_width);
        let k = self.norm_of_width("self_attn.k_norm", k_width);
        attention.qk_norm(q, k)
    }

    fn norm_of_width(&self, name: &str, width: usize) -> NormConfig {
        let mut norm = NormConfig::rms(name, width, self.rms_norm_eps);
        norm.kind = self.norm_kind;
        norm
    }

    /// [`Self::block`] with the config's RoPE. It refuses a `hidden_act` that is not SiLU.
    pub fn read_swiglu_block(&self, config: Fields) -> Result<BlockConfig> {
        allow_only_silu(config)?;
        Ok(self.block(RopeReader::new(config, self.head_dim)?.read()?))
    }

    /// Llama's block: pre-norms, SwiGLU and no biases.
    pub fn block(&self, rope: RopeConfig) -> BlockConfig {
        let attention = AttentionConfig::causal("self_attn", self.hidden_size, self.num_attention_heads)
            .num_kv_heads(self.num_key_value_heads)
            .head_dim(self.head_dim)
            .rope(rope)
            .dropout(self.attention_dropout);
        let mut attention = attention.bias(false).init_std(self.initializer_range);
        attention.out.init_std = self.output_layer_init_std;
        BlockConfig {
            attention_norms: Norms::pre(self.norm("input_layernorm")),
            attention,
            mlp_norms: Norms::pre(self.norm("post_attention_layernorm")),
            feed_forward: FeedForward::Mlp(self.mlp()),
            residual_dropout: 0.0,
        }
    }

    /// That of [`Self::block`].
    pub fn mlp(&self) -> MlpConfig {
        let mlp = MlpConfig::gated("mlp", self.hidden_size, self.intermediate_size, Activation::Silu);
        let mut mlp = mlp.bias(false).init_std(self.initializer_range);
        mlp.down.init_std = self.output_layer_init_std;
        mlp
    }

    /// The same, honouring `mlp_bias`.
    pub fn read_mlp(&self, config: Fields) -> Result<FeedForward> {
        Ok(FeedForward::Mlp(self.mlp().bias(config.switch("mlp_bias")?)))
    }

    /// A mixture whose scores sum to 1. Transformers adds its balance loss only with `output_router_logits`.
    pub fn read_experts(&self, config: Fields, intermediate: usize) -> Result<ExpertsConfig> {
        let count = config.optional_size("num_local_experts")?.map_or_else(|| config.size("num_experts"), Ok)?;
        let top_k = config.size("num_experts_per_tok")?;
        ensure!(top_k <= count, "num_experts_per_tok is {top_k}, and there are only {count} experts");
        let coefficient =
            if config.switch("output_router_logits")? { config.number("router_aux_loss_coef")? } else { 0.0 };
        Ok(ExpertsConfig::new("mlp", self.hidden_size, intermediate, count, top_k)
            .balance_loss(coefficient as f32)
            .balance_per_layer(config.switch("router_aux_loss_per_layer")?)
            .init_std(self.initializer_range)
            .output_init_std(self.output_layer_init_std))
    }

    /// The model whose blocks are all like `block`.
    pub fn model(&self, block: BlockConfig) -> ModelShape {
        let mut embedding = EmbeddingConfig::new("model.embed_tokens", self.vocab_size, self.hidden_size);
        embedding.init_std = self.initializer_range;
        embedding.padding_idx = self.pad_token_id;
        let decoder = DecoderConfig {
            head: lm_head(&embedding, self.tie_word_embeddings),
            embedding,
            positions: None,
            embedding_dropout: 0.0,
            blocks_name: "model.layers",
            blocks: vec![block; self.num_hidden_layers],
            final_norm: self.norm("model.norm"),
        };
        ModelShape { decoder, max_positions: self.max_position_embeddings }
    }
}

/// The head with the sizes and initialisation of `embedding`.
pub(super) fn lm_head(embedding: &EmbeddingConfig, is_tied: bool) -> LmHeadConfig {
    let mut head =
        LmHeadConfig::new("lm_head", embedding.embedding_dim, embedding.num_embeddings).init_std(embedding.init_std);
    head.tied_to = is_tied.then(|| embedding.name.clone());
    head
}

pub(super) fn allow_only_silu(config: Fields) -> Result<()> {
    config.allow_only("hidden_act", &[json!("silu"), json!("swish")])
}

/// Honours `attention_bias`.
pub(super) fn read_attention_bias(config: Fields, attention: &mut AttentionConfig) -> Result<()> {
    attention.qkv.bias = config.switch("attention_bias")?;
    attention.out.bias = attention.qkv.bias;
    Ok(())
}

fn pad_token_id(config: Fields, vocab_size: i64) -> Option<u32> {
    if config.is_null("pad_token_id") {
        return None;
    }
    let id = config.get("pad_token_id").and_then(Value::as_i64)?;
    // PyTorch counts a negative index from the end.
    (id < vocab_size).then(|| id.rem_euclid(vocab_size) as u32)
}
