//! FP8 matrices with a scale for each row: a pick's on its way through an expert, or a whole expert's weights.

use super::{SOURCE, cpu};
use crate::ops::check::Check;
use crate::ops::launch::Matrix;
use crate::ops::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

/// A block has a warp for each row.
const WARPS: usize = 8;

/// Room for the rows of a [grouped matmul](crate::ops::Groups::matmul_fp8). No row's rounding depends on another.
#[derive(Clone, Copy, Debug)]
pub struct QuantizedRows<'a> {
    /// `[rows, columns]`
    pub codes: View<'a>,
    /// `[rows, 1]` in fp32, and contiguous.
    pub scales: View<'a>,
    /// One fp32, at a multiple of 16 bytes, for a matmul's own use.
    pub workspace: View<'a>,
}

impl QuantizedRows<'_> {
    /// Fits each row's scale anew, and quantizes it.
    pub fn write(self, stream: &Stream, src: View) -> Result<()> {
        let Self { codes, scales, .. } = self;
        let Some(cuda) = stream.cuda() else {
            crate::ops::fill(stream, scales, 0.0)?;
            fit_row_scales(stream, src, scales)?;
            return quantize_rows(stream, src, scales, codes);
        };
        let check = &Check::new("quantize_rows", stream);
        check_views(check, src, scales, codes)?;
        check.output("scales", scales)?;
        let kernel = SOURCE.kernel("fit_and_quantize_rows", src.dtype());
        let [from, scales, to] = &[src, scales, codes].map(Matrix::of);
        kernel.launch(cuda, [src.rows().div_ceil(WARPS), 1], 32 * WARPS, &[from, scales, to, &src.rows(), &src.cols()])
    }
}

/// [`fit_scale`](super::fit_scale) for each of a few long rows. `scales` is a column.
pub fn fit_row_scales(stream: &Stream, src: View, scales: View) -> Result<()> {
    let check = &Check::new("fit_row_scales", stream);
    check_scales(check, src, scales)?;
    check.output("scales", scales)?;
    let rows = src.rows();
    let cols = src.cols();
    if let Some(cuda) = stream.cuda() {
        ensure!(rows < 1 << 16, "fit_row_scales: {rows} rows pass the limit of 2^16");
        let blocks = [cols.div_ceil(8).div_ceil(4 * 256), rows];
        let kernel = SOURCE.kernel("fit_row_scales", src.dtype());
        return kernel.launch(cuda, blocks, 256, &[&Matrix::of(src), &cols, &Matrix::of(scales)]);
    }
    let [src, scales] = Rows::all([src, scales]);
    on_cpu(stream, move |pool| {
        pool.for_tasks(rows, cols, cols, |row, [buffer]| {
            let bits = cpu::scale_bits(src.read(row, 0, buffer)).max(scales.get::<f32>(row, 0).to_bits());
            scales.store(row, 0, &[f32::from_bits(bits)]);
        });
        Ok(())
    })
}

/// Rounds each row of `src`, divided by its scale, to FP8. `scales` is a column.
pub fn quantize_rows(stream: &Stream, src: View, scales: View, out: View) -> Result<()> {
    let check = &Check::new("quantize_rows", stream);
    check_views(check, src, scales, out)?;
    if let Some(cuda) = stream.cuda() {
        let [from, scales, to] = &[src, scales, out].map(Matrix::of);
        let kernel = SOURCE.kernel("quantize_rows", src.dtype());
        return kernel.over(cuda, src, 8, &[from, scales, to, &src.rows(), &src.cols()]);
    }
    let [src, scales, out] = Rows::all([src, scales, out]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(src.shape(), PIECE, |row, cols, [buffer]| {
            let values = src.read(row, cols.start, buffer);
            out.modify(row, cols, |codes| cpu::quantize(values, scales.get(row, 0), codes));
        });
        Ok(())
    })
}

/// Multiplies each row by its scale, which as a power of two rounds nothing.
pub(in crate::ops) fn apply_row_scales(stream: &Stream, values: View, scales: View) -> Result<()> {
    let check = &Check::new("apply_row_scales", stream);
    check_scales(check, values, scales)?;
    check.output("values", values)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("apply_row_scales", values.dtype());
        return kernel.over(
            cuda,
            values,
            8,
            &[&Matrix::of(values), &Matrix::of(scales), &values.rows(), &values.cols()],
        );
    }
    let [values, scales] = Rows::all([values, scales]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(values.shape(), PIECE, |row, cols, [buffer]| {
            let scale: f32 = scales.get(row, 0);
            values.update(row, cols, buffer, |values| values.iter_mut().for_each(|value| *value *= scale));
        });
        Ok(())
    })
}

fn check_scales(check: &Check, src: View, scales: View) -> Result<()> {
    check.float("src", src)?;
    check.matrix("scales", scales, DType::F32, [src.rows(), 1])?;
    check.apart(&[("src", src), ("scales", scales)])
}

fn check_views(check: &Check, src: View, scales: View, out: View) -> Result<()> {
    check_scales(check, src, scales)?;
    check.matrix("out", out, DType::F8E4M3, [src.rows(), src.cols()])?;
    check.output("out", out)?;
    check.apart(&[("src", src), ("scales", scales), ("out", out)])
}
