//! Causal self-attention: one matmul for queries, keys and values, their norms and RoPE, attention, and the output matmul.

use flatshard_fsdp::{BackwardUnit, Element, Unit, UnitId};
use flatshard_kernels::{Result, View, ops};

use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::linear::{Linear, LinearConfig, WeightGrad};
use crate::norm::{Norm, NormConfig};
use crate::residual::Sublayer;
use crate::rope::{Rope, RopeConfig, Ropes};

/// Norms on queries and keys, before RoPE: on each head if they are as wide as one, else on all heads together.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QkNorm {
    /// On the queries.
    pub q: NormConfig,
    /// On the keys.
    pub k: NormConfig,
}

/// Grouped-query attention.
#[derive(Clone, Debug, PartialEq)]
pub struct AttentionConfig {
    /// The query heads.
    pub heads: usize,
    /// The key heads, and the value heads.
    pub kv_heads: usize,
    /// The elements of a head.
    pub head_dim: usize,
    /// Its outputs are the queries, the keys and the values, in this order.
    pub qkv: LinearConfig,
    /// Norms on queries and keys.
    pub qk_norm: Option<QkNorm>,
    /// Rotary position embeddings.
    pub rope: Option<RopeConfig>,
    /// How many tokens a query sees, if not all earlier ones.
    pub window: Option<usize>,
    /// What scores are multiplied by, if not `1 / sqrt(head_dim)`.
    pub softmax_scale: Option<f32>,
    /// The output projection.
    pub out: LinearConfig,
}

/// A self-attention sublayer.
#[derive(Debug)]
pub struct Attention {
    config: AttentionConfig,
    qkv_proj: Linear,
    qk_norm: Option<QkNorms>,
    rope: Option<Rope>,
    out_proj: Linear,
    /// `[tokens, q + k + v]`, saved. Without norms, RoPE turns its queries and keys in place.
    qkv: Buffer,
    /// `[tokens, q]`, saved: the input of the output projection.
    attended: Buffer,
    /// `[1, sequences × heads × seq_length]`, saved: the log of each softmax's denominator.
    lse: Buffer,
    /// `[tokens, q + k + v]`
    d_qkv: Buffer,
    /// `[tokens, q]`
    d_attended: Buffer,
    workspace: Buffer,
}

#[derive(Debug)]
struct QkNorms {
    q: Norm,
    k: Norm,
    /// `[tokens, q + k]`: queries and keys after their norms and RoPE. The backward pass makes them again.
    normed: Buffer,
}

impl Attention {
    /// Declares its parameters in `unit`.
    pub fn declare(builder: &mut Builder, ropes: &mut Ropes, unit: UnitId, config: &AttentionConfig) -> Self {
        let settings = builder.settings;
        let tokens = settings.tokens();
        let q_width = config.q_width();
        let kv_width = config.kv_width();
        let qkv_width = q_width + 2 * kv_width;
        let largest = config.op(settings.sequences, settings.seq_length);
        Self {
            config: config.clone(),
            qkv_proj: Linear::declare(builder, unit, &config.qkv),
            qk_norm: config.qk_norm.map(|norms| QkNorms {
                q: Norm::declare(builder, unit, &norms.q, q_width),
                k: Norm::declare(builder, unit, &norms.k, kv_width),
                normed: builder.scratch("normed queries and keys", q_width + kv_width),
            }),
            rope: config.rope.as_ref().map(|rope| ropes.declare(builder, rope)),
            out_proj: Linear::declare(builder, unit, &config.out),
            qkv: builder.saved("qkv", qkv_width),
            attended: builder.saved("attended", q_width),
            lse: builder.saved_of("lse", F32, 1, largest.lse_len()),
            d_qkv: builder.backward_scratch("gradient of qkv", Element::Compute, tokens, qkv_width),
            d_attended: builder.backward_scratch("gradient of attended", Element::Compute, tokens, q_width),
            workspace: builder.backward_scratch("attention workspace", F32, 1, largest.workspace_len()),
        }
    }

