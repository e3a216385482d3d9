//! SwiGLU, GeGLU and GELU. Their backward passes work in place and can write the output again, so it need not be kept.

mod cpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use super::fp8::Fit;
use super::launch::{Matrix, Source, source};
use super::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{Result, Stream, View};

pub(super) static SOURCE: Source = source!("activation", "math.cuh");

/// A gated linear unit: the names of its kernels, and its CPU code.
struct Glu {
    name: &'static str,
    backward_name: &'static str,
    forward: fn(&[f32], &[f32], &mut [f32]),
    backward: fn(&mut [f32], &mut [f32], &mut [f32]),
}

const SWIGLU: Glu =
    Glu { name: "swiglu", backward_name: "swiglu_backward", forward: cpu::swiglu, backward: cpu::swiglu_backward };
const GEGLU: Glu =
    Glu { name: "geglu", backward_name: "geglu_backward", forward: cpu::geglu, backward: cpu::geglu_backward };

/// `out = silu(gate) * up`, where each row of `gate_up` is `[gate | up]`.
pub fn swiglu(stream: &Stream, gate_up: View, out: View) -> Result<()> {
    glu(SWIGLU, stream, gate_up, out)
}

/// Overwrites `gate_up` with its gradient. `out`, which may be `d_out`, gets the output of [`swiglu`] again.
pub fn swiglu_backward(stream: &Stream, gate_up: View, d_out: View, out: Option<View>) -> Result<()> {
    glu_backward(SWIGLU, stream, gate_up, d_out, out)
}

/// As [`swiglu`], with [`gelu`] on the gate.
pub fn geglu(stream: &Stream, gate_up: View, out: View) -> Result<()> {
    glu(GEGLU, stream, gate_up, out)
}

/// As [`swiglu_backward`], for [`geglu`].
pub fn geglu_backward(stream: &Stream, gate_up: View, d_out: View, out: Option<View>) -> Result<()> {
    glu_backward(GEGLU, stream, gate_up, d_out, out)
}

fn glu(unit: Glu, stream: &Stream, gate_up: View, mut out: View) -> Result<()> {
    let check = &Check::new(unit.name, stream);
    let fit = Fit::take(stream, &mut out)?;
    check.elementwise(&[], &[("out", Some(out))])?;
    check.matrix("gate_up", gate_up, out.dtype(), [out.rows(), 2 * out.cols()])?;
    check.apart(&[("gate_up", gate_up), ("out", out)])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel(unit.name, out.dtype());
        let [from, to] = [gate_up, out].map(Matrix::of);
        return kernel.over(cuda, out, 8, &[&from, &to, &out.rows(), &out.cols(), &fit.address()]);
    }
    let width = out.cols();
    let [gate_up, out] = Rows::all([gate_up, out]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(out.shape(), PIECE, |row, cols, [gate, up, buffer]| {
            let gate = gate_up.read(row, cols.start, gate);
            let up = gate_up.read(row, width + cols.start, up);
            out.overwrite(row, cols, buffer, |out| (unit.forward)(gate, up, out));
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

fn glu_backward(unit: Glu, stream: &Stream, mut gate_up: View, d_out: View, out: Option<View>) -> Result<()> {
    let check = &Check::new(unit.backward_name, stream);
    let fit = Fit::take(stream, &mut gate_up)?;
    check_backward(check, ("gate_up", gate_up), 2, d_out, out)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel(unit.backward_name, d_out.dtype());
        let [input, d, out] = [Some(gate_up), Some(d_out), out].map(Matrix::of);
        return kernel.over(cuda, d_out, 8, &[&input, &d, &out, &d_out.rows(), &d_out.cols(), &fit.address()]);
    }
    let width = d_out.cols();
    let [gate_up, d_out] = Rows::all([gate_up, d_out]);
    let out = Rows::optional(out);
    on_cpu(stream, move |pool| {
        pool.for_pieces(d_out.shape(), PIECE, |row, cols, [gate, up, d]| {
            d_out.load(row, cols.start, d);
            gate_up.update(row, cols.clone(), gate, |gate| {
                gate_up.update(row, width + cols.start..width + cols.end, up, |up| (unit.backward)(gate, up, d));
            });
            if let Some(out) = &out {
                out.store(row, cols.start, d);
            }
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// GELU in its tanh approximation. `out` may be `x`.
pub fn gelu(stream: &Stream, x: View, mut out: View) -> Result<()> {
    let check = &Check::new("gelu", stream);
    let fit = Fit::take(stream, &mut out)?;
    check.elementwise(&[("x", Some(x))], &[("out", Some(out))])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("gelu", out.dtype());
        let [from, to] = [x, out].map(Matrix::of);
        return kernel.over(cuda, out, 8, &[&from, &to, &out.rows(), &out.cols(), &fit.address()]);
    }
    let [x, out] = Rows::all([x, out]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(out.shape(), PIECE, |row, cols, [values]| {
            x.load(row, cols.start, values);
            cpu::gelu(values);
            out.store(row, cols.start, values);
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// Overwrites `x` with its gradient. `out`, which may be `d_out`, gets the output of [`gelu`] again.
pub fn gelu_backward(stream: &Stream, mut x: View, d_out: View, out: Option<View>) -> Result<()> {
    let check = &Check::new("gelu_backward", stream);
    let fit = Fit::take(stream, &mut x)?;
    check_backward(check, ("x", x), 1, d_out, out)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("gelu_backward", x.dtype());
        let [input, d, out] = [Some(x), Some(d_out), out].map(Matrix::of);
        return kernel.over(cuda, x, 8, &[&input, &d, &out, &x.rows(), &x.cols(), &fit.address()]);
    }
    let [x, d_out] = Rows::all([x, d_out]);
    let out = Rows::optional(out);
    on_cpu(stream, move |pool| {
        pool.for_pieces(x.shape(), PIECE, |row, cols, [buffer, d]| {
            d_out.load(row, cols.start, d);
            x.update(row, cols.clone(), buffer, |x| cpu::gelu_backward(x, d));
            if let Some(out) = &out {
                out.store(row, cols.start, d);
            }
        });
        Ok(())
    })?;
    fit.on_cpu(stream)
}

/// The input has `parts` columns for each of the output's.
fn check_backward(
    check: &Check,
    (name, input): (&str, View),
    parts: usize,
    d_out: View,
    out: Option<View>,
) -> Result<()> {
    check.elementwise(&[("d_out", Some(d_out))], &[("out", out)])?;
    check.matrix(name, input, d_out.dtype(), [d_out.rows(), parts * d_out.cols()])?;
    check.output(name, input)?;
    check.apart(&[(name, input), ("d_out", d_out)])?;
    out.map_or(Ok(()), |out| check.apart(&[(name, input), ("out", out)]))
}
