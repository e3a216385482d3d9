//! Zeros that bring a linear layer's sides to the multiples which a GPU's fast matmuls need.
//!
//! Note [Odd widths are padded]
//! A layer with an odd side multiplies as if it were wider. The added rows and columns of its operands are zeros, so they
//! add nothing to a sum, and their gradients are zeros too. Nothing outside a visit sees them.
//!
//! | what is odd | how it is padded | the cost |
//! |---|---|---|
//! | the weight's rows, and the bias | the engine leaves room after them | none |
//! | the weight's columns | each visit copies the weight, and makes its gradient apart before it adds it | 1 to 2% |
//! | a rank's share of a weight, if shares differ | the same | the same |
//! | the values within an MLP | they have the padded width | none |
//! | any other `x` or `y`, and attention's heads | it is copied | a pass over it |

use std::ops::Range;

use flatshard_fsdp::{BackwardUnit, Element, ParamId};
use flatshard_kernels::ops::{self, FP8_MULTIPLE};
use flatshard_kernels::{Operand, Result, Stream, View, Write};

use super::linear::LinearConfig;
use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::parallel::{Slot, blocks};

/// The 16-bit elements in the 16 bytes at which rows must start.
pub(super) const NEEDED_MULTIPLE: usize = 8;
/// Those in a cache line, at which they best start.
const PADDED_MULTIPLE: usize = 64;
/// A layer with a shorter side than this is not worth padding, unless FP8 needs it.
const SHORTEST_SIDE: usize = 256;

/// The sides that a linear layer multiplies with.
#[derive(Clone, Debug)]
pub(crate) struct Widths {
    pub inputs: usize,
    /// Of each of its parts.
    pub parts: Vec<usize>,
    /// The width of the `x` that its caller gives it.
    pub x: usize,
    /// The same for `y`.
    pub y: usize,
}

impl Widths {
    /// For a caller that knows nothing of padding, so the parts stay side by side.
    pub fn of(builder: &Builder, config: &LinearConfig) -> Self {
        let outputs = config.out_features();
        let mut parts = Vec::from_iter(config.parts.iter().map(|&(_, outputs)| outputs));
        if let Some(last) = parts.last_mut() {
            *last += padded(builder, config, outputs) - outputs;
        }
        Self { inputs: padded(builder, config, config.in_features), parts, x: config.in_features, y: outputs }
    }

    pub fn outputs(&self) -> usize {
        self.parts.iter().sum()
    }
}

/// The size that one side of this layer is best multiplied with.
pub(super) fn padded(builder: &Builder, config: &LinearConfig, side: usize) -> usize {
    padded_side(builder, side, config.in_features.min(config.out_features()), config.uses_fp8(builder))
}

/// The same for any matrix, the shorter side of which is `shortest`.
pub(super) fn padded_side(builder: &Builder, side: usize, shortest: usize, in_fp8: bool) -> usize {
    let is_odd = match in_fp8 {
        true => !side.is_multiple_of(FP8_MULTIPLE),
        false => !side.is_multiple_of(NEEDED_MULTIPLE) && shortest >= SHORTEST_SIDE,
    };
    if is_odd && builder.options.pads_widths { side.next_multiple_of(PADDED_MULTIPLE) } else { side }
}

/// The size that attention's heads are best computed with.
pub(super) fn padded_head(builder: &Builder, head_dim: usize) -> usize {
    if builder.options.pads_widths { head_dim.next_multiple_of(NEEDED_MULTIPLE) } else { head_dim }
}

/// Room for a padded copy of a value or of its gradient, if its own columns are too few.
#[derive(Clone, Copy)]
pub(super) struct PaddedValue {
    copy: Option<Buffer>,
    /// Into how many groups, each of which is padded, a row divides.
    groups: usize,
}

impl PaddedValue {
    /// For `groups` of `cols` columns each.
    pub fn declare(builder: &mut Builder, name: &str, groups: usize, cols: usize, padded: usize) -> Self {
        Self { copy: (padded > cols).then(|| builder.scratch(name, groups * padded)), groups }
    }

