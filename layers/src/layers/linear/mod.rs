//! Linear layers on one input, multiplied as one.
//!
//! Note [Tensor-parallel linear layers]
//! Each collective runs beside a matmul. `x` is gathered twice, so that only a rank's own rows of it are kept.
//!
//! | layer | pass | collective | beside |
//! |---|---|---|---|
//! | column-parallel | forward | all-gather of `x` | the product of the rows that are there |
//! | | backward | all-gather of `x` | the matmul for `dx` |
//! | | | reduce-scatter of `dx` | the weight-gradient matmul |
//! | row-parallel | forward | reduce-scatter of `y` | the product of the later rows |
//! | | backward | all-gather of `dy` | `dx` of the rows that are there |
//!
//! In FP8 one scale must fit all gathered rows, so a matmul waits for them all.

mod backward;
mod bias;
mod config;
mod lora;
mod partition;

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Unit};
use flatshard_kernels::internal::{OperandInternals, ViewInternals};
use flatshard_kernels::ops::Quantized;
use flatshard_kernels::{DType, Operand, Result, View, Write, ops};

pub(crate) use self::backward::WeightGrad;
use self::bias::Bias;
pub(crate) use self::bias::accumulate_rows;
pub(super) use self::config::INIT_STD;
pub use self::config::LinearConfig;
use self::lora::Adapters;
pub(crate) use self::partition::Partition;
use self::partition::Side;
use super::fp8::{Fp8, Fp8Linear, Given};
use super::operation::{Backward, Forward, Needs, Operation};
use super::padding::{PaddedValue, Widths};
use super::weight::Weight;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::parallel::{Pass, Scope, SequenceParallel};

/// `y = x · Wᵀ + b`, in the engine's precision. See Note [Odd widths are padded].
pub(crate) struct Linear {
    weight: Weight,
    bias: Option<Bias>,
    adapters: Option<Adapters>,
    fp8: Option<Fp8>,
    padded_x: PaddedValue,
    padded_y: PaddedValue,
    parallel: Parallel,
}

/// See Note [Tensor-parallel linear layers].
#[derive(Clone, Copy)]
enum Parallel {
    No,
    Column {
        rows: SequenceParallel,
        /// `[own rows, inputs]`: see [`Linear::input_room`].
        own_x: Buffer,
    },
    Row(SequenceParallel),
}

impl Linear {
    pub fn declare(builder: &mut Builder, partition: &Partition) -> Self {
        Self::with_widths(builder, partition, &Widths::of(builder, &partition.local))
    }

