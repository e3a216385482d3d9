//! A linear layer's backward pass. See Note [Tensor-parallel linear layers].

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::{Operand, Result, View, Write, ops};

use super::{Linear, Parallel};
use crate::context::Context;
use crate::layers::fp8::Given;

impl Linear {
    /// Where `x` must be before [`Self::input_grad`], if the layer needs it that early.
    pub fn input_room<'a>(&self, unit: &Unit, cx: Context<'a>) -> Result<Option<View<'a>>> {
        match self.parallel {
            Parallel::Column { own_x, .. } if self.needs_input(unit)? => cx.view(own_x).map(Some),
            _ => Ok(None),
        }
    }

    /// Whether any gradient of its own takes `x`.
    fn needs_input(&self, unit: &Unit) -> Result<bool> {
        let of_adapters = self.adapters.as_ref().map_or(Ok(false), |adapters| unit.is_trained(adapters.a()))?;
        Ok(of_adapters || unit.is_trained(self.weight.id)?)
    }

    /// Writes `dx`, and adds to the bias's gradient. The weight's may have to wait, because `x` is usually not kept:
    /// the kernel that takes `dx` further also makes `x` again.
    pub fn input_grad<'a>(
        &'a self,
        unit: &BackwardUnit,
        cx: Context<'a>,
        dy: impl Into<Given<'a>>,
        dx: View,
    ) -> Result<WeightGrad<'a>> {
        let stream = unit.stream();
        let multiply_into = |dx: View| {
            self.backward_with(unit, cx, dy, |rows, dy, weight| {
                self.padded_x
                    .write(stream, cx, dx.slice_rows(rows)?, |dx| ops::matmul(stream, dy, weight, dx, Write::Set))
            })
        };
        let Parallel::Column { rows, .. } = self.parallel else { return multiply_into(dx) };

        let gather = self.input_room(unit, cx)?.map(|x| rows.start_gather(unit, cx, x)).transpose()?;
        let weight_grad = multiply_into(rows.partial(cx)?)?;
        let sum = rows.start_reduce_scatter(unit, cx, dx)?;
        if let Some(gather) = gather {
            gather.wait()?;
            weight_grad.accumulate(unit, rows.gathered(cx)?)?;
        }
        sum.wait()?;
        Ok(WeightGrad::done(self, cx))
    }

    /// The same, with the caller's own matmul for ranges of the rows of `dx`. In FP8 that is one range of all.
    pub fn backward_with<'a>(
        &'a self,
        unit: &BackwardUnit,
        cx: Context<'a>,
        dy: impl Into<Given<'a>>,
        mut multiply: impl FnMut(Range<usize>, Operand, Operand) -> Result<()>,
    ) -> Result<WeightGrad<'a>> {
        let fp8 = self.in_fp8(unit, cx)?;
        let accumulate_bias = |dy: View| self.bias.as_ref().map_or(Ok(()), |bias| bias.accumulate(unit, dy));
        let accumulate_b =
            |dy: View| self.adapters.as_ref().map_or(Ok(()), |adapters| adapters.accumulate_b(unit, cx, dy));
        let mut multiply = |rows: Range<usize>, dy: Operand, weight: Operand| {
            let operands =
                self.adapters.as_ref().map(|adapters| adapters.backward(unit, cx, rows.clone(), [dy, weight]));
            let [dy, weight] = operands.transpose()?.unwrap_or([dy, weight]);
            multiply(rows, dy, weight)
        };
        let mut dy = dy.into();
        match (self.parallel, &mut dy) {
            (Parallel::Row(rows), Given::Wide(dy)) if fp8.is_none() && !self.padded_y.is_copied() => {
                accumulate_bias(*dy)?;
                let weight = self.weight.operand(unit, cx)?;
                rows.gather_into(unit, cx, *dy, |rows, dy| multiply(rows, dy.into(), weight))?;
                accumulate_b(rows.gathered(cx)?)?;
                return Ok(WeightGrad { layer: self, cx, dy: Some(rows.gathered(cx)?.into()) });
            }
            (Parallel::Row(rows), Given::Wide(dy)) => {
                accumulate_bias(*dy)?;
                let gathered = rows.gather(unit, cx, *dy)?;
                self.fit_output_grad(unit, cx, gathered)?;
                *dy = self.padded_y.read(unit.stream(), cx, gathered)?;
            }
            (_, Given::Wide(dy)) => {
                *dy = self.padded_y.read(unit.stream(), cx, *dy)?;
                accumulate_bias(*dy)?;
            }
            (_, Given::Quantized) => {}
        }

        let Some(fp8) = fp8 else {
            accumulate_b(dy.wide()?)?;
            multiply(0..dy.wide()?.rows(), dy.wide()?.into(), self.weight.operand(unit, cx)?)?;
            return Ok(WeightGrad { layer: self, cx, dy: Some(dy) });
        };
        if let Given::Wide(dy) = dy {
            fp8.output_grad()?.write(unit.stream(), dy)?;
        }
        // First, since `multiply` may write the quantized `dy` of the layer before.
        let has_saved_x = !matches!(self.parallel, Parallel::Column { .. });
        if has_saved_x {
            fp8.accumulate(unit)?;
        }
        let [dy, weight] = fp8.backward_operands()?;
        multiply(0..dy.shape().0, dy, weight)?;
        Ok(WeightGrad { layer: self, cx, dy: (!has_saved_x).then_some(Given::Quantized) })
    }
}

/// The weight-gradient matmul that a backward pass still owes.
#[must_use]
pub(crate) struct WeightGrad<'a> {
    layer: &'a Linear,
    cx: Context<'a>,
    /// `None` if the matmul is done, as in FP8, where the quantized `x` was kept.
    dy: Option<Given<'a>>,
}

impl<'a> WeightGrad<'a> {
    pub fn done(layer: &'a Linear, cx: Context<'a>) -> Self {
        Self { layer, cx, dy: None }
    }

    /// Whether [`Self::accumulate`] reads `x`.
    pub fn needs_input(&self) -> bool {
        self.dy.is_some()
    }

    /// Adds to the weight's `main_grad`. `dy` must not have changed since [`Linear::input_grad`].
    pub fn accumulate(self, unit: &BackwardUnit, x: View) -> Result<()> {
        let Self { layer, cx, dy } = self;
        let Some(dy) = dy else { return Ok(()) };
        if let Some(fp8) = layer.in_fp8(unit, cx)? {
            layer.quantize_input(unit, cx, x.into())?;
            return fp8.accumulate(unit);
        }
        let x = layer.padded_x.read(unit.stream(), cx, x)?;
        if let Some(adapters) = &layer.adapters {
            adapters.accumulate_a(unit, cx, x)?;
        }
        layer.weight.accumulate(unit, cx, dy.wide()?.into(), x.into())
    }
}
