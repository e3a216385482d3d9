//! The balance loss, as in Transformers: `E · Σₑ fₑ · Pₑ` for one micro-batch.
//!
//! `fₑ` is the share of the rows that pick expert `e`, and `Pₑ` their mean probability for it. The rows are the real tokens
//! of all layers in a **pool**: those with `E` experts, or one that balances alone. Only `P` has a gradient.

use std::sync::atomic::{AtomicU32, Ordering};

use flatshard_fsdp::{MeshAxis, Unit};
use flatshard_kernels::{Result, Stream, View, Write, ops};

use crate::batch::Padding;
use crate::buffer::{Buffer, Buffers};
use crate::builder::{Builder, F32, U32};
use crate::context::Context;
use crate::handles::Rows;
use crate::parallel::{Pass, Scope};

/// A graph's mixtures so far.
#[derive(Default)]
pub(crate) struct Pools(Vec<PoolSize>);

struct PoolSize {
    experts: usize,
    layers: usize,
    /// Whether other layers may join.
    is_open: bool,
}

/// A layer's pool, and its place in that.
#[derive(Clone, Copy)]
pub(super) struct Place {
    pool: usize,
    layer: usize,
}

impl Pools {
    pub(super) fn join(&mut self, experts: usize, is_alone: bool) -> Place {
        let fits = |pool: &PoolSize| pool.experts == experts && pool.is_open && !is_alone;
        let pool = self.0.iter().position(fits).unwrap_or(self.0.len());
        if pool == self.0.len() {
            self.0.push(PoolSize { experts, layers: 0, is_open: !is_alone });
        }
        self.0[pool].layers += 1;
        Place { pool, layer: self.0[pool].layers - 1 }
    }

    /// Once all have joined. The last unit sums them up.
    pub fn declare(self, builder: &mut Builder) -> Balance {
        builder.unit = builder.units.len() - 1;
        builder.rows = Rows::Tokens;
        builder.scope = Scope::Whole;
        let is_real = (!self.0.is_empty()).then(|| builder.unshared("real tokens", U32, 1));
        let mut pools = Vec::new();
        for (number, PoolSize { experts, layers, .. }) in self.0.into_iter().enumerate() {
            for axis in [MeshAxis::Tensor, MeshAxis::Context] {
                builder.collective(Pass::Forward, axis, F32, 2 * layers * 2 * experts);
            }
            let mut buffer =
                |name: &str, rows, cols| builder.scratch_of(&format!("{name} of pool {number}"), F32, rows, cols);
            let pool = Pool {
                by_layer: buffer("sums by layer", layers, 2 * experts),
                pooled: buffer("pooled sums", 1, 2 * experts),
                terms: buffer("terms of the balance loss", 1, experts),
                gradient: buffer("gradient of the balance loss", 1, experts),
                history: buffer("history", layers + 1, experts),
            };
            builder.lasting(pool.history);
            pools.push(pool);
        }
        Balance { pools, is_real, token_weight: AtomicU32::new(0) }
    }
}

#[derive(Debug)]
struct Pool {
    /// `[layers, 2 × experts]`: each expert's picks, and then its sum of probabilities.
    by_layer: Buffer,
    /// `[1, 2 × experts]`: their sum over the layers.
    pooled: Buffer,
    /// `[1, experts]`
    terms: Buffer,
    /// `[1, experts]`: that of each token's probabilities, before the layer's coefficient.
    gradient: Buffer,
    /// `[layers + 1, experts]`: the picks, and last the weighted terms, of the micro-batches since it was read.
    history: Buffer,
}

impl Pool {
    /// What turns the sums' products into the loss's terms, times `weight`.
    fn factor(&self, real_tokens: usize, weight: f32) -> f32 {
        let rows = (self.by_layer.rows * real_tokens).max(1) as f64;
        (f64::from(weight) * self.terms.cols as f64 / (rows * rows)) as f32
    }
}

/// One row of sums.
pub(super) struct Sums<'a> {
    pub counts: View<'a>,
    pub probabilities: View<'a>,
}

impl<'a> Sums<'a> {
    fn of(row: View<'a>) -> Result<Self> {
        let experts = row.len() / 2;
        Ok(Self { counts: row.slice(0..experts)?, probabilities: row.slice(experts..2 * experts)? })
    }
}

#[derive(Debug)]
pub(crate) struct Balance {
    pools: Vec<Pool>,
    /// `[tokens, 1]`: 0 for padding, which goes to no expert.
    is_real: Option<Buffer>,
    /// The bits of [`Self::token_weight`].
    token_weight: AtomicU32,
}

