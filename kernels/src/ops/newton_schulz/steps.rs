//! The kernels between the matmuls.

use super::SOURCE;
use crate::ops::check::Check;
use crate::ops::launch::{Matrix, address};
use crate::ops::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

/// Of each norm. The same as in kernel.cu.
pub(super) const PARTIALS: usize = 256;

/// Divides each row of the contiguous `x` by its norm, or by `eps` if that is more.
pub(super) fn normalize(stream: &Stream, x: View, partials: View, eps: f32, out: View) -> Result<()> {
    let check = &Check::new("normalize", stream);
    let [count, len] = [x.rows(), x.cols()];
    ensure!(count < 1 << 16, "normalize: {count} matrices pass the limit of 2^16");
    check.flat("x", x, DType::BF16, count * len)?;
    let out = check.flat("out", out, DType::BF16, count * len)?.reshape(count, len)?;
    check.flat("partials", partials, DType::F32, count * PARTIALS)?;
    check.output("out", out)?;
    check.output("partials", partials)?;
    check.apart(&[("x", x), ("partials", partials), ("out", out)])?;
    if let Some(cuda) = stream.cuda() {
        let [x, partials, out] = &[x, partials, out].map(address);
        SOURCE.kernel("sum_squares", DType::BF16).launch(cuda, [PARTIALS, count], 256, &[x, partials, &len])?;
        let blocks = [len.div_ceil(4 * 256 * 8), count];
        return SOURCE.kernel("normalize", DType::BF16).launch(cuda, blocks, 256, &[x, partials, out, &len, &eps]);
    }
    let [x, out] = Rows::all([x, out]);
    on_cpu(stream, move |pool| {
        pool.for_tasks(count, len, len, |row, [values]| {
            x.load(row, 0, values);
            let norm = values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt();
            let factor = (norm as f32).max(eps).recip();
            values.iter_mut().for_each(|value| *value *= factor);
            out.store(row, 0, values);
        });
        Ok(())
    })
}

/// Replaces `square` by `a·I + b·gram + c·square`. Both hold square matrices, one below the other.
pub(super) fn polynomial(stream: &Stream, gram: View, [a, b, c]: [f32; 3], square: View) -> Result<()> {
    let check = &Check::new("polynomial", stream);
    check.elementwise(&[("gram", Some(gram))], &[("square", Some(square))])?;
    let side = gram.cols();
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("polynomial", gram.dtype());
        return kernel.over(cuda, gram, 8, &[&Matrix::of(gram), &Matrix::of(square), &gram.rows(), &side, &a, &b, &c]);
    }
    let [gram, square] = Rows::all([gram, square]);
    on_cpu(stream, move |pool| {
        pool.for_pieces(gram.shape(), PIECE, |row, cols, [of_gram, buffer]| {
            let first = gram.read(row, cols.start, of_gram);
            square.update(row, cols.clone(), buffer, |values| {
                for ((col, value), first) in cols.zip(values).zip(first) {
                    *value = c.mul_add(*value, b.mul_add(*first, if col == row % side { a } else { 0.0 }));
                }
            });
        });
        Ok(())
    })
}
