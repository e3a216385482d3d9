//! One row's softmax on a CPU.

use crate::ops::simd::{self, SHORT_SUM, vectorised};

vectorised! {
    pub(super) fn softmax(row: &mut [f32]) {
        let top = simd::max(row);
        let factor = simd::exponentiate(row, top).recip() as f32;
        for value in row {
            *value *= factor;
        }
    }

    pub(super) fn log_softmax(row: &mut [f32]) {
        let top = simd::max(row);
        let mut terms = [0.0; SHORT_SUM];
        let mut sum = 0.0;
        for piece in row.chunks(SHORT_SUM) {
            for (term, x) in terms.iter_mut().zip(piece) {
                *term = simd::exp(x - top);
            }
            sum += f64::from(simd::sum(&terms[..piece.len()]));
        }
        let log_sum = sum.ln() as f32;
        for x in row {
            *x = *x - top - log_sum;
        }
    }

    /// Turns `d` from the output's gradient into the input's.
    pub(super) fn softmax_backward(y: &[f32], d: &mut [f32]) {
        let sum = simd::long_dot(y, d);
        for (y, d) in y.iter().zip(d) {
            *d = y * (*d - sum as f32);
        }
    }

    /// Turns `d` from the output's gradient into the input's.
    pub(super) fn log_softmax_backward(y: &[f32], d: &mut [f32]) {
        let mut sum = 0.0;
        for d in d.chunks(SHORT_SUM) {
            sum += f64::from(simd::sum(d));
        }
        for (&y, d) in y.iter().zip(d) {
            *d = simd::exp(y).mul_add(-sum as f32, *d);
        }
    }
}
