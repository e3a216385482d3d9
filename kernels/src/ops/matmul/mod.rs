//! Matrix products, among them the weight gradient that goes from 16-bit inputs straight into fp32.

mod cpu;
mod cublas;
#[cfg(test)]
mod tests;

use super::check::Check;
use crate::{DType, Operand, Result, Stream, View, Write, ensure};

/// The GPU memory that cuBLASLt is given for each stream that multiplies matrices. No device counts it.
pub const MATMUL_WORKSPACE_BYTES: usize = 32 << 20;

/// Writes or adds `a · b` to `out`, which is fp32 or has the inputs' type. Products are summed in fp32.
///
/// fp32 inputs are multiplied in full precision, never as TF32. The algorithm follows from the shapes, strides and
/// alignments alone, so equal calls give equal bits. When it adds to a 16-bit `out`, a GPU may round the product first.
pub fn matmul<'a, 'b>(
    stream: &Stream,
    a: impl Into<Operand<'a>>,
    b: impl Into<Operand<'b>>,
    out: View,
    write: Write,
) -> Result<()> {
    multiply(stream, a.into(), b.into(), out, write)
}

fn multiply(stream: &Stream, a: Operand, b: Operand, out: View, write: Write) -> Result<()> {
    let ((m, k), (b_rows, n), dtype) = (a.shape(), b.shape(), a.view.dtype());
    let check = &Check::with_sizes("matmul", stream, &[m, k, n]);
    check.float("a", a.view)?;
    check.float("b", b.view)?;
    ensure!(
        k == b_rows && b.view.dtype() == dtype,
        "matmul: cannot multiply {dtype}[{m}, {k}] by {}[{b_rows}, {n}]",
        b.view.dtype()
    );
    check.matrix("out", out, if out.dtype() == DType::F32 { DType::F32 } else { dtype }, [m, n])?;
    check.output("out", out)?;
    check.apart(&[("a", a.view), ("out", out)])?;
    check.apart(&[("b", b.view), ("out", out)])?;
    if out.is_empty() || k == 0 {
        return if write == Write::Set { super::fill(stream, out, 0.0) } else { Ok(()) };
    }
    match stream.cuda() {
        Some(cuda) => cublas::matmul(cuda, a, b, out, write),
        None => cpu::matmul(stream, a, b, out, write),
    }
}
