//! Copies into wider rows, for matrices whose own rows do not start where the fast kernels need them to.

#[cfg(test)]
mod tests;

use half::{bf16, f16};

use super::check::Check;
use super::launch::{Source, address, source};
use super::rows::{Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Scalar, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("pad");

/// The bytes that one GPU thread writes.
const THREAD_BYTES: usize = 16;

/// Copies `src` to the first columns of `dst`, which has its type and its rows, and writes zeros to the others.
pub fn pad(stream: &Stream, src: View, dst: View) -> Result<()> {
    let check = &Check::new("pad", stream);
    let rows = src.rows();
    check.matrix("src", src, src.dtype(), [rows, src.cols()])?;
    check.matrix("dst", dst, src.dtype(), [rows, dst.cols().max(src.cols())])?;
    check.output("dst", dst)?;
    check.apart(&[("src", src), ("dst", dst)])?;
    let size = src.dtype().size();
    ensure!(src.dtype().is_float() || size == 1, "pad: {src:?} holds neither floating-point numbers nor bytes");
    let src_bytes = src.cols() * size;
    let dst_bytes = dst.cols() * size;
    if let Some(cuda) = stream.cuda() {
        let blocks = (rows * dst_bytes.div_ceil(THREAD_BYTES)).div_ceil(256);
        let [src_stride, dst_stride] = [src, dst].map(|view| view.stride() * size);
        return SOURCE.kernel("pad", DType::F32).launch(
            cuda,
            [blocks, 1],
            256,
            &[&address(src), &src_stride, &src_bytes, &address(dst), &dst_stride, &dst_bytes, &rows],
        );
    }
    match src.dtype() {
        DType::F32 => pad_on_cpu::<f32>(stream, src, dst),
        DType::BF16 => pad_on_cpu::<bf16>(stream, src, dst),
        DType::F16 => pad_on_cpu::<f16>(stream, src, dst),
        _ => pad_on_cpu::<u8>(stream, src, dst),
    }
}

fn pad_on_cpu<T: Scalar>(stream: &Stream, src: View, dst: View) -> Result<()> {
    let [src, dst] = Rows::all([src, dst]);
    on_cpu(stream, move |pool| {
        let [rows, cols] = src.shape();
        let [_, padded] = dst.shape();
        pool.for_tasks(rows, padded, 0, |row, []| {
            dst.modify(row, 0..padded, |elements: &mut [T]| {
                elements[..cols].copy_from_slice(src.slice(row, 0..cols));
                elements[cols..].fill(T::zeroed());
            });
        });
        Ok(())
    })
}
