//! The rows of tokens on their way to their experts, and back. An index that names no row stands for zeros.

#[cfg(test)]
mod tests;

use super::Sorted;
use super::check::Check;
use super::launch::{Matrix, Source, address, adds, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::simd::vectorised;
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, Write, ensure};

pub(super) static SOURCE: Source = source!("permute");

/// `out[r] = x[pick / k] · scores[pick]`, where `pick` is `sources[r]`.
///
/// `sources` is u32. The `scores` are fp32, `k` for each row of `x`, and 1 if there are none.
pub fn permute(stream: &Stream, x: View, sources: View, k: usize, scores: Option<View>, out: View) -> Result<()> {
    let check = &Check::new("permute", stream);
    let picks = x.rows().saturating_mul(k);
    ensure!(k > 0 && picks < 1 << 31, "permute: {} rows cannot have {k} picks each", x.rows());
    let sources = check.flat("sources", sources, DType::U32, out.rows())?;
    let scores = scores.map(|scores| check.flat("scores", scores, DType::F32, picks)).transpose()?;
    check_rows(check, x, [Some(sources), scores], out)?;
    if let Some(cuda) = stream.cuda() {
        let [from, to] = [x, out].map(Matrix::of);
        let [k, picks] = [k, picks].map(|count| count as u32);
        let kernel = SOURCE.kernel("permute", out.dtype());
        return kernel.over(
            cuda,
            out,
            8,
            &[&from, &address(sources), &address(scores), &k, &picks, &to, &out.rows(), &out.cols()],
        );
    }
    let [x, sources, out] = Rows::all([x, sources, out]);
    let scores = Rows::optional(scores);
    on_cpu(stream, move |pool| {
        pool.for_pieces(out.shape(), PIECE, |row, cols, [values, buffer]| {
            let pick = sources.get::<u32>(0, row) as usize;
            values.fill(0.0);
            if pick < picks {
                add_scaled(values, x.read(pick / k, cols.start, buffer), score(scores.as_ref(), pick));
            }
            out.store(row, cols.start, values);
        });
        Ok(())
    })
}

impl Sorted<'_> {
    /// [`permute`] by its `sources`, in half the time on a GPU.
    pub fn permute(self, stream: &Stream, x: View, scores: Option<View>, out: View) -> Result<()> {
        let k = self.rows.cols();
        let Some(cuda) = stream.cuda().filter(|_| !self.rows.is_empty()) else {
            return permute(stream, x, self.sources, k, scores, out);
        };
        let check = &Check::new("permute", stream);
        let picks = x.rows().saturating_mul(k);
        ensure!(picks.max(out.rows()) < 1 << 31, "permute: {picks} picks in {out:?} pass the limit of 2^31");
        let rows = check.flat("rows", self.rows, DType::U32, picks)?;
        let sources = check.flat("sources", self.sources, DType::U32, out.rows())?;
        let scores = scores.map(|scores| check.flat("scores", scores, DType::F32, picks)).transpose()?;
        check_rows(check, x, [Some(sources), scores], out)?;
        check.apart(&[("rows", rows), ("out", out)])?;

        let [from, to] = [x, out].map(Matrix::of);
        let [rows, sources, scores] = &[Some(rows), Some(sources), scores].map(address);
        let [k, out_rows, tokens] = &[k, out.rows(), x.rows()].map(|count| count as u32);
        let kernel = SOURCE.kernel("permute_sorted", out.dtype()).whole_packs(x.cols(), [Some(x), Some(out)]);
        kernel.over(cuda, x, 8, &[&from, rows, sources, scores, k, &to, out_rows, tokens, &x.cols()])
    }
}

/// Writes or adds `Σᵢ x[rows[t, i]] · scores[t, i]` to `out[t]`, in that order.
///
/// `rows` is u32, with a row for each of `out`. The `scores` are fp32, and 1 if there are none.
pub fn unpermute(stream: &Stream, x: View, rows: View, scores: Option<View>, out: View, write: Write) -> Result<()> {
    let check = &Check::new("unpermute", stream);
    let k = rows.cols();
    check.matrix("rows", rows, DType::U32, [out.rows(), k])?;
    let rows = check.flat("rows", rows, DType::U32, rows.len())?;
    let scores = scores.map(|scores| check.flat("scores", scores, DType::F32, rows.len())).transpose()?;
    check_rows(check, x, [Some(rows), scores], out)?;
    let x_rows = x.rows();
    if let Some(cuda) = stream.cuda() {
        let [from, to] = [x, out].map(Matrix::of);
        let kernel = SOURCE.kernel("unpermute", out.dtype());
        return kernel.over(
            cuda,
            out,
            8,
            &[&from, &x_rows, &address(rows), &address(scores), &k, &to, &out.rows(), &out.cols(), &adds(write)],
        );
    }
    let [x, rows, out] = Rows::all([x, rows, out]);
    let scores = Rows::optional(scores);
    on_cpu(stream, move |pool| {
        pool.for_pieces(out.shape(), PIECE, |token, cols, [sums, buffer]| {
            match write {
                Write::Set => sums.fill(0.0),
                Write::Add => out.load(token, cols.start, sums),
            }
            for pick in token * k..(token + 1) * k {
                let row = rows.get::<u32>(0, pick) as usize;
                if row < x_rows {
                    add_scaled(sums, x.read(row, cols.start, buffer), score(scores.as_ref(), pick));
                }
            }
            out.store(token, cols.start, sums);
        });
        Ok(())
    })
}

/// `dots[r] = a[r] · b[r]`, in fp32.
pub fn row_dots(stream: &Stream, a: View, b: View, dots: View) -> Result<()> {
    let check = &Check::new("row_dots", stream);
    check.elementwise(&[("a", Some(a)), ("b", Some(b))], &[])?;
    check.output("dots", dots)?;
    let dots = check.flat("dots", dots, DType::F32, a.rows())?;
    check.apart(&[("a", a), ("dots", dots)])?;
    check.apart(&[("b", b), ("dots", dots)])?;
    let rows = a.rows();
    let cols = a.cols();
    if let Some(cuda) = stream.cuda() {
        let kernel = SOURCE.kernel("row_dots", a.dtype());
        let [a, b] = [a, b].map(Matrix::of);
        return kernel.launch(cuda, [rows.div_ceil(8), 1], 256, &[&a, &b, &address(dots), &rows, &cols]);
    }
    let [a, b, dots] = Rows::all([a, b, dots]);
    on_cpu(stream, move |pool| {
        pool.for_tasks(rows, cols, cols, |row, [of_a, of_b]| {
            let products = a.read(row, 0, of_a).iter().zip(b.read(row, 0, of_b)).map(|(a, b)| f64::from(a * b));
            dots.store(0, row, &[products.sum::<f64>() as f32]);
        });
        Ok(())
    })
}

fn check_rows(check: &Check, x: View, others: [Option<View>; 2], out: View) -> Result<()> {
    check.float("x", x)?;
    check.matrix("out", out, x.dtype(), [out.rows(), x.cols()])?;
    check.output("out", out)?;
    others.into_iter().flatten().chain([x]).try_for_each(|input| check.apart(&[("an input", input), ("out", out)]))
}

fn score(scores: Option<&Rows>, pick: usize) -> f32 {
    scores.map_or(1.0, |scores| scores.get(0, pick))
}

vectorised! {
    fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
        for (sum, value) in sums.iter_mut().zip(values) {
            *sum += value * factor;
        }
    }
}
