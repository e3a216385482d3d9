//! RMSNorm and LayerNorm, with the residual connection fused in.

mod args;
mod cpu;
pub(super) mod cuda;
#[cfg(test)]
mod tests;

use self::args::Residual;
pub use self::args::{Norm, NormGrads};
use super::check::Check;
use super::fp8::Fit;
use super::rope::{Positions, Rotation, rotate};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

/// The most columns that are normalised together: a GPU holds them in one block's registers.
const MAX_WIDTH: usize = 1 << 16;

impl<'a> Norm<'a> {
    /// RMSNorm: `x / sqrt(mean(x²) + eps) * weight`.
    pub fn rms(weight: View<'a>, eps: f32) -> Self {
        Self { weight, bias: None, eps, zero_centered: false, rotation: None }
    }

    /// Gemma's RMSNorm, whose factor is `1 + weight`, summed in fp32.
    pub fn zero_centered_rms(weight: View<'a>, eps: f32) -> Self {
        Self { zero_centered: true, ..Self::rms(weight, eps) }
    }

    /// LayerNorm: RMSNorm of `x - mean(x)`, plus `bias`. The bias's gradient is the sum of the rows of `dy`.
    pub fn layer(weight: View<'a>, bias: View<'a>, eps: f32) -> Self {
        Self { weight, bias: Some(bias), eps, zero_centered: false, rotation: None }
    }

    /// Follows it with [`rope`](super::rope), which a GPU does in the same kernel for the usual heads. The backward pass
    /// may then overwrite `dy`, and cannot give the output again.
    #[must_use]
    pub fn then_rope(self, head_dim: usize, table: View<'a>, positions: Positions<'a>) -> Self {
        Self { rotation: Some(Rotation { head_dim, table, positions }), ..self }
    }

    /// Takes the rotation off, unless the norm's kernel can do it.
    fn take_separate_rotation(&mut self, stream: &Stream) -> Option<Rotation<'a>> {
        let width = self.width();
        let suits_a_warp = stream.cuda().is_some() && width.is_power_of_two() && (16..=256).contains(&width);
        self.rotation.take_if(|rotation| !suits_a_warp || rotation.head_dim != width || rotation.table.cols() != width)
    }

    /// How many rows [`NormGrads::partials`] has for a `rows × cols` input and a weight of `width` elements.
    pub fn partial_rows(rows: usize, cols: usize, width: usize) -> usize {
        let width = width.max(1);
        (rows * (cols / width)).div_ceil(4).clamp(1, cuda::Block::new(width).backward_blocks())
    }

    /// Normalises `x` into `out`, which may be `x`.
    pub fn forward(self, stream: &Stream, x: View, out: View) -> Result<()> {
        self.run_forward(stream, x, None, out)
    }

    /// Writes `x + residual` to `sum`, which may be either of them, and normalises that into `out`.
    pub fn add_forward(self, stream: &Stream, x: View, residual: View, sum: View, out: View) -> Result<()> {
        self.run_forward(stream, x, Some(Residual { other: residual, sum }), out)
    }

    /// The backward pass for input `x` (the sum, after [`Norm::add_forward`]) and output gradient `dy`.
    pub fn backward(mut self, stream: &Stream, x: View, dy: View, mut grads: NormGrads) -> Result<()> {
        ensure!(self.rotation.is_none() || grads.output.is_none(), "norm: with RoPE it cannot give its output again");
        if let Some(rotation) = self.take_separate_rotation(stream) {
            rotate(stream, dy, rotation, -1.0)?;
        }
        let check = &Check::new("norm_backward", stream);
        let fit = Fit::take(stream, &mut grads.dx)?;
        let norm = self.checked(check, x)?;
        let inputs = [("x", Some(x)), ("dy", Some(dy)), ("residual", grads.residual)];
        check.elementwise(&inputs, &[("dx", Some(grads.dx)), ("output", grads.output)])?;
        let shape = [Self::partial_rows(x.rows(), x.cols(), norm.width()), norm.width()];
        check.matrix("partials", grads.partials, DType::F32, shape)?;
        check.output("partials", grads.partials)?;
        match stream.cuda() {
            Some(cuda) => cuda::backward(cuda, norm, x, dy, grads, fit),
            None => cpu::backward(stream, norm, x, dy, grads).and_then(|()| fit.on_cpu(stream)),
        }
    }

    fn run_forward(mut self, stream: &Stream, x: View, residual: Option<Residual>, mut out: View) -> Result<()> {
        if let Some(rotation) = self.take_separate_rotation(stream) {
            let mut unfitted = out;
            unfitted.take_scale();
            self.run_forward(stream, x, residual, unfitted)?;
            return rotate(stream, out, rotation, 1.0);
        }
        let check = &Check::new("norm", stream);
        let fit = Fit::take(stream, &mut out)?;
        let norm = self.checked(check, x)?;
        let inputs = [("x", Some(x)), ("residual", residual.map(|r| r.other))];
        check.elementwise(&inputs, &[("sum", residual.map(|r| r.sum)), ("out", Some(out))])?;
        match stream.cuda() {
            Some(cuda) => cuda::forward(cuda, norm, x, residual, out, fit),
            None => cpu::forward(stream, norm, x, residual, out).and_then(|()| fit.on_cpu(stream)),
        }
    }

    /// The same norm, with its weight and bias as single rows.
    fn checked(self, check: &Check, x: View) -> Result<Self> {
        let width = self.width();
        ensure!((1..=MAX_WIDTH).contains(&width), "norm: the weight has {width} elements, not 1 to {MAX_WIDTH}");
        ensure!(
            x.cols() >= width && x.cols().is_multiple_of(width),
            "norm: {} columns are not whole groups of the weight's {width}",
            x.cols()
        );
        check.float("weight", self.weight)?;
        let flat = |name, view| check.flat(name, view, self.weight.dtype(), width);
        let rotation = self.rotation.map(|rotation| rotation.checked(check, x)).transpose()?;
        Ok(Self {
            rotation,
            weight: flat("weight", self.weight)?,
            bias: self.bias.map(|b| flat("bias", b)).transpose()?,
            ..self
        })
    }
}