    pub(super) fn with_widths(builder: &mut Builder, partition: &Partition, widths: &Widths) -> Self {
        let config = &partition.local;
        let weight = partition.declare_weight(builder, widths);
        let bias = config.bias.then(|| partition.declare_bias(builder, widths));
        let scope = if partition.side.is_some() { Scope::Gathered } else { Scope::Own };
        let adapters = builder.in_scope(scope, |builder| Adapters::declare(builder, partition, widths));
        let parallel = match partition.side {
            None => Parallel::No,
            Some(Side::Inputs) => Parallel::Row(SequenceParallel::at_exit(builder, widths.y)),
            Some(Side::Outputs) => {
                let rows = SequenceParallel::at_entry(builder, widths.x);
                if builder.is_trained(weight.id)
                    || adapters.as_ref().is_some_and(|adapters| builder.is_trained(adapters.a()))
                {
                    rows.declare_collective(builder, Pass::Backward);
                }
                Parallel::Column {
                    rows,
                    own_x: builder.in_scope(Scope::Own, |builder| builder.scratch("own input", widths.x)),
                }
            }
        };
        builder.in_scope(scope, |builder| {
            let fp8 = config.uses_fp8(builder).then(|| {
                builder.spec.allow_fp8(weight.id);
                let saves_x = partition.side != Some(Side::Outputs);
                Fp8::declare(builder, weight.clone(), [widths.inputs, widths.outputs()], saves_x)
            });
            let padded_x = PaddedValue::declare(builder, "padded input", 1, widths.x, widths.inputs);
            let padded_y = PaddedValue::declare(builder, "padded output", 1, widths.y, widths.outputs());
            Self { weight, bias, adapters, fp8, padded_x, padded_y, parallel }
        })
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

    /// The same in place of [`Self::as_output_grad`].
    pub fn fit_output_grad(&self, unit: &Unit, cx: Context, dy: View) -> Result<()> {
        match &self.fp8 {
            Some(fp8) => ops::fit_scale(unit.stream(), dy, DType::F8E4M3, fp8.dy_scale(cx)?),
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
        let stream = unit.stream();
        let add_bias = |y: View| self.bias.as_ref().map_or(Ok(()), |bias| bias.add_to(unit, y));
        if let Parallel::Row(rows) = self.parallel {
            let [x, weight] = self.forward_operands(unit, cx, x)?;
            self.begin_adapters(unit, cx)?;
            rows.reduce_scatter_from(unit, cx, y, |rows, term| {
                let [x, weight] = self.adapt_forward(unit, cx, rows.clone(), [x.slice_rows(rows)?, weight])?;
                self.padded_y.write(stream, cx, term, |term| ops::matmul(stream, x, weight, term, Write::Set))
            })?;
            return add_bias(y);
        }
        self.multiply_with(unit, cx, x, |rows, x, weight| {
            self.padded_y.write(stream, cx, y.slice_rows(rows)?, |y| {
                ops::matmul(stream, x, weight, y, Write::Set)?;
                add_bias(y)
            })
        })
    }

    /// Hands the operands of ranges of the rows of `y` to the caller's own matmul, as soon as each is there.
    pub fn multiply_with<'a>(
        &'a self,
        unit: &'a Unit,
        cx: Context<'a>,
        x: impl Into<Given<'a>>,
        mut multiply: impl FnMut(Range<usize>, Operand, Operand) -> Result<()>,
    ) -> Result<()> {
        let x = x.into();
        self.begin_adapters(unit, cx)?;
        let mut multiply = |rows: Range<usize>, x: Operand, weight: Operand| {
            let [x, weight] = self.adapt_forward(unit, cx, rows.clone(), [x, weight])?;
            multiply(rows, x, weight)
        };
        if let (Parallel::Column { rows, .. }, None) = (self.parallel, self.in_fp8(unit, cx)?) {
            let weight = self.weight.operand(unit, cx)?.t();
            return rows.gather_into(unit, cx, x.wide()?, |rows, x| {
                multiply(rows, self.padded_x.read(unit.stream(), cx, x)?.into(), weight)
            });
        }
        let [x, weight] = self.forward_operands(unit, cx, x)?;
        multiply(0..x.shape().0, x, weight)
    }

    fn adapters_in_use(&self, cx: Context) -> Option<&Adapters> {
        self.adapters.as_ref().filter(|_| cx.extent.adapts)
    }

    fn begin_adapters(&self, unit: &Unit, cx: Context) -> Result<()> {
        self.adapters_in_use(cx).map_or(Ok(()), |adapters| adapters.begin(unit, cx))
    }

    /// See Note [Adapters ride in the frozen matmul].
    fn adapt_forward<'a>(
        &self,
        unit: &'a Unit,
        cx: Context<'a>,
        rows: Range<usize>,
        operands: [Operand<'a>; 2],
    ) -> Result<[Operand<'a>; 2]> {
        self.adapters_in_use(cx).map_or(Ok(operands), |adapters| adapters.forward(unit, cx, rows, operands))
    }

    /// Whether its `y` is the product of the operands that [`Self::multiply_with`] gives, and nothing more.
    pub fn is_bare_product(&self) -> bool {
        self.bias.is_none() && !self.padded_y.is_copied()
    }

    /// Whether its `dx` is the product of the operands that [`Self::backward_with`] gives.
    pub fn has_bare_input_grad(&self) -> bool {
        !self.padded_x.is_copied()
    }

    /// What the forward pass multiplies, with all rows at once and without adapters.
    pub fn forward_operands<'a>(
        &'a self,
        unit: &'a Unit,
        mut cx: Context<'a>,
        x: impl Into<Given<'a>>,
    ) -> Result<[Operand<'a>; 2]> {
        let mut x = x.into();
        if let Parallel::Column { rows, .. } = self.parallel {
            let gathered = rows.gather(unit, cx, x.wide()?)?;
            self.fit_input(unit, cx, gathered)?;
            x = gathered.into();
            cx.saves = false;
        }
        if let Some(fp8) = self.in_fp8(unit, cx)? {
            self.quantize_input(unit, cx, x)?;
            return Ok([fp8.input()?.operand(), fp8.forward_weight()?]);
        }
        let x = self.padded_x.read(unit.stream(), cx, x.wide()?)?;
        Ok([x.into(), self.weight.operand(unit, cx)?.t()])
    }

    /// Saves what the backward pass needs of `x`, and computes no `y`.
    pub fn save_input<'a>(&'a self, unit: &'a Unit, cx: Context<'a>, x: impl Into<Given<'a>>) -> Result<()> {
        if self.adapters.is_some() {
            return self.multiply_with(unit, cx, x, |_, _, _| Ok(()));
        }
        if matches!(self.parallel, Parallel::Column { .. }) { Ok(()) } else { self.quantize_input(unit, cx, x.into()) }
    }

    fn quantize_input(&self, unit: &Unit, cx: Context, x: Given) -> Result<()> {
        if let (Some(fp8), Given::Wide(x)) = (self.in_fp8(unit, cx)?, x) {
            fp8.input()?.write(unit.stream(), self.padded_x.read(unit.stream(), cx, x)?)?;
        }
        Ok(())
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
        if let Some(room) = self.input_room(unit, cx)? {
            unit.stream().copy(io.x[0], room)?;
        }
        let weight_grad = if io.needs_dx || matches!(self.parallel, Parallel::Column { .. }) {
            self.input_grad(unit, cx, io.dy, io.dx[0])?
        } else {
            self.backward_with(unit, cx, io.dy, |_, _, _| Ok(()))?
        };
        weight_grad.accumulate(unit, io.x[0])
    }
}
