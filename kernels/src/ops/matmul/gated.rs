//! The matmuls on either side of a gated unit, such as SwiGLU. On Hopper their epilogues apply it.

use super::hopper::{Epilogue, Gemm};
use super::{check_product, matmul};
use crate::ops::check::Check;
use crate::ops::{Activation, glu, glu_backward};
use crate::stream::StreamInternals;
use crate::{Operand, Result, Stream, View, Write};

/// `gate_up = a · b`, and then [`glu`] of it into `out`.
pub fn matmul_glu(stream: &Stream, kind: Activation, a: Operand, b: Operand, gate_up: View, out: View) -> Result<()> {
    if let Some(cuda) = stream.cuda()
        && !out.is_fitting()
        && let Some(gemm) = Gemm::gated(cuda, Epilogue::Glu(kind), [a, b], gate_up, out, None)
    {
        let check = &check("matmul_glu", stream, [a, b], gate_up, out)?;
        check_product(check, stream, a, b, gate_up)?;
        return gemm.launch(cuda);
    }
    matmul(stream, a, b, gate_up, Write::Set)?;
    glu(stream, kind, gate_up, out)
}

/// [`glu_backward`] of the gradient `a · b`: `gate_up` becomes its own gradient, and `out` the unit's output. With FP8
/// operands, whose layer keeps its input, `out` is only a workspace.
pub fn matmul_glu_backward(
    stream: &Stream,
    kind: Activation,
    a: Operand,
    b: Operand,
    gate_up: View,
    out: View,
) -> Result<()> {
    if let Some(cuda) = stream.cuda()
        && !gate_up.is_fitting()
        && let Some(gemm) = Gemm::gated(cuda, Epilogue::GluBackward(kind), [a, b], gate_up, out, None)
    {
        let check = &check("matmul_glu_backward", stream, [a, b], gate_up, out)?;
        check_product(check, stream, a, b, out)?;
        return gemm.launch(cuda);
    }
    matmul(stream, a, b, out, Write::Set)?;
    glu_backward(stream, kind, gate_up, out, a.scale.is_none().then_some(out))
}

pub(super) fn check<'s>(
    operation: &'static str,
    stream: &'s Stream,
    operands: [Operand; 2],
    gate_up: View,
    out: View,
) -> Result<Check<'s>> {
    let check = Check::with_sizes(operation, stream, &[out.rows(), operands[0].shape().1, out.cols()]);
    check.matrix("gate_up", gate_up, out.dtype(), [out.rows(), 2 * out.cols()])?;
    check.output("out", out)?;
    check.output("gate_up", gate_up)?;
    for operand in operands {
        let extension = operand.extension.map(|(view, _)| view);
        for read in [Some(operand.view), operand.scale, extension].into_iter().flatten() {
            check.apart(&[("an operand", read), ("gate_up", gate_up), ("out", out)])?;
        }
    }
    Ok(check)
}
