//! A linear layer's three matmuls in FP8. Each tensor gets the scale that fits its present amax.
//!
//! A GPU multiplies FP8 only as `a · bᵀ`, so `x` and `dy` are quantized in both layouts, and the weight is transposed
//! for one of the two passes.
//!
//! Note [The writer fits the FP8 scale]
//! Finding an amax would cost a pass over the tensor, so the kernel that writes the tensor does it. Whatever writes a
//! linear layer's `x` must get that view from `Linear::as_input`, and whatever writes its `dy` last, from
//! `Linear::as_output_grad`. Without FP8 both return the view as it is. Between layers the model sees to this, with a
//! pass of its own where the writer cannot do it. Scales start each micro-batch at zero and are only ever raised, so
//! recomputation finds the same ones again.

use flatshard_fsdp::{BackwardUnit, Element, Unit};
use flatshard_kernels::ops::{self, FP8_MULTIPLE};
use flatshard_kernels::{DType, Operand, Result, View};

use super::weight::Weight;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;
use crate::handles::Rows;

const F8: Element = Element::Fixed(DType::F8E4M3);

/// The FP8 side of one linear layer. Where tokens are columns, they are padded to a multiple of [`FP8_MULTIPLE`].
#[derive(Debug)]
pub(crate) struct Fp8 {
    weight: Weight,
    x_scale: Buffer,
    dy_scale: Buffer,
    /// `[tokens, inputs]`
    x: Buffer,
    /// `[inputs, tokens]`, saved for the weight's gradient.
    x_transposed: Buffer,
    /// `[tokens, outputs]`
    dy: Buffer,
    /// `[outputs, tokens]`
    dy_transposed: Buffer,
    /// `[1, inputs × outputs]`
    weight_transposed: Buffer,
}

impl Fp8 {
    pub fn declare(builder: &mut Builder, weight: Weight, shape: [usize; 2]) -> Self {
        let [inputs, outputs] = shape;
        let tokens = builder.options.tokens();
        let padded = tokens.next_multiple_of(FP8_MULTIPLE);
        // A GPU reads a scale only from a multiple of this many bytes.
        let scale_len = FP8_MULTIPLE / size_of::<f32>();
        Self {
            weight,
            x_scale: builder.zeroed(scale_len),
            dy_scale: builder.zeroed(scale_len),
            x: builder.scratch_of("FP8 operand", F8, tokens, inputs),
            x_transposed: builder.saved_of("FP8 input", F8, inputs, padded),
            dy: builder.scratch_of("FP8 operand", F8, tokens, outputs),
            dy_transposed: builder.scratch_of("transposed FP8 gradient", F8, outputs, padded),
            weight_transposed: builder.scratch_of("transposed FP8 weight", F8, 1, inputs.saturating_mul(outputs)),
        }
    }

    pub fn x_scale<'a>(&self, cx: Context<'a>) -> Result<View<'a>> {
        cx.buffers.matrix(self.x_scale, 1, 1)
    }

    pub fn dy_scale<'a>(&self, cx: Context<'a>) -> Result<View<'a>> {
        cx.buffers.matrix(self.dy_scale, 1, 1)
    }

    /// The layer during one visit, if the engine holds its weight in FP8.
    pub fn bind<'a>(&'a self, unit: &'a Unit, cx: Context<'a>) -> Result<Option<Fp8Linear<'a>>> {
        let weight_scale = unit.weight_scale(self.weight.id)?;
        Ok(weight_scale.map(|weight_scale| Fp8Linear { layer: self, unit, cx, weight_scale }))
    }
}

/// An FP8 layer during one visit.
pub(crate) struct Fp8Linear<'a> {
    layer: &'a Fp8,
    unit: &'a Unit<'a>,
    cx: Context<'a>,
    weight_scale: View<'a>,
}

impl<'a> Fp8Linear<'a> {
    /// Quantizes `x`, whose scale has been fitted, and saves it for the backward pass.
    pub fn quantize_input(&self, x: View) -> Result<Operand<'a>> {
        let scale = self.layer.x_scale(self.cx)?;
        let quantized = self.cx.view(self.layer.x)?;
        ops::quantize(self.unit.stream(), x, scale, quantized, Some(self.by_token(self.layer.x_transposed)?))?;
        Ok(quantized.scaled(scale))
    }

    /// What the forward pass multiplies `x` by.
    pub fn forward_weight(&self) -> Result<Operand<'a>> {
        Ok(self.weight(self.layer.weight.is_transposed)?.t())
    }

    /// Hands the operands of `dx` to `multiply`, and adds to the weight's gradient. The scale of `dy` has been fitted.
    pub fn backward(
        &self,
        unit: &BackwardUnit,
        dy: View,
        multiply: impl FnOnce(Operand, Operand) -> Result<()>,
    ) -> Result<()> {
        let Self { layer, cx, .. } = *self;
        let dy_scale = layer.dy_scale(cx)?;
        let quantized = cx.view(layer.dy)?;
        let dy_transposed = self.by_token(layer.dy_transposed)?;
        ops::quantize(unit.stream(), dy, dy_scale, quantized, Some(dy_transposed))?;
        multiply(quantized.scaled(dy_scale), self.weight(!layer.weight.is_transposed)?.t())?;

        let dy = dy_transposed.scaled(dy_scale).t();
        let x = self.by_token(layer.x_transposed)?.scaled(layer.x_scale(cx)?).t();
        layer.weight.accumulate(unit, cx, dy, x)
    }

    /// A buffer with a column for each token of this micro-batch, and the padding.
    fn by_token(&self, buffer: Buffer) -> Result<View<'a>> {
        self.cx.buffers.matrix(buffer, buffer.rows, self.cx.rows(Rows::Tokens).next_multiple_of(FP8_MULTIPLE))
    }

    /// The weight as it is stored, or its transpose.
    fn weight(&self, transpose: bool) -> Result<Operand<'a>> {
        let weight = if transpose {
            self.layer.weight.transposed(self.unit, self.cx, self.cx.buffers.whole(self.layer.weight_transposed)?)?
        } else {
            self.layer.weight.stored(self.unit, self.cx)?
        };
        Ok(weight.scaled(self.weight_scale))
    }
}
