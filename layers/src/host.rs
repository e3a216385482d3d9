//! Copies between the caller's floats and those of a model.

use std::ops::Range;

use flatshard_kernels::{DType, Result, Stream, View, Write, bf16, f16, ops};

use crate::buffer::Buffer;
use crate::context::Context;

/// Waits for the stream, and returns a view of any float type as fp32, row by row.
pub(crate) fn read_f32(stream: &Stream, from: View) -> Result<Vec<f32>> {
    match from.dtype() {
        DType::BF16 => Ok(stream.read(from)?.into_iter().map(bf16::to_f32).collect()),
        DType::F16 => Ok(stream.read(from)?.into_iter().map(f16::to_f32).collect()),
        _ => stream.read(from),
    }
}

/// Fills a buffer with its part of `all` rows of a micro-batch.
pub(crate) fn write_own_rows(stream: &Stream, cx: Context, buffer: Buffer, all: &[f32]) -> Result<()> {
    let (rows, to) = zero_beyond_real_rows(stream, cx, buffer)?;
    write_f32(stream, to, &all[rows.start * buffer.cols..rows.end * buffer.cols])
}

/// The same from the device.
pub(crate) fn convert_own_rows(stream: &Stream, cx: Context, buffer: Buffer, all: View) -> Result<()> {
    let (rows, to) = zero_beyond_real_rows(stream, cx, buffer)?;
    let all = if all.cols() == buffer.cols { all } else { all.reshape(cx.rows(buffer.per), buffer.cols)? };
    ops::convert(stream, all.slice_rows(rows)?, to, Write::Set)
}

/// Returns the rows of the micro-batch that the buffer holds, and their place in it.
fn zero_beyond_real_rows<'a>(stream: &Stream, cx: Context<'a>, buffer: Buffer) -> Result<(Range<usize>, View<'a>)> {
    let held = cx.rows_in(buffer.scope, buffer.per);
    let [start, end] = [held.start, held.end].map(|row| row.min(cx.rows(buffer.per)));
    let view = cx.view(buffer)?;
    if end - start < view.rows() {
        ops::fill(stream, view.slice_rows(end - start..view.rows())?, 0.0)?;
    }
    Ok((start..end, view.slice_rows(0..end - start)?))
}

fn write_f32(stream: &Stream, to: View, values: &[f32]) -> Result<()> {
    match to.dtype() {
        DType::BF16 => stream.write(to, &Vec::from_iter(values.iter().copied().map(bf16::from_f32))),
        DType::F16 => stream.write(to, &Vec::from_iter(values.iter().copied().map(f16::from_f32))),
        _ => stream.write(to, values),
    }
}
