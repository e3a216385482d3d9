//! The check that ranks which share their micro-batches are given the same ones. It costs no wait.
//!
//! Only one of them counts a replicated gradient, so the others' data would otherwise be lost in silence.

use std::cell::Cell;
use std::hash::{Hash, Hasher};

use flatshard_kernels::{Error, ErrorKind};
use xxhash_rust::xxh3::Xxh3;

use crate::mesh::{Mesh, ParamKind};

/// A running hash of one pass's inputs.
#[derive(Default)]
pub(super) struct Inputs(Cell<u64>);

impl Inputs {
    pub(super) fn add(&self, input: &(impl Hash + ?Sized)) {
        let mut hasher = Xxh3::with_seed(self.0.get());
        input.hash(&mut hasher);
        self.0.set(hasher.finish());
    }

    /// A number whose sum over those ranks is 0 if their inputs were the same, and almost never otherwise.
    pub(super) fn take_checksum(&self, mesh: &Mesh) -> i64 {
        // 32 bits, so that no sum overflows.
        let hash = i64::from(self.0.take() as u32);
        if mesh.counts_replicated(ParamKind::Dense) { -hash * (mesh.model_parallel_size() as i64 - 1) } else { hash }
    }
}

pub(super) fn differ(what: impl std::fmt::Display) -> Error {
    let remedy = "they work on each micro-batch together, so choose the data by `DeviceMesh::data_parallel_rank`, \
                  or give the data loader its `mesh`";
    Error::new(ErrorKind::Mismatch, format_args!("ranks of one tensor or context group {what}: {remedy}"))
}
