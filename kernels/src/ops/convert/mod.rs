//! Copies, sums and multiples of floating-point matrices.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::flatten;
use super::launch::{Matrix, Source, adds, source};
use super::rows::{PIECE, Rows, on_cpu};
use crate::cuda::{CudaStream, KernelArg};
use crate::stream::StreamInternals;
use crate::{Result, Stream, View, Write};

pub(super) static SOURCE: Source = source!("convert");

/// The columns that one block of `convert_unaligned` takes.
const UNALIGNED_BLOCK_COLS: usize = 2048;

/// Writes `src` to `dst`, or adds it in fp32, and rounds to the type of `dst`.
///
/// The views have one shape, or are contiguous and of one length.
pub fn convert(stream: &Stream, src: View, dst: View, write: Write) -> Result<()> {
    let check = &Check::new("convert", stream);
    let [src, dst] = flatten([src, dst])?;
    check.float("src", src)?;
    check.float("dst", dst)?;
    check.matrix("dst", dst, dst.dtype(), [src.rows(), src.cols()])?;
    check.output("dst", dst)?;
    check.same_or_apart(("src", src), ("dst", dst))?;
    if let Some(cuda) = stream.cuda() {
        return convert_on_gpu(cuda, src, dst, write);
    }
    let src = Rows::new(src);
    let dst = Rows::new(dst);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |row, cols, [values, buffer]| {
            src.load(row, cols.start, values);
            dst.write(row, cols.start, values, buffer, write);
        });
        Ok(())
    })
}

fn convert_on_gpu(cuda: &CudaStream, src: View, dst: View, write: Write) -> Result<()> {
    let kernel = |entry| SOURCE.kernel(entry, src.dtype()).second_type(dst.dtype());
    let [from, to] = [src, dst].map(Matrix::of);
    let pack = 16 / src.dtype().size().max(dst.dtype().size());
    let has_odd_stride = [src, dst].iter().any(|view| view.rows() > 1 && !view.stride().is_multiple_of(pack));
    if has_odd_stride && dst.cols() >= UNALIGNED_BLOCK_COLS / 8 {
        let blocks_per_row = dst.cols().div_ceil(UNALIGNED_BLOCK_COLS);
        let arguments: [&dyn KernelArg; _] = [&from, &to, &dst.cols(), &(blocks_per_row as u32), &adds(write)];
        return kernel("convert_unaligned").launch(cuda, [dst.rows() * blocks_per_row, 1], 256, &arguments);
    }
    kernel("convert").over(cuda, dst, pack, &[&from, &to, &dst.rows(), &dst.cols(), &adds(write)])
}

/// Multiplies `x` by `factor`, in place.
pub fn scale(stream: &Stream, x: View, factor: f32) -> Result<()> {
    Check::new("scale", stream).elementwise(&[], &[("x", Some(x))])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("scale", x.dtype()).second_type(x.dtype());
        return kernel.over(cuda, x, 8, &[&Matrix::of(x), &x.rows(), &x.cols(), &factor]);
    }
    let x = Rows::new(x);
    on_cpu(stream, move |pool| {
        pool.for_pieces(x.shape(), PIECE, |row, cols, [buffer]| {
            x.update(row, cols, buffer, |values| values.iter_mut().for_each(|value| *value *= factor));
        });
        Ok(())
    })
}
