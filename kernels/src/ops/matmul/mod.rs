//! Matrix products, among them the weight gradient that goes from 16-bit inputs straight into fp32.

mod cpu;
mod cublas;
mod gated;
mod gated_fp8;
mod grouped;
mod grouped_fp8;
pub(super) mod hopper;
pub(super) mod ragged;
#[cfg(test)]
mod tests;

pub use self::gated::{matmul_glu, matmul_glu_backward};
pub use self::gated_fp8::QuantizedGlu;
pub use self::grouped::Groups;
use self::ragged::Product;
use super::check::Check;
use crate::cuda::CudaStream;
use crate::stream::StreamInternals;
use crate::{DType, Error, Operand, Result, Stream, View, Write, ensure};

/// Writes or adds `a · b` to `out`, which is fp32 or has the inputs' type. Products are summed in fp32.
///
/// fp32 inputs are multiplied in full precision, never as TF32. The algorithm follows from the shapes, strides and
/// alignments alone, so equal calls give equal bits. When it adds to a 16-bit `out`, a GPU may round the product first,
/// and it may so round twice in a sum of over 1,024 terms that is no multiple of 8.
/// When it adds to an fp32 one, it may take subnormal numbers for zero.
///
/// FP8 inputs are [`scaled`](View::scaled), and allow any type of `out`. A GPU multiplies them only as `a · bᵀ`, with the
/// sides of `b` multiples of [`FP8_MULTIPLE`](super::FP8_MULTIPLE). For a 16-bit `out` it may sum up to 4,096 terms in
/// as few as 14 bits.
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
    let (m, k) = a.shape();
    let (_, n) = b.shape();
    let check = &Check::with_sizes("matmul", stream, &[m, k, n]);
    check_product(check, stream, a, b, out)?;
    let product = Product { a, b, out, write };
    if let (plain_a, Some(more_a)) = a.split()
        && let (plain_b, Some(more_b)) = b.split()
    {
        if let Some(cuda) = stream.cuda()
            && multiply_extended_on_gpu(cuda, product)?
        {
            return Ok(());
        }
        multiply(stream, plain_a, plain_b, out, write)?;
        return multiply(stream, more_a, more_b, out, Write::Add);
    }
    if out.is_empty() || k == 0 {
        return if write == Write::Set { super::fill(stream, out, 0.0) } else { Ok(()) };
    }
    let Some(cuda) = stream.cuda() else { return cpu::matmul(stream, a, b, out, write) };
    multiply_on_gpu(cuda, product)
}

/// Sums the operands' and their extensions' terms in one kernel and returns true, unless no kernel can.
fn multiply_extended_on_gpu(cuda: &CudaStream, product: Product) -> Result<bool> {
    let Product { a, b, out, write } = product;
    if product.goes_in_order(cuda) && product.suits_tma() {
        product.multiply_in_order(cuda)?;
    } else if let Some(gemm) = hopper::Gemm::plain(cuda, a, b, out, write) {
        gemm.launch(cuda)?;
    } else {
        return Ok(false);
    }
    Ok(true)
}

fn multiply_on_gpu(cuda: &CudaStream, product: Product) -> Result<()> {
    if let Some(parts) = product.parts()? {
        return parts.into_iter().try_for_each(|part| multiply_on_gpu(cuda, part));
    }
    if product.goes_in_order(cuda) {
        return product.multiply_in_order(cuda);
    }
    let Product { a, b, out, write } = product;
    match hopper::Gemm::plain(cuda, a, b, out, write) {
        Some(gemm) => gemm.launch(cuda),
        None => cublas::matmul(cuda, a, b, out, write),
    }
}

pub(super) fn check_product(check: &Check, stream: &Stream, a: Operand, b: Operand, out: View) -> Result<()> {
    let (m, k) = a.shape();
    let (b_rows, n) = b.shape();
    let dtype = a.view.dtype();
    ensure!(
        k == b_rows && b.view.dtype() == dtype,
        "matmul: cannot multiply {dtype}[{m}, {k}] by {}[{b_rows}, {n}]",
        b.view.dtype()
    );
    check.float("out", out)?;
    let out_dtype = if out.dtype() == DType::F32 || dtype == DType::F8E4M3 { out.dtype() } else { dtype };
    check.matrix("out", out, out_dtype, [m, n])?;
    check.output("out", out)?;
    for (name, operand) in [("a", a), ("b", b)] {
        check_operand(check, name, operand, out)?;
    }
    match (a.split().1, b.split().1) {
        (Some(more_a), Some(more_b)) => check_product(check, stream, more_a, more_b, out)?,
        (None, None) => {}
        _ => return Err(Error::invalid("matmul: only one operand is extended")),
    }
    match stream.cuda().map(|cuda| cuda.context()) {
        Some(gpu) if dtype == DType::F8E4M3 && !out.is_empty() && k > 0 => {
            super::fp8::check_gpu_matmul((gpu.name(), gpu.architecture()), a, b, out)
        }
        _ => Ok(()),
    }
}

fn check_operand(check: &Check, name: &str, Operand { view, scale, .. }: Operand, out: View) -> Result<()> {
    if let Some(scale) = scale {
        check.matrix(name, view, DType::F8E4M3, [view.rows(), view.cols()])?;
        check.flat("a scale", scale, DType::F32, 1)?;
        check.apart(&[("a scale", scale), ("out", out)])?;
    } else {
        ensure!(view.dtype() != DType::F8E4M3, "matmul: {name} is FP8, and needs its scale: see `View::scaled`");
        check.float(name, view)?;
    }
    check.apart(&[(name, view), ("out", out)])
}
