//! Linear layers on one input, multiplied as one.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::{Operand, Result, View, Write, ops};

use super::fp8::{Fp8Linear, Role, Scales};
use super::{Parameters, Saved};
use crate::buffers::Frame;
use crate::config::Family;

#[derive(Debug)]
pub(super) struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
    /// GPT-2 stores `[in, out]`.
    input_major: bool,
    pub scales: Scales,
}

/// What the layers of a [`Linear`] have in common.
pub(super) struct Shape {
    pub inputs: usize,
    pub bias: bool,
    pub block: usize,
    pub role: Role,
}

/// Queues the product of two operands.
pub(super) trait Multiply: FnOnce(Operand, Operand) -> Result<()> {}

impl<F: FnOnce(Operand, Operand) -> Result<()>> Multiply for F {}

impl Linear {
    /// Declares `layers`, given by name and outputs, with their outputs side by side.
    pub fn declare(params: &mut Parameters, unit: UnitId, layers: &[(String, usize)], shape: Shape) -> Self {
        let input_major = params.config.family == Family::Gpt2;
        // GPT-2 starts with smaller weights where the output joins the residual stream.
        let depth =
            if input_major && matches!(shape.role, Role::Out | Role::Down) { 2 * params.config.layers() } else { 1 };
        let init = Init::normal(params.config.init_std / (depth as f32).sqrt());
        let weight = merged(params, layers, |params, name, outputs| {
            let sides = if input_major { [shape.inputs, outputs] } else { [outputs, shape.inputs] };
            params.add(unit, format!("{name}.weight"), &sides, init)
        });
        if params.fp8 {
            params.spec.allow_fp8(weight);
        }
        let bias = |params: &mut Parameters, name: &str, outputs| {
            params.add(unit, format!("{name}.bias"), &[outputs], Init::constant(0.0))
        };
        let scales = Scales { block: shape.block, role: shape.role };
        Self { weight, bias: shape.bias.then(|| merged(params, layers, bias)), input_major, scales }
    }

    /// The layer in FP8, if that is how it runs.
    pub fn fp8<'a>(&self, unit: &'a Unit, frame: Frame<'a>, saved: &Saved) -> Result<Option<Fp8Linear<'a>>> {
        Fp8Linear::of(unit, frame, &saved.fp8, self.scales, self.weight, self.input_major)
    }

    /// Whatever wrote `x` must have been given it through [`Scales::input`].
    pub fn forward(&self, unit: &Unit, frame: Frame, saved: &Saved, x: View, y: View) -> Result<()> {
        let [a, b] = self.operands(unit, frame, saved, x)?;
        ops::matmul(unit.stream(), a, b, y, Write::Set)?;
        self.bias.map_or(Ok(()), |bias| ops::add_bias(unit.stream(), y, unit.weight(bias)?))
    }

    /// What the forward pass multiplies. Without a bias that is all of it.
    pub fn operands<'a>(
        &self,
        unit: &'a Unit,
        frame: Frame<'a>,
        saved: &Saved,
        x: View<'a>,
    ) -> Result<[Operand<'a>; 2]> {
        match self.fp8(unit, frame, saved)? {
            Some(fp8) => fp8.take_input(x).and_then(|()| fp8.operands()),
            None => Ok([x.into(), self.output_major(unit)?.t()]),
        }
    }

    /// Writes the input's gradient and adds to the bias's. The weight's may have to wait, because the input is usually
    /// not kept: the kernel that takes `dx` further also makes the input again. Whatever wrote `dy` must have
    /// been given it through [`Scales::gradient`].
    pub fn backward<'a>(
        &'a self,
        unit: &BackwardUnit,
        frame: Frame,
        saved: &Saved,
        dy: View<'a>,
        dx: View,
    ) -> Result<WeightGradient<'a>> {
        self.backward_with(unit, frame, saved, dy, |a, b| ops::matmul(unit.stream(), a, b, dx, Write::Set))
    }

    /// The same, with the caller's own matmul for the input's gradient.
    pub fn backward_with<'a>(
        &'a self,
        unit: &BackwardUnit,
        frame: Frame,
        saved: &Saved,
        dy: View<'a>,
        multiply: impl Multiply,
    ) -> Result<WeightGradient<'a>> {
        self.bias.map_or(Ok(()), |bias| accumulate_rows(unit, bias, dy))?;
        let Some(fp8) = self.fp8(unit, frame, saved)? else {
            multiply(dy.into(), self.output_major(unit)?)?;
            return Ok(WeightGradient(Some((self, dy))));
        };
        fp8.backward(unit, dy, multiply).map(|()| WeightGradient(None))
    }

    /// The weight as `[out, in]`.
    fn output_major<'a>(&self, unit: &'a Unit) -> Result<Operand<'a>> {
        let weight = unit.weight(self.weight)?;
        Ok(if self.input_major { weight.t() } else { weight.into() })
    }
}

/// What is left of a layer's backward pass. In FP8 nothing is, since the quantized input was kept.
#[must_use]
pub(super) struct WeightGradient<'a>(Option<(&'a Linear, View<'a>)>);

impl WeightGradient<'_> {
    pub fn needs_input(&self) -> bool {
        self.0.is_some()
    }

    /// The output's gradient must not have changed since [`Linear::backward`].
    pub fn accumulate(self, unit: &BackwardUnit, x: View) -> Result<()> {
        let Some((layer, dy)) = self.0 else { return Ok(()) };
        let (left, right) = if layer.input_major { (x, dy) } else { (dy, x) };
        unit.main_grad(layer.weight)?.accumulate_matmul(left, right)
    }
}

/// Declares one parameter for each of `layers`, and returns them as one.
fn merged(
    params: &mut Parameters,
    layers: &[(String, usize)],
    declare: impl Fn(&mut Parameters, &str, usize) -> ParamId,
) -> ParamId {
    let ids: Vec<_> = layers.iter().map(|(name, outputs)| declare(params, name, *outputs)).collect();
    if let [only] = ids[..] { only } else { params.spec.adjacent(&ids) }
}

/// Adds the sum of `rows` to a vector's gradient.
pub(super) fn accumulate_rows(unit: &BackwardUnit, vector: ParamId, rows: View) -> Result<()> {
    unit.main_grad(vector)?.write_dense(|gradient, write| ops::sum_rows(unit.stream(), rows, gradient, write))
}
