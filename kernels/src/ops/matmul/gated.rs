//! The matmuls on either side of SwiGLU. On Hopper they apply it to their own results, before those reach memory.

use super::hopper::{Ending, Job};
use super::matmul;
use crate::ops::check::Check;
use crate::ops::{swiglu, swiglu_backward};
use crate::{Result, Stream, View, Write};

/// `gate_up = x · weightᵀ`, and then [`swiglu`] of it into `out`.
pub fn matmul_swiglu(stream: &Stream, x: View, weight: View, gate_up: View, out: View) -> Result<()> {
    if let Some(cuda) = stream.cuda()
        && let Some(job) = Job::gated(cuda, Ending::Swiglu, x.into(), weight.t(), gate_up, out)
    {
        let _check = check("matmul_swiglu", stream, x, (weight, [gate_up.cols(), x.cols()]), gate_up, out)?;
        return job.launch(cuda);
    }
    matmul(stream, x, weight.t(), gate_up, Write::Set)?;
    swiglu(stream, gate_up, out)
}

/// [`swiglu_backward`] of the gradient `dy · weight`: `gate_up` becomes its own gradient, and `out` SwiGLU's output.
pub fn matmul_swiglu_backward(stream: &Stream, dy: View, weight: View, gate_up: View, out: View) -> Result<()> {
    if let Some(cuda) = stream.cuda()
        && let Some(job) = Job::gated(cuda, Ending::SwigluBackward, dy.into(), weight.into(), gate_up, out)
    {
        let _check = check("matmul_swiglu_backward", stream, dy, (weight, [dy.cols(), out.cols()]), gate_up, out)?;
        return job.launch(cuda);
    }
    matmul(stream, dy, weight, out, Write::Set)?;
    swiglu_backward(stream, gate_up, out, Some(out))
}

fn check<'s>(
    operation: &'static str,
    stream: &'s Stream,
    input: View,
    (weight, weight_shape): (View, [usize; 2]),
    gate_up: View,
    out: View,
) -> Result<Check<'s>> {
    let (check, dtype) = (Check::with_sizes(operation, stream, &[out.rows(), input.cols(), out.cols()]), input.dtype());
    check.float("the input", input)?;
    check.matrix("weight", weight, dtype, weight_shape)?;
    check.matrix("out", out, dtype, [input.rows(), out.cols()])?;
    check.matrix("gate_up", gate_up, dtype, [input.rows(), 2 * out.cols()])?;
    check.output("out", out)?;
    check.output("gate_up", gate_up)?;
    for read in [("the input", input), ("weight", weight)] {
        check.apart(&[read, ("gate_up", gate_up), ("out", out)])?;
    }
    Ok(check)
}
