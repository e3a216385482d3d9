//! Linear layers on one input, multiplied as one.

use flatshard_fsdp::{BackwardUnit, Init, ParamId, Unit};
use flatshard_kernels::internal::ViewInternals;
use flatshard_kernels::ops::Quantized;
use flatshard_kernels::{DType, Operand, Result, View, Write, ensure, ops};

use super::fp8::{Fp8, Fp8Linear, Given};
use super::operation::{Backward, Forward, Needs, Operation};
use super::padding::{PaddedValue, PaddedWeight, Widths};
use super::weight::Weight;
use crate::builder::{Builder, check_size};
use crate::context::Context;
use crate::handles::Rows;

/// Transformers' usual `initializer_range`.
pub(super) const INIT_STD: f32 = 0.02;

/// PyTorch's `nn.Linear`, or several on one input whose outputs lie side by side.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct LinearConfig {
    /// The width of `x`.
    pub inputs: usize,
    /// Each module's name, and the width of its part of `y`.
    pub parts: Vec<(String, usize)>,
    /// Whether they add a bias.
    pub bias: bool,
    /// Whether the weight is stored as `[inputs, outputs]`, as Transformers' `Conv1D` does. It then has one part.
    pub is_transposed: bool,
    /// The standard deviation of the weight's initialisation.
    pub init_std: f32,
    /// Whether it follows [`ModelOptions::fp8`](crate::ModelOptions::fp8).
    pub allows_fp8: bool,
}

impl LinearConfig {
    /// With a bias of zeros, and a weight that starts with a standard deviation of 0.02.
    pub fn new(name: impl Into<String>, inputs: usize, outputs: usize) -> Self {
        Self::merged(inputs, [(name, outputs)])
    }

    /// Several of them, by name and outputs, which are multiplied as one. Each keeps its own weight in checkpoints.
    pub fn merged<S: Into<String>>(inputs: usize, parts: impl IntoIterator<Item = (S, usize)>) -> Self {
        let parts = parts.into_iter().map(|(name, outputs)| (name.into(), outputs)).collect();
        Self { inputs, parts, bias: true, is_transposed: false, init_std: INIT_STD, allows_fp8: true }
    }

    /// Sets whether it adds a bias.
    #[must_use]
    pub fn bias(self, bias: bool) -> Self {
        Self { bias, ..self }
    }

    /// Sets the standard deviation of the weight's initialisation.
    #[must_use]
    pub fn init_std(self, init_std: f32) -> Self {
        Self { init_std, ..self }
    }

    /// The width of `y`.
    pub fn outputs(&self) -> usize {
        self.parts.iter().fold(0, |sum, &(_, outputs)| sum.saturating_add(outputs))
    }

    /// Its first module's name.
    pub(crate) fn name(&self) -> &str {
        self.parts.first().map_or("a linear layer", |(name, _)| name)
    }

    pub(super) fn uses_fp8(&self, builder: &Builder) -> bool {
        let options = &builder.options;
        self.allows_fp8 && options.fp8 == Some(true) && options.has_backward() && builder.rows == Rows::Tokens
    }

    /// `cols` is the width of the `x` that it is given.
    pub(super) fn check(&self, cols: usize) -> Result<()> {
        let name = self.name();
        ensure!(self.inputs == cols, "{name} takes {} columns, and is given {cols}", self.inputs);
        check_size(&format!("the outputs of {name}"), self.outputs())?;
        ensure!(!self.is_transposed || self.parts.len() == 1, "{name} is transposed, so it cannot be merged");
        Ok(())
    }
}

/// `y = x · Wᵀ + b`, in the engine's precision. See Note [Odd widths are padded].
pub(crate) struct Linear {
    weight: Weight,
    bias: Option<ParamId>,
    fp8: Option<Fp8>,
    padded_x: PaddedValue,
    padded_y: PaddedValue,
}

impl Linear {
    /// Declares its parameters, for an `x` of `cols` columns.
    pub fn declare(builder: &mut Builder, config: &LinearConfig, cols: usize) -> Result<Self> {
        config.check(cols)?;
        Ok(Self::with_widths(builder, config, &Widths::of(builder, config)))
    }

