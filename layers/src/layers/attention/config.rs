//! The settings of self-attention, and the columns that follow from them.

use flatshard_kernels::{Result, View, ensure, ops};

use crate::builder::check_size;
use crate::layers::linear::LinearConfig;
use crate::layers::norm::NormConfig;
use crate::layers::rope::RopeConfig;

const MAX_HEAD_DIM: usize = 256;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct QkNorm {
    pub q: NormConfig,
    pub k: NormConfig,
}

/// Multi-head or grouped-query self-attention, with its projections.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct AttentionConfig {
    /// The query heads.
    pub num_heads: usize,
    /// The key heads, and the value heads.
    pub num_kv_heads: usize,
    /// The elements of a head.
    pub head_dim: usize,
    /// Whether a token sees only itself and those before it.
    pub is_causal: bool,
    /// Its outputs are the queries, the keys and the values, in this order.
    pub qkv: LinearConfig,
    pub(super) qk_norm: Option<QkNorm>,
    /// Rotary position embeddings.
    pub rope: Option<RopeConfig>,
    /// A token sees only those that are fewer than this many places away.
    pub window: Option<usize>,
    /// What scores are multiplied by, if not `1 / sqrt(head_dim)`.
    pub softmax_scale: Option<f32>,
    /// The probability of dropping each result of the softmax.
    pub dropout: f32,
    /// The output projection.
    pub out: LinearConfig,
}

impl AttentionConfig {
    /// A decoder's attention. Its projections are `q_proj`, `k_proj`, `v_proj` and `o_proj` after `name`, with biases.
    pub fn causal(name: impl Into<String>, hidden_size: usize, num_heads: usize) -> Self {
        let name = name.into();
        let parts = ["q_proj", "k_proj", "v_proj"].map(|part| (format!("{name}.{part}"), hidden_size));
        Self {
            num_heads,
            num_kv_heads: num_heads,
            head_dim: hidden_size / num_heads.max(1),
            is_causal: true,
            qkv: LinearConfig::merged(hidden_size, parts),
            qk_norm: None,
            rope: None,
            window: None,
            softmax_scale: None,
            dropout: 0.0,
            out: LinearConfig::new(format!("{name}.o_proj"), hidden_size, hidden_size),
        }
    }

    /// An encoder's: the same, but each token sees its whole sample.
    pub fn bidirectional(name: impl Into<String>, hidden_size: usize, num_heads: usize) -> Self {
        Self { is_causal: false, ..Self::causal(name, hidden_size, num_heads) }
    }

    /// Sets the key and value heads, and sizes the projections for them.
    #[must_use]
    pub fn num_kv_heads(self, num_kv_heads: usize) -> Self {
        Self { num_kv_heads, ..self }.with_fitting_projections()
    }

    /// Sets the elements of a head, and sizes the projections for them.
    #[must_use]
    pub fn head_dim(self, head_dim: usize) -> Self {
        Self { head_dim, ..self }.with_fitting_projections()
    }

    /// Sets whether the projections add a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { qkv: self.qkv.bias(bias), out: self.out.bias(bias), ..self }
    }

    /// Sets the standard deviation of the projections' initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { qkv: self.qkv.init_std(init_std), out: self.out.init_std(init_std), ..self }
    }

    /// Turns queries and keys by their positions.
    #[must_use]
    pub fn rope(self, rope: RopeConfig) -> Self {
        Self { rope: Some(rope), ..self }
    }

    /// Adds norms on queries and keys, before RoPE: on each head if they are as wide as one, else on all heads together.
    #[must_use]
    pub fn qk_norm(self, q: NormConfig, k: NormConfig) -> Self {
        Self { qk_norm: Some(QkNorm { q, k }), ..self }
    }

    /// Lets a token see only those that are fewer than this many places away.
    #[must_use]
    pub fn window(self, window: usize) -> Self {
        Self { window: Some(window), ..self }
    }

    /// Sets what scores are multiplied by.
    #[must_use]
    pub fn softmax_scale(self, softmax_scale: f32) -> Self {
        Self { softmax_scale: Some(softmax_scale), ..self }
    }

    /// Sets the probability of dropping each result of the softmax.
    #[must_use]
    pub fn dropout(self, dropout: f32) -> Self {
        Self { dropout, ..self }
    }

    fn with_fitting_projections(mut self) -> Self {
        let widths = self.sections();
        for ((_, outputs), width) in self.qkv.parts.iter_mut().zip(widths) {
            *outputs = width;
        }
        self.out.in_features = self.q_width();
        self
    }

    pub(super) fn check(&self) -> Result<()> {
        let &Self { num_heads, num_kv_heads, head_dim, .. } = self;
        check_size("the number of heads", num_heads)?;
        ensure!(
            num_heads.is_multiple_of(num_kv_heads),
            "{num_heads} heads are not a multiple of {num_kv_heads} key and value heads"
        );
        ensure!((1..=MAX_HEAD_DIM).contains(&head_dim), "a head has 1 to {MAX_HEAD_DIM} elements, not {head_dim}");
        let width = self.q_width() + 2 * self.kv_width();
        ensure!(
            self.qkv.out_features() == width,
            "{num_heads} heads and {num_kv_heads} key and value heads of {head_dim} elements take {width} columns, not {}; \
             make the hidden size a multiple of the heads, or call `AttentionConfig::head_dim`",
            self.qkv.out_features()
        );
        ensure!(self.window != Some(0), "the attention window must hold at least one token");
        let scale = self.softmax_scale.unwrap_or(1.0);
        ensure!(scale > 0.0 && scale.is_finite(), "the softmax scale must be positive, not {scale}");
        self.rope.as_ref().map_or(Ok(()), |rope| rope.check(head_dim))
    }

    /// The columns of all query heads.
    pub fn q_width(&self) -> usize {
        self.num_heads.saturating_mul(self.head_dim)
    }

    /// The columns of all key heads, and those of all value heads.
    pub fn kv_width(&self) -> usize {
        self.num_kv_heads.saturating_mul(self.head_dim)
    }

    /// The columns of the queries, the keys and the values.
    pub(super) fn sections(&self) -> [usize; 3] {
        [self.q_width(), self.kv_width(), self.kv_width()]
    }

    pub(super) fn has_norm_across_heads(&self) -> bool {
        self.qk_norm.iter().flat_map(|norms| [&norms.q, &norms.k]).any(|norm| !self.head_dim.is_multiple_of(norm.width))
    }

    pub(super) fn op(&self, sequences: usize, seq_length: usize) -> ops::Attention<'static> {
        ops::Attention::new(sequences, seq_length, self.num_heads, self.num_kv_heads, self.head_dim)
            .causal(self.is_causal)
            .window(self.window)
            .softmax_scale(self.softmax_scale)
    }

    pub(super) fn q<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(0..self.q_width())
    }

    pub(super) fn k<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(self.q_width()..self.q_width() + self.kv_width())
    }

    pub(super) fn v<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(self.q_width() + self.kv_width()..qkv.cols())
    }

    pub(super) fn qk<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(0..self.q_width() + self.kv_width())
    }
}
