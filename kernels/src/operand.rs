//! The inputs of a matmul.

use std::ops::Range;

use easy_ext::ext;

use crate::{DType, Result, View};

/// A matmul's input: a view, or its transpose.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Operand<'a> {
    /// The matrix as it lies in memory.
    pub(crate) view: View<'a>,
    /// Whether the matmul takes its transpose.
    pub(crate) transposed: bool,
    /// What the elements of an FP8 matrix are multiplied by.
    pub(crate) scale: Option<View<'a>>,
    /// Further terms of the matmul's sums: a matrix, and whether it is transposed.
    pub(crate) extension: Option<(View<'a>, bool)>,
}

impl Operand<'_> {
    /// The transpose. Nothing is copied.
    #[must_use]
    pub fn t(self) -> Self {
        let extension = self.extension.map(|(view, transposed)| (view, !transposed));
        Self { transposed: !self.transposed, extension, ..self }
    }

    /// Rows and columns, after any transpose.
    pub fn shape(self) -> (usize, usize) {
        let rows = self.view.rows();
        let cols = self.view.cols();
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    /// Itself without its extension, and that.
    pub(crate) fn split(self) -> (Self, Option<Self>) {
        let more = self.extension.map(|(view, transposed)| Self { transposed, ..view.into() });
        (Self { extension: None, ..self }, more)
    }
}

impl<'a> View<'a> {
    /// The transpose, for a matmul. Nothing is copied.
    pub fn t(self) -> Operand<'a> {
        Operand::from(self).t()
    }

    /// An FP8 matrix with its scale, one fp32 on the same device, for a matmul.
    pub fn scaled(self, scale: View<'a>) -> Operand<'a> {
        Operand { scale: Some(scale), ..self.into() }
    }
}

impl<'a> From<View<'a>> for Operand<'a> {
    fn from(view: View<'a>) -> Self {
        Self { view, transposed: false, scale: None, extension: None }
    }
}

/// What the engine needs of an operand.
#[ext(OperandInternals)]
pub impl<'a> Operand<'a> {
    /// The type of its elements in memory.
    fn dtype(self) -> DType {
        self.view.dtype()
    }

    /// For a low-rank update: if both operands have one, `ops::matmul` and its gated forms give `a · b + more_a · more_b`.
    /// No other operation takes one, and it cannot be sliced.
    fn extended(self, more: Operand<'a>) -> Operand<'a> {
        Self { extension: Some((more.view, more.transposed)), ..self }
    }

    /// Some of the rows that the matmul sees.
    fn slice_rows(self, rows: Range<usize>) -> Result<Operand<'a>> {
        Ok(self.t().slice_cols(rows)?.t())
    }

    /// Some of the columns that the matmul sees.
    fn slice_cols(self, cols: Range<usize>) -> Result<Operand<'a>> {
        let view = if self.transposed { self.view.slice_rows(cols) } else { self.view.slice_cols(cols) }?;
        Ok(Self { view, ..self })
    }
}
