//! Self-attention: one matmul for queries, keys and values, their norms and RoPE, attention, and the output matmul.

mod columns;
mod config;
mod exchange;
mod heads;

use flatshard_fsdp::{BackwardUnit, Element, MeshAxis, Pending, Unit};
use flatshard_kernels::{Result, View, ops};

pub use self::config::AttentionConfig;
use self::config::QkNorm;
use self::exchange::{OutputExchange, QkvExchange};
use self::heads::Heads;
use super::dropout::Dropout;
use super::linear::{Linear, Partition, WeightGrad};
use super::norm::Norm;
use super::padding::{PaddedValue, padded_head};
use super::rope::{Rope, Ropes};
use super::sublayer::Sublayer;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::parallel::Scope;

/// Its buffers have all tokens, and this rank's heads.
pub(crate) struct Attention {
    /// With those heads.
    config: AttentionConfig,
    heads: Heads,
    qkv_proj: Linear,
    qkv_exchange: Option<QkvExchange>,
    qk_norm: Option<QkNorms>,
    rope: Option<Rope>,
    dropout: Option<Dropout>,
    output_exchange: Option<OutputExchange>,
    out_proj: Linear,
    /// `[tokens, q + k + v]`, saved. Without norms, RoPE turns its queries and keys in place.
    qkv: Buffer,
    /// `[tokens, q]`, saved.
    attended: Buffer,
    /// `[1, sequences × heads × seq_length]`, saved: the log of each softmax's denominator.
    lse: Buffer,
    /// `[tokens, q + k + v]`
    d_qkv: Buffer,
    /// `[tokens, q]`
    d_attended: Buffer,
    workspace: Buffer,
    /// Whether that has room for the faster backward pass of long sequences. Short samples that lie end to end have no use for it.
    has_long_samples: bool,
    padded: PaddedHeads,
    /// `[cached tokens, k + v]`, in the graph that generates.
    cache: Option<Buffer>,
}

/// The heads as the attention kernels see them. See Note [Odd widths are padded].
struct PaddedHeads {
    /// With their size.
    config: AttentionConfig,
    qkv: PaddedValue,
    normed: PaddedValue,
    attended: PaddedValue,
    d_qkv: PaddedValue,
    d_attended: PaddedValue,
}

impl PaddedHeads {
    fn declare(builder: &mut Builder, config: &AttentionConfig) -> Self {
        let &AttentionConfig { num_heads: heads, num_kv_heads: kv_heads, head_dim, .. } = config;
        let mut padded = config.clone();
        padded.head_dim = padded_head(builder, head_dim);
        if padded.head_dim > head_dim {
            padded.softmax_scale.get_or_insert((head_dim as f32).sqrt().recip());
        }
        let mut value = |name, heads| PaddedValue::declare(builder, name, heads, head_dim, padded.head_dim);
        Self {
            qkv: value("padded qkv", heads + 2 * kv_heads),
            normed: value("padded queries and keys", if config.qk_norm.is_some() { heads + kv_heads } else { 0 }),
            attended: value("padded attended", heads),
            d_qkv: value("padded gradient of qkv", heads + 2 * kv_heads),
            d_attended: value("padded gradient of attended", heads),
            config: padded,
        }
    }
}

struct QkNorms {
    q: Norm,
    k: Norm,
    /// `[tokens, q + k]`: queries and keys after their norms and RoPE. The backward pass makes them again.
    normed: Buffer,
}

impl QkNorms {
    fn declare(builder: &mut Builder, norms: &QkNorm, config: &AttentionConfig) -> Result<Self> {
        Ok(Self {
            q: Norm::declare(builder, &norms.q, config.q_width())?,
            k: Norm::declare(builder, &norms.k, config.kv_width())?,
            normed: builder.scratch("normed queries and keys", config.q_width() + config.kv_width()),
        })
    }
}

impl Attention {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, ropes: &mut Ropes, config: &AttentionConfig, cols: usize) -> Result<Self> {
        config.check().map_err(|error| error.context(config.qkv.name()))?;
        let heads = Heads::new(config, &builder.options)?;
        let qkv_partition = Partition::by_outputs(builder, &config.qkv, cols, &config.sections())?;
        let out_partition = Partition::by_inputs(builder, &config.out, config.q_width())?;
        let qkv_proj = Linear::declare(builder, &qkv_partition);
        let qkv_exchange = QkvExchange::declare(builder, config, heads, qkv_partition.local.out_features())?;

