//! One head of one sequence, between its strided matrix and fp32 panels.

use std::ptr::slice_from_raw_parts_mut;

use half::slice::HalfFloatSliceExt;

use super::panel::Panel;
use crate::ops::attention::problem::Shape;
use crate::ops::simd::LINE;
use crate::{DType, HostView, Scalar, bf16, f16};

/// The width of a panel whose rows are heads. The columns past a head's end hold zeros.
pub(super) fn padded_width(shape: Shape) -> usize {
    shape.head_dim.next_multiple_of(LINE)
}

pub(super) struct Head<'a> {
    view: &'a HostView,
    shape: Shape,
    /// The index of its first element in the view.
    origin: usize,
}

impl<'a> Head<'a> {
    /// # Safety
    /// While it lives, no other thread may write the rows that it loads, nor touch those that it stores.
    pub(super) unsafe fn new(view: &'a HostView, shape: Shape, batch: usize, head: usize) -> Self {
        assert!((batch + 1) * shape.seq <= view.rows && (head + 1) * shape.head_dim <= view.cols);
        Self { view, shape, origin: batch * shape.seq * view.stride + head * shape.head_dim }
    }

    fn row<T: Scalar>(&self, position: usize) -> *mut [T] {
        let start = self.view.pointer::<T>().wrapping_add(self.origin + position * self.view.stride);
        slice_from_raw_parts_mut(start, self.shape.head_dim)
    }

    /// Fills a panel with the rows from `first` on, and with zeros past the end of the sequence.
    pub(super) fn load(&self, first: usize, panel: &mut Panel) {
        for (position, row) in (first..).zip(panel.chunks_exact_mut(padded_width(self.shape))) {
            let to = &mut row[..self.shape.head_dim];
            // SAFETY: the row lies inside the view, and nothing writes it, as `new` was promised.
            unsafe {
                match self.view.dtype {
                    _ if position >= self.shape.seq => row.fill(0.0),
                    DType::BF16 => (*self.row::<bf16>(position)).convert_to_f32_slice(to),
                    DType::F16 => (*self.row::<f16>(position)).convert_to_f32_slice(to),
                    _ => to.copy_from_slice(&*self.row(position)),
                }
            }
        }
    }

    /// Stores a panel as the rows from `first` on, as far as the sequence goes.
    pub(super) fn store(&self, first: usize, panel: &Panel) {
        for (position, row) in (first..self.shape.seq).zip(panel.chunks_exact(padded_width(self.shape))) {
            let from = &row[..self.shape.head_dim];
            // SAFETY: the row lies inside the view, and nothing else touches it, as `new` was promised.
            unsafe {
                match self.view.dtype {
                    DType::BF16 => (*self.row::<bf16>(position)).convert_from_f32_slice(from),
                    DType::F16 => (*self.row::<f16>(position)).convert_from_f32_slice(from),
                    _ => (*self.row(position)).copy_from_slice(from),
                }
            }
        }
    }
}
