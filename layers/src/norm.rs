//! RMSNorm and LayerNorm.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::ops::{self, NormGrads};
use flatshard_kernels::{Result, View};

use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::linear::accumulate_rows;

/// Which normalisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NormKind {
    /// RMSNorm.
    Rms,
    /// RMSNorm whose factor is `1 + weight`.
    ZeroCenteredRms,
    /// LayerNorm, with its bias.
    Layer,
}

/// A norm over each group of `width` columns.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct NormConfig {
    /// The module's name.
    pub name: &'static str,
    /// Which normalisation.
    pub kind: NormKind,
    /// The elements that are normalised together.
    pub width: usize,
    /// Added to the variance.
    pub eps: f32,
}

/// A norm. It saves nothing: the backward pass is given `x` again.
#[derive(Debug)]
pub struct Norm {
    config: NormConfig,
    weight: ParamId,
    bias: Option<ParamId>,
    /// `[partial rows, width]`: partial sums of the weight's gradient.
    partials: Buffer,
}

impl Norm {
    /// Declares its parameters in `unit`, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, unit: UnitId, config: &NormConfig, cols: usize) -> Self {
        let &NormConfig { name, kind, width, .. } = config;
        let identity = if kind == NormKind::ZeroCenteredRms { 0.0 } else { 1.0 };
        let weight = builder.param(unit, &format!("{name}.weight"), &[width], Init::constant(identity));
        let has_bias = kind == NormKind::Layer;
        let bias = has_bias.then(|| builder.param(unit, &format!("{name}.bias"), &[width], Init::constant(0.0)));
        let partial_rows = ops::Norm::partial_rows(builder.settings.tokens(), cols, width);
        let partials = builder.backward_scratch("norm partials", F32, partial_rows, width);
        Self { config: *config, weight, bias, partials }
    }

    /// Writes `y`.
    pub fn forward(&self, unit: &Unit, x: View, y: View) -> Result<()> {
        self.op(unit)?.forward(unit.stream(), x, y)
    }

    /// Writes the sum of `addends` to `x`, which may be either of them, and its norm to `y`, in one kernel.
    pub(crate) fn add_forward(&self, unit: &Unit, addends: [View; 2], x: View, y: View) -> Result<()> {
        self.op(unit)?.add_forward(unit.stream(), addends[0], addends[1], x, y)
    }

    /// Writes `dx`, which may be `dy`, and adds to the parameters' gradients.
    pub fn backward(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()> {
        let partials = self.partials(cx, x)?;
        self.backward_fused(unit, x, dy, NormGrads { residual: None, dx, output: None, partials })
    }

    /// The same, with what else the kernel can do. `grads.partials` comes from [`Self::partials`].
    pub(crate) fn backward_fused(&self, unit: &BackwardUnit, x: View, dy: View, grads: NormGrads) -> Result<()> {
        if let Some(bias) = self.bias {
            accumulate_rows(unit, bias, dy)?;
        }
        self.op(unit)?.backward(unit.stream(), x, dy, grads)?;
        accumulate_rows(unit, self.weight, grads.partials)
    }

    pub(crate) fn partials<'a>(&self, cx: Context<'a>, x: View) -> Result<View<'a>> {
        let rows = ops::Norm::partial_rows(x.rows(), x.cols(), self.config.width);
        cx.buffers.matrix(self.partials, rows, self.config.width)
    }

    fn op<'a>(&self, unit: &'a Unit) -> Result<ops::Norm<'a>> {
        let weight = unit.weight(self.weight)?;
        let NormConfig { kind, eps, .. } = self.config;
        Ok(match self.bias {
            Some(bias) => ops::Norm::layer(weight, unit.weight(bias)?, eps),
            None if kind == NormKind::ZeroCenteredRms => ops::Norm::zero_centered_rms(weight, eps),
            None => ops::Norm::rms(weight, eps),
        })
    }
}
