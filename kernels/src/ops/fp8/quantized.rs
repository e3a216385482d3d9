//! An FP8 tensor in the layouts that its matmuls take, and the ways to write one.

use super::{SOURCE, check_conversion, cpu, fit_scale, quantize, squares, transpose_on_cpu};
use crate::cuda::{CudaStream, KernelArg};
use crate::ops::check::Check;
use crate::ops::fill;
use crate::ops::launch::{Matrix, address};
use crate::ops::rows::{PIECE, Rows, on_cpu};
use crate::stream::StreamInternals;
use crate::{DType, Error, Operand, Result, Stream, View};

/// The size of `Fragment` in encode.cuh.
pub(in crate::ops) const FRAGMENT_BYTES: usize = 544;

/// What a matmul's epilogue has stored. See Note [Quantizing in the epilogue].
#[derive(Clone, Copy)]
pub(in crate::ops) enum Fragments {
    Plain,
    GatesAndUps,
}

/// Room for an FP8 tensor, as [`quantize`] writes it.
#[derive(Clone, Copy, Debug)]
pub struct Quantized<'a> {
    /// One fp32.
    pub scale: View<'a>,
    /// `[rows, columns]`
    pub plain: View<'a>,
    /// `[columns, rows or more]`, if a matmul will sum over the rows. Further columns get zeros.
    pub transposed: Option<View<'a>>,
}

impl<'a> Quantized<'a> {
    /// For a matmul that sums over its columns.
    pub fn operand(self) -> Operand<'a> {
        self.plain.scaled(self.scale)
    }

    /// The same matrix, for a matmul that sums over its rows.
    pub fn operand_by_rows(self) -> Result<Operand<'a>> {
        let transposed =
            self.transposed.ok_or_else(|| Error::invalid("an FP8 sum over rows needs the transposed layout"))?;
        Ok(transposed.scaled(self.scale).t())
    }

    /// Quantizes `src`, to which the scale has been fitted.
    pub fn write(self, stream: &Stream, src: View) -> Result<()> {
        quantize(stream, src, self.scale, self.plain, self.transposed)
    }

    /// Fits the scale to `src` anew, and quantizes it.
    pub(in crate::ops) fn fit_and_write(self, stream: &Stream, src: View) -> Result<()> {
        fill(stream, self.scale, 0.0)?;
        fit_scale(stream, src, DType::F8E4M3, self.scale)?;
        self.write(stream, src)
    }

    /// Quantizes each row of `src` times its factor, to which the scale has been fitted. Values below FP8's smallest
    /// step round up or down at random, so they keep their mean. Most of a softmax is that small.
    pub(in crate::ops) fn write_with_dither(self, stream: &Stream, src: View, row_factors: Option<View>) -> Result<()> {
        let check = &Check::new("quantize", stream);
        self.check(check, src)?;
        let transposed = self.operand_by_rows()?.view;
        let row_factors =
            row_factors.map(|view| check.flat("row_factors", view, DType::F32, src.rows())).transpose()?;
        if let Some(cuda) = stream.cuda() {
            #[rustfmt::skip]
            let arguments: [&dyn KernelArg; _] = [
                &Matrix::of(src), &address(self.scale), &Matrix::of(self.plain), &Matrix::of(transposed), &src.rows(),
                &src.cols(), &transposed.cols(), &address(row_factors),
            ];
            return SOURCE.kernel("quantize_with_dither", src.dtype()).launch(
                cuda,
                squares(transposed),
                256,
                &arguments,
            );
        }
        let [src, scale, plain, transposed] = Rows::all([src, self.scale, self.plain, transposed]);
        let row_factors = Rows::optional(row_factors);
        on_cpu(stream, move |pool| {
            pool.for_pieces(src.shape(), PIECE, |row, cols, [buffer]| {
                let start = [row, cols.start];
                let values = src.read(row, cols.start, buffer);
                let factor = row_factors.as_ref().map_or(1.0, |factors| factors.get(0, row));
                plain
                    .modify(row, cols, |codes| cpu::quantize_with_dither(values, start, factor, scale.scalar(), codes));
            });
            transpose_on_cpu(pool, &plain, &transposed);
            Ok(())
        })
    }

    /// Takes its values from the fragments at the start of `workspace`. The views must have passed [`Self::check_room`].
    pub(in crate::ops) fn join(self, cuda: &CudaStream, workspace: View, kind: Fragments) -> Result<()> {
        let rows = self.plain.rows();
        let cols = self.plain.cols();
        let ups = match kind {
            Fragments::Plain => 0,
            Fragments::GatesAndUps => cols / 2,
        };
        let padded_rows = self.transposed.map_or(rows, View::cols);
        #[rustfmt::skip]
        let arguments: [&dyn KernelArg; _] = [
            &address(workspace), &address(self.scale), &Matrix::of(self.plain), &Matrix::of(self.transposed), &rows, &cols,
            &padded_rows, &ups,
        ];
        let blocks = squares(self.transposed.unwrap_or(self.plain));
        SOURCE.kernel("join_fragments", DType::BF16).launch(cuda, blocks, 256, &arguments)
    }

    pub(super) fn check(self, check: &Check, src: View) -> Result<()> {
        check_conversion(check, [("src", src), ("out", self.plain)], self.scale)?;
        self.check_room(check, [src.rows(), src.cols()], src)
    }

    /// Checks that it can take a matrix of this shape, which is made from `src`.
    pub(in crate::ops) fn check_room(self, check: &Check, [rows, cols]: [usize; 2], src: View) -> Result<()> {
        let Self { scale, plain, transposed } = self;
        check.flat("scale", scale, DType::F32, 1)?;
        check.matrix("out", plain, DType::F8E4M3, [rows, cols])?;
        check.output("out", plain)?;
        let mut views = vec![("src", src), ("scale", scale), ("out", plain)];
        if let Some(transposed) = transposed {
            check.matrix("transposed", transposed, DType::F8E4M3, [cols, transposed.cols().max(rows)])?;
            check.output("transposed", transposed)?;
            views.push(("transposed", transposed));
        }
        check.apart(&views)
    }
}
