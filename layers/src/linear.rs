//! Linear layers on one input, multiplied as one.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit, UnitId};
use flatshard_kernels::internal::ViewInternals;
use flatshard_kernels::{DType, Operand, Result, View, Write, ops};

use crate::builder::Builder;
use crate::context::Context;
use crate::fp8::{Fp8, Fp8Linear};

/// One `nn.Linear`, or several whose outputs lie side by side.
#[derive(Clone, Debug, PartialEq)]
pub struct LinearConfig {
    /// The width of `x`.
    pub inputs: usize,
    /// Each layer's name, and the width of its part of `y`.
    pub parts: Vec<(&'static str, usize)>,
    /// Whether they add a bias.
    pub bias: bool,
    /// Whether the weight is stored as `[inputs, outputs]`, as Transformers' `Conv1D` does. It then has one part.
    pub is_transposed: bool,
    /// The standard deviation of the weight's initialisation.
    pub init_std: f32,
}

impl LinearConfig {
    /// Without a bias, and stored as PyTorch does.
    pub fn new(inputs: usize, parts: &[(&'static str, usize)], init_std: f32) -> Self {
        Self { inputs, parts: parts.to_vec(), bias: false, is_transposed: false, init_std }
    }

    /// The width of `y`.
    pub fn outputs(&self) -> usize {
        self.parts.iter().map(|&(_, outputs)| outputs).sum()
    }
}

/// `y = x · Wᵀ + b`, in the engine's precision.
#[derive(Debug)]
pub struct Linear {
    weight: ParamId,
    bias: Option<ParamId>,
    is_transposed: bool,
    fp8: Option<Fp8>,
}

impl Linear {
    /// Declares its parameters in `unit`.
    pub fn declare(builder: &mut Builder, unit: UnitId, config: &LinearConfig) -> Self {
        let &LinearConfig { inputs, is_transposed, .. } = config;
        let weight = declare_parts(builder, config, |builder, name, outputs| {
            let shape = if is_transposed { [inputs, outputs] } else { [outputs, inputs] };
            builder.param(unit, &format!("{name}.weight"), &shape, Init::normal(config.init_std))
        });
        let bias = config.bias.then(|| {
            declare_parts(builder, config, |builder, name, outputs| {
                builder.param(unit, &format!("{name}.bias"), &[outputs], Init::constant(0.0))
            })
        });
        let mut fp8 = None;
        if builder.settings.fp8 && builder.has_backward() {
            builder.spec.allow_fp8(weight);
            let (name, _) = config.parts[0];
            fp8 = Some(Fp8::declare(builder, name, weight, [inputs, config.outputs()], is_transposed));
        }
        Self { weight, bias, is_transposed, fp8 }
    }

    /// `x`, for the operation that writes it. See Note [The writer fits the FP8 scale].
    pub fn as_input<'a>(&self, cx: Context<'a>, x: View<'a>) -> Result<View<'a>> {
        match &self.fp8 {
            Some(fp8) => x.fitting(fp8.x_scale(cx)?),
            None => Ok(x),
        }
    }

    /// `dy`, for the last operations that write it. See Note [The writer fits the FP8 scale].
    pub fn as_output_grad<'a>(&self, cx: Context<'a>, dy: View<'a>) -> Result<View<'a>> {
        match &self.fp8 {
            Some(fp8) => dy.fitting(fp8.dy_scale(cx)?),
            None => Ok(dy),
        }
    }

    /// In place of [`Self::as_input`], for an `x` whose writer cannot fit a scale.
    pub(crate) fn fit_input(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        match &self.fp8 {
            Some(fp8) => ops::fit_scale(unit.stream(), x, DType::F8E4M3, fp8.x_scale(cx)?),
            None => Ok(()),
        }
    }

    /// Writes `y`.
    pub fn forward(&self, unit: &Unit, cx: Context, x: View, y: View) -> Result<()> {
        let [x, weight] = self.forward_operands(unit, cx, x)?;
        ops::matmul(unit.stream(), x, weight, y, Write::Set)?;
        if let Some(bias) = self.bias {
            ops::add_bias(unit.stream(), y, unit.weight(bias)?)?;
        }
        Ok(())
    }

    pub(crate) fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    /// What the forward pass multiplies, for a caller with a fused matmul.
    pub(crate) fn forward_operands<'a>(
        &'a self,
        unit: &'a Unit,
        cx: Context<'a>,
        x: View<'a>,
    ) -> Result<[Operand<'a>; 2]> {
        match self.in_fp8(unit, cx)? {
            Some(fp8) => Ok([fp8.quantize_input(x)?, fp8.forward_weight()?]),
            None => Ok([x.into(), self.weight(unit)?.t()]),
        }
    }

    /// Saves what the backward pass needs of `x`, and computes no `y`.
    pub(crate) fn save_input(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        if let Some(fp8) = self.in_fp8(unit, cx)? {
            fp8.quantize_input(x)?;
        }
        Ok(())
    }

    /// Writes `dx`, and adds to the bias's gradient. The weight's may have to wait, because `x` is usually not kept:
    /// the kernel that takes `dx` further also makes `x` again.
    pub fn backward<'a>(&'a self, unit: &BackwardUnit, cx: Context, dy: View<'a>, dx: View) -> Result<WeightGrad<'a>> {
        self.backward_with(unit, cx, dy, |dy, weight| ops::matmul(unit.stream(), dy, weight, dx, Write::Set))
    }

    /// The same, with the caller's own matmul for `dx`.
    pub(crate) fn backward_with<'a>(
        &'a self,
        unit: &BackwardUnit,
        cx: Context,
        dy: View<'a>,
        multiply: impl FnOnce(Operand, Operand) -> Result<()>,
    ) -> Result<WeightGrad<'a>> {
        if let Some(bias) = self.bias {
            accumulate_rows(unit, bias, dy)?;
        }
        if let Some(fp8) = self.in_fp8(unit, cx)? {
            fp8.backward(unit, dy, multiply)?;
            return Ok(WeightGrad { layer: self, dy: None });
        }
        multiply(dy.into(), self.weight(unit)?)?;
        Ok(WeightGrad { layer: self, dy: Some(dy) })
    }

