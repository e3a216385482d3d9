//! FP8 tensors with one scale each: an element's value is its E4M3 number times the scale.
//!
//! A scale is one fp32 on the device, and a power of two, so applying it rounds nothing and the order in which parts of
//! a tensor are fitted does not matter.

mod by_row;
pub(super) mod cpu;
mod fit;
mod quantized;
#[cfg(test)]
mod tests;

pub(super) use self::by_row::apply_row_scales;
pub use self::by_row::{QuantizedRows, fit_row_scales, quantize_rows};
pub(super) use self::fit::Fit;
pub use self::quantized::Quantized;
pub(super) use self::quantized::{FRAGMENT_BYTES, Fragments};
use super::check::Check;
use super::flatten;
use super::launch::{Matrix, Source, address, source};
use super::rows::{PIECE, Pool, Rows, on_cpu};
use crate::cuda::KernelArg;
use crate::stream::StreamInternals;
use crate::tensor::ViewInternals;
use crate::{DType, Operand, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("fp8", "encode.cuh");

/// On a GPU, an FP8 matmul's sizes, and the byte addresses of its rows and scales, are multiples of this.
pub const FP8_MULTIPLE: usize = 16;

/// The side of the square that one GPU block, or one CPU task, transposes.
const SQUARE: usize = 128;

/// Raises `scale` to the least power of two with which no element of `src` overflows `format`. Start it at zero.
///
/// An element that is not finite makes it NaN, and with it every product that the tensor takes part in.
pub fn fit_scale(stream: &Stream, src: View, format: DType, scale: View) -> Result<()> {
    let check = &Check::new("fit_scale", stream);
    ensure!(format == DType::F8E4M3, "fit_scale: the format must be {}, not {format}", DType::F8E4M3);
    check.float("src", src)?;
    let [mut src] = flatten([src.fitting(scale)?])?;
    let fit = Fit::take(stream, &mut src)?;
    let Some(cuda) = stream.cuda() else { return fit.on_cpu(stream) };
    let blocks = [(src.rows() * src.cols().div_ceil(8)).div_ceil(4 * 256), 1];
    let kernel = SOURCE.kernel("fit_scale", src.dtype());
    kernel.launch(cuda, blocks, 256, &[&Matrix::of(src), &src.rows(), &src.cols(), &fit.address()])
}

/// Writes the largest scale in each column of `candidates` to `scales`: the one that fits every rank's part.
pub fn largest_scales(stream: &Stream, candidates: View, scales: View) -> Result<()> {
    let check = &Check::new("largest_scales", stream);
    let rows = candidates.rows();
    let cols = candidates.cols();
    check.matrix("candidates", candidates, DType::F32, [rows, cols])?;
    check.output("scales", scales)?;
    check.apart(&[("candidates", candidates), ("scales", scales)])?;
    let scales = check.flat("scales", scales, DType::F32, cols)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("largest_scales", DType::F32);
        return kernel.over(cuda, scales, 1, &[&Matrix::of(candidates), &address(scales), &rows, &cols]);
    }
    let [candidates, scales] = Rows::all([candidates, scales]);
    on_cpu(stream, move |_| {
        for col in 0..cols {
            let bits = (0..rows).map(|row| candidates.get::<f32>(row, col).to_bits()).max();
            scales.store(0, col, &[f32::from_bits(bits.unwrap_or(0))]);
        }
        Ok(())
    })
}

/// Rounds `src / scale` to FP8 in `out`, and in `transposed` too if there is one.
///
/// `transposed` may have more columns than `src` has rows, to reach a multiple of [`FP8_MULTIPLE`]; they get zeros.
pub fn quantize(stream: &Stream, src: View, scale: View, out: View, transposed: Option<View>) -> Result<()> {
    let check = &Check::new("quantize", stream);
    let rows = src.rows();
    let cols = src.cols();
    Quantized { scale, plain: out, transposed }.check(check, src)?;
    if let Some(cuda) = stream.cuda() {
        let dtype = src.dtype();
        let scale = address(scale);
        let [from, to] = [src, out].map(Matrix::of);
        let Some(transposed) = transposed else {
            return SOURCE.kernel("quantize", dtype).over(cuda, src, 8, &[&from, &scale, &to, &rows, &cols]);
        };
        let kernel = SOURCE.kernel("quantize_and_transpose", dtype);
        let padded = transposed.cols();
        let arguments: [&dyn KernelArg; _] = [&from, &scale, &to, &Matrix::of(transposed), &rows, &cols, &padded];
        return kernel.launch(cuda, squares(transposed), 256, &arguments);
    }
    let [src, scale, out] = Rows::all([src, scale, out]);
    let transposed = Rows::optional(transposed);
    on_cpu(stream, move |pool| {
        pool.for_pieces(src.shape(), PIECE, |row, cols, [buffer]| {
            let values = src.read(row, cols.start, buffer);
            out.modify(row, cols, |codes| cpu::quantize(values, scale.scalar(), codes));
        });
        if let Some(transposed) = &transposed {
            transpose_on_cpu(pool, &out, transposed);
        }
        Ok(())
    })
}

