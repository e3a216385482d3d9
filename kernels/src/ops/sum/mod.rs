//! Sums down the columns of a matrix.

#[cfg(test)]
mod tests;

use super::check::Check;
use super::launch::{Matrix, Source, address, adds, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::simd;
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("sum");

/// Adds the rows of `src` one at a time, in fp32, to `dst` (or to +0.0 for [`Write::Set`]).
///
/// With `n = interleave`, the `t`-th row added is row `(t % n) * (rows / n) + t / n`; `n = rows` is the plain order.
pub fn sum_slices(stream: &Stream, src: View, dst: View, write: Write, interleave: usize) -> Result<()> {
    let check = &Check::new("sum_slices", stream);
    let dst = check_views(check, src, dst)?;
    let count = src.rows();
    ensure!(count.is_multiple_of(interleave), "sum_slices: {count} rows cannot be interleaved {interleave} ways");
    ensure!(u32::try_from(count).is_ok(), "sum_slices: {count} rows are more than the limit of {}", u32::MAX);
    if let Some(cuda) = stream.cuda() {
        let count = count as u32;
        let interleave = interleave as u32;
        let kernel = SOURCE.kernel("sum_slices", src.dtype());
        return kernel.over(
            cuda,
            dst,
            4,
            &[&Matrix::of(src), &address(dst), &count, &dst.len(), &interleave, &adds(write)],
        );
    }
    let src = Rows::new(src);
    let dst = Rows::new(dst);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |_, cols, [buffer, slice]| {
            dst.update(0, cols.clone(), buffer, |sums| {
                if write == Write::Set {
                    sums.fill(0.0);
                }
                for t in 0..count {
                    let row = t % interleave * (count / interleave) + t / interleave;
                    simd::add_to(sums, src.read(row, cols.start, slice));
                }
            });
        });
        Ok(())
    })
}

/// Sets `dst` to the sum of the rows of `parts`, in fp32 and in their order, with `own` in place of the row `own_index`.
///
/// All have one type. `own` and `dst` are contiguous, and may be the same.
pub fn sum_parts(stream: &Stream, parts: View, own_index: usize, own: View, dst: View) -> Result<()> {
    let check = &Check::new("sum_parts", stream);
    check.float("parts", parts)?;
    check.output("dst", dst)?;
    check.apart(&[("parts", parts), ("dst", dst)])?;
    let own = check.flat("own", own, parts.dtype(), parts.cols())?;
    let dst = check.flat("dst", dst, parts.dtype(), parts.cols())?;
    check.same_or_apart(("own", own), ("dst", dst))?;
    let count = parts.rows();
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("sum_parts", dst.dtype());
        return kernel.over(
            cuda,
            dst,
            8,
            &[&Matrix::of(parts), &count, &own_index, &address(own), &address(dst), &dst.len()],
        );
    }
    let [parts, own, dst] = Rows::all([parts, own, dst]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |_, cols, [sums, buffer]| {
            sums.fill(0.0);
            for part in 0..count {
                let (matrix, row) = if part == own_index { (&own, 0) } else { (&parts, part) };
                simd::add_to(sums, matrix.read(row, cols.start, buffer));
            }
            dst.store(0, cols.start, sums);
        });
        Ok(())
    })
}

/// Writes or adds the sum of the rows of `src` to `dst` (fp32), in an order that depends only on the shape.
///
/// This is the gradient of a bias. It suits a tall matrix.
pub fn sum_rows(stream: &Stream, src: View, dst: View, write: Write) -> Result<()> {
    let check = &Check::new("sum_rows", stream);
    let dst = check_views(check, src, dst)?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("sum_rows", src.dtype());
        let blocks = [src.cols().div_ceil(32), 1];
        return kernel.launch(
            cuda,
            blocks,
            1024,
            &[&Matrix::of(src), &address(dst), &src.rows(), &src.cols(), &adds(write)],
        );
    }
    let count = src.rows();
    let src = Rows::new(src);
    let dst = Rows::new(dst);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |_, cols, [sums, buffer]| {
            sums.fill(0.0);
            for row in 0..count {
                simd::add_to(sums, src.read(row, cols.start, buffer));
            }
            dst.write(0, cols.start, sums, buffer, write);
        });
        Ok(())
    })
}

/// Returns `dst` as one row.
fn check_views<'a>(check: &Check, src: View, dst: View<'a>) -> Result<View<'a>> {
    check.float("src", src)?;
    check.output("dst", dst)?;
    check.apart(&[("src", src), ("dst", dst)])?;
    check.flat("dst", dst, DType::F32, src.cols())
}