    pub fn is_copied(self) -> bool {
        self.copy.is_some()
    }

    /// The value as a kernel's input.
    pub fn read<'a>(self, stream: &Stream, cx: Context<'a>, value: View<'a>) -> Result<View<'a>> {
        let Some(buffer) = self.copy else { return Ok(value) };
        let copy = cx.buffers.matrix(buffer, value.rows(), buffer.cols)?;
        ops::pad(stream, self.by_group(value)?, self.by_group(copy)?)?;
        Ok(copy)
    }

    /// Has `kernel` write the value.
    pub fn write<'a>(
        self,
        stream: &Stream,
        cx: Context<'a>,
        value: View<'a>,
        kernel: impl FnOnce(View<'a>) -> Result<()>,
    ) -> Result<()> {
        let Some(buffer) = self.copy else { return kernel(value) };
        let copy = cx.buffers.matrix(buffer, value.rows(), buffer.cols)?;
        kernel(copy)?;
        let value = self.by_group(value)?;
        ops::convert(stream, self.by_group(copy)?.slice_cols(0..value.cols())?, value, Write::Set)
    }

    /// With a row for each group.
    fn by_group(self, view: View) -> Result<View> {
        if self.groups == 1 { Ok(view) } else { view.reshape(view.rows() * self.groups, view.cols() / self.groups) }
    }
}

/// Room for a padded copy of a weight, and for its gradient.
#[derive(Clone, Debug)]
pub(super) struct PaddedWeight {
    /// `[rows, padded columns]`, with room for any type that the weight may have.
    copy: Buffer,
    /// The same shape, in fp32.
    grad: Buffer,
    /// Where the weight's rows go. Without any, the copy has just those that the weight has.
    row_slots: Vec<Slot>,
}

impl PaddedWeight {
    pub fn declare(builder: &mut Builder, name: &str, [rows, cols]: [usize; 2], row_slots: Vec<Slot>) -> Self {
        Self {
            copy: builder.scratch_of(&format!("padded {name}"), Element::Compute, rows, cols),
            grad: builder.backward_scratch("gradient of a padded weight", F32, rows, cols),
            row_slots,
        }
    }

    pub fn copy<'a>(&self, stream: &Stream, cx: Context<'a>, weight: View) -> Result<View<'a>> {
        let rows = self.rows(weight);
        let cols = self.copy.cols;
        let elements = cx.buffers.matrix(self.copy, 1, rows * cols)?.reinterpret(weight.dtype())?;
        let copy = elements.slice(0..rows * cols)?.reshape(rows, cols)?;
        if !self.row_slots.is_empty() {
            ops::fill(stream, copy, 0.0)?;
        }
        for [own, padded] in self.blocks(cx, weight) {
            ops::pad(stream, weight.slice_rows(own)?, copy.slice_rows(padded)?)?;
        }
        Ok(copy)
    }

    /// Adds `aᵀ · b`, less its padding, to the gradient of `weight`.
    pub fn accumulate(&self, unit: &BackwardUnit, cx: Context, weight: ParamId, a: Operand, b: Operand) -> Result<()> {
        let main_grad = unit.main_grad(weight)?;
        let weight = unit.weight(weight)?;
        let grad = cx.buffers.matrix(self.grad, self.rows(weight), self.grad.cols)?;
        ops::matmul(unit.stream(), a.t(), b, grad, Write::Set)?;
        for [own, padded] in self.blocks(cx, weight) {
            main_grad.slice_rows(own)?.accumulate(grad.slice_rows(padded)?.slice_cols(0..weight.cols())?)?;
        }
        Ok(())
    }

    fn rows(&self, weight: View) -> usize {
        if self.row_slots.is_empty() { weight.rows() } else { self.copy.rows }
    }

    fn blocks(&self, cx: Context, weight: View) -> Vec<[Range<usize>; 2]> {
        if self.row_slots.is_empty() {
            return vec![[0..weight.rows(), 0..weight.rows()]];
        }
        blocks(&self.row_slots, cx.mesh()).collect()
    }
}
