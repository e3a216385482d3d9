//! What an optimizer is given to transform.

use std::ops::Range;

use flatshard_kernels::{Stream, View};

use crate::ParamSpec;

/// Whole matrices of one parameter's [direction](crate::Shard::direction), put together from all ranks' shards.
#[derive(Debug)]
pub struct Matrices<'a> {
    pub(crate) stream: &'a Stream,
    pub(crate) param: &'a ParamSpec,
    pub(crate) indices: Range<usize>,
    pub(crate) values: View<'a>,
    pub(crate) workspace: View<'a>,
}

impl Matrices<'_> {
    /// The stream to work on: that of [`Shard::stream`](crate::Shard::stream).
    pub fn stream(&self) -> &Stream {
        self.stream
    }

    /// The parameter.
    pub fn param(&self) -> &ParamSpec {
        self.param
    }

    /// Which of its matrices these are, such as some experts'. A parameter of two dimensions has only `0..1`.
    pub fn indices(&self) -> Range<usize> {
        self.indices.clone()
    }

    /// The matrices, one below the other, to change in place.
    pub fn values(&self) -> View<'_> {
        self.values
    }

    /// One row of bytes: as many as it [asked for](crate::Needs::whole_matrices), for each matrix.
    pub fn workspace(&self) -> View<'_> {
        self.workspace
    }
}
