//! Every buffer of a rank and its place, worked out without a device.

mod activations;
mod arena;
mod buffers;
mod build;
mod peers;
mod placement;
mod pool;
mod region;
mod sizes;
pub(crate) mod totals;
mod update;
mod waves;

use std::ops::Range;

use activations::Activations;
use arena::Arena;
pub use arena::MemoryKind;
pub(crate) use buffers::Buffers;
use flatshard_kernels::ops::FP8_MULTIPLE;
use flatshard_kernels::{DType, Result};
pub(crate) use peers::exchange_bytes;
pub(crate) use placement::{Placements, Reduction};
pub(crate) use pool::{BucketUse, PassKind, Route, VisitPlan};
pub(crate) use region::{BucketSlice, HOST_START, Region};
pub(crate) use update::{Chunk, Stage, UpdatePlan, Wave};
pub(crate) use waves::Job;

use crate::ids::Handle;
use crate::layout::{Layout, ParamInfo, Piece};
use crate::mesh::{Axis, Mesh, ParamKind, Placement};
use crate::optimizer::OptimizerNeeds;
use crate::{MeshAxis, ModelSpec, Optimizer, Options, ParamId, Precision, Visit};

/// The fp32 elements from one FP8 scale to the next.
pub(crate) const SCALE_STRIDE: usize = FP8_MULTIPLE / size_of::<f32>();

/// The memory and traffic of each rank, for a model that need not fit on this machine.
///
/// An engine allocates exactly this, once. What CUDA's own libraries take comes on top.
///
/// ```
/// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
/// let mut spec = ModelSpec::new();
/// for layer in 0..64 {
///     let unit = spec.unit(format!("layers.{layer}"));
///     spec.param(unit, format!("layers.{layer}.weight"), [32_768, 32_768], Init::normal(0.02));
/// }
/// // 2³⁶ parameters on 512 ranks, with AdamW's two moments of 4 bytes.
/// let plan = Plan::new(&spec, &Options::new().precision(Precision::Bf16), 512, 2)?;
/// assert_eq!(plan.memory_bytes(MemoryKind::OptimizerState), 1 << 30);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Plan {
    pub(crate) spec: ModelSpec,
    pub(crate) options: Options,
    pub(crate) mesh: Mesh,
    pub(crate) layout: Layout,
    pub(crate) placements: Vec<Placements>,
    pub(crate) buffers: Vec<Buffers>,
    routes: [Route; 2],
    /// The trained buckets, in the order in which the next step needs their weights.
    pub(crate) update_order: Vec<usize>,
    pub(crate) optimizer: OptimizerNeeds,
    pub(crate) update: UpdatePlan,
    pub(crate) pool: Region,
    /// A bucket rounded for the wire, and the slices received for one.
    pub(crate) send: Region,
    pub(crate) receive: Region,
    /// Gradients that are written here, and then added to their owners.
    pub(crate) local_grads: Region,
    /// Two slots through which a visit's collectives go to its peers. See Note [Activations between peers].
    pub(crate) exchange: Region,
    pub(crate) totals: Region,
    /// The scales of FP8 weights, and a row of them for every rank's own part.
    pub(crate) scales: Region,
    pub(crate) candidate_scales: Region,
    /// For each of those scales, room for its matrix's transpose. It is empty if the matrix is sharded.
    pub(crate) transposes: Vec<Region>,
    pub(crate) unfused: Region,
    pub(crate) staging: Region,
    /// Where the parts of a parameter are put together for a caller who reads it.
    pub(crate) readout: Region,
    pub(crate) activations: Activations,
    arena: Arena,
}

impl Plan {
    /// Plans for this many ranks, and an optimizer with this many fp32 values per element: 2 for AdamW.
    pub fn new(spec: &ModelSpec, options: &Options, ranks: usize, optimizer_states: usize) -> Result<Self> {
        Self::for_rank(spec.clone(), options.clone(), ranks, 0, optimizer_states)
    }

    /// The same for an optimizer whose states may be of other types, or which needs whole matrices.
    pub fn for_optimizer(spec: &ModelSpec, options: &Options, ranks: usize, optimizer: &dyn Optimizer) -> Result<Self> {
        Self::for_rank(spec.clone(), options.clone(), ranks, 0, OptimizerNeeds::of(optimizer, spec))
    }

    /// The precision that it is planned for.
    pub fn precision(&self) -> Precision {
        self.options.precision
    }

    pub(crate) fn route(&self, pass: PassKind) -> &Route {
        &self.routes[pass as usize]
    }

    pub(crate) fn fp8_buckets(&self) -> impl Iterator<Item = usize> {
        (0..self.layout.buckets.len()).filter(|&bucket| self.layout.buckets[bucket].dtype == DType::F8E4M3)
    }

