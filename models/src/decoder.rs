//! The description of a decoder-only transformer, into which each family reads its config.

use flatshard_layers::{AttentionConfig, EmbeddingConfig, ExpertsConfig, LmHeadConfig, MlpConfig, NormConfig};

/// All that decides a model's math and the names of its tensors.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct DecoderConfig {
    pub embedding: EmbeddingConfig,
    /// A second table, whose row for each token's position is added.
    pub positions: Option<EmbeddingConfig>,
    pub embedding_dropout: f32,
    /// The names within block `i` follow this and `.i.`.
    pub blocks_name: &'static str,
    /// At least one.
    pub blocks: Vec<BlockConfig>,
    pub final_norm: NormConfig,
    pub head: LmHeadConfig,
}

/// Attention and then a feed-forward network, each within a residual connection.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BlockConfig {
    pub attention_norms: Norms,
    pub attention: AttentionConfig,
    pub mlp_norms: Norms,
    pub feed_forward: FeedForward,
    /// On what each of the two adds to the hidden states.
    pub residual_dropout: f32,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum FeedForward {
    Mlp(MlpConfig),
    Experts(ExpertsConfig),
}

/// The norms around a sublayer.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Norms {
    /// On its input.
    pub pre: Option<NormConfig>,
    /// On its output, before the residual add.
    pub post: Option<NormConfig>,
}

impl Norms {
    pub fn pre(norm: NormConfig) -> Self {
        Self { pre: Some(norm), post: None }
    }

    pub fn post(norm: NormConfig) -> Self {
        Self { pre: None, post: Some(norm) }
    }
}