    fn in_fp8<'a>(&'a self, unit: &'a Unit, cx: Context<'a>) -> Result<Option<Fp8Linear<'a>>> {
        self.fp8.as_ref().map_or(Ok(None), |fp8| fp8.bind(unit, cx))
    }

    /// As `[outputs, inputs]`.
    fn weight<'a>(&self, unit: &'a Unit) -> Result<Operand<'a>> {
        let weight = unit.weight(self.weight)?;
        Ok(if self.is_transposed { weight.t() } else { weight.into() })
    }
}

/// The weight-gradient matmul that a backward pass still owes.
#[must_use]
pub struct WeightGrad<'a> {
    layer: &'a Linear,
    /// `None` in FP8, where the quantized `x` was kept and the matmul is done.
    dy: Option<View<'a>>,
}

impl WeightGrad<'_> {
    /// Whether [`Self::accumulate`] reads `x`.
    pub fn needs_input(&self) -> bool {
        self.dy.is_some()
    }

    /// Adds to the weight's `main_grad`. `dy` must not have changed since [`Linear::backward`].
    pub fn accumulate(self, unit: &BackwardUnit, x: View) -> Result<()> {
        let Some(dy) = self.dy else { return Ok(()) };
        let main_grad = unit.main_grad(self.layer.weight)?;
        if self.layer.is_transposed { main_grad.accumulate_matmul(x, dy) } else { main_grad.accumulate_matmul(dy, x) }
    }
}

/// Declares one parameter for each part, and returns them as one.
fn declare_parts(
    builder: &mut Builder,
    config: &LinearConfig,
    declare: impl Fn(&mut Builder, &str, usize) -> ParamId,
) -> ParamId {
    let ids: Vec<_> = config.parts.iter().map(|&(name, outputs)| declare(builder, name, outputs)).collect();
    if let [only] = ids[..] { only } else { builder.spec.adjacent(&ids) }
}

/// Adds the sum of `rows` to a vector's gradient.
pub(crate) fn accumulate_rows(unit: &BackwardUnit, vector: ParamId, rows: View) -> Result<()> {
    unit.main_grad(vector)?.write_dense(|gradient, write| ops::sum_rows(unit.stream(), rows, gradient, write))
}
