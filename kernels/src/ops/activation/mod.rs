//! Activation functions, plain and gated. Their backward passes can work in place and write the output again, so it
//! need not be kept.

mod cpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use super::fp8::Fit;
use super::launch::{Kernel, Matrix, Source, source};
use super::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View};

static SOURCE: Source = source!("activation", "math.cuh");

/// A function that is applied to each element.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// `F.relu`. Its derivative at zero is zero.
    Relu,
    /// `F.gelu`: the exact form, with erf. Hugging Face's `gelu`.
    Gelu,
    /// `F.gelu(approximate="tanh")`. Hugging Face's `gelu_new` and `gelu_pytorch_tanh`.
    GeluTanh,
    /// `F.silu`, also called swish: `x * sigmoid(x)`.
    Silu,
    /// `torch.sigmoid`.
    Sigmoid,
    /// `torch.tanh`.
    Tanh,
}

impl Activation {
    #[cfg(test)]
    pub(super) const ALL: [Self; 6] = [Self::Relu, Self::Gelu, Self::GeluTanh, Self::Silu, Self::Sigmoid, Self::Tanh];

    /// The value of `KIND` in math.cuh.
    pub(super) fn cuda_name(self) -> &'static str {
        match self {
            Self::Relu => "Relu",
            Self::Gelu => "Gelu",
            Self::GeluTanh => "GeluTanh",
            Self::Silu => "Silu",
            Self::Sigmoid => "Sigmoid",
            Self::Tanh => "Tanh",
        }
    }

    pub(super) fn kernel(self, entry: &'static str, dtype: DType) -> Kernel {
        SOURCE.kernel(entry, dtype).define("KIND", self.cuda_name())
    }
}

