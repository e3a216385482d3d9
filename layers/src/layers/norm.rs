//! RMSNorm and LayerNorm.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit};
use flatshard_kernels::ops::{self, NormGrads};
use flatshard_kernels::{Result, View, ensure};

use super::linear::accumulate_rows;
use super::operation::{Backward, Forward, Needs, Operation};
use super::rope::Rope;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32, Role};
use crate::context::Context;

/// Which normalisation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum NormKind {
    /// RMSNorm.
    Rms,
    /// RMSNorm whose factor is `1 + weight`.
    ZeroCenteredRms,
    /// LayerNorm, with its bias.
    Layer,
}

/// A norm over each group of `width` columns.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct NormConfig {
    /// The module's name.
    pub name: String,
    /// Which normalisation.
    pub kind: NormKind,
    /// The elements that are normalised together.
    pub width: usize,
    /// Added to the variance.
    pub eps: f32,
}

impl NormConfig {
    /// PyTorch's `nn.RMSNorm`.
    pub fn rms(name: impl Into<String>, width: usize, eps: f32) -> Self {
        Self { name: name.into(), kind: NormKind::Rms, width, eps }
    }

    /// Gemma's RMSNorm, whose factor is `1 + weight`.
    pub fn zero_centered_rms(name: impl Into<String>, width: usize, eps: f32) -> Self {
        Self { kind: NormKind::ZeroCenteredRms, ..Self::rms(name, width, eps) }
    }

    /// PyTorch's `nn.LayerNorm`.
    pub fn layer(name: impl Into<String>, width: usize, eps: f32) -> Self {
        Self { kind: NormKind::Layer, ..Self::rms(name, width, eps) }
    }
}

/// A norm. It saves nothing: the backward pass is given `x` again.
pub(crate) struct Norm {
    config: NormConfig,
    weight: ParamId,
    bias: Option<ParamId>,
    /// `[partial rows, width]`: partial sums of the weight's gradient.
    partials: Buffer,
}

impl Norm {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, config: &NormConfig, cols: usize) -> Result<Self> {
        let &NormConfig { ref name, kind, width, eps } = config;
        ensure!(width > 0 && cols.is_multiple_of(width), "{name} takes groups of {width} columns, and is given {cols}");
        ensure!(eps >= 0.0 && eps.is_finite(), "the eps of {name} is {eps}, and must not be negative");
        let identity = if kind == NormKind::ZeroCenteredRms { 0.0 } else { 1.0 };
        let weight = builder.param(&format!("{name}.weight"), &[width], Init::constant(identity), Role::OnOwnRows);
        let has_bias = kind == NormKind::Layer;
        let bias =
            has_bias.then(|| builder.param(&format!("{name}.bias"), &[width], Init::constant(0.0), Role::OnOwnRows));
        let partial_rows = ops::Norm::partial_rows(builder.row_count(), cols, width);
        let partials = builder.backward_scratch("norm partials", F32, partial_rows, width);
        Ok(Self { config: config.clone(), weight, bias, partials })
    }

    /// Writes `y`.
    pub fn normalise(&self, unit: &Unit, x: View, y: View) -> Result<()> {
        self.op(unit)?.forward(unit.stream(), x, y)
    }

    /// Writes `dx`, which may be `dy`, and adds to the parameters' gradients.
    pub fn input_grad(&self, unit: &BackwardUnit, cx: Context, x: View, dy: View, dx: View) -> Result<()> {
        let partials = self.partials(cx, x)?;
        self.backward_fused(unit, x, dy, NormGrads { residual: None, dx, output: None, partials })
    }

    /// Writes `y`, and turns it by `rope` if there is one.
    pub fn normalise_and_turn(&self, unit: &Unit, cx: Context, rope: Option<Rope>, x: View, y: View) -> Result<()> {
        let Some(rope) = rope else { return self.normalise(unit, x, y) };
        rope.after(cx, self.op(unit)?)?.forward(unit.stream(), x, y)
    }

    /// The backward pass of that, which may overwrite `dy`.
    pub fn turn_back_to_input(
        &self,
        unit: &BackwardUnit,
        cx: Context,
        rope: Option<Rope>,
        x: View,
        dy: View,
        dx: View,
    ) -> Result<()> {
        let Some(rope) = rope else { return self.input_grad(unit, cx, x, dy, dx) };
        // A bias's gradient is a sum of what lies between the two.
        if self.bias.is_some() {
            rope.turn_back(unit.stream(), cx, dy)?;
            return self.input_grad(unit, cx, x, dy, dx);
        }
        let partials = self.partials(cx, x)?;
        let grads = NormGrads { residual: None, dx, output: None, partials };
        rope.after(cx, self.op(unit)?)?.backward(unit.stream(), x, dy, grads)?;
        accumulate_rows(unit, self.weight, partials)
    }

    /// As [`Self::input_grad`], with what else the kernel can do. `grads.partials` comes from [`Self::partials`].
    pub fn backward_fused(&self, unit: &BackwardUnit, x: View, dy: View, grads: NormGrads) -> Result<()> {
        if let Some(bias) = self.bias {
            let width = self.config.width;
            for start in (0..dy.cols()).step_by(width) {
                accumulate_rows(unit, bias, dy.slice_cols(start..start + width)?)?;
            }
        }
        self.op(unit)?.backward(unit.stream(), x, dy, grads)?;
        accumulate_rows(unit, self.weight, grads.partials)
    }

    pub fn partials<'a>(&self, cx: Context<'a>, x: View) -> Result<View<'a>> {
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

impl Operation for Norm {
    fn needs(&self) -> Needs {
        Needs { reads_x: true, reads_weights: true, works_in_place: true, fits_dx: true }
    }

    fn forward(&self, unit: &Unit, _: Context, io: Forward) -> Result<()> {
        let x = io.x[0];
        match io.pending {
            Some(pending) => self.op(unit)?.add_forward(unit.stream(), x, pending, x, io.y),
            None => self.normalise(unit, x, io.y),
        }
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        self.input_grad(unit, cx, io.x[0], io.dy, io.dx[0])
    }
}
