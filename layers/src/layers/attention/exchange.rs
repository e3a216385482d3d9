//! The way from the projections, which have some tokens, to attention, which has all tokens of some heads, and back.
//!
//! | step | when |
//! |---|---|
//! | gather all columns along the tensor axis | the key heads do not divide by it, or a norm spans several heads |
//! | those norms | there are such |
//! | pick each context rank's heads | always |
//! | all-to-all along the context axis, as in DeepSpeed's Ulysses | it has other ranks |

use flatshard_fsdp::{BackwardUnit, Element, MeshAxis, Pending, Unit};
use flatshard_kernels::{Result, View, Write, ops};

use super::columns::GatheredColumns;
use super::heads::Heads;
use super::{AttentionConfig, QkNorms};
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::parallel::{Pass, Scope};

/// For the queries, keys and values.
pub(super) struct QkvExchange {
    heads: Heads,
    /// With the heads that a rank picks from: all, or its tensor share.
    source: AttentionConfig,
    /// Whether any of those goes to no rank or to several.
    picks_unevenly: bool,
    columns: Option<GatheredColumns>,
    norms: Option<QkNorms>,
    /// `[gathered rows, this rank's columns]`: the output of the projection. It is saved for the norms.
    pub projected: Buffer,
    d_projected: Buffer,
    /// `[gathered rows, the source's columns]`
    d_source: Buffer,
    /// `[all rows, own q + k + v]`, by the context rank whose heads they are.
    picked: Option<Buffer>,
}

impl QkvExchange {
    /// `None` if the projection's `cols` columns are what attention takes.
    pub fn declare(builder: &mut Builder, config: &AttentionConfig, heads: Heads, cols: usize) -> Result<Option<Self>> {
        let tensor = builder.options.tensor_parallel;
        let context = builder.options.context_parallel;
        let spanning_norms = config.qk_norm.as_ref().filter(|_| config.has_norm_across_heads());
        let gathers = tensor > 1 && (!config.num_kv_heads.is_multiple_of(tensor) || spanning_norms.is_some());
        if !gathers && context == 1 {
            return Ok(None);
        }
        let mut source = config.clone();
        if !gathers {
            source.num_heads /= tensor;
            source.num_kv_heads /= tensor;
        }
        let own_cols = (heads.own + 2 * heads.own_kv) * config.head_dim;
        let picked = (context > 1).then(|| declare_all_to_all(builder, own_cols));

        builder.scope = Scope::Gathered;
        let rows = builder.row_count();
        let all_cols = config.qkv.out_features();
        let columns = gathers.then(|| GatheredColumns::declare(builder, config, cols));
        if let (Some(columns), Some(_)) = (&columns, spanning_norms) {
            columns.declare_collective(builder, Pass::Backward);
        }
        let d_projected = builder.backward_scratch("gradient of projected qkv", Element::Compute, rows, cols);
        Ok(Some(Self {
            heads,
            picks_unevenly: gathers
                || [heads.own * context, heads.own_kv * context] != [source.num_heads, source.num_kv_heads],
            norms: spanning_norms.map(|norms| QkNorms::declare(builder, norms, config)).transpose()?,
            projected: match spanning_norms {
                Some(_) => builder.saved("projected qkv", cols),
                None => builder.scratch("projected qkv", cols),
            },
            d_projected,
            d_source: match gathers {
                true => builder.backward_scratch("gradient of all columns", Element::Compute, rows, all_cols),
                false => d_projected,
            },
            columns,
            source,
            picked,
        }))
    }

    pub fn has_norms(&self) -> bool {
        self.norms.is_some()
    }

    /// Writes `qkv`, with its padding, from [`Self::projected`].
    pub fn forward(&self, unit: &Unit, cx: Context, qkv: View) -> Result<()> {
        let config = &self.source;
        let source = self.source(unit, cx)?;
        let mut qk = source;
        if let Some(norms) = &self.norms {
            qk = cx.view(norms.normed)?;
            norms.q.normalise(unit, config.q(source)?, config.q(qk)?)?;
            norms.k.normalise(unit, config.k(source)?, config.k(qk)?)?;
        }
        let picked = self.picked.map_or(Ok(qkv), |picked| cx.padded(picked))?;
        for [from, to] in self.pairs(cx, [config.q(qk)?, config.k(qk)?, config.v(source)?], picked)? {
            unit.stream().copy(from, to)?;
        }
        if self.picked.is_some() { all_to_all(unit, picked, qkv) } else { Ok(()) }
    }

