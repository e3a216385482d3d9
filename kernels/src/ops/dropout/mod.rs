//! Dropout whose mask is a hash of its arguments, so it is never stored, and no generator has a state.

mod mask;
#[cfg(test)]
mod tests;

pub(super) use self::mask::{DropoutParams, RowSeed, attention_column};
use super::check::Check;
use super::fp8::Fit;
use super::launch::{Matrix, Source, source};
use super::rows::{PIECE, Rows, on_cpu};
use super::simd::vectorised;
use crate::stream::StreamInternals;
use crate::{DType, Result, Stream, View, ensure};

pub(super) static SOURCE: Source = source!("dropout", "mask.cuh");

/// Zeroes each element with some probability `p`, and multiplies the others by `1 / (1 - p)`.
///
/// Whether an element is kept depends only on its row's key, the site and its column, and is the same on every device.
/// So a recomputation repeats the mask, and the backward pass is the same call on the gradient.
#[derive(Clone, Copy, Debug)]
pub struct Dropout<'a> {
    pub(super) probability: f32,
    pub(super) keys: View<'a>,
    site: u64,
    first_column: u32,
}

impl<'a> Dropout<'a> {
    /// `probability` lies in `0..=1`. `keys` is a contiguous `u32` matrix of two columns: a random 64-bit key for each
    /// row, new in every step. `site` is any number that tells apart the places in a model that share those keys.
    pub fn new(probability: f32, keys: View<'a>, site: u64) -> Self {
        Self { probability, keys, site, first_column: 0 }
    }

    /// For a matrix that is the part of a wider one from this column on. It gets that part of the wider one's mask.
    #[must_use]
    pub fn first_column(self, column: usize) -> Self {
        Self { first_column: column as u32, ..self }
    }

    /// The same for [attention](super::Attention::dropout) on some of a layer's heads.
    #[must_use]
    pub fn first_head(self, head: usize) -> Self {
        Self { first_column: attention_column(head as u32, 0, 0), ..self }
    }

    /// `y = x * mask / (1 - p)`, or `x * 0` if `p` is 1. `y` may be `x`.
    pub fn apply(self, stream: &Stream, x: View, mut y: View) -> Result<()> {
        let check = &Check::new("dropout", stream);
        let fit = Fit::take(stream, &mut y)?;
        check.elementwise(&[("x", Some(x))], &[("y", Some(y))])?;
        self.check("dropout", stream, y.rows())?;
        check.apart(&[("keys", self.keys), ("y", y)])?;
        let params = self.params();
        if let Some(cuda) = stream.cuda() {
            let kernel = SOURCE.kernel("dropout", y.dtype()).whole_packs(y.cols(), [Some(x), Some(y)]);
            let [from, to] = [x, y].map(Matrix::of);
            let keys = self.keys.address();
            return kernel.over(cuda, y, 8, &[&from, &to, &y.rows(), &y.cols(), &keys, &params, &fit.address()]);
        }
        let [x, y, keys] = Rows::all([x, y, self.keys]);
        on_cpu(stream, move |pool| {
            pool.for_pieces(y.shape(), PIECE, |row, cols, [values]| {
                let seed = params.row_seed(keys.slice(row, 0..2), 0);
                x.load(row, cols.start, values);
                drop_columns(values, cols.start as u32, params, seed);
                y.store(row, cols.start, values);
            });
            Ok(())
        })?;
        fit.on_cpu(stream)
    }

    pub(super) fn check(self, operation: &str, stream: &Stream, rows: usize) -> Result<()> {
        let Self { probability, keys, .. } = self;
        ensure!(
            (0.0..=1.0).contains(&probability),
            "{operation}: the dropout probability is {probability}, but must be from 0 to 1"
        );
        ensure!(
            keys.dtype() == DType::U32 && [keys.rows(), keys.cols()] == [rows, 2] && keys.is_contiguous(),
            "{operation}: the dropout keys are {keys:?}, but must be a contiguous u32[{rows}, 2]"
        );
        stream.check_views(operation, &[keys], &[])
    }

    pub(super) fn params(self) -> DropoutParams {
        DropoutParams::new(self.probability, self.site, self.first_column)
    }
}

vectorised! {
    fn drop_columns(values: &mut [f32], first_column: u32, params: DropoutParams, seed: RowSeed) {
        for (index, value) in values.iter_mut().enumerate() {
            *value *= params.factor(seed, first_column.wrapping_add(index as u32));
        }
    }
}