impl Balance {
    pub fn has_layers(&self) -> bool {
        !self.pools.is_empty()
    }

    /// Before any layer runs.
    pub fn begin(&self, stream: &Stream, cx: Context, padding: &Padding) -> Result<()> {
        let Some(buffer) = self.is_real else { return Ok(()) };
        let mut is_real = vec![1; cx.padded_rows(Rows::Tokens)];
        for rows in padding.rows(Rows::Tokens) {
            is_real[rows.clone()].fill(0);
        }
        cx.write(stream, buffer, &is_real, 0)
    }

    /// For this rank's own rows.
    pub(super) fn is_real<'a>(&self, cx: Context<'a>) -> Result<Option<View<'a>>> {
        self.is_real.map(|buffer| cx.part(buffer, Scope::Own)).transpose()
    }

    /// Where a layer puts those of its own rows.
    pub(super) fn of_layer<'a>(&self, cx: Context<'a>, place: Place) -> Result<Sums<'a>> {
        Sums::of(cx.buffers.whole(self.pools[place.pool].by_layer)?.slice_rows(place.layer..place.layer + 1)?)
    }

    /// At the end of a training forward pass. The loss counts `weight` times in the history.
    pub fn pool(&self, unit: &Unit, cx: Context, real_tokens: usize, weight: f32) -> Result<()> {
        let stream = unit.stream();
        for pool in &self.pools {
            let by_layer = cx.buffers.whole(pool.by_layer)?;
            let pooled = cx.buffers.whole(pool.pooled)?;
            let terms = cx.buffers.whole(pool.terms)?;
            let history = cx.buffers.whole(pool.history)?;
            for axis in [MeshAxis::Tensor, MeshAxis::Context].into_iter().filter(|&axis| cx.mesh().size(axis) > 1) {
                unit.group(axis)?.start_all_reduce(by_layer)?.wait()?;
            }
            ops::sum_rows(stream, by_layer, pooled, Write::Set)?;
            let sums = Sums::of(pooled)?;
            ops::multiply(stream, sums.counts, sums.probabilities, terms, Write::Set)?;
            ops::scale(stream, terms, pool.factor(real_tokens, weight))?;

            let layers = by_layer.rows();
            ops::convert(stream, by_layer.slice_cols(0..terms.len())?, history.slice_rows(0..layers)?, Write::Add)?;
            ops::convert(stream, terms, history.slice_rows(layers..layers + 1)?, Write::Add)?;
        }
        Ok(())
    }

    /// Before a backward pass whose objective holds the loss `weight` times.
    pub fn begin_backward(&self, stream: &Stream, cx: Context, real_tokens: usize, weight: f32) -> Result<()> {
        self.token_weight.store((weight / real_tokens.max(1) as f32).to_bits(), Ordering::Relaxed);
        for pool in &self.pools {
            let gradient = cx.buffers.whole(pool.gradient)?;
            stream.copy(Sums::of(cx.buffers.whole(pool.pooled)?)?.counts, gradient)?;
            ops::scale(stream, gradient, pool.factor(real_tokens, weight))?;
        }
        Ok(())
    }

    /// How much one token counts in this backward pass, in a loss that is a mean over the micro-batch.
    pub(super) fn token_weight(&self) -> f32 {
        f32::from_bits(self.token_weight.load(Ordering::Relaxed))
    }

    pub(super) fn gradient<'a>(&self, cx: Context<'a>, place: Place) -> Result<View<'a>> {
        cx.buffers.whole(self.pools[place.pool].gradient)
    }

    /// Waits for the history, and clears it. It returns each layer's picks by expert, and the pools' mean weighted loss.
    pub fn take_history(&self, stream: &Stream, buffers: &Buffers) -> Result<(Vec<Vec<f64>>, f64)> {
        let mut picks = Vec::new();
        let mut loss = 0.0;
        for pool in &self.pools {
            let history = buffers.whole(pool.history)?;
            let values = Vec::from_iter(stream.read::<f32>(history)?.into_iter().map(f64::from));
            ops::fill(stream, history, 0.0)?;
            let (of_layers, terms) = values.split_at(values.len() - history.cols());
            picks.extend(of_layers.chunks(history.cols()).map(<[f64]>::to_vec));
            loss += terms.iter().sum::<f64>() / self.pools.len() as f64;
        }
        Ok((picks, loss))
    }
}
