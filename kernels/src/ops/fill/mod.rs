//! Constants and random initial values.

mod cpu;
#[cfg(test)]
mod tests;

use super::check::Check;
use super::flatten;
use super::launch::{Matrix, Source, address, source};
use super::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View};

pub(super) static SOURCE: Source = source!("fill");

/// Sets every element of `dst` to `value`. An integer view must be contiguous, and can only be filled with zero.
pub fn fill(stream: &Stream, dst: View, value: f32) -> Result<()> {
    let check = &Check::new("fill", stream);
    check.output("dst", dst)?;
    if value == 0.0 && value.is_sign_positive() && !dst.dtype().is_float() {
        return zero_bytes(stream, dst.reinterpret(DType::U8)?);
    }
    check.float("dst", dst)?;
    let [dst] = flatten([dst])?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("fill", dst.dtype());
        let pack = 16 / dst.dtype().size();
        return kernel.over(cuda, dst, pack, &[&Matrix::of(dst), &dst.rows(), &dst.cols(), &value]);
    }
    let dst = Rows::new(dst);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |row, cols, [buffer]| {
            dst.overwrite(row, cols, buffer, |out| out.fill(value))
        });
        Ok(())
    })
}

fn zero_bytes(stream: &Stream, bytes: View) -> Result<()> {
    if let Some(cuda) = stream.cuda() {
        return cuda.zero(bytes);
    }
    let len = bytes.len();
    let bytes = Rows::new(bytes);
    on_cpu(stream, move |_| {
        bytes.modify(0, 0..len, |bytes: &mut [u8]| bytes.fill(0));
        Ok(())
    })
}

/// Fills `dst` (fp32) with normal values of mean zero and standard deviation `std`.
///
/// Element `i` depends only on `key` and `first_index + i`, and has the same bits on every device.
pub fn fill_normal(stream: &Stream, dst: View, key: u64, first_index: u64, std: f32) -> Result<()> {
    let check = &Check::new("fill_normal", stream);
    check.output("dst", dst)?;
    let dst = check.flat("dst", dst, DType::F32, dst.len())?;
    let seed = cpu::seed(key);
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("fill_normal", DType::F32);
        return kernel.over(cuda, dst, 4, &[&address(dst), &dst.len(), &seed, &first_index, &std]);
    }
    let dst = Rows::new(dst);
    on_cpu(stream, move |pool| {
        pool.for_pieces(dst.shape(), PIECE, |row, cols, [buffer]| {
            let first_index = first_index.wrapping_add(cols.start as u64);
            dst.overwrite(row, cols, buffer, |out| cpu::fill_normal(out, seed, first_index, std));
        });
        Ok(())
    })
}
