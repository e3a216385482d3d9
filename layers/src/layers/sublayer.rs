//! Attention, MLPs and mixtures of experts: layers that begin with a linear layer, which a residual connection can fuse with.

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Result, View};

use super::experts::Dispatcher;
use super::linear::{Linear, WeightGrad};
use super::operation::{Backward, Forward, Needs, Operation};
use crate::context::Context;

pub(crate) trait Sublayer: Send + Sync {
    /// The linear layer that reads `x`.
    fn first(&self) -> &Linear;

    /// The linear layer that writes `y`, if one does.
    fn last(&self) -> Option<&Linear>;

    /// The FP8 scale that must fit `dy` before the backward pass.
    fn dy_scale<'a>(&self, cx: Context<'a>) -> Result<Option<View<'a>>> {
        self.last().map_or(Ok(None), |last| last.dy_scale(cx))
    }

    /// What it must run for other ranks even when this one has no tokens.
    fn dispatcher(&self) -> Option<&Dispatcher> {
        None
    }

    /// Writes `y`, and saves what the backward pass needs.
    fn write_output(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()>;

    /// Only as much of the forward pass as the backward pass needs.
    fn save_activations(&self, unit: &Unit, cx: Context, x: View) -> Result<()>;

    /// Where `x` must be before [`Self::input_grad`], if it is needed that early.
    fn input_room<'a>(&self, unit: &Unit, cx: Context<'a>) -> Result<Option<View<'a>>> {
        self.first().input_room(unit, cx)
    }

    /// Writes `dx`, which may be `dy`, and adds to all gradients but that of the first linear layer's weight.
    fn input_grad<'a>(&'a self, unit: &BackwardUnit, cx: Context<'a>, dy: View, dx: View) -> Result<WeightGrad<'a>>;
}

/// A sublayer outside a residual connection.
impl Operation for Box<dyn Sublayer> {
    fn needs(&self) -> Needs {
        Needs { reads_x: true, reads_weights: true, works_in_place: true, fits_dx: false }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.first().fit_input(unit, cx, io.x[0])?;
        self.write_output(unit, cx, io.x[0], io.y)
    }

    fn recompute(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.save_activations(unit, cx, io.x[0])
    }

    fn dy_scale<'a>(&self, cx: Context<'a>) -> Result<Option<View<'a>>> {
        Sublayer::dy_scale(&**self, cx)
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        if let Some(room) = self.input_room(unit, cx)? {
            unit.stream().copy(io.x[0], room)?;
        }
        self.input_grad(unit, cx, io.dy, io.dx[0])?.accumulate(unit, io.x[0])
    }
}
