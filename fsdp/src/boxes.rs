//! What one rank holds of a tensor: all of it, or some boxes that lie side by side along one dimension.
//!
//! Visits see those boxes joined along that dimension, and buckets shard that as one flat range. An index into it is
//! *local*. Everything outside the engine, such as a checkpoint or a source of weights, counts through the whole tensor.

use std::ops::Range;

use flatshard_checkpoints::TensorBox;

use crate::mesh::{Axis, Mesh};
use crate::{MeshAxis, ParamSpec};

/// Part `index` of `len` things in `parts` parts. The first are the largest.
pub(crate) fn share(len: usize, parts: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (len / parts) + index.min(len % parts);
    start(index)..start(index + 1)
}

/// The tensor is taken as `[outer, size, inner]`, and the rank holds some `ranges` of the middle dimension.
#[derive(Clone, Debug)]
pub(crate) struct Boxes {
    /// `None` if the rank holds all, which is then taken as `[1, elements, 1]`.
    dim: Option<usize>,
    size: usize,
    inner: usize,
    ranges: Vec<Range<usize>>,
}

/// Local elements that are neighbours in the whole tensor too.
pub(crate) struct Run {
    /// Counted from the first local element that was asked for.
    pub(crate) offsets: Range<usize>,
    pub(crate) in_tensor: Range<usize>,
    /// The box that they lie in.
    pub(crate) in_box: usize,
}

impl Boxes {
    pub(crate) fn new(param: &ParamSpec, mesh: &Mesh) -> Self {
        let (axis, dim, sections) = match &param.split {
            Some(split) => (MeshAxis::Tensor, split.dim, &split.sections[..]),
            None if param.experts => (MeshAxis::Expert, 0, &param.shape[..1]),
            None => return Self::whole(param),
        };
        let parts = mesh.size(Axis::Along(axis));
        if parts == 1 {
            return Self::whole(param);
        }
        let mut size = 0;
        let mut ranges = Vec::new();
        for &section in sections {
            let own = share(section, parts, mesh.index(axis));
            ranges.push(size + own.start..size + own.end);
            size += section;
        }
        Self { dim: Some(dim), size, inner: param.shape[dim + 1..].iter().product(), ranges }
    }

    fn whole(param: &ParamSpec) -> Self {
        let all = 0..param.elements();
        Self { dim: None, size: all.end, inner: 1, ranges: vec![all] }
    }

    /// The shape of the boxes when they are joined, for a tensor of this `shape`.
    pub(crate) fn local_shape(&self, shape: &[usize]) -> Vec<usize> {
        let mut local = shape.to_vec();
        if let Some(dim) = self.dim {
            local[dim] = self.ranges.iter().map(Range::len).sum();
        }
        local
    }

    /// The local elements for each index of the outer dimensions.
    fn stripe(&self) -> usize {
        self.ranges.iter().map(Range::len).sum::<usize>() * self.inner
    }

    /// Where some local elements lie in the whole tensor, in ascending order.
    pub(crate) fn runs(&self, local: Range<usize>) -> impl Iterator<Item = Run> {
        let stripe = self.stripe().max(1);
        let Range { start: first, end: last } = local;
        (first / stripe..last.div_ceil(stripe)).flat_map(move |outer| {
            let mut next = outer * stripe;
            self.ranges.iter().enumerate().filter_map(move |(in_box, range)| {
                let begins = next;
                next += range.len() * self.inner;
                let wanted = begins.max(first)..next.min(last);
                let start = (outer * self.size + range.start) * self.inner + wanted.start - begins;
                (!wanted.is_empty()).then(|| Run {
                    offsets: wanted.start - first..wanted.end - first,
                    in_tensor: start..start + wanted.len(),
                    in_box,
                })
            })
        })
    }

    /// Some local elements, picked from a `whole` tensor.
    pub(crate) fn pick(&self, whole: &[f32], local: Range<usize>) -> Vec<f32> {
        self.runs(local).flat_map(|run| &whole[run.in_tensor]).copied().collect()
    }

    /// How many local elements come before this one of the whole tensor.
    pub(crate) fn count_before(&self, in_tensor: usize) -> usize {
        (0..self.ranges.len()).map(|in_box| self.count_in_box_before(in_box, in_tensor)).sum()
    }

    /// The same for the elements of one box.
    pub(crate) fn count_in_box_before(&self, in_box: usize, in_tensor: usize) -> usize {
        let range = &self.ranges[in_box];
        let whole_stripe = (self.size * self.inner).max(1);
        let len = range.len() * self.inner;
        in_tensor / whole_stripe * len + (in_tensor % whole_stripe).saturating_sub(range.start * self.inner).min(len)
    }

    /// Each box as a checkpoint describes it.
    pub(crate) fn tensor_boxes(&self, shape: &[u64]) -> impl Iterator<Item = TensorBox> {
        self.ranges.iter().map(move |range| {
            let mut tensor_box = TensorBox::whole(shape);
            if let Some(dim) = self.dim {
                tensor_box.offset[dim] = range.start as u64;
                tensor_box.shape[dim] = range.len() as u64;
            }
            tensor_box
        })
    }
}
