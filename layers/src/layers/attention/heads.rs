//! Which heads a rank attends with, under tensor and context parallelism.
//!
//! Query heads are dealt out in equal runs: first to the tensor ranks, and each one's to its context ranks. Where those
//! do not divide, the last runs are filled up with copies of a head, whose results are dropped.
//!
//! A rank also needs the key and value heads of its queries. It may share those with other ranks, and repeats one where
//! that gives each the same number of queries.

use std::ops::Range;

use flatshard_fsdp::{DeviceMesh, MeshAxis};
use flatshard_kernels::{Result, ensure};

use super::AttentionConfig;
use crate::options::ModelOptions;
use crate::parallel::sizes_that_divide;

#[derive(Clone, Copy, Debug)]
pub(super) struct Heads {
    /// A rank's query heads.
    pub own: usize,
    /// Its key heads, and its value heads.
    pub own_kv: usize,
    /// The query heads of all ranks in its context group.
    pub of_context_group: usize,
    /// The layer's query heads for each key head.
    group: usize,
}

impl Heads {
    pub fn new(config: &AttentionConfig, options: &ModelOptions) -> Result<Self> {
        let heads = config.num_heads;
        let tensor = options.tensor_parallel;
        ensure!(
            heads.is_multiple_of(tensor),
            "{heads} query heads do not divide by a tensor-parallel size of {tensor}; the sizes that work are {}",
            sizes_that_divide(heads)
        );
        let of_context_group = heads / tensor;
        let own = of_context_group.div_ceil(options.context_parallel);
        let group = heads / config.num_kv_heads;
        let divides_all = |size: &usize| [group, own, of_context_group].iter().all(|count| count.is_multiple_of(*size));
        let own_group = (1..=group).rfind(divides_all).unwrap_or(1);
        Ok(Self { own, own_kv: own / own_group, of_context_group, group })
    }

    /// The first query head of the rank in this one's context group that has this index.
    pub fn first(self, mesh: DeviceMesh, context_index: usize) -> usize {
        mesh.index(MeshAxis::Tensor) * self.of_context_group + context_index * self.own
    }

    /// That rank's query heads, in runs.
    pub fn queries(self, mesh: DeviceMesh, context_index: usize) -> Vec<Range<usize>> {
        runs(self.each_query(mesh, context_index))
    }

    /// The same for its key heads.
    pub fn keys(self, mesh: DeviceMesh, context_index: usize) -> Vec<Range<usize>> {
        runs(self.each_query(mesh, context_index).step_by(self.own / self.own_kv).map(|query| query / self.group))
    }

    fn each_query(self, mesh: DeviceMesh, context_index: usize) -> impl Iterator<Item = usize> {
        let first = self.first(mesh, context_index);
        let last_real = self.first(mesh, 0) + self.of_context_group - 1;
        (first..first + self.own).map(move |head| head.min(last_real))
    }
}

fn runs(heads: impl Iterator<Item = usize>) -> Vec<Range<usize>> {
    let mut runs: Vec<Range<usize>> = Vec::new();
    for head in heads {
        match runs.last_mut() {
            Some(run) if run.end == head => run.end += 1,
            _ => runs.push(head..head + 1),
        }
    }
    runs
}
