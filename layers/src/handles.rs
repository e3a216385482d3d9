//! What a graph hands out to name its values, inputs and losses.

use std::fmt;
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_kernels::{Result, ensure};

/// What a matrix has a row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rows {
    /// Each token of the micro-batch.
    Tokens,
    /// Each sample: a sequence, or a part of one if the batch is packed.
    Samples,
}

/// The shape of a matrix in any micro-batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct Shape {
    /// What it has a row for.
    pub rows: Rows,
    /// Its width.
    pub cols: usize,
}

impl Shape {
    /// `[tokens, cols]`
    pub fn tokens(cols: usize) -> Self {
        Self { rows: Rows::Tokens, cols }
    }

    /// `[samples, cols]`
    pub fn samples(cols: usize) -> Self {
        Self { rows: Rows::Samples, cols }
    }

    pub(crate) fn with_cols(self, cols: usize) -> Self {
        Self { cols, ..self }
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let rows = match self.rows {
            Rows::Tokens => "tokens",
            Rows::Samples => "samples",
        };
        write!(f, "[{rows}, {}]", self.cols)
    }
}

/// Tells one graph's handles from another's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GraphId(u64);

impl GraphId {
    pub fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Ordering::Relaxed))
    }

    /// The index of a handle that belongs to this graph.
    pub fn index_of(self, handle: Handle) -> Result<usize> {
        ensure!(handle.graph == self, "a value, input or loss of another graph was given; use this model's own");
        Ok(handle.index)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Handle {
    pub graph: GraphId,
    pub index: usize,
}

/// A matrix in the engine's precision: an input, or a layer's output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a layer does not change its input; go on with the value that it returns"]
pub struct Value {
    pub(crate) handle: Handle,
    pub(crate) shape: Shape,
    /// Whether its columns are cut across the tensor-parallel ranks.
    pub(crate) is_split: bool,
}

impl Value {
    /// Its shape.
    pub fn shape(self) -> Shape {
        self.shape
    }
}

/// An input with a `u32` for each row, such as token ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ids {
    pub(crate) handle: Handle,
    pub(crate) rows: Rows,
}

/// A loss for each row of a value. A batch gives it its labels or targets.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Loss {
    pub(crate) handle: Handle,
    /// The index of the input that holds its labels or targets.
    pub(crate) targets: usize,
}