/// `y = kind(x)`, for each element. Both have one shape and floating-point type, and `y` may be `x`.
pub fn activation(stream: &Stream, kind: Activation, x: View, mut y: View) -> Result<()> {
    let check = &Check::new("activation", stream);
    let fit = Fit::take(stream, &mut y)?;
    check.elementwise(&[("x", Some(x))], &[("y", Some(y))])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = kind.kernel("activation", y.dtype());
        return kernel.over(cuda, y, 8, &[&Matrix::of(x), &Matrix::of(y), &y.rows(), &y.cols(), &fit.address()]);
    }
    let [x, y] = Rows::all([x, y]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(y.shape(), PIECE, |row, cols, [values]| {
            x.load(row, cols.start, values);
            cpu::activation(kind, values);
            y.store(row, cols.start, values);
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// `dx = dy * kind'(x)`, where `x` is the input of [`activation`] and `dy` the gradient of its output.
///
/// `y`, if given, gets that output again. Each of `dx` and `y` may be `x` or `dy`, but they may not be each other.
pub fn activation_backward(
    stream: &Stream,
    kind: Activation,
    x: View,
    dy: View,
    mut dx: View,
    y: Option<View>,
) -> Result<()> {
    let check = &Check::new("activation_backward", stream);
    let fit = Fit::take(stream, &mut dx)?;
    check.elementwise(&[("x", Some(x)), ("dy", Some(dy))], &[("dx", Some(dx)), ("y", y)])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = kind.kernel("activation_backward", x.dtype());
        let [input, dy, dx, y] = [Some(x), Some(dy), Some(dx), y].map(Matrix::of);
        return kernel.over(cuda, x, 8, &[&input, &dy, &dx, &y, &x.rows(), &x.cols(), &fit.address()]);
    }
    let [x, dy, dx] = Rows::all([x, dy, dx]);
    let y = Rows::optional(y);
    on_cpu(stream, move |pool| {
        pool.for_pieces(x.shape(), PIECE, |row, cols, [x_piece, dy_piece, dx_piece, y_piece]| {
            let x_piece = x.read(row, cols.start, x_piece);
            let dy_piece = dy.read(row, cols.start, dy_piece);
            cpu::activation_backward(kind, x_piece, dy_piece, dx_piece, y_piece);
            dx.store(row, cols.start, dx_piece);
            if let Some(y) = &y {
                y.store(row, cols.start, y_piece);
            }
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// A gated linear unit: `out = kind(gate) * up`, where each row of `gate_up` is `[gate | up]`.
///
/// [`Activation::Silu`] makes it SwiGLU, and either GELU makes it GeGLU. The gate is the first half, as in Megatron;
/// PyTorch's `F.glu` has it second.
pub fn glu(stream: &Stream, kind: Activation, gate_up: View, mut out: View) -> Result<()> {
    let check = &Check::new("glu", stream);
    let fit = Fit::take(stream, &mut out)?;
    check.elementwise(&[], &[("out", Some(out))])?;
    check.matrix("gate_up", gate_up, out.dtype(), [out.rows(), 2 * out.cols()])?;
    check.apart(&[("gate_up", gate_up), ("out", out)])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = kind.kernel("glu", out.dtype());
        let [from, to] = [gate_up, out].map(Matrix::of);
        return kernel.over(cuda, out, 8, &[&from, &to, &out.rows(), &out.cols(), &fit.address()]);
    }
    let width = out.cols();
    let [gate_up, out] = Rows::all([gate_up, out]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(out.shape(), PIECE, |row, cols, [gate, up, buffer]| {
            let gate = gate_up.read(row, cols.start, gate);
            let up = gate_up.read(row, width + cols.start, up);
            out.overwrite(row, cols, buffer, |out| cpu::glu(kind, gate, up, out));
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// Overwrites `gate_up` with its gradient. `out`, which may be `d_out`, gets the output of [`glu`] again.
pub fn glu_backward(
    stream: &Stream,
    kind: Activation,
    mut gate_up: View,
    d_out: View,
    out: Option<View>,
) -> Result<()> {
    let check = &Check::new("glu_backward", stream);
    let fit = Fit::take(stream, &mut gate_up)?;
    check.elementwise(&[("d_out", Some(d_out))], &[("out", out)])?;
    check.matrix("gate_up", gate_up, d_out.dtype(), [d_out.rows(), 2 * d_out.cols()])?;
    check.output("gate_up", gate_up)?;
    check.apart(&[("gate_up", gate_up), ("d_out", d_out)])?;
    if let Some(out) = out {
        check.apart(&[("gate_up", gate_up), ("out", out)])?;
    }
    if let Some(cuda) = stream.cuda() {
        let kernel = kind.kernel("glu_backward", d_out.dtype());
        let [input, d, out] = [Some(gate_up), Some(d_out), out].map(Matrix::of);
        return kernel.over(cuda, d_out, 8, &[&input, &d, &out, &d_out.rows(), &d_out.cols(), &fit.address()]);
    }
    let width = d_out.cols();
    let [gate_up, d_out] = Rows::all([gate_up, d_out]);
    let out = Rows::optional(out);
    on_cpu(stream, move |pool| {
        pool.for_pieces(d_out.shape(), PIECE, |row, cols, [gate, up, d]| {
            d_out.load(row, cols.start, d);
            let up_cols = width + cols.start..width + cols.end;
            gate_up.update(row, cols.clone(), gate, |gate| {
                gate_up.update(row, up_cols, up, |up| cpu::glu_backward(kind, gate, up, d));
            });
            if let Some(out) = &out {
                out.store(row, cols.start, d);
            }
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// [`glu`] with [`Activation::Silu`].
pub fn swiglu(stream: &Stream, gate_up: View, out: View) -> Result<()> {
    glu(stream, Activation::Silu, gate_up, out)
}

/// [`glu_backward`] with [`Activation::Silu`].
pub fn swiglu_backward(stream: &Stream, gate_up: View, d_out: View, out: Option<View>) -> Result<()> {
    glu_backward(stream, Activation::Silu, gate_up, d_out, out)
}

/// [`activation`] with [`Activation::GeluTanh`]. PyTorch's default is the exact form, [`Activation::Gelu`].
pub fn gelu(stream: &Stream, x: View, out: View) -> Result<()> {
    activation(stream, Activation::GeluTanh, x, out)
}

/// Overwrites `x` with its gradient. `out`, which may be `d_out`, gets the output of [`gelu`] again.
pub fn gelu_backward(stream: &Stream, x: View, d_out: View, out: Option<View>) -> Result<()> {
    // The FP8 scale that `x` may carry is its gradient's.
    let mut input = x;
    input.take_scale();
    activation_backward(stream, Activation::GeluTanh, input, d_out, x, out)
}
