//! RMSNorm and LayerNorm.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::ops::{self, NormGrads};
use flatshard_kernels::{Result, View};

use super::Parameters;
use super::linear::accumulate_rows;
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct Norm {
    weight: ParamId,
    /// Only LayerNorm has one.
    bias: Option<ParamId>,
    width: usize,
    eps: f32,
}

impl Norm {
    pub fn declare(params: &mut Parameters, unit: UnitId, name: &str, width: usize) -> Self {
        let weight = params.add(unit, format!("{name}.weight"), &[width], Init::constant(1.0));
        let has_bias = params.config.family == Family::Gpt2;
        let bias = has_bias.then(|| params.add(unit, format!("{name}.bias"), &[width], Init::constant(0.0)));
        Self { weight, bias, width, eps: params.config.norm_eps }
    }

    pub fn op<'a>(&self, unit: &'a Unit) -> Result<ops::Norm<'a>> {
        let weight = unit.weight(self.weight)?;
        Ok(match self.bias {
            Some(bias) => ops::Norm::layer(weight, unit.weight(bias)?, self.eps),
            None => ops::Norm::rms(weight, self.eps),
        })
    }

    /// For a norm that reads the residual stream `x`. It takes its output's gradient from `normed`, adds its input's to
    /// `residual`, the stream's gradient, and `with_output` leaves its output in `normed` again.
    pub fn backward_into_residual(
        &self,
        unit: &BackwardUnit,
        frame: Frame,
        x: View,
        residual: View,
        with_output: bool,
    ) -> Result<()> {
        let (normed, partials) = (frame.rows(frame.shared.normed)?, self.partials(frame, x)?);
        self.backward(
            unit,
            x,
            normed,
            NormGrads { residual: Some(residual), dx: residual, output: with_output.then_some(normed), partials },
        )
    }

    /// Writes the gradient of `x` to `dx`, which may be `dy`.
    pub fn backward_into(&self, unit: &BackwardUnit, frame: Frame, x: View, dy: View, dx: View) -> Result<()> {
        self.backward(unit, x, dy, NormGrads { residual: None, dx, output: None, partials: self.partials(frame, x)? })
    }

    fn partials<'a>(&self, frame: Frame<'a>, x: View) -> Result<View<'a>> {
        let rows = ops::Norm::partial_rows(x.rows(), x.cols(), self.width);
        frame.whole(frame.shared.norm_partials).slice(0..rows * self.width)?.reshape(rows, self.width)
    }

    fn backward(&self, unit: &BackwardUnit, x: View, dy: View, grads: NormGrads) -> Result<()> {
        if let Some(bias) = self.bias {
            accumulate_rows(unit, bias, dy)?;
        }
        let partials = grads.partials;
        self.op(unit)?.backward(unit.stream(), x, dy, grads)?;
        accumulate_rows(unit, self.weight, partials)
    }
}
