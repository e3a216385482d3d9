//! Sums whose bits do not depend on the order of their terms, or on how ranks share them.

#[cfg(test)]
mod tests;

use parking_lot::Mutex;

use super::check::Check;
use super::launch::{Source, address, source};
use super::rows::{Rows, on_cpu};
use super::simd::{self, vectorised};
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("exact_sum");

/// How many neighbouring values [`add_squares`] sums in floating point. A shard never cuts such a block.
pub const BLOCK: usize = 128;

const BINS: usize = 64;
/// Binary exponents that share a bin.
const BIN_WIDTH: u32 = 4;

/// A fixed-point accumulator for fp32 values: [`ExactSum::LEN`] integers that start at zero.
///
/// Word `b` counts units of `2^(4b - 150)`, and the last word counts non-finite terms. Two accumulators add word by
/// word, so an integer all-reduce merges them. At least 2³⁶ terms fit.
#[derive(Debug)]
#[non_exhaustive]
pub struct ExactSum;

impl ExactSum {
    /// The number of `i64` words in an accumulator.
    pub const LEN: usize = BINS + 1;

    /// The sum that `words` hold, or NaN if a term was not finite.
    pub fn value(words: &[i64]) -> f64 {
        if words.get(BINS) != Some(&0) {
            return f64::NAN;
        }
        let mut units = 0i128;
        let mut bin = BINS;
        // The bins left over when the integer is full lie below the precision of an f64.
        while bin > 0 && units.abs() < 1 << 120 {
            bin -= 1;
            units = (units << BIN_WIDTH) + i128::from(words[bin]);
        }
        units as f64 * 2f64.powi(bin as i32 * BIN_WIDTH as i32 - 150)
    }
}

#[inline(always)]
fn add_term(words: &mut [i64; ExactSum::LEN], value: f32) {
    let stored = value.to_bits() >> 23 & 255;
    if stored == 255 {
        words[BINS] += 1;
        return;
    }
    let mantissa = value.to_bits() & 0x7f_ffff | u32::from(stored != 0) << 23;
    let exponent = stored.max(1);
    let size = i64::from(mantissa << (exponent % BIN_WIDTH));
    words[(exponent / BIN_WIDTH) as usize] += if value.is_sign_negative() { -size } else { size };
}

vectorised! {
    fn add_block_squares(words: &mut [i64; ExactSum::LEN], values: &[f32]) {
        for block in values.as_chunks::<BLOCK>().0 {
            add_term(words, simd::dot(block, block));
        }
    }
}

/// Adds the squares of `src` (fp32, whole [`BLOCK`]s) to the [`ExactSum`] in `acc`.
pub fn add_squares(stream: &Stream, src: View, acc: View) -> Result<()> {
    let check = &Check::new("add_squares", stream);
    let [src, acc] = check_views(check, src, acc)?;
    ensure!(src.len().is_multiple_of(BLOCK), "add_squares: {} values are not whole blocks of {BLOCK}", src.len());
    if let Some(cuda) = stream.cuda() {
        let blocks = src.len() / BLOCK;
        let grid = [blocks.div_ceil(32).min(2048), 1];
        return SOURCE.kernel("add_squares", DType::F32).launch(
            cuda,
            grid,
            256,
            &[&address(src), &blocks, &address(acc)],
        );
    }
    accumulate_on_cpu(stream, src, acc, add_block_squares)
}

/// Adds the values of `src` (fp32) to the [`ExactSum`] in `acc`.
pub fn add_values(stream: &Stream, src: View, acc: View) -> Result<()> {
    let check = &Check::new("add_values", stream);
    let [src, acc] = check_views(check, src, acc)?;
    if let Some(cuda) = stream.cuda() {
        let grid = [src.len().div_ceil(256).min(1024), 1];
        return SOURCE.kernel("add_values", DType::F32).launch(
            cuda,
            grid,
            256,
            &[&address(src), &src.len(), &address(acc)],
        );
    }
    accumulate_on_cpu(stream, src, acc, |words, values| values.iter().for_each(|&value| add_term(words, value)))
}

fn check_views<'a>(check: &Check, src: View<'a>, acc: View<'a>) -> Result<[View<'a>; 2]> {
    check.output("acc", acc)?;
    Ok([check.flat("src", src, DType::F32, src.len())?, check.flat("acc", acc, DType::I64, ExactSum::LEN)?])
}

fn accumulate_on_cpu(stream: &Stream, src: View, acc: View, add: fn(&mut [i64; ExactSum::LEN], &[f32])) -> Result<()> {
    let src = Rows::new(src);
    let acc = Mutex::new(Rows::new(acc));
    on_cpu(stream, move |pool| {
        pool.for_pieces(src.shape(), 512 * BLOCK, |_, cols, []| {
            let mut words = [0; ExactSum::LEN];
            add(&mut words, src.slice(0, cols));
            acc.lock().modify(0, 0..ExactSum::LEN, |totals: &mut [i64]| {
                totals.iter_mut().zip(words).for_each(|(total, word)| *total = total.wrapping_add(word));
            });
        });
        Ok(())
    })
}
