//! Handles on activation memory, and that memory once an engine has allocated it.

use flatshard_fsdp::{ActivationId, Fsdp};
use flatshard_kernels::{Result, Stream, Tensor, View, ops};

use crate::handles::Rows;
use crate::parallel::Scope;

/// A contiguous matrix within one of the model's allocations. [`Context::view`](crate::Context::view) lends it.
#[derive(Clone, Copy, Debug)]
pub struct Buffer {
    pub(crate) allocation: usize,
    /// In elements.
    pub(crate) offset: usize,
    /// In a full micro-batch.
    pub(crate) rows: usize,
    pub(crate) cols: usize,
    /// What decides how many of its rows a micro-batch uses.
    pub(crate) per: Rows,
    pub(crate) scope: Scope,
}

impl Buffer {
    /// In a full micro-batch.
    pub(crate) fn len(self) -> usize {
        self.rows.saturating_mul(self.cols)
    }
}

/// The allocation that is zeroed at the start of each micro-batch.
pub(crate) const ZEROED: usize = 0;

/// The memory of all of a model's buffers.
#[derive(Debug)]
pub(crate) struct Buffers {
    allocations: Vec<Tensor>,
}

impl Buffers {
    /// Takes the allocations that the builder declared from their engine.
    pub fn new(ids: &[ActivationId], fsdp: &Fsdp) -> Result<Self> {
        let allocations = ids.iter().map(|&id| fsdp.activation(id)).collect::<Result<_>>()?;
        Ok(Self { allocations })
    }

    /// A buffer in its declared shape.
    pub fn whole(&self, buffer: Buffer) -> Result<View<'_>> {
        self.matrix(buffer, buffer.rows, buffer.cols)
    }

    /// The start of a buffer, in a shape that fits into it.
    pub fn matrix(&self, buffer: Buffer, rows: usize, cols: usize) -> Result<View<'_>> {
        let allocation = self.allocations[buffer.allocation].view();
        let elements = allocation.slice(buffer.offset..buffer.offset + buffer.rows * buffer.cols)?;
        elements.slice(0..rows * cols)?.reshape(rows, cols)
    }

    /// At the start of each micro-batch. See Note [The writer fits the FP8 scale].
    pub fn reset_fp8_scales(&self, stream: &Stream) -> Result<()> {
        let scales = self.allocations[ZEROED].view();
        if scales.is_empty() { Ok(()) } else { ops::fill(stream, scales, 0.0) }
    }
}