        let mut config = AttentionConfig { num_heads: heads.own, num_kv_heads: heads.own_kv, ..config.clone() };
        config.qk_norm.take_if(|_| qkv_exchange.as_ref().is_some_and(QkvExchange::has_norms));
        let config = &config;
        builder.scope = Scope::Whole;
        let tokens = builder.row_count();
        let q_width = config.q_width();
        let qkv_width = config.sections().iter().sum();
        let padded = PaddedHeads::declare(builder, config);
        let largest = padded.config.op(builder.options.sequences, builder.options.seq_length).deterministic(false);
        let cache = builder.options.generation.filter(|_| builder.first_graph.is_some()).map(|room| {
            let name = builder.numbered(&format!("key-value cache of unit {}", builder.unit));
            builder.scratch_of(&name, Element::Compute, room.cached_tokens, 2 * padded.config.kv_width())
        });
        Ok(Self {
            cache,
            config: config.clone(),
            heads,
            qkv_proj,
            qkv_exchange,
            qk_norm: config.qk_norm.as_ref().map(|norms| QkNorms::declare(builder, norms, config)).transpose()?,
            rope: config.rope.as_ref().map(|rope| ropes.declare(builder, rope, config.head_dim)),
            dropout: (config.dropout != 0.0).then(|| Dropout::declare(builder, config.dropout)).transpose()?,
            output_exchange: (builder.options.context_parallel > 1)
                .then(|| OutputExchange::declare(builder, heads, config.head_dim)),
            out_proj: Linear::declare(builder, &out_partition),
            qkv: builder.saved("qkv", qkv_width),
            attended: builder.saved("attended", q_width),
            lse: builder.saved_of("lse", F32, 1, largest.lse_len()),
            d_qkv: builder.backward_scratch("gradient of qkv", Element::Compute, tokens, qkv_width),
            d_attended: builder.backward_scratch("gradient of attended", Element::Compute, tokens, q_width),
            workspace: builder.backward_scratch("attention workspace", F32, 1, largest.workspace_len()),
            has_long_samples: largest.workspace_len() > largest.deterministic(true).workspace_len(),
            padded,
        })
    }

    fn op<'a>(&self, cx: Context<'a>) -> Result<ops::Attention<'a>> {
        let op =
            self.padded.config.op(cx.sequences(), cx.seq_length()).starts(cx.sample_starts()?).ends(cx.sample_ends()?);
        match self.dropout {
            Some(dropout) => {
                let first_head = self.heads.first(cx.mesh(), cx.mesh().index(MeshAxis::Context));
                Ok(op.dropout(dropout.op(cx)?.map(|dropout| dropout.first_head(first_head))))
            }
            None => Ok(op),
        }
    }

    /// The forward pass of generation, and of training that is to get the same bits. It has no dropout.
    fn by_spans<'a>(&self, cx: Context<'a>) -> Result<Option<ops::CachedAttention<'a>>> {
        let config = &self.padded.config;
        let has_dropout = self.dropout.is_some() && cx.is_training();
        let spans = cx.layout.spans.zip(cx.extent.spans).filter(|_| config.is_causal && !has_dropout);
        let Some((buffer, [count, longest_span])) = spans else { return Ok(None) };
        let lse = || Result::Ok((cx.buffers.matrix(self.lse, 1, self.op(cx)?.lse_len())?, cx.seq_length()));
        Ok(Some(ops::CachedAttention {
            head_dim: config.head_dim,
            window: config.window,
            softmax_scale: config.softmax_scale,
            spans: cx.buffers.matrix(buffer, count, buffer.cols)?,
            longest_span,
            cache: self.cache.map(|cache| cx.buffers.whole(cache)).transpose()?,
            lse: cx.is_training().then(lse).transpose()?,
        }))
    }

    /// The queries, keys and values that attention takes. With norms, those and RoPE are applied here. Without, RoPE
    /// has turned `qkv` in place.
    fn operands<'a>(&self, unit: &Unit, cx: Context<'a>, qkv: View<'a>) -> Result<[View<'a>; 3]> {
        let Self { config, padded, .. } = self;
        let padded_qkv = padded.qkv.read(unit.stream(), cx, qkv)?;
        let mut qk = padded_qkv;
        if let Some(norms) = &self.qk_norm {
            let normed = cx.view(norms.normed)?;
            norms.q.normalise_and_turn(unit, cx, self.rope, config.q(qkv)?, config.q(normed)?)?;
            norms.k.normalise_and_turn(unit, cx, self.rope, config.k(qkv)?, config.k(normed)?)?;
            qk = padded.normed.read(unit.stream(), cx, normed)?;
        }
        Ok([padded.config.q(qk)?, padded.config.k(qk)?, padded.config.v(padded_qkv)?])
    }

    /// Runs up to the output projection, saves what the backward pass needs, and returns that layer's input.
    fn attend<'a>(&self, unit: &Unit, cx: Context<'a>, x: View) -> Result<View<'a>> {
        match &self.qkv_exchange {
            Some(exchange) => {
                self.qkv_proj.multiply(unit, cx, x, cx.view(exchange.projected)?)?;
                exchange.forward(unit, cx, cx.padded(self.qkv)?)?;
            }
            None => self.qkv_proj.multiply(unit, cx, x, cx.padded(self.qkv)?)?,
        }
        let qkv = cx.view(self.qkv)?;
        if let (Some(rope), None) = (self.rope, &self.qk_norm) {
            rope.turn(unit.stream(), cx, self.config.qk(qkv)?)?;
        }
        let [q, k, v] = self.operands(unit, cx, qkv)?;

        self.padded.attended.write(unit.stream(), cx, cx.view(self.attended)?, |attended| {
            if let Some(op) = self.by_spans(cx)? {
                op.forward(unit.stream(), q, k, v, attended)?;
                return self.out_proj.fit_input(unit, cx, attended);
            }
            let op = self.op(cx)?;
            let lse = cx.buffers.matrix(self.lse, 1, op.lse_len())?;
            op.forward(unit.stream(), q, k, v, self.out_proj.as_input(cx, attended)?, lse)
        })?;
        cx.zero_padding(unit.stream(), self.attended)?;
        if let Some(exchange) = &self.output_exchange {
            exchange.forward(unit, cx, cx.padded(self.attended)?)?;
            self.out_proj.fit_input(unit, cx, cx.view(exchange.joined)?)?;
        }
        self.output_projection_input(cx)
    }

    fn output_projection_input<'a>(&self, cx: Context<'a>) -> Result<View<'a>> {
        self.output_exchange.as_ref().map_or(cx.padded(self.attended), |exchange| cx.view(exchange.joined))
    }

    /// The attention kernels' backward pass, into `d_qkv`.
    ///
    /// Attention, RoPE and the norms write the gradients of queries and keys in turn, and only the last of them fits the
    /// scale. See Note [The writer fits the FP8 scale].
    fn attend_backward<'a>(&self, unit: &Unit, cx: Context<'a>, d_qkv: View<'a>) -> Result<()> {
        let stream = unit.stream();
        let padded = &self.padded;
        let [q, k, v] = self.operands(unit, cx, cx.view(self.qkv)?)?;
        let attended = padded.attended.read(stream, cx, cx.view(self.attended)?)?;
        let d_attended = padded.d_attended.read(stream, cx, cx.view(self.d_attended)?)?;
        let op = self.op(cx)?.deterministic(unit.is_deterministic() || !self.has_long_samples);
        let lse = cx.buffers.matrix(self.lse, 1, op.lse_len())?;
        let workspace = cx.buffers.matrix(self.workspace, 1, op.workspace_len())?;
        padded.d_qkv.write(stream, cx, d_qkv, |d_qkv| {
            let fitted = self.qkv_proj.as_output_grad(cx, d_qkv)?;
            let d_qk = if self.rope.is_some() || self.qk_norm.is_some() { d_qkv } else { fitted };
            let [dq, dk, dv] = [padded.config.q(d_qk)?, padded.config.k(d_qk)?, padded.config.v(fitted)?];
            op.backward(stream, q, k, v, attended, lse, d_attended, dq, dk, dv, workspace)
        })
    }
}