/// Writes the values of an FP8 tensor to `out`, of any floating-point type.
pub fn dequantize(stream: &Stream, src: View, scale: View, out: View) -> Result<()> {
    let check = &Check::new("dequantize", stream);
    check_conversion(check, [("out", out), ("src", src)], scale)?;
    check.output("out", out)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("dequantize", out.dtype());
        let [from, to] = [src, out].map(Matrix::of);
        return kernel.over(cuda, out, 8, &[&from, &address(scale), &to, &out.rows(), &out.cols()]);
    }
    let [src, scale, out] = Rows::all([src, scale, out]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(src.shape(), PIECE, |row, cols, [buffer]| {
            let codes = src.slice(row, cols.clone());
            out.overwrite(row, cols, buffer, |values| cpu::dequantize(codes, scale.scalar(), values));
        });
        Ok(())
    })
}

/// Copies the transpose of an FP8 matrix to `out`. A GPU multiplies FP8 in one layout only.
pub fn transpose(stream: &Stream, src: View, out: View) -> Result<()> {
    let check = &Check::new("transpose", stream);
    let rows = src.rows();
    let cols = src.cols();
    check.matrix("src", src, DType::F8E4M3, [rows, cols])?;
    check.matrix("out", out, DType::F8E4M3, [cols, rows])?;
    check.output("out", out)?;
    check.apart(&[("src", src), ("out", out)])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("transpose", DType::BF16);
        return kernel.launch(cuda, squares(out), 256, &[&Matrix::of(src), &Matrix::of(out), &rows, &cols]);
    }
    let [src, out] = Rows::all([src, out]);
    on_cpu(stream, move |pool| {
        transpose_on_cpu(pool, &src, &out);
        Ok(())
    })
}

fn check_conversion(check: &Check, [wide, narrow]: [(&str, View); 2], scale: View) -> Result<()> {
    check.float(wide.0, wide.1)?;
    check.matrix(narrow.0, narrow.1, DType::F8E4M3, [wide.1.rows(), wide.1.cols()])?;
    check.flat("scale", scale, DType::F32, 1)?;
    check.apart(&[wide, narrow, ("scale", scale)])
}

fn squares(view: View) -> [usize; 2] {
    [view.rows().div_ceil(SQUARE) * view.cols().div_ceil(SQUARE), 1]
}

/// Columns of `out` beyond the rows of `src` get zeros.
fn transpose_on_cpu(pool: &Pool, src: &Rows, out: &Rows) {
    let [rows, cols] = src.shape();
    let [_, padded] = out.shape();
    let down = padded.div_ceil(SQUARE);
    pool.for_tasks(down * cols.div_ceil(SQUARE), SQUARE * SQUARE, 0, |square, []| {
        let top = square % down * SQUARE;
        let left = square / down * SQUARE;
        let lines: Vec<&[u8]> = (top..rows.min(top + SQUARE)).map(|row| src.slice(row, 0..cols)).collect();
        for col in left..cols.min(left + SQUARE) {
            out.modify(col, top..padded.min(top + SQUARE), |codes: &mut [u8]| {
                codes[lines.len()..].fill(0);
                codes.iter_mut().zip(&lines).for_each(|(code, line)| *code = line[col]);
            });
        }
    });
}

/// Refuses what the FP8 matmul of a GPU, given by its name and compute capability, cannot take.
pub(super) fn check_gpu_matmul((name, architecture): (&str, u32), a: Operand, b: Operand, out: View) -> Result<()> {
    let (m, k) = a.shape();
    let n = out.cols();
    ensure!(
        architecture >= 89,
        "{name} (sm_{architecture}) cannot multiply in FP8, which needs Ada, Hopper or later: use bf16"
    );
    ensure!(
        !a.transposed && b.transposed,
        "matmul: a GPU multiplies FP8 only as a · bᵀ: see `Unit::transposed_weight`"
    );
    ensure!(
        k.is_multiple_of(FP8_MULTIPLE) && n.is_multiple_of(FP8_MULTIPLE),
        "a GPU cannot multiply [{m}, {k}] by [{k}, {n}] in FP8, where a layer's sizes must be multiples of \
         {FP8_MULTIPLE}: use bf16"
    );
    let strides = [a.view, b.view, out].map(|view| (view.stride() * view.dtype().size()) as u64);
    let addresses = [Some(a.view), Some(b.view), Some(out), a.scale, b.scale].map(address);
    let aligned = strides.iter().chain(&addresses).all(|bytes| bytes.is_multiple_of(FP8_MULTIPLE as u64));
    ensure!(aligned, "matmul: in FP8 on a GPU, every row and scale must start at a multiple of {FP8_MULTIPLE} bytes");
    Ok(())
}
