//! The bias of a linear layer. Its gradient is [`sum_rows`](super::sum_rows).

#[cfg(test)]
mod tests;

use super::check::Check;
use super::launch::{Matrix, Source, address, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::simd;
use crate::stream::StreamInternals;
use crate::{Result, Stream, View};

pub(super) static SOURCE: Source = source!("bias");

/// Adds `bias`, of any floating-point type, to every row of `x`.
pub fn add_bias(stream: &Stream, x: View, bias: View) -> Result<()> {
    let check = &Check::new("add_bias", stream);
    check.elementwise(&[], &[("x", Some(x))])?;
    check.float("bias", bias)?;
    check.apart(&[("x", x), ("bias", bias)])?;
    let bias = check.flat("bias", bias, bias.dtype(), x.cols())?;
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("add_bias", x.dtype()).second_type(bias.dtype());
        return kernel.over(cuda, x, 8, &[&Matrix::of(x), &address(bias), &x.rows(), &x.cols()]);
    }
    let [x, bias] = Rows::all([x, bias]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(x.shape(), PIECE, |row, cols, [shift, buffer]| {
            let shift = bias.read(0, cols.start, shift);
            x.update(row, cols, buffer, |x| simd::add_to(x, shift));
        });
        Ok(())
    })
}
