//! A residual connection around a sublayer, as one operation: `y = x + dropout(post(sublayer(pre(x))))`.
//!
//! Note [The next norm does the residual add]
//! The forward pass writes only the branch to `y`, and leaves adding `x` pending. If the next layer is a norm, or starts
//! with one, it makes the sum in the same kernel, even in the next unit. That saves a pass over the hidden states.

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::ops::{self, NormGrads};
use flatshard_kernels::{Result, View};

use super::dropout::Dropout;
use super::norm::Norm;
use super::operation::{Backward, Forward, Needs, Operation};
use super::sublayer::Sublayer;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;

/// The layers of a residual connection's branch, in their order.
pub(crate) struct Branch {
    pub pre: Option<Norm>,
    pub sublayer: Box<dyn Sublayer>,
    pub post: Option<Norm>,
    pub dropout: Option<Dropout>,
}

struct PostNorm {
    norm: Norm,
    /// `[tokens, hidden]`, saved: the sublayer's output.
    input: Buffer,
}

pub(crate) struct Residual {
    pre: Option<Norm>,
    pub sublayer: Box<dyn Sublayer>,
    post: Option<PostNorm>,
    dropout: Option<Dropout>,
    /// `[tokens, hidden]`: the sublayer's input, if there is a pre-norm.
    normed: Buffer,
    /// `[tokens, hidden]`: the gradient of the sublayer's output, if a post-norm or dropout follows it.
    d_sublayer_output: Buffer,
    /// `[tokens, hidden]`
    d_sublayer_input: Buffer,
}

impl Residual {
    pub fn declare(builder: &mut Builder, branch: Branch, hidden: usize) -> Self {
        let Branch { pre, sublayer, post, dropout } = branch;
        let post = post.map(|norm| PostNorm { norm, input: builder.saved("post-norm input", hidden) });
        // Each of the three is used up by the kernel that writes the next.
        let shared = builder.scratch("normed", hidden);
        Self { pre, sublayer, post, dropout, normed: shared, d_sublayer_output: shared, d_sublayer_input: shared }
    }

    fn sublayer_input<'a>(&self, unit: &Unit, cx: Context<'a>, io: Forward<'a>) -> Result<View<'a>> {
        let x = io.x[0];
        let Some(pre) = &self.pre else {
            if let Some(pending) = io.pending {
                ops::add(unit.stream(), x, pending, x)?;
            }
            self.sublayer.first().fit_input(unit, cx, x)?;
            return Ok(x);
        };
        let normed = cx.view(self.normed)?;
        pre.forward(unit, cx, Forward { y: self.sublayer.first().as_input(cx, normed)?, ..io })?;
        Ok(normed)
    }

    /// Takes `dy` back through the dropout and the post-norm.
    fn sublayer_output_grad<'a>(&self, unit: &BackwardUnit, cx: Context<'a>, mut dy: View<'a>) -> Result<View<'a>> {
        let gradient = cx.view(self.d_sublayer_output)?;
        let final_gradient = self.sublayer.last().map_or(Ok(gradient), |last| last.as_output_grad(cx, gradient))?;
        if let Some(dropout) = self.dropout {
            dropout.apply(unit.stream(), cx, dy, if self.post.is_some() { gradient } else { final_gradient })?;
            dy = gradient;
        }
        if let Some(post) = &self.post {
            post.norm.input_grad(unit, cx, cx.view(post.input)?, dy, final_gradient)?;
            dy = gradient;
        }
        Ok(dy)
    }
}

impl Operation for Residual {
    fn needs(&self) -> Needs {
        Needs { reads_x: true, reads_weights: true, works_in_place: true, fits_dx: self.pre.is_some() }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        let input = self.sublayer_input(unit, cx, io)?;
        match &self.post {
            Some(post) => {
                let output = cx.view(post.input)?;
                self.sublayer.write_output(unit, cx, input, output)?;
                post.norm.normalise(unit, output, io.y)?;
            }
            None => self.sublayer.write_output(unit, cx, input, io.y)?,
        }
        match self.dropout {
            Some(dropout) if cx.is_training() => dropout.apply(unit.stream(), cx, io.y, io.y),
            _ => Ok(()),
        }
    }

    fn recompute(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        let input = self.sublayer_input(unit, cx, io)?;
        match &self.post {
            Some(post) => self.sublayer.write_output(unit, cx, input, cx.view(post.input)?),
            None => self.sublayer.save_activations(unit, cx, input),
        }
    }

    fn dy_scale<'a>(&self, cx: Context<'a>) -> Result<Option<View<'a>>> {
        if self.post.is_some() || self.dropout.is_some() { Ok(None) } else { Sublayer::dy_scale(&*self.sublayer, cx) }
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        let x = io.x[0];
        let d_output = self.sublayer_output_grad(unit, cx, io.dy)?;
        match (self.sublayer.input_room(unit, cx)?, &self.pre) {
            (Some(room), Some(pre)) => pre.normalise(unit, x, room)?,
            (Some(room), None) => unit.stream().copy(x, room)?,
            (None, _) => {}
        }
        let d_input = cx.view(self.d_sublayer_input)?;
        let weight_grad = self.sublayer.input_grad(unit, cx, d_output, d_input)?;
        let Some(pre) = &self.pre else {
            ops::add(unit.stream(), io.dy, d_input, io.dx[0])?;
            return weight_grad.accumulate(unit, x);
        };

        // The norm's output was not kept, since its backward kernel makes it again for the cost of writing it.
        let normed = cx.view(self.normed)?;
        let grads = NormGrads {
            residual: Some(io.dy),
            dx: io.dx[0],
            output: weight_grad.needs_input().then_some(normed),
            partials: pre.partials(cx, x)?,
        };
        pre.backward_fused(unit, x, d_input, grads)?;
        weight_grad.accumulate(unit, normed)
    }
}
