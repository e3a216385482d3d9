//! A residual connection around a sublayer, with its norms: `output = input + post(sublayer(pre(input)))`.
//!
//! Note [The next norm does the residual add]
//! A sublayer's output is not added to the hidden states at once. It is left as a [`PendingAdd`], and the norm that
//! reads the sum next makes it in the same kernel, even in the next unit. That saves a pass over the hidden states.

use flatshard_fsdp::{BackwardUnit, Unit, UnitId};
use flatshard_kernels::ops::{self, NormGrads};
use flatshard_kernels::{Result, Stream, View, Write};

use crate::buffer::Buffer;
use crate::builder::{Builder, NORMED};
use crate::context::Context;
use crate::linear::{Linear, WeightGrad};
use crate::norm::{Norm, NormConfig};

/// What a residual connection goes around: a layer from hidden states to hidden states.
pub trait Sublayer {
    /// The linear layer that reads `x`.
    fn first(&self) -> &Linear;

    /// The linear layer that writes `y`.
    fn last(&self) -> &Linear;

    /// Runs up to the last linear layer, saves what the backward pass needs, and returns that layer's input.
    fn forward_to_last<'a>(&self, unit: &Unit, cx: Context<'a>, x: View) -> Result<View<'a>>;

    /// Writes `y`.
    fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        self.last().forward(unit, cx, self.forward_to_last(unit, cx, x)?, y)
    }

    /// Writes `dx`, which may be `dy`, and adds to all gradients but that of the first linear layer's weight.
    fn backward<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>>;
}

/// Where a sublayer's norms stand.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Norms {
    /// On its input.
    Pre(NormConfig),
    /// On its output, before the residual add.
    Post(NormConfig),
    /// On both.
    Sandwich {
        /// On its input.
        pre: NormConfig,
        /// On its output.
        post: NormConfig,
    },
}

/// Hidden states that are still two addends. See Note [The next norm does the residual add].
#[derive(Clone, Copy, Debug)]
pub struct PendingAdd {
    /// `[tokens, hidden]`: a sublayer's output.
    pub branch: Buffer,
    /// `[tokens, hidden]`: the hidden states before that sublayer.
    pub skip: Buffer,
}

impl PendingAdd {
    pub(crate) fn addends(self, cx: Context<'_>) -> Result<[View<'_>; 2]> {
        Ok([cx.view(self.branch)?, cx.view(self.skip)?])
    }
}

#[derive(Debug)]
struct PostNorm {
    norm: Norm,
    /// `[tokens, hidden]`, saved: the sublayer's `y`.
    y: Buffer,
    /// `[tokens, hidden]`
    dy: Buffer,
}

#[derive(Debug)]
pub(crate) struct Residual<L> {
    pre: Option<Norm>,
    sublayer: L,
    post: Option<PostNorm>,
    /// `[tokens, hidden]`, saved: the hidden states before the sublayer.
    pub input: Buffer,
    /// `[tokens, hidden]`: the sublayer's `x`, if there is a pre-norm.
    normed: Buffer,
    /// `[tokens, hidden]`: the sublayer's `dx`.
    dx: Buffer,
}

impl<L: Sublayer> Residual<L> {
    pub fn declare(
        builder: &mut Builder,
        unit: UnitId,
        norms: &Norms,
        input: Buffer,
        declare_sublayer: impl FnOnce(&mut Builder) -> L,
    ) -> Self {
        let hidden = input.cols;
        let pre = match norms {
            Norms::Pre(pre) | Norms::Sandwich { pre, .. } => Some(Norm::declare(builder, unit, pre, hidden)),
            Norms::Post(_) => None,
        };
        let sublayer = declare_sublayer(builder);
        let post = match norms {
            Norms::Post(post) | Norms::Sandwich { post, .. } => Some(PostNorm {
                norm: Norm::declare(builder, unit, post, hidden),
                y: builder.saved(&format!("{} input", post.name), hidden),
                dy: builder.scratch(NORMED, hidden),
            }),
            Norms::Pre(_) => None,
        };
        let normed = builder.scratch(NORMED, hidden);
        let dx = builder.scratch(NORMED, hidden);
        Self { pre, sublayer, post, input, normed, dx }
    }

