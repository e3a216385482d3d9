//! The linear layer and the softmax that pick each token's experts.

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::ops::{self, Groups, Routing, Sorted};
use flatshard_kernels::{Result, View, Write, ensure};

use super::balance::{Place, Pools};
use super::config::ExpertsConfig;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32, U32};
use crate::context::Context;
use crate::layers::linear::{Linear, LinearConfig, Partition};

/// Kernels count picks, with their padding, in 31 bits.
const MOST_PICKS: usize = 1 << 29;

/// The most tokens whose probabilities are summed as one row.
const SIDE_BY_SIDE: usize = 32;

pub(super) struct Router {
    pub gate: Linear,
    renormalizes: bool,
    balance_loss: f32,
    z_loss: f32,
    /// `[tokens, experts]`, saved if there is a z-loss: the logsumexp of a token's logits, times each probability.
    z_terms: Option<Buffer>,
    place: Place,
    /// `[tokens, experts]`
    logits: Buffer,
    /// `[tokens, experts]`
    d_logits: Buffer,
    workspace: Buffer,
    /// `[SIDE_BY_SIDE, experts]`
    partial_sums: Buffer,
    // The others are saved, and are those of `Routing` and `Sorted`.
    probabilities: Buffer,
    picks: Buffer,
    scores: Buffer,
    offsets: Buffer,
    rows: Buffer,
    sources: Buffer,
}

impl Router {
    pub fn declare(builder: &mut Builder, pools: &mut Pools, config: &ExpertsConfig) -> Result<Self> {
        let &ExpertsConfig { hidden_size: hidden, num_experts: experts, top_k, balance_loss, .. } = config;
        let tokens = builder.row_count();
        ensure!(tokens * top_k <= MOST_PICKS, "{tokens} tokens with {top_k} experts each pass the limit of 2^29 picks");
        let mut gate = LinearConfig::new(format!("{}.gate", config.name), hidden, experts).allow_fp8(false);
        gate.allows_lora = false;
        let gate = Partition::whole(&gate.bias(false).init_std(config.init_std), hidden)?;
        let most_rows = Sorted::most_rows(tokens * top_k, experts, Groups::MOST_ALIGNMENT);
        let logits = builder.scratch("router logits", experts);
        Ok(Self {
            gate: Linear::declare(builder, &gate),
            renormalizes: config.norm_topk_prob,
            balance_loss,
            z_loss: config.router_z_loss,
            z_terms: (config.router_z_loss > 0.0)
                .then(|| builder.saved_of("terms of the z-loss", F32, tokens, experts)),
            place: pools.join(experts, config.balance_per_layer),
            logits,
            d_logits: logits,
            workspace: builder.scratch_of("picks by chunk", U32, 1, Routing::workspace_len(tokens, experts)),
            partial_sums: builder.scratch_of("partial sums of probabilities", F32, SIDE_BY_SIDE, experts),
            probabilities: builder.saved_of("router probabilities", F32, tokens, experts),
            picks: builder.saved_of("picks", U32, tokens, top_k),
            scores: builder.saved_of("scores", F32, tokens, top_k),
            offsets: builder.saved_of("offsets of experts", U32, 1, experts + 1),
            rows: builder.saved_of("rows of picks", U32, tokens, top_k),
            sources: builder.saved_of("picks of rows", U32, 1, most_rows),
        })
    }

    pub fn routing<'a>(&self, cx: Context<'a>) -> Result<Routing<'a>> {
        Ok(Routing {
            probabilities: cx.view(self.probabilities)?,
            picks: cx.view(self.picks)?,
            scores: cx.view(self.scores)?,
            renormalizes: self.renormalizes,
        })
    }

    pub fn sorted<'a>(&self, cx: Context<'a>, alignment: usize) -> Result<Sorted<'a>> {
        let rows = cx.view(self.rows)?;
        let most_rows = Sorted::most_rows(rows.len(), self.probabilities.cols, alignment);
        Ok(Sorted {
            alignment,
            offsets: cx.buffers.whole(self.offsets)?,
            counts: cx.layout.balance.of_layer(cx, self.place)?.counts,
            rows,
            sources: cx.buffers.matrix(self.sources, 1, most_rows)?,
        })
    }

    /// Writes its [`routing`](Self::routing), and `sorted`.
    pub fn forward(&self, unit: &Unit, cx: Context, x: View, sorted: Sorted) -> Result<()> {
        let stream = unit.stream();
        let balance = &cx.layout.balance;
        let logits = cx.view(self.logits)?;
        let routing = self.routing(cx)?;
        self.gate.multiply(unit, cx, x, logits)?;
        ops::softmax(stream, logits, routing.probabilities)?;
        routing.top_k(stream, balance.is_real(cx)?)?;
        let workspace_len = Routing::workspace_len(logits.rows(), logits.cols());
        routing.sort(stream, sorted, cx.buffers.matrix(self.workspace, 1, workspace_len)?)?;
        if let Some(terms) = self.z_terms.map(|terms| cx.view(terms)).transpose()? {
            // A logit less its log-probability is the logsumexp. Padding has no probabilities.
            ops::log_softmax(stream, logits, terms)?;
            ops::scale(stream, terms, -1.0)?;
            ops::convert(stream, logits, terms, Write::Add)?;
            ops::multiply(stream, terms, routing.probabilities, terms, Write::Set)?;
        }
        if cx.is_training() {
            self.sum_over_tokens(unit, cx, routing.probabilities, balance.of_layer(cx, self.place)?.probabilities)?;
        }
        Ok(())
    }

    /// In two steps, since the few columns of one row would leave most of a GPU idle.
    fn sum_over_tokens(&self, unit: &Unit, cx: Context, probabilities: View, sums: View) -> Result<()> {
        let tokens = probabilities.rows();
        let side_by_side = 1 << (tokens | SIDE_BY_SIDE).trailing_zeros();
        let partial_sums = cx.buffers.matrix(self.partial_sums, side_by_side, probabilities.cols())?;
        let wide = probabilities.reshape(tokens / side_by_side, partial_sums.len())?;
        ops::sum_rows(unit.stream(), wide, partial_sums, Write::Set)?;
        ops::sum_rows(unit.stream(), partial_sums, sums, Write::Set)
    }

    /// Writes its own share of `dx`. See Note [A score's gradient needs no expert's output] for the `dots`.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        x: View,
        sorted: Sorted,
        dots: View,
        dx: View,
    ) -> Result<()> {
        let d_logits = cx.view(self.d_logits)?;
        let balance = (cx.layout.balance.gradient(cx, self.place)?, self.balance_loss);
        self.routing(cx)?.backward(unit.stream(), sorted.rows, dots, Some(balance), d_logits)?;
        if let Some(terms) = self.z_terms.map(|terms| cx.view(terms)).transpose()? {
            ops::scale(unit.stream(), terms, 2.0 * self.z_loss * cx.layout.balance.token_weight())?;
            ops::convert(unit.stream(), terms, d_logits, Write::Add)?;
        }
        self.gate.input_grad(unit, cx, d_logits, dx)?.accumulate(unit, x)
    }
}