    pub(crate) fn own_candidate_scales(&self) -> Region {
        self.candidate_scales.slice(self.mesh.range(Placement::FullShard, ParamKind::Dense, self.candidate_scales.len))
    }

    /// All on the device that is not an activation.
    pub(crate) fn engine_memory(&self) -> Region {
        Region { offset: 0, len: self.activations.all.offset, dtype: DType::U8 }
    }

    pub(crate) fn host_memory(&self) -> Region {
        Region { offset: HOST_START, len: self.host_memory_bytes(), dtype: DType::U8 }
    }

    /// This rank's part of a bucket.
    pub(crate) fn range(&self, bucket: usize, placement: Placement) -> Range<usize> {
        let bucket = &self.layout.buckets[bucket];
        self.mesh.range(placement, bucket.kind, bucket.len)
    }

    /// The parts of a bucket's parameters that lie in a range of it.
    pub(crate) fn pieces(&self, bucket: usize, within: Range<usize>) -> impl Iterator<Item = Piece> {
        self.layout.buckets[bucket].params.iter().filter_map(move |&param| self.layout.piece(param, &within))
    }

    /// The part of a parameter that this rank owns, and so saves.
    pub(crate) fn owned_piece(&self, param: usize) -> Option<Piece> {
        self.layout.piece(param, &self.range(self.layout.params[param].bucket, Placement::FullShard))
    }

    /// Whether to choose matmuls for a GPU on which collectives hold some SMs in every round. That choice changes bits, so
    /// in deterministic mode it may not follow from the ranks.
    pub(crate) fn has_collectives_beside_matmuls(&self, visit: Visit) -> bool {
        let in_every_round =
            |placements: &Placements| matches!(placements.reduction, Reduction::ReduceScatter | Reduction::AllToAll(_));
        // Gradients are most of the engine's traffic, so in a forward pass the SMs are free for most of the time.
        let reduces = matches!(visit, Visit::Backward(_)) && self.placements.iter().any(in_every_round);
        let has_own = self.axes_of(visit).any(|axis| axis == MeshAxis::Tensor) && self.exchange.len == 0;
        self.options.overlap && !self.options.deterministic && (reduces || has_own)
    }

    /// The axes with other ranks along which a visit may run collectives.
    pub(crate) fn axes_of(&self, visit: Visit) -> impl Iterator<Item = MeshAxis> {
        let unit = self.spec.unit_spec(visit.unit()).ok();
        let is_declared = move |axis| unit.is_some_and(|unit| unit.communicates_along(axis));
        MeshAxis::IN_VISITS.into_iter().filter(move |&axis| self.mesh.size(Axis::Along(axis)) > 1 && is_declared(axis))
    }

    /// Where a parameter, or several adjacent ones, lie in their bucket.
    pub(crate) fn param_info(&self, param: ParamId) -> Result<ParamInfo> {
        self.spec.members(param)?;
        Ok(match param.0 {
            Handle::Single(index) => self.layout.params[index],
            Handle::Stack(index) => self.layout.stacks[index],
        })
    }

    /// The whole bucket of weights that a visit reads.
    pub(crate) fn weights(&self, used: &BucketUse) -> Region {
        let dtype = self.layout.buckets[used.bucket].dtype;
        self.pooled(used, dtype).unwrap_or(self.buffers[used.bucket].weights.region)
    }

    /// The whole gradient bucket that a visit writes, or this rank's shard if the visit adds into the owners'.
    pub(crate) fn grad(&self, used: &BucketUse) -> Region {
        self.pooled(used, DType::F32).unwrap_or_else(|| self.main_grad_on_device(used).region)
    }

    /// During a use and the reduction that follows it.
    pub(crate) fn main_grad_on_device(&self, used: &BucketUse) -> BucketSlice {
        let mut slice = self.main_grad(used.bucket);
        if let Some(offset) = used.staged {
            slice.region.offset = self.pool.offset + offset;
        }
        slice
    }

    pub(crate) fn main_grad(&self, trained_bucket: usize) -> BucketSlice {
        self.buffers[trained_bucket].grad.expect("only trained buckets are asked for their gradient")
    }

    fn pooled(&self, used: &BucketUse, dtype: DType) -> Option<Region> {
        let len = self.layout.buckets[used.bucket].len;
        used.pooled.map(|offset| Region { offset: self.pool.offset + offset, len, dtype })
    }

    pub(crate) fn unit_name(&self, bucket: usize) -> &str {
        &self.spec.units[self.layout.buckets[bucket].unit.0].name
    }
}
