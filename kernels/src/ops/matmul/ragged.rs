//! Products with a side that is no multiple of 16 bytes, such as a vocabulary of 50,257.
//!
//! The fast GPU kernels, cuBLASLt's too, want rows that start and end at such multiples. Where the rows start there and
//! only their ends do not, the product is cut in two: a body for those kernels, and a tail of under 8 elements.

use std::ops::Range;

use crate::operand::OperandInternals;
use crate::{Operand, Result, View, Write};

/// The 16-bit elements in 16 bytes.
const MULTIPLE: usize = 8;
/// On a shorter side, a second launch costs more than it saves.
const SHORTEST_SIDE: usize = 1024;

/// `out` gets `a · b`.
#[derive(Clone, Copy)]
pub(super) struct Product<'a> {
    pub a: Operand<'a>,
    pub b: Operand<'a>,
    pub out: View<'a>,
    pub write: Write,
}

/// The tail and the body of a matrix's columns, if they are worth parting.
pub(in crate::ops) fn tail_and_body(view: View) -> Option<[Range<usize>; 2]> {
    let cols = view.cols();
    let body = cols / MULTIPLE * MULTIPLE;
    let starts = [view.address() as usize, view.stride() * view.dtype().size()];
    let is_worthwhile = (SHORTEST_SIDE..cols).contains(&body) && starts.iter().all(|bytes| bytes.is_multiple_of(16));
    is_worthwhile.then_some([body..cols, 0..body])
}

impl Product<'_> {
    /// The two products to run in its place, in order, if it is ragged.
    pub fn parts(self) -> Result<Option<[Self; 2]>> {
        let Self { a, b, out, write } = self;
        if a.dtype().size() != 2 {
            return Ok(None);
        }
        let with_rows = |rows: Range<usize>| -> Result<Self> {
            Ok(Self { a: a.slice_rows(rows.clone())?, out: out.slice_rows(rows)?, ..self })
        };
        let with_cols = |cols: Range<usize>| -> Result<Self> {
            Ok(Self { b: b.slice_cols(cols.clone())?, out: out.slice_cols(cols)?, ..self })
        };
        let with_terms = |terms: Range<usize>, write| -> Result<Self> {
            Ok(Self { a: a.slice_cols(terms.clone())?, b: b.slice_rows(terms)?, out, write })
        };
        Ok(match (tail_and_body(a.view), tail_and_body(out)) {
            (Some([tail, body]), _) if a.transposed => Some([with_rows(tail)?, with_rows(body)?]),
            // The tail goes first, so that a 16-bit `out` rounds the small part early, and not the large one.
            (Some([tail, body]), _) => Some([with_terms(tail, write)?, with_terms(body, Write::Add)?]),
            (None, Some([tail, body])) => Some([with_cols(tail)?, with_cols(body)?]),
            (None, None) => None,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ops::{convert, matmul};
    use crate::test_support::on_both_devices;
    use crate::{DType, Device, Tensor};

    const VOCAB: usize = 1027;
    const PADDED: usize = 1088;
    const TOKENS: usize = 24;
    const HIDDEN: usize = 16;

    /// From −1 to 1, so that the sums here are exact in fp16.
    fn value(seed: usize, row: usize, col: usize) -> f32 {
        ((seed + 5 * row + 7 * col + row * col / 3) % 3) as f32 - 1.0
    }

    fn matrix(device: &Device, seed: usize, rows: usize, cols: usize) -> Tensor {
        let values = Vec::from_iter((0..rows * cols).map(|at| value(seed, at / cols, at % cols)));
        let values = device.tensor(&values, rows, cols).unwrap();
        let matrix = device.zeros(DType::F16, rows, cols).unwrap();
        convert(device.stream(), values.view(), matrix.view(), Write::Set).unwrap();
        matrix
    }

    /// `out` holds the values of seed 9, and is the left part of `whole`, whose other columns must stay.
    fn check(device: &Device, product: Product, whole: View, terms: usize, term: impl Fn([usize; 3]) -> f32) {
        let stream = device.stream();
        let parts = product.parts().unwrap().unwrap();
        assert!(parts.iter().all(|part| part.parts().unwrap().is_none()));
        // A GPU parts it by itself.
        for Product { a, b, out, write } in if device.is_cuda() { vec![product] } else { parts.into() } {
            matmul(stream, a, b, out, write).unwrap();
        }
        let found = device.zeros(DType::F32, whole.rows(), whole.cols()).unwrap();
        convert(stream, whole, found.view(), Write::Set).unwrap();
        for (at, found) in stream.read::<f32>(found.view()).unwrap().into_iter().enumerate() {
            let row = at / whole.cols();
            let col = at % whole.cols();
            let is_written = col < product.out.cols();
            let kept = if is_written && product.write == Write::Set { 0.0 } else { value(9, row, col) };
            let sum: f32 = (0..terms).filter(|_| is_written).map(|index| term([row, col, index])).sum();
            assert_eq!(found, kept + sum, "at [{row}, {col}]");
        }
    }

    fn a_heads_three_products_are_exact_in_two_parts(device: &Device) {
        let x = matrix(device, 0, TOKENS, HIDDEN);
        let weight = matrix(device, 1, VOCAB, HIDDEN);
        let padded_dy = matrix(device, 2, TOKENS, PADDED);
        let dy = padded_dy.view().slice_cols(0..VOCAB).unwrap();
        for write in [Write::Set, Write::Add] {
            let logits = matrix(device, 9, TOKENS, PADDED);
            let out = logits.view().slice_cols(0..VOCAB).unwrap();
            let forward = Product { a: x.view().into(), b: weight.view().t(), out, write };
            check(device, forward, logits.view(), HIDDEN, |[t, v, h]| value(0, t, h) * value(1, v, h));

            let dx = matrix(device, 9, TOKENS, HIDDEN);
            let to_input = Product { a: dy.into(), b: weight.view().into(), out: dx.view(), write };
            check(device, to_input, dx.view(), VOCAB, |[t, h, v]| value(2, t, v) * value(1, v, h));

            let dw = matrix(device, 9, VOCAB, HIDDEN);
            let to_weight = Product { a: dy.t(), b: x.view().into(), out: dw.view(), write };
            check(device, to_weight, dw.view(), TOKENS, |[v, h, t]| value(2, t, v) * value(0, t, h));
        }
    }

    on_both_devices!(a_heads_three_products_are_exact_in_two_parts);
}