    fn op<'a>(&self, cx: Context<'a>) -> Result<ops::Attention<'a>> {
        let is_packed = cx.batch.places.is_some();
        let starts = if is_packed { Some(cx.view(cx.inputs.sample_starts)?) } else { None };
        Ok(self.config.op(cx.batch.sequences(), cx.batch.seq_length).starts(starts))
    }

    /// Applies the norms and RoPE, and returns a matrix that starts with the queries and keys that attention takes.
    fn prepare_qk<'a>(&self, unit: &Unit, cx: Context<'a>, qkv: View<'a>) -> Result<View<'a>> {
        let config = &self.config;
        let mut qk = config.qk(qkv)?;
        if let Some(norms) = &self.qk_norm {
            qk = cx.view(norms.normed)?;
            norms.q.forward(unit, config.q(qkv)?, config.q(qk)?)?;
            norms.k.forward(unit, config.k(qkv)?, config.k(qk)?)?;
        }
        if let Some(rope) = self.rope {
            rope.forward(unit.stream(), cx, qk, config.head_dim)?;
        }
        Ok(qk)
    }
}

impl Sublayer for Attention {
    fn first(&self) -> &Linear {
        &self.qkv_proj
    }

    fn last(&self) -> &Linear {
        &self.out_proj
    }

    fn forward_to_last<'a>(&self, unit: &Unit, cx: Context<'a>, x: View) -> Result<View<'a>> {
        let config = &self.config;
        let qkv = cx.view(self.qkv)?;
        self.qkv_proj.forward(unit, cx, x, qkv)?;
        let qk = self.prepare_qk(unit, cx, qkv)?;

        let op = self.op(cx)?;
        let attended = cx.view(self.attended)?;
        let output = self.out_proj.as_input(cx, attended)?;
        let lse = cx.buffers.matrix(self.lse, 1, op.lse_len())?;
        op.forward(unit.stream(), config.q(qk)?, config.k(qk)?, config.v(qkv)?, output, lse)?;
        Ok(attended)
    }

    fn backward<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let config = &self.config;
        let attended = cx.view(self.attended)?;
        let d_attended = cx.view(self.d_attended)?;
        self.out_proj.backward(unit, cx, dy, d_attended)?.accumulate(unit, attended)?;

        // Attention, RoPE and the norms write the gradients of queries and keys in turn, and only the last of them fits
        // the scale. See Note [The writer fits the FP8 scale].
        let d_qkv = cx.view(self.d_qkv)?;
        let final_d_qkv = self.qkv_proj.as_output_grad(cx, d_qkv)?;
        let for_rope = if self.qk_norm.is_some() { d_qkv } else { final_d_qkv };
        let for_attention = if self.rope.is_some() { d_qkv } else { for_rope };

        let qkv = cx.view(self.qkv)?;
        let qk = if self.qk_norm.is_some() { self.prepare_qk(unit, cx, qkv)? } else { qkv };
        let op = self.op(cx)?;
        op.backward(
            unit.stream(),
            config.q(qk)?,
            config.k(qk)?,
            config.v(qkv)?,
            attended,
            cx.buffers.matrix(self.lse, 1, op.lse_len())?,
            d_attended,
            config.q(for_attention)?,
            config.k(for_attention)?,
            config.v(final_d_qkv)?,
            cx.buffers.matrix(self.workspace, 1, op.workspace_len())?,
        )?;
        if let Some(rope) = self.rope {
            rope.backward(unit.stream(), cx, config.qk(for_rope)?, config.head_dim)?;
        }
        if let Some(norms) = &self.qk_norm {
            norms.q.backward(unit, cx, config.q(qkv)?, config.q(d_qkv)?, config.q(final_d_qkv)?)?;
            norms.k.backward(unit, cx, config.k(qkv)?, config.k(d_qkv)?, config.k(final_d_qkv)?)?;
        }
        self.qkv_proj.backward(unit, cx, d_qkv, dx)
    }
}

impl AttentionConfig {
    /// The columns of all query heads.
    pub fn q_width(&self) -> usize {
        self.heads * self.head_dim
    }

    /// The columns of all key heads, and those of all value heads.
    pub fn kv_width(&self) -> usize {
        self.kv_heads * self.head_dim
    }

    fn op(&self, sequences: usize, seq_length: usize) -> ops::Attention<'static> {
        ops::Attention::new(sequences, seq_length, self.heads, self.kv_heads, self.head_dim)
            .window(self.window)
            .softmax_scale(self.softmax_scale)
    }

    fn q<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(0..self.q_width())
    }

    fn k<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(self.q_width()..self.q_width() + self.kv_width())
    }

    fn v<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(self.q_width() + self.kv_width()..qkv.cols())
    }

    fn qk<'a>(&self, qkv: View<'a>) -> Result<View<'a>> {
        qkv.slice_cols(0..self.q_width() + self.kv_width())
    }
}
