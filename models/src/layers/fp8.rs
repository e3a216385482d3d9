//! A linear layer's three matmuls in FP8. Each tensor gets the scale that fits its present values.
//!
//! A GPU multiplies FP8 only as `a · bᵀ`, so the input and the output's gradient are quantized in both layouts, and the
//! weight is transposed for one of the two passes.

use flatshard_fsdp::{BackwardUnit, Element, ParamId, Unit};
use flatshard_kernels::ops::{self, FP8_MULTIPLE};
use flatshard_kernels::{DType, Operand, Result, View};

use super::linear::Multiply;
use crate::buffers::{Frame, Slot, Slots};
use crate::{Config, ModelOptions};

const F8: Element = Element::Fixed(DType::F8E4M3);

/// A block's linear layers.
#[derive(Clone, Copy, Debug)]
pub(super) enum Role {
    Qkv,
    Out,
    Up,
    Down,
}

/// The inputs and outputs of each [`Role`], or zeros without FP8.
fn sizes(config: &Config, options: &ModelOptions) -> [[usize; 2]; 4] {
    let (hidden, q, kv) = (config.hidden, config.q_width(), config.kv_width());
    let sizes = [[hidden, q + 2 * kv], [q, hidden], [hidden, config.up_width()], [config.intermediate, hidden]];
    if options.fp8 && !options.forward_only { sizes } else { [[0; 2]; 4] }
}

/// What one block keeps for its backward pass.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Saved {
    /// Each layer's input, transposed.
    inputs: [Slot; 4],
}

impl Saved {
    pub fn declare(slots: &mut Slots, config: &Config, options: &ModelOptions, layer: usize) -> Self {
        let (name, tokens) = (format!("layers.{layer} FP8 input"), slots.tokens.next_multiple_of(FP8_MULTIPLE));
        Self { inputs: sizes(config, options).map(|[inputs, _]| slots.add(&name, F8, inputs, tokens)) }
    }
}

/// Names a linear layer's two scales. The kernels that write its input and its output's gradient fit them.
#[derive(Clone, Copy, Debug)]
pub(super) struct Scales {
    pub block: usize,
    pub role: Role,
}

impl Scales {
    /// Before a forward pass, since scales are only ever raised. Recomputing finds the same ones again.
    pub fn clear(unit: &Unit, frame: Frame) -> Result<()> {
        let scales = frame.whole(frame.shared.fp8.scales);
        if scales.is_empty() { Ok(()) } else { ops::fill(unit.stream(), scales, 0.0) }
    }

    /// `x`, for the operation that writes it as the layer's input.
    pub fn input<'a>(self, frame: Frame<'a>, x: View<'a>) -> Result<View<'a>> {
        self.both(frame)?.map_or(Ok(x), |[input, _]| x.fitting(input))
    }

    /// `dy`, for the last operations that write it as the gradient of the layer's output.
    pub fn gradient<'a>(self, frame: Frame<'a>, dy: View<'a>) -> Result<View<'a>> {
        self.both(frame)?.map_or(Ok(dy), |[_, gradient]| dy.fitting(gradient))
    }

    /// `None` without FP8.
    fn both(self, frame: Frame<'_>) -> Result<Option<[View<'_>; 2]>> {
        let (scales, first) = (frame.whole(frame.shared.fp8.scales), 2 * (4 * self.block + self.role as usize));
        let scale = |row: usize| scales.slice_rows(row..row + 1)?.slice_cols(0..1);
        Ok(if scales.is_empty() { None } else { Some([scale(first)?, scale(first + 1)?]) })
    }
}

