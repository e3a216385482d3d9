//! Cross-entropy and mean-squared losses, one for each row. The backward pass computes them too.

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Result, Stream, View, ops};

use super::head::{CrossEntropy, Head};
use crate::batch::Padding;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;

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
    pub losses: Buffer,
    targets: Buffer,
    /// `[rows, 1]`
    weights: Buffer,
}

impl LossLayer {
    pub fn declare(builder: &mut Builder, kind: LossKind, input: usize, targets: Buffer) -> Self {
        let losses = builder.unshared("losses", F32, 1);
        let weights = builder.scratch_of("loss weights", F32, builder.row_count(), 1);
        Self { kind, factor: 1.0, input, losses, targets, weights }
    }

    /// Puts each row's weight on the device: its factor, times the caller's `own`, and 0 for padding. `None` if all are 1.
    pub fn weights<'a>(
        &self,
        stream: &Stream,
        cx: Context<'a>,
        padding: &Padding,
        own: Option<&[f32]>,
    ) -> Result<Option<View<'a>>> {
        let padded = padding.rows(self.losses.per);
        if self.factor == 1.0 && padded.is_empty() && own.is_none() {
            return Ok(None);
        }
        let weights = cx.view(self.weights)?;
        let mut values = Vec::from_iter((0..weights.rows()).map(|row| self.factor * own.map_or(1.0, |own| own[row])));
        for rows in padded {
            values[rows.clone()].fill(0.0);
        }
        stream.write(weights, &values)?;
        Ok(Some(weights))
    }

    /// Writes the losses, and no gradient.
    pub fn forward(&self, unit: &Unit, cx: Context, x: View, weights: Option<View>) -> Result<()> {
        let LossKind::Head(head) = &self.kind else {
            return self.compute(unit.stream(), cx, 0..x.rows(), x, weights, None);
        };
        let logits = head.logits(unit, cx, x)?;
        for rows in logits.chunks() {
            self.compute(unit.stream(), cx, rows.clone(), logits.compute(rows)?, weights, None)?;
        }
        Ok(())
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
        if let LossKind::Head(head) = &self.kind {
            let loss =
                CrossEntropy { targets: cx.view(self.targets)?, weights, losses: cx.view(self.losses)?, loss_scale };
            return head.backward_with_loss(unit, cx, x, dx, loss);
        }
        unit.stream().copy(x, dx)?;
        self.compute(unit.stream(), cx, 0..x.rows(), dx, weights, Some(loss_scale))
    }

    /// Writes the losses of some rows. With a `loss_scale`, their `predictions` turn into their gradient.
    fn compute(
        &self,
        stream: &Stream,
        cx: Context,
        rows: Range<usize>,
        predictions: View,
        weights: Option<View>,
        loss_scale: Option<f32>,
    ) -> Result<()> {
        let weights = weights.map(|weights| weights.slice_rows(rows.clone())).transpose()?;
        let targets = cx.view(self.targets)?.slice_rows(rows.clone())?;
        let losses = cx.view(self.losses)?.slice_rows(rows)?;
        match self.kind {
            LossKind::SquaredError => ops::squared_error(stream, predictions, targets, weights, losses, loss_scale),
            _ => ops::cross_entropy(stream, predictions, targets, weights, losses, loss_scale),
        }
    }
}
