//! The same with its three matmuls in FP8.

use super::LinearCrossEntropy;
use crate::ops::check::Check;
use crate::ops::matmul::check_product;
use crate::ops::matmul::hopper::Gemm;
use crate::ops::{Quantized, fill, fit_scale, matmul};
use crate::stream::StreamInternals;
use crate::{DType, Operand, Result, Stream, View, Write};

/// What [`LinearCrossEntropy::run_in_fp8`] multiplies, each in both layouts. Their vocabulary is padded as that of
/// [`LinearCrossEntropy::logits`] is.
#[derive(Clone, Copy, Debug)]
pub struct Fp8Operands<'a> {
    /// `[padded vocabulary, hidden]`, as [`Self::write_weight`] leaves it.
    pub weight: Quantized<'a>,
    /// Room for `[tokens, hidden]`.
    pub x: Quantized<'a>,
    /// Room for `[tokens, padded vocabulary]`.
    pub dy: Quantized<'a>,
}

impl Fp8Operands<'_> {
    /// Quantizes a head's `weight` into `to`, whose further rows get zeros.
    pub fn write_weight(stream: &Stream, weight: View, to: Quantized) -> Result<()> {
        let vocab = weight.rows();
        fill(stream, to.plain.slice_rows(vocab..to.plain.rows())?, 0.0)?;
        Quantized { plain: to.plain.slice_rows(0..vocab)?, ..to }.fit_and_write(stream, weight)
    }
}

impl<'a> LinearCrossEntropy<'a> {
    /// As [`Self::run`].
    pub fn run_in_fp8(self, stream: &Stream, fp8: Fp8Operands<'a>) -> Result<[Operand<'a>; 2]> {
        let Fp8Operands { weight, x, dy } = fp8;
        x.fit_and_write(stream, self.x)?;
        fill(stream, dy.scale, 0.0)?;
        let row_factors = self.write_gradient(stream, fp8)?;
        dy.write_with_dither(stream, self.logits, row_factors)?;
        matmul(stream, dy.operand(), weight.operand_by_rows()?, self.dx, Write::Set)?;

        let by_word = dy.operand_by_rows()?.view.slice_rows(0..self.weight.rows())?;
        Ok([by_word.scaled(dy.scale).t(), x.operand_by_rows()?])
    }

    /// Leaves the logits' gradient in their place, but for the row factors that it may return, and fits its scale.
    fn write_gradient(self, stream: &Stream, fp8: Fp8Operands) -> Result<Option<View<'a>>> {
        let vocab = self.weight.rows();
        let x = fp8.x.operand();
        let padded_weight = fp8.weight.operand().t();
        let weight = fp8.weight.plain.slice_rows(0..vocab)?.scaled(fp8.weight.scale).t();
        if let Some(cuda) = stream.cuda()
            && self.logits.cols() <= vocab.next_multiple_of(64)
            && let Some(gemm) = Gemm::for_exponentials(cuda, x, weight, self.logits)
        {
            check_product(&Check::new("matmul_cross_entropy", stream), stream, x, padded_weight, self.logits)?;
            return self.run_epilogue(stream, cuda, &gemm, Some(fp8.dy.scale)).map(Some);
        }
        matmul(stream, x, padded_weight, self.logits, Write::Set)?;
        let logits = self.logits.slice_cols(0..vocab)?;
        self.logits_to_gradient(stream, logits)?;
        fit_scale(stream, logits, DType::F8E4M3, fp8.dy.scale)?;
        Ok(None)
    }
}