impl Sublayer for Attention {
    fn first(&self) -> &Linear {
        &self.qkv_proj
    }

    fn last(&self) -> Option<&Linear> {
        Some(&self.out_proj)
    }

    fn write_output(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.out_proj.multiply(unit, cx, self.attend(unit, cx, x)?, y)
    }

    fn save_activations(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        self.out_proj.save_input(unit, cx, self.attend(unit, cx, x)?)
    }

    fn input_grad<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>> {
        let config = &self.config;
        let d_attended = cx.padded(self.d_attended)?;
        let d_input = self.output_exchange.as_ref().map_or(Ok(d_attended), |exchange| cx.view(exchange.d_joined))?;
        let weight_grad = self.out_proj.input_grad(unit, cx, dy, d_input)?;
        let exchange = self.output_exchange.as_ref().map(|exchange| exchange.start_backward(unit, cx, d_attended));
        weight_grad.accumulate(unit, self.output_projection_input(cx)?)?;
        exchange.transpose()?.map_or(Ok(()), Pending::wait)?;

        let qkv = cx.view(self.qkv)?;
        let d_qkv = cx.view(self.d_qkv)?;
        let final_d_qkv = self.qkv_proj.as_output_grad(cx, d_qkv)?;
        self.attend_backward(unit, cx, d_qkv)?;
        if let Some(QkNorms { q, k, .. }) = &self.qk_norm {
            q.turn_back_to_input(unit, cx, self.rope, config.q(qkv)?, config.q(d_qkv)?, config.q(final_d_qkv)?)?;
            k.turn_back_to_input(unit, cx, self.rope, config.k(qkv)?, config.k(d_qkv)?, config.k(final_d_qkv)?)?;
        } else if let Some(rope) = self.rope {
            rope.turn_back(unit.stream(), cx, config.qk(final_d_qkv)?)?;
        }
        cx.zero_padding(unit.stream(), self.d_qkv)?;
        let mut d_projected = cx.padded(self.d_qkv)?;
        if let Some(exchange) = &self.qkv_exchange {
            d_projected = exchange.backward(unit, cx, d_projected)?;
            self.qkv_proj.fit_output_grad(unit, cx, d_projected)?;
        }
        self.qkv_proj.input_grad(unit, cx, d_projected, dx)
    }
}
