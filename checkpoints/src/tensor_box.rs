//! Boxes within a tensor, and where their elements lie in the tensor's row-major order.

use serde::{Deserialize, Serialize};

use crate::dtype::elements;

/// A box within a tensor: on each axis, `shape[axis]` indices from `offset[axis]` on.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct TensorBox {
    /// The index of its first element.
    pub offset: Vec<u64>,
    /// Its sides, outermost first.
    pub shape: Vec<u64>,
}

impl TensorBox {
    /// The box that is all of a tensor.
    pub fn whole(shape: &[u64]) -> Self {
        Self { offset: vec![0; shape.len()], shape: shape.to_vec() }
    }

    /// Its elements, if it has any and lies within a tensor of this shape. The methods below rely on both.
    pub(crate) fn elements_within(&self, tensor: &[u64]) -> Option<u64> {
        let fits = |axis: usize| self.offset[axis].checked_add(self.shape[axis]).is_some_and(|end| end <= tensor[axis]);
        let inside =
            self.offset.len() == tensor.len() && self.shape.len() == tensor.len() && (0..tensor.len()).all(fits);
        elements(&self.shape).filter(|&count| inside && count > 0)
    }

    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        (0..self.shape.len()).all(|axis| {
            self.offset[axis] < other.offset[axis] + other.shape[axis]
                && other.offset[axis] < self.offset[axis] + self.shape[axis]
        })
    }

    /// How many of the box's elements come before the tensor's element `flat`, which may be one past the last.
    pub(crate) fn count_before(&self, tensor: &[u64], mut flat: u64) -> u64 {
        let mut count = 0;
        let mut inner = 1;
        for axis in (0..tensor.len()).rev() {
            let index = flat % tensor[axis];
            flat /= tensor[axis];
            count = match index.checked_sub(self.offset[axis]) {
                None => 0,
                Some(index) if index < self.shape[axis] => index * inner + count,
                Some(_) => self.shape[axis] * inner,
            };
            inner *= self.shape[axis];
        }
        if flat > 0 { inner } else { count }
    }

    /// Where the box's element `index` lies in the tensor.
    pub(crate) fn flat_index(&self, tensor: &[u64], mut index: u64) -> u64 {
        let mut flat = 0;
        let mut stride = 1;
        for axis in (0..tensor.len()).rev() {
            flat += (self.offset[axis] + index % self.shape[axis]) * stride;
            index /= self.shape[axis];
            stride *= tensor[axis];
        }
        flat
    }

    /// The box's elements come in runs of this many that are neighbours in the tensor too.
    pub(crate) fn run_length(&self, tensor: &[u64]) -> u64 {
        let cut = (0..tensor.len()).rfind(|&axis| self.shape[axis] != tensor[axis]).unwrap_or(0);
        self.shape[cut..].iter().product()
    }
}