    /// Completes `self.input` from `pending`, if it is not complete, and writes to `branch` what is to be added to it.
    pub fn forward(&self, unit: &Unit, cx: Context, pending: Option<PendingAdd>, branch: View) -> Result<()> {
        let x = self.sublayer_input(unit, cx, pending)?;
        let Some(post) = &self.post else { return self.sublayer.forward(unit, cx, x, branch) };
        let y = cx.view(post.y)?;
        self.sublayer.forward(unit, cx, x, y)?;
        post.norm.forward(unit, y, branch)
    }

    /// Only as much of the forward pass as the backward pass needs.
    pub fn recompute(&self, unit: &Unit, cx: Context, pending: Option<PendingAdd>) -> Result<()> {
        let x = self.sublayer_input(unit, cx, pending)?;
        match &self.post {
            Some(post) => self.sublayer.forward(unit, cx, x, cx.view(post.y)?),
            None => self.sublayer.last().save_input(unit, cx, self.sublayer.forward_to_last(unit, cx, x)?),
        }
    }

    fn sublayer_input<'a>(&self, unit: &Unit, cx: Context<'a>, pending: Option<PendingAdd>) -> Result<View<'a>> {
        let input = cx.view(self.input)?;
        let Some(pre) = &self.pre else {
            if let Some(pending) = pending {
                add(unit.stream(), pending.addends(cx)?, input)?;
            }
            self.sublayer.first().fit_input(unit, cx, input)?;
            return Ok(input);
        };
        let normed = cx.view(self.normed)?;
        let output = self.sublayer.first().as_input(cx, normed)?;
        match pending {
            Some(pending) => pre.add_forward(unit, pending.addends(cx)?, input, output)?,
            None => pre.forward(unit, input, output)?,
        }
        Ok(normed)
    }

    /// The gradient of the hidden states after the sublayer, for the operation that writes it.
    pub fn as_output_grad<'a>(&self, cx: Context<'a>, d_output: View<'a>) -> Result<View<'a>> {
        if self.post.is_some() { Ok(d_output) } else { self.sublayer.last().as_output_grad(cx, d_output) }
    }

    /// From the gradient of the hidden states after the sublayer to that before it, which may take its place.
    pub fn backward(&self, unit: &BackwardUnit, cx: Context, d_output: View, d_input: View) -> Result<()> {
        let mut dy = d_output;
        if let Some(post) = &self.post {
            dy = cx.view(post.dy)?;
            post.norm.backward(unit, cx, cx.view(post.y)?, d_output, self.sublayer.last().as_output_grad(cx, dy)?)?;
        }
        let input = cx.view(self.input)?;
        let dx = cx.view(self.dx)?;
        let weight_grad = self.sublayer.backward(unit, cx, dy, dx)?;
        let Some(pre) = &self.pre else {
            add(unit.stream(), [d_output, dx], d_input)?;
            return weight_grad.accumulate(unit, input);
        };

        // The norm's output was not kept, since its backward kernel makes it again for the cost of writing it.
        let normed = cx.view(self.normed)?;
        let grads = NormGrads {
            residual: Some(d_output),
            dx: d_input,
            output: weight_grad.needs_input().then_some(normed),
            partials: pre.partials(cx, input)?,
        };
        pre.backward_fused(unit, input, dx, grads)?;
        weight_grad.accumulate(unit, normed)
    }
}

/// `sum` may be the first addend.
fn add(stream: &Stream, [first, second]: [View; 2], sum: View) -> Result<()> {
    if !sum.overlaps(first) {
        ops::convert(stream, first, sum, Write::Set)?;
    }
    ops::convert(stream, second, sum, Write::Add)
}
