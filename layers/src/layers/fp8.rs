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
use flatshard_kernels::ops::{FP8_MULTIPLE, Quantized};
use flatshard_kernels::{DType, Error, Operand, Result, View};

use super::weight::Weight;
use crate::buffer::Buffer;
use crate::builder::Builder;
use crate::context::Context;

pub(super) const F8: Element = Element::Fixed(DType::F8E4M3);

/// A GPU reads a scale only from a multiple of this many fp32 elements.
pub(super) const SCALE_LEN: usize = FP8_MULTIPLE / size_of::<f32>();

/// A linear layer's `x` or `dy`.
#[derive(Clone, Copy)]
pub(crate) enum Given<'a> {
    Wide(View<'a>),
    /// Its writer has put it in [`Fp8Linear::input`] or [`Fp8Linear::output_grad`].
    Quantized,
}

impl<'a> Given<'a> {
    /// For a layer that is not in FP8.
    pub fn wide(self) -> Result<View<'a>> {
        match self {
            Self::Wide(view) => Ok(view),
            Self::Quantized => Err(Error::invalid("only a layer in FP8 takes a quantized tensor")),
        }
    }
}

impl<'a> From<View<'a>> for Given<'a> {
    fn from(view: View<'a>) -> Self {
        Self::Wide(view)
    }
}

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
    /// Unless it `saves_x`, the backward pass quantizes that again.
    pub fn declare(builder: &mut Builder, weight: Weight, shape: [usize; 2], saves_x: bool) -> Self {
        let [inputs, outputs] = shape;
        let tokens = builder.row_count();
        let padded = tokens.next_multiple_of(FP8_MULTIPLE);
        Self {
            weight,
            x_scale: builder.zeroed(SCALE_LEN),
            dy_scale: builder.zeroed(SCALE_LEN),
            x: builder.scratch_of("FP8 operand", F8, tokens, inputs),
            x_transposed: match saves_x {
                true => builder.saved_of("FP8 input", F8, inputs, padded),
                false => builder.scratch_of("transposed FP8 input", F8, inputs, padded),
            },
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
    /// Where `x` goes. The backward pass reads its transpose.
    pub fn input(&self) -> Result<Quantized<'a>> {
        let Self { layer, cx, .. } = *self;
        let transposed = cx.saves.then(|| self.by_token(layer.x_transposed)).transpose()?;
        Ok(Quantized { scale: layer.x_scale(cx)?, plain: cx.view(layer.x)?, transposed })
    }

    /// Where `dy` goes.
    pub fn output_grad(&self) -> Result<Quantized<'a>> {
        let Self { layer, cx, .. } = *self;
        let transposed = Some(self.by_token(layer.dy_transposed)?);
        Ok(Quantized { scale: layer.dy_scale(cx)?, plain: cx.view(layer.dy)?, transposed })
    }

    /// What the forward pass multiplies `x` by.
    pub fn forward_weight(&self) -> Result<Operand<'a>> {
        Ok(self.weight(self.layer.weight.is_transposed)?.t())
    }

    /// Adds to the weight's gradient, from the transposes of `x` and `dy`.
    pub fn accumulate(&self, unit: &BackwardUnit) -> Result<()> {
        let dy = self.output_grad()?.operand_by_rows()?;
        self.layer.weight.accumulate(unit, self.cx, dy, self.input()?.operand_by_rows()?)
    }

    /// Their product is `dx`.
    pub fn backward_operands(&self) -> Result<[Operand<'a>; 2]> {
        Ok([self.output_grad()?.operand(), self.weight(!self.layer.weight.is_transposed)?.t()])
    }

    /// A buffer with a column for each token of this micro-batch, and the padding.
    fn by_token(&self, buffer: Buffer) -> Result<View<'a>> {
        self.cx.buffers.matrix(buffer, buffer.rows, self.cx.view(self.layer.x)?.rows().next_multiple_of(FP8_MULTIPLE))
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
