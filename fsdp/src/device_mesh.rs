//! The mesh as a program sees it.

use std::fmt;
use std::ops::Range;

use flatshard_collectives::World;
use flatshard_kernels::Result;

use crate::Options;
use crate::boxes::share;
use crate::mesh::{Axis, Mesh};

/// One of the ways in which ranks differ. The first four number the ranks, from the slowest to the fastest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum MeshAxis {
    /// Other data, and a copy of the model: [`Options::replicas`].
    Replica,
    /// Other data, and other shards. It takes the ranks that the others leave.
    Shard,
    /// Other tokens of the same micro-batch: [`Options::context_parallel`].
    Context,
    /// Other parts of the same matrices: [`Options::tensor_parallel`].
    Tensor,
    /// Other experts: [`Options::expert_groups`]. It cuts a replica's ranks a second way.
    Expert,
}

impl MeshAxis {
    /// Those along which a visit may run collectives.
    pub(crate) const IN_VISITS: [Self; 3] = [Self::Context, Self::Tensor, Self::Expert];

    /// Its name in lower case.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replica => "replica",
            Self::Shard => "shard",
            Self::Context => "context",
            Self::Tensor => "tensor",
            Self::Expert => "expert",
        }
    }
}

impl fmt::Display for MeshAxis {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One rank's place among all.
///
/// Ranks with the same [`data_parallel_rank`](Self::data_parallel_rank) work on each micro-batch together, so give
/// them the same data, and have them count the same tokens. The engine counts those once.
///
/// ```
/// # use {flatshard_collectives::*, flatshard_fsdp::*};
/// let places = World::run_threads(4, |world| {
///     let mesh = DeviceMesh::new(&Options::new().tensor_parallel(2), world)?;
///     Ok((mesh.data_parallel_rank(), mesh.share(MeshAxis::Tensor, 5)))
/// });
/// assert_eq!(places, [Ok((0, 0..3)), Ok((0, 3..5)), Ok((1, 0..3)), Ok((1, 3..5))]);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeviceMesh(pub(crate) Mesh);

impl DeviceMesh {
    /// That of an engine with these options: [`Fsdp::mesh`](crate::Fsdp::mesh), before there is one.
    pub fn new(options: &Options, world: &World) -> Result<Self> {
        Mesh::new(options, world.size(), world.rank()).map(Self)
    }

    /// The ranks along an axis.
    pub fn size(&self, axis: MeshAxis) -> usize {
        self.0.size(Axis::Along(axis))
    }

    /// This rank's place among them.
    pub fn index(&self, axis: MeshAxis) -> usize {
        self.0.index(axis)
    }

    /// This rank's part of `len` things that are cut along an axis. Where they do not divide, the first get one more.
    pub fn share(&self, axis: MeshAxis, len: usize) -> Range<usize> {
        self.share_of(axis, self.index(axis), len)
    }

    /// The same for the rank at `index`.
    pub fn share_of(&self, axis: MeshAxis, index: usize, len: usize) -> Range<usize> {
        share(len, self.size(axis), index)
    }

    /// The ranks that work on each micro-batch together: those of a context × tensor group.
    pub fn model_parallel_size(&self) -> usize {
        self.0.model_parallel_size()
    }

    /// Into how many parts the data is cut.
    pub fn data_parallel_size(&self) -> usize {
        self.size(MeshAxis::Replica) * self.size(MeshAxis::Shard)
    }

    /// Which of those this rank works on.
    pub fn data_parallel_rank(&self) -> usize {
        self.0.rank() / self.0.model_parallel_size()
    }
}
