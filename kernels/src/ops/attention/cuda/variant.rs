//! The type, head size and alignment that select a compiled program.

use super::args::Args;
use crate::DType;
use crate::cuda::Program;
use crate::ops::attention::problem::Shape;
use crate::ops::hopper::ptx_type;

/// What a program is compiled for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    pub(super) dtype: DType,
    pub(super) head_dim: usize,
    /// Whether every head of every row starts and ends on a multiple of 16 bytes.
    pub(super) aligned: bool,
}

impl Variant {
    pub(super) fn new(shape: Shape, dtype: DType, args: &Args) -> Self {
        let aligned = (shape.head_dim * dtype.size()).is_multiple_of(16) && args.rows_are_aligned(dtype.size());
        Self { dtype, head_dim: shape.head_dim, aligned }
    }

    pub(super) fn define(self, program: Program) -> Program {
        let program = program.define_type("T", self.dtype).define("TYPE", ptx_type(self.dtype));
        program.define("D", self.head_dim).define("ALIGNED", self.aligned)
    }
}