    /// The same for a `config` that has been checked.
    pub(super) fn with_widths(builder: &mut Builder, config: &LinearConfig, widths: &Widths) -> Self {
        let weight = declare_weight(builder, config, widths);
        let bias = config.bias.then(|| {
            declare_parts(builder, config, widths, |builder, name, outputs| {
                builder.param(&format!("{name}.bias"), &[outputs], Init::constant(0.0))
            })
        });
        let fp8 = config.uses_fp8(builder).then(|| {
            builder.spec.allow_fp8(weight.id);
            Fp8::declare(builder, weight, [widths.inputs, widths.outputs()])
        });
        let padded_x = PaddedValue::declare(builder, "padded input", 1, widths.x, widths.inputs);
        let padded_y = PaddedValue::declare(builder, "padded output", 1, widths.y, widths.outputs());
        Self { weight, bias, fp8, padded_x, padded_y }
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
    pub fn fit_input(&self, unit: &Unit, cx: Context, x: View) -> Result<()> {
        match &self.fp8 {
            Some(fp8) => ops::fit_scale(unit.stream(), x, DType::F8E4M3, fp8.x_scale(cx)?),
            None => Ok(()),
        }
    }

    /// Where a writer may put `x` in FP8, and then give [`Given::Quantized`].
    pub fn quantized_input<'a>(&'a self, unit: &'a Unit, cx: Context<'a>) -> Result<Option<Quantized<'a>>> {
        self.in_fp8(unit, cx)?.filter(|_| !self.padded_x.is_copied()).map(|fp8| fp8.input()).transpose()
    }

    /// The same for `dy`.
    pub fn quantized_output_grad<'a>(&'a self, unit: &'a Unit, cx: Context<'a>) -> Result<Option<Quantized<'a>>> {
        self.in_fp8(unit, cx)?.filter(|_| self.is_bare_product()).map(|fp8| fp8.output_grad()).transpose()
    }

    /// Writes `y`.
    pub fn multiply<'a>(&'a self, unit: &'a Unit, cx: Context<'a>, x: impl Into<Given<'a>>, y: View) -> Result<()> {
        let [x, weight] = self.forward_operands(unit, cx, x)?;
        self.padded_y.write(unit.stream(), cx, y, |y| {
            ops::matmul(unit.stream(), x, weight, y, Write::Set)?;
            self.bias.map_or(Ok(()), |bias| ops::add_bias(unit.stream(), y, unit.weight(bias)?))
        })
    }

    /// Whether its `y` is the product of its [`Self::forward_operands`], and nothing more.
    pub fn is_bare_product(&self) -> bool {
        self.bias.is_none() && !self.padded_y.is_copied()
    }

    /// Whether its `dx` is the product of the operands that [`Self::backward_with`] gives.
    pub fn has_bare_input_grad(&self) -> bool {
        !self.padded_x.is_copied()
    }

    /// What the forward pass multiplies, for a caller with a fused matmul.
    pub fn forward_operands<'a>(
        &'a self,
        unit: &'a Unit,
        cx: Context<'a>,
        x: impl Into<Given<'a>>,
    ) -> Result<[Operand<'a>; 2]> {
        let x = x.into();
        if let Some(fp8) = self.in_fp8(unit, cx)? {
            self.save_input(unit, cx, x)?;
            return Ok([fp8.input()?.operand(), fp8.forward_weight()?]);
        }
        let x = self.padded_x.read(unit.stream(), cx, x.wide()?)?;
        Ok([x.into(), self.weight.operand(unit, cx)?.t()])
    }

    /// Saves what the backward pass needs of `x`, and computes no `y`.
    pub fn save_input<'a>(&self, unit: &Unit, cx: Context<'a>, x: impl Into<Given<'a>>) -> Result<()> {
        if let (Some(fp8), Given::Wide(x)) = (self.in_fp8(unit, cx)?, x.into()) {
            fp8.input()?.write(unit.stream(), self.padded_x.read(unit.stream(), cx, x)?)?;
        }
        Ok(())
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
        self.backward_with(unit, cx, dy, |dy, weight| {
            self.padded_x.write(stream, cx, dx, |dx| ops::matmul(stream, dy, weight, dx, Write::Set))
        })
    }

    /// The same, with the caller's own matmul for `dx`.
    pub fn backward_with<'a>(
        &'a self,
        unit: &BackwardUnit,
        cx: Context<'a>,
        dy: impl Into<Given<'a>>,
        multiply: impl FnOnce(Operand, Operand) -> Result<()>,
    ) -> Result<WeightGrad<'a>> {
        let mut dy = dy.into();
        if let Given::Wide(dy) = &mut dy {
            *dy = self.padded_y.read(unit.stream(), cx, *dy)?;
            if let Some(bias) = self.bias {
                accumulate_rows(unit, bias, *dy)?;
            }
        }
        if let Some(fp8) = self.in_fp8(unit, cx)? {
            if let Given::Wide(dy) = dy {
                fp8.output_grad()?.write(unit.stream(), dy)?;
            }
            fp8.backward(unit, multiply)?;
            return Ok(WeightGrad::done(self, cx));
        }
        let dy = dy.wide()?;
        multiply(dy.into(), self.weight.operand(unit, cx)?)?;
        Ok(WeightGrad { layer: self, cx, dy: Some(dy) })
    }

    fn in_fp8<'a>(&'a self, unit: &'a Unit, cx: Context<'a>) -> Result<Option<Fp8Linear<'a>>> {
        self.fp8.as_ref().map_or(Ok(None), |fp8| fp8.bind(unit, cx))
    }
}

