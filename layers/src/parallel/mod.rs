//! Tensor, sequence and context parallelism.
//!
//! Note [Rows are cut across ranks]
//! All ranks that work on a micro-batch are given the whole of it. Its rows, one sequence after the other, are padded to
//! a multiple of their number, and cut into equal parts in the order of the ranks. A buffer holds one of three scopes:
//!
//! | scope | rows | columns | where |
//! |---|---|---|---|
//! | `Own` | one part | all | between layers: norms, residuals, dropout |
//! | `Gathered` | the parts of a tensor group | this rank's share | between a column-parallel and a row-parallel matmul |
//! | `Whole` | all | this rank's heads | in attention; and with all columns for inputs, outputs and layers of one's own |
//!
//! | from | to | collective | axis |
//! |---|---|---|---|
//! | `Own` | `Gathered` | all-gather | tensor |
//! | `Gathered` | `Own` | reduce-scatter | tensor |
//! | `Gathered` | `Whole`, and back | all-to-all | context |
//!
//! The padding holds finite values and has no loss, so its gradient is zero in every layer. On one rank the three scopes
//! are the same, and there is no padding.

mod all_rows;
mod sequence;
mod slots;

pub(crate) use self::all_rows::{AllRows, OnAllRows};
pub(crate) use self::sequence::SequenceParallel;
pub(crate) use self::slots::{Slot, blocks};

/// Which of a micro-batch's rows a buffer holds. See Note [Rows are cut across ranks].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Scope {
    Own,
    Gathered,
    Whole,
}

/// For an error: the numbers of ranks that can share `count` heads or experts evenly.
pub(crate) fn sizes_that_divide(count: usize) -> String {
    let sizes = (1..=count).filter(|&size| count.is_multiple_of(size));
    Vec::from_iter(sizes.map(|size| size.to_string())).join(", ")
}

/// When a layer runs a collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Pass {
    Forward,
    Backward,
}