    /// Returns the gradient of [`Self::projected`].
    pub fn backward<'a>(&self, unit: &BackwardUnit, cx: Context<'a>, d_qkv: View) -> Result<View<'a>> {
        let stream = unit.stream();
        let config = &self.source;
        let d_picked = self.picked.map_or(Ok(d_qkv), |picked| cx.padded(picked))?;
        if self.picked.is_some() {
            all_to_all(unit, d_qkv, d_picked)?;
        }
        let d_source = cx.view(self.d_source)?;
        let [dq, dk, dv] = [config.q(d_source)?, config.k(d_source)?, config.v(d_source)?];
        let write = if self.picks_unevenly { Write::Add } else { Write::Set };
        if self.picks_unevenly {
            ops::fill(stream, d_source, 0.0)?;
        }
        for [to, from] in self.pairs(cx, [dq, dk, dv], d_picked)? {
            ops::convert(stream, from, to, write)?;
        }

        // A norm's backward pass is linear in its gradient, so each rank takes its own heads' term through it.
        if let Some(norms) = &self.norms {
            let source = self.source(unit, cx)?;
            norms.q.input_grad(unit, cx, config.q(source)?, dq, dq)?;
            norms.k.input_grad(unit, cx, config.k(source)?, dk, dk)?;
        }
        let d_projected = cx.view(self.d_projected)?;
        if let Some(columns) = &self.columns {
            columns.reduce_scatter(unit, cx, d_source, d_projected)?;
        }
        Ok(d_projected)
    }

    fn source<'a>(&self, unit: &Unit, cx: Context<'a>) -> Result<View<'a>> {
        let projected = cx.view(self.projected)?;
        self.columns.as_ref().map_or(Ok(projected), |columns| columns.gather(unit, cx, projected))
    }

    /// Each run of heads that a context rank takes: its columns of the source's queries, keys or values, and of `picked`.
    fn pairs<'a>(&self, cx: Context, [q, k, v]: [View<'a>; 3], picked: View<'a>) -> Result<Vec<[View<'a>; 2]>> {
        let mesh = cx.mesh();
        let AttentionConfig { num_heads: heads, num_kv_heads: kv_heads, head_dim, .. } = self.source;
        let earlier_ranks = if self.columns.is_some() { 0 } else { mesh.index(MeshAxis::Tensor) };
        let mut pairs = Vec::new();
        for rank in 0..mesh.size(MeshAxis::Context) {
            let part = picked.slice_rows(mesh.share_of(MeshAxis::Context, rank, picked.rows()))?;
            let keys = self.heads.keys(mesh, rank);
            let queries = self.heads.queries(mesh, rank);
            let mut end = 0;
            for (source, held, runs) in [(q, heads, &queries), (k, kv_heads, &keys), (v, kv_heads, &keys)] {
                for run in runs {
                    let first = (run.start - earlier_ranks * held) * head_dim;
                    let width = run.len() * head_dim;
                    pairs.push([source.slice_cols(first..first + width)?, part.slice_cols(end..end + width)?]);
                    end += width;
                }
            }
        }
        Ok(pairs)
    }
}

/// For attention's result, along the context axis.
pub(super) struct OutputExchange {
    /// `[all rows, own q]`, by the context rank whose heads they are.
    parts: Buffer,
    /// `[gathered rows, the tensor rank's q]`, saved: the input of the output projection.
    pub joined: Buffer,
    pub d_joined: Buffer,
}

impl OutputExchange {
    pub fn declare(builder: &mut Builder, heads: Heads, head_dim: usize) -> Self {
        let parts = declare_all_to_all(builder, heads.own * head_dim);
        let cols = heads.of_context_group * head_dim;
        builder.in_scope(Scope::Gathered, |builder| Self {
            parts,
            joined: builder.saved("joined heads", cols),
            d_joined: builder.backward_scratch("gradient of joined heads", Element::Compute, builder.row_count(), cols),
        })
    }

    /// Writes [`Self::joined`].
    pub fn forward(&self, unit: &Unit, cx: Context, attended: View) -> Result<()> {
        all_to_all(unit, attended, cx.padded(self.parts)?)?;
        self.pairs(cx, self.joined)?.into_iter().try_for_each(|[part, columns]| unit.stream().copy(part, columns))
    }

    /// From [`Self::d_joined`].
    pub fn start_backward<'a>(&self, unit: &'a Unit, cx: Context<'a>, d_attended: View<'a>) -> Result<Pending<'a>> {
        if self.parts.len() > self.joined.len() {
            ops::fill(unit.stream(), cx.padded(self.parts)?, 0.0)?;
        }
        self.pairs(cx, self.d_joined)?.into_iter().try_for_each(|[part, columns]| unit.stream().copy(columns, part))?;
        unit.group(MeshAxis::Context)?.start_all_to_all(cx.padded(self.parts)?, d_attended)
    }

    fn pairs<'a>(&self, cx: Context<'a>, joined: Buffer) -> Result<Vec<[View<'a>; 2]>> {
        let mesh = cx.mesh();
        let parts = cx.padded(self.parts)?;
        let joined = cx.view(joined)?;
        let pair = |rank: usize| {
            let [start, end] = [rank, rank + 1].map(|rank| joined.cols().min(rank * parts.cols()));
            let part = parts.slice_rows(mesh.share_of(MeshAxis::Context, rank, parts.rows()))?;
            Ok([part.slice_cols(0..end - start)?, joined.slice_cols(start..end)?])
        };
        (0..mesh.size(MeshAxis::Context)).map(pair).collect()
    }
}

/// Room for one side of an all-to-all in each pass.
fn declare_all_to_all(builder: &mut Builder, cols: usize) -> Buffer {
    let buffer = builder.in_scope(Scope::Whole, |builder| builder.scratch("heads by context rank", cols));
    for pass in [Pass::Forward, Pass::Backward] {
        builder.collective(pass, MeshAxis::Context, Element::Compute, buffer.len());
    }
    buffer
}

fn all_to_all(unit: &Unit, send: View, receive: View) -> Result<()> {
    unit.group(MeshAxis::Context)?.start_all_to_all(send, receive)?.wait()
}