impl Operation for Linear {
    fn needs(&self) -> Needs {
        Needs { reads_x: true, reads_weights: true, ..Needs::default() }
    }

    fn forward(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.fit_input(unit, cx, io.x[0])?;
        self.multiply(unit, cx, io.x[0], io.y)
    }

    fn recompute(&self, unit: &Unit, cx: Context, io: Forward) -> Result<()> {
        self.save_input(unit, cx, io.x[0])
    }

    fn dy_scale<'a>(&self, cx: Context<'a>) -> Result<Option<View<'a>>> {
        self.fp8.as_ref().map(|fp8| fp8.dy_scale(cx)).transpose()
    }

    fn backward(&self, unit: &BackwardUnit, cx: Context, io: Backward) -> Result<()> {
        let weight_grad = if io.needs_dx {
            self.input_grad(unit, cx, io.dy, io.dx[0])?
        } else {
            self.backward_with(unit, cx, io.dy, |_, _| Ok(()))?
        };
        weight_grad.accumulate(unit, io.x[0])
    }
}

/// The weight-gradient matmul that a backward pass still owes.
#[must_use]
pub(crate) struct WeightGrad<'a> {
    layer: &'a Linear,
    cx: Context<'a>,
    /// `None` if the matmul is done, as in FP8, where the quantized `x` was kept.
    dy: Option<View<'a>>,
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
        let Some(dy) = self.dy else { return Ok(()) };
        let x = self.layer.padded_x.read(unit.stream(), self.cx, x)?;
        self.layer.weight.accumulate(unit, self.cx, dy.into(), x.into())
    }
}

fn declare_weight(builder: &mut Builder, config: &LinearConfig, widths: &Widths) -> Weight {
    let &LinearConfig { inputs, is_transposed, .. } = config;
    let matrix = |builder: &mut Builder, name: &str, shape: [usize; 2]| {
        builder.matrix(&format!("{name}.weight"), &shape, Init::normal(config.init_std))
    };
    if is_transposed {
        let id = matrix(builder, config.name(), [inputs, config.outputs()]);
        let id = builder.adjacent(vec![(id, widths.inputs - inputs)]);
        let padding = PaddedWeight::declare(builder, widths.inputs, config.outputs(), widths.outputs());
        return Weight { id, is_transposed, padding };
    }
    let id = declare_parts(builder, config, widths, |builder, name, outputs| matrix(builder, name, [outputs, inputs]));
    let padding = PaddedWeight::declare(builder, widths.outputs(), inputs, widths.inputs);
    Weight { id, is_transposed, padding }
}

/// Declares one parameter for each part, and returns them as one.
fn declare_parts(
    builder: &mut Builder,
    config: &LinearConfig,
    widths: &Widths,
    declare: impl Fn(&mut Builder, &str, usize) -> ParamId,
) -> ParamId {
    let mut members = Vec::new();
    for ((name, outputs), padded) in config.parts.iter().zip(&widths.parts) {
        members.push((declare(builder, name, *outputs), padded - outputs));
    }
    builder.adjacent(members)
}

/// Adds the sum of `rows` to a vector's gradient.
pub(crate) fn accumulate_rows(unit: &BackwardUnit, vector: ParamId, rows: View) -> Result<()> {
    unit.main_grad(vector)?.write_dense(|gradient, write| ops::sum_rows(unit.stream(), rows, gradient, write))
}
