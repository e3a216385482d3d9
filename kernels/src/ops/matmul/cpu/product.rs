//! A product's operands, and how its sides are cut.

use std::ops::Range;

use super::pack::Factor;
use crate::Write;
use crate::ops::rows::Rows;

/// The most terms that are summed in registers.
pub(super) const DEPTH: usize = 288;

/// A checked product inside a queued job.
pub(super) struct Product {
    pub(super) left: Factor,
    pub(super) right: Factor,
    pub(super) depth: usize,
    pub(super) out: Rows,
    pub(super) write: Write,
}

impl Product {
    /// The terms that a pass adds. They follow from the depth alone, so neither threads nor vectors change a bit.
    pub(super) fn stretch(&self, pass: usize) -> Range<usize> {
        let passes = self.depth.div_ceil(DEPTH);
        edge(self.depth, passes, pass)..edge(self.depth, passes, pass + 1)
    }
}

/// Where part `index` of a side starts. The first part is the largest.
pub(super) fn edge(len: usize, parts: usize, index: usize) -> usize {
    (len.div_ceil(16) * index).div_ceil(parts).saturating_mul(16).min(len)
}