/// The gradient of the residual stream after `blocks` blocks, for the operation that writes it.
pub(super) fn residual_gradient(frame: Frame<'_>, blocks: usize) -> Result<View<'_>> {
    let dy = frame.rows(frame.shared.residual)?;
    blocks.checked_sub(1).map_or(Ok(dy), |block| Scales { block, role: Role::Down }.gradient(frame, dy))
}

/// What all layers share.
#[derive(Debug)]
pub(crate) struct Shared {
    /// A layer's input, or its output's gradient.
    plain: Slot,
    transposed_gradient: Slot,
    transposed_weight: Slot,
    /// Each row starts with one of the [`Scales`].
    scales: Slot,
}

impl Shared {
    pub fn declare(slots: &mut Slots, config: &Config, options: &ModelOptions) -> Self {
        let (sizes, tokens) = (sizes(config, options), slots.tokens.next_multiple_of(FP8_MULTIPLE));
        let most = |size: fn([usize; 2]) -> usize| sizes.map(size).into_iter().max().unwrap_or(0);
        let scales = if sizes[0][0] > 0 { 2 * sizes.len() * config.layers() } else { 0 };
        Self {
            scales: slots.f32("FP8 scales", scales, FP8_MULTIPLE / size_of::<f32>()),
            plain: slots.add("FP8 operand", F8, tokens, most(|[inputs, outputs]| inputs.max(outputs))),
            transposed_gradient: slots.add("transposed FP8 gradient", F8, most(|[_, outputs]| outputs), tokens),
            transposed_weight: slots.add("transposed FP8 weight", F8, 1, most(|[inputs, outputs]| inputs * outputs)),
        }
    }
}

/// One FP8 layer during one visit.
pub(super) struct Fp8Linear<'a> {
    unit: &'a Unit<'a>,
    frame: Frame<'a>,
    id: ParamId,
    input_major: bool,
    weight_scale: View<'a>,
    transposed_input: View<'a>,
    input_scale: View<'a>,
    gradient_scale: View<'a>,
}

impl<'a> Fp8Linear<'a> {
    /// `None` unless the engine holds the weight in FP8.
    pub fn of(
        unit: &'a Unit,
        frame: Frame<'a>,
        saved: &Saved,
        scales: Scales,
        id: ParamId,
        input_major: bool,
    ) -> Result<Option<Self>> {
        let (Some(weight_scale), Some([input_scale, gradient_scale])) = (unit.weight_scale(id)?, scales.both(frame)?)
        else {
            return Ok(None);
        };
        let input = saved.inputs[scales.role as usize];
        let transposed_input = corner(frame, input, frame.whole(input).rows(), padded_tokens(frame))?;
        Ok(Some(Self { unit, frame, id, input_major, weight_scale, transposed_input, input_scale, gradient_scale }))
    }

    /// Quantizes the input, whose scale has been fitted.
    pub fn take_input(&self, x: View) -> Result<()> {
        ops::quantize(self.unit.stream(), x, self.input_scale, self.plain(x.cols())?, Some(self.transposed_input))
    }

    /// The operands of the forward matmul, for the input that was taken last.
    pub fn operands(&self) -> Result<[Operand<'a>; 2]> {
        Ok([self.plain(self.transposed_input.rows())?.scaled(self.input_scale), self.weight(self.input_major)?.t()])
    }

    /// Has the input's gradient multiplied, and adds to the weight's. The scale of `dy` has been fitted.
    pub fn backward(&self, unit: &BackwardUnit, dy: View, multiply: impl Multiply) -> Result<()> {
        let (stream, plain, slot) = (unit.stream(), self.plain(dy.cols())?, self.frame.shared.fp8.transposed_gradient);
        let transposed = corner(self.frame, slot, dy.cols(), padded_tokens(self.frame))?;
        ops::quantize(stream, dy, self.gradient_scale, plain, Some(transposed))?;
        multiply(plain.scaled(self.gradient_scale), self.weight(!self.input_major)?.t())?;
        let (dy, x) = (transposed.scaled(self.gradient_scale).t(), self.transposed_input.scaled(self.input_scale).t());
        let (left, right) = if self.input_major { (x, dy) } else { (dy, x) };
        unit.main_grad(self.id)?.accumulate_matmul(left, right)
    }

    fn plain(&self, cols: usize) -> Result<View<'a>> {
        corner(self.frame, self.frame.shared.fp8.plain, self.frame.batch.tokens.len(), cols)
    }

    /// The weight as it is stored, or a transposed copy.
    fn weight(&self, transposed: bool) -> Result<Operand<'a>> {
        let buffer = self.frame.whole(self.frame.shared.fp8.transposed_weight);
        let weight = if transposed { self.unit.transposed_weight(self.id, buffer) } else { self.unit.weight(self.id) };
        Ok(weight?.scaled(self.weight_scale))
    }
}

fn padded_tokens(frame: Frame) -> usize {
    frame.batch.tokens.len().next_multiple_of(FP8_MULTIPLE)
}

/// The start of a buffer, as a contiguous matrix.
fn corner(frame: Frame<'_>, slot: Slot, rows: usize, cols: usize) -> Result<View<'_>> {
    frame.whole(slot).slice(0..rows * cols)?.reshape(rows, cols)
}
