//! Cross-entropy and mean-squared losses, one for each row. The backward pass computes them too.

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Result, Stream, View, ops};

use super::head::{Head, LossViews};
use crate::batch::Padding;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::handles::Rows;
use crate::parallel::{AllRows, Pass, Scope};

pub(crate) enum LossKind {
    CrossEntropy,
    SquaredError,
    /// Cross-entropy, after a linear layer.
    Head(Box<Head>),
}

pub(crate) struct LossLayer {
    pub kind: LossKind,
    /// What it is multiplied by.
    pub factor: f32,
    /// Which of the model's inputs holds its labels or targets.
    pub input: usize,
    /// `[rows, 1]`
    pub losses: AllRows,
    /// The rows whose losses this rank computes.
    scope: Scope,
    targets: Buffer,
    /// `[rows, 1]`
    weights: Buffer,
}

impl LossLayer {
    pub fn declare(builder: &mut Builder, kind: LossKind, input: usize, targets: Buffer) -> Self {
        let scope = if let LossKind::Head(head) = &kind { head.scope() } else { Scope::Own };
        let buffer = builder.in_scope(Scope::Whole, |builder| builder.unshared("losses", F32, 1));
        let losses = AllRows::declare(builder, Pass::Backward, buffer, F32, scope);
        builder.scope = scope;
        let weights = builder.scratch_of("loss weights", F32, builder.row_count(), 1);
        Self { kind, factor: 1.0, input, losses, scope, targets, weights }
    }

    pub fn rows(&self) -> Rows {
        self.weights.per
    }

    /// Those that this rank adds to the step's loss.
    pub fn own_losses<'a>(&self, cx: Context<'a>) -> Result<View<'a>> {
        cx.part(self.losses.buffer, Scope::Own)
    }

    /// Puts each row's weight on the device: its factor, times the caller's `own`, and 0 for padding. `None` if all are 1.
    pub fn weights<'a>(
        &self,
        stream: &Stream,
        cx: Context<'a>,
        padding: &Padding,
        own: Option<&[f32]>,
    ) -> Result<Option<View<'a>>> {
        let padded = padding.rows(self.rows());
        if self.factor == 1.0 && padded.is_empty() && own.is_none() {
            return Ok(None);
        }
        let weights = cx.view(self.weights)?;
        let mut values =
            Vec::from_iter((0..cx.rows(self.rows())).map(|row| self.factor * own.map_or(1.0, |own| own[row])));
        values.resize(cx.padded_rows(self.rows()), 0.0);
        for rows in padded {
            values[rows.clone()].fill(0.0);
        }
        stream.write(weights, &values[cx.rows_in(self.scope, self.rows())])?;
        Ok(Some(weights))
    }

    /// Writes the losses, and no gradient.
    pub fn forward(&self, unit: &Unit, cx: Context, x: View, weights: Option<View>) -> Result<()> {
        let loss = self.views(cx, weights)?;
        match &self.kind {
            LossKind::Head(head) => head.losses(unit, cx, x, loss)?,
            _ => self.compute(unit.stream(), x, loss, None)?,
        }
        self.losses.complete(unit, cx)
    }

    /// Writes the losses, and to `dx` the gradient of their sum times `loss_scale`.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        x: View,
        dx: View,
        weights: Option<View>,
        loss_scale: f32,
    ) -> Result<()> {
        let loss = self.views(cx, weights)?;
        if let LossKind::Head(head) = &self.kind {
            head.backward_with_loss(unit, cx, x, dx, loss, loss_scale)?;
        } else {
            unit.stream().copy(x, dx)?;
            self.compute(unit.stream(), dx, loss, Some(loss_scale))?;
        }
        self.losses.complete(unit, cx)
    }

    fn views<'a>(&self, cx: Context<'a>, weights: Option<View<'a>>) -> Result<LossViews<'a>> {
        let targets = match self.kind {
            LossKind::SquaredError => cx.view(self.targets)?,
            _ => cx.part(self.targets, self.scope)?,
        };
        Ok(LossViews { targets, weights, losses: cx.part(self.losses.buffer, self.scope)? })
    }

    /// Writes the losses. With a `loss_scale`, the `predictions` turn into their gradient.
    fn compute(&self, stream: &Stream, predictions: View, loss: LossViews, loss_scale: Option<f32>) -> Result<()> {
        let LossViews { targets, weights, losses } = loss;
        match self.kind {
            LossKind::SquaredError => ops::squared_error(stream, predictions, targets, weights, losses, loss_scale),
            _ => ops::cross_entropy(stream, predictions, targets, weights, losses, loss_scale),
        }
    }
}
