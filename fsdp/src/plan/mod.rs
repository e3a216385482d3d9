//! Every buffer of a rank and its place, worked out without a device.

mod activations;
mod arena;
mod buffers;
mod peers;
mod placement;
mod pool;
mod region;
pub(crate) mod totals;
mod update;
mod waves;

use std::borrow::Cow;
use std::ops::Range;

use activations::Activations;
pub use arena::MemoryKind;
use arena::{Arena, Space};
use buffers::BufferPlanner;
pub(crate) use buffers::Buffers;
use flatshard_kernels::ops::FP8_MULTIPLE;
use flatshard_kernels::{DType, Result, ensure};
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
use crate::{MeshAxis, ModelSpec, Offload, Optimizer, Options, ParamId, ParamSpec, Precision, Visit, Wire};

/// Elements of the fp32 buffer through which 16-bit frozen weights and states get their values.
const STAGING: usize = 1 << 20;

/// The most 64-bit words of [`Plan::readout`].
const READOUT: usize = 1 << 17;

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

    pub(crate) fn for_rank(
        spec: ModelSpec,
        options: Options,
        ranks: usize,
        rank: usize,
        optimizer: impl Into<OptimizerNeeds>,
    ) -> Result<Self> {
        ensure!(ranks <= 1 << 24, "{ranks} ranks are more than the limit of 2^24");
        let optimizer = optimizer.into();
        optimizer.check(&spec)?;
        options.validate()?;
        let mesh = Mesh::new(&options, ranks, rank)?;
        let layout = Layout::new(&spec, &options, &mesh)?;
        // Scratch memory has the sizes that the largest boxes need, so that it lies alike on all ranks.
        let first = mesh.first_along_tensor();
        let largest =
            if first == mesh { Cow::Borrowed(&layout) } else { Cow::Owned(Layout::new(&spec, &options, &first)?) };
        let placements: Vec<_> = layout.buckets.iter().map(|bucket| Placements::new(bucket, &options, &mesh)).collect();
        let mut routes = [PassKind::Training, PassKind::Evaluation]
            .map(|pass| Route::new(&spec, &options, &mesh, &layout, &placements, pass));

        let mut arena = Arena::default();
        let planner = BufferPlanner {
            spec: &spec,
            options: &options,
            mesh: &mesh,
            layout: &layout,
            largest: &largest,
            optimizer: &optimizer,
        };
        let buffers =
            Vec::from_iter((0..placements.len()).map(|index| planner.take(&mut arena, index, placements[index])));
        let update_order = update_order(&layout, &routes[PassKind::Training as usize]);
        let update = UpdatePlan::new(&planner, &buffers, &update_order, &mut arena);

        let has_narrow_states = optimizer.states.iter().any(|state| state.dtype != DType::F32);
        let is_narrow = |buffers: &&Buffers| {
            buffers.main.region.dtype != DType::F32 || (has_narrow_states && buffers.grad.is_some())
        };
        let staging =
            buffers.iter().filter(is_narrow).map(|buffers| buffers.main.region.len.min(STAGING)).max().unwrap_or(0);

        let mut send = 0;
        let mut receive = 0;
        for (bucket, placements) in layout.buckets.iter().zip(&placements).filter(|(bucket, _)| bucket.trained) {
            if let Reduction::AllToAll(placement) = placements.reduction {
                if options.wire == Wire::Bf16 {
                    send = send.max(bucket.len);
                }
                if mesh.sharded_over(placement, bucket.kind).is_some() {
                    receive = receive.max(bucket.len);
                }
            }
        }

        let wire = if options.wire == Wire::Bf16 { DType::BF16 } else { DType::F32 };
        let matrices = largest.params.iter().chain(&largest.stacks).filter(|info| layout.buckets[info.bucket].trained);
        // Room for the matrix in its own type (bf16 for FP8), and for one row in any.
        let temporaries =
            matrices.map(|info| info.cols * (info.rows * layout.buckets[info.bucket].dtype.size().max(2)).max(4));
        let unfused = if options.fusion { 0 } else { temporaries.max().unwrap_or(0) };

        // Any sharded bucket fits, on the route or not, so that all weights can be streamed out.
        let sharded = layout.buckets.iter().zip(&placements).filter(|(_, placements)| placements.pools_weights());
        let sharded = sharded.map(|(bucket, _)| bucket.len * bucket.dtype.size());
        let pool = sharded.chain(routes.iter().map(|route| route.pool_bytes)).max().unwrap_or(0);

        let longest = spec.params.iter().map(ParamSpec::elements).max().unwrap_or(0);
        let readout = if ranks > 1 { longest.div_ceil(2).min(READOUT) } else { 0 };

        let mut transposes = vec![0; layout.scales];
        for info in &largest.params {
            if layout.buckets[info.bucket].dtype == DType::F8E4M3 && !placements[info.bucket].pools_weights() {
                transposes[info.scale] += info.padded_len();
            }
        }
        let transposes = transposes.into_iter().map(|len| arena.take(MemoryKind::ComputeWeights, DType::F8E4M3, len));

        let transposes = transposes.collect();
        let pool = arena.take(MemoryKind::Buckets, DType::U8, pool);
        let send = arena.take(MemoryKind::Buckets, wire, send);
        let receive = arena.take(MemoryKind::Buckets, wire, receive);
        let local_grads = peers::local_grads_len(&spec, &largest, &placements, &routes[PassKind::Training as usize]);
        let local_grads = arena.take(MemoryKind::Buckets, DType::F32, local_grads);
        let exchange = arena.take(MemoryKind::Buckets, DType::U8, exchange_bytes(&spec, &options));
        let totals = arena.take(MemoryKind::Scratch, DType::I64, totals::len(&spec));
        let scales = arena.take(MemoryKind::ComputeWeights, DType::F32, layout.scales * SCALE_STRIDE);
        let candidate_scales = arena.take(MemoryKind::Scratch, DType::F32, ranks * layout.scales * SCALE_STRIDE);
        let unfused = arena.take(MemoryKind::Scratch, DType::U8, unfused);
        let readout = arena.take(MemoryKind::Scratch, DType::I64, readout);
        let staging = arena.take(MemoryKind::Scratch, DType::F32, staging);

        let mut activations = Activations::place(&spec, &options, &mut arena, &mut routes)?;
        if spec.generates() {
            let buckets = layout.buckets.iter().zip(&placements);
            let bytes =
                buckets.map(|(bucket, placed)| placed.pools_weights().then(|| bucket.len * bucket.dtype.size()));
            activations.place_generation(&spec, bytes, pool, &mut arena);
        }

        let plan = Self {
            local_grads,
            exchange,
            transposes,
            pool,
            send,
            receive,
            totals,
            scales,
            candidate_scales,
            unfused,
            readout,
            staging,
            activations,
            arena,
            update_order,
            optimizer,
            update,
            routes,
            buffers,
            placements,
            layout,
            mesh,
            options,
            spec,
        };
        plan.check_peers().map(|()| plan)
    }

    /// The precision that it is planned for.
    pub fn precision(&self) -> Precision {
        self.options.precision
    }

    /// All that one rank allocates on its device.
    pub fn peak_memory_bytes(&self) -> usize {
        self.arena.end(Space::Device)
    }

    /// The bytes of one kind among those.
    pub fn memory_bytes(&self, kind: MemoryKind) -> usize {
        self.arena.bytes(Space::Device, kind)
    }

    /// All that one rank [offloads](Options::offload) to the host's memory.
    pub fn host_memory_bytes(&self) -> usize {
        self.arena.end(Space::Host)
    }

    /// The bytes of one kind among those.
    pub fn offloaded_bytes(&self, kind: MemoryKind) -> usize {
        self.arena.bytes(Space::Host, kind)
    }

    /// The size of a checkpoint's tensors.
    pub fn checkpoint_bytes(&self) -> u64 {
        self.saved_bytes(|_| true)
    }

    /// The part of that which is not offloaded. To save it, the ranks together need as much of their hosts' memory.
    pub fn snapshot_bytes(&self) -> u64 {
        self.saved_bytes(|is_offloaded| !is_offloaded)
    }

    fn saved_bytes(&self, counts: impl Fn(bool) -> bool) -> u64 {
        let bytes = |param: &ParamSpec| {
            let main = self.buffers[self.layout.params[param.index].bucket].main.region;
            let mut size = if counts(main.is_on_host()) { main.dtype.size() } else { 0 };
            if !param.frozen && counts(self.options.offloads(Offload::Optimizer)) {
                let states = self.optimizer.states.iter().filter(|state| state.is_of(param.index));
                size += states.map(|state| state.dtype.size()).sum::<usize>();
            }
            (param.elements() * size) as u64
        };
        self.spec.params.iter().filter(|param| !param.is_base).map(bytes).sum()
    }

    /// The share of all buckets' elements that is padding.
    pub fn padding(&self) -> f64 {
        let padded: usize = self.layout.buckets.iter().map(|bucket| bucket.len).sum();
        let used: usize = self.layout.params.iter().map(|info| info.range().len()).sum();
        (padded - used) as f64 / padded.max(1) as f64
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

fn update_order(layout: &Layout, route: &Route) -> Vec<usize> {
    let mut listed = vec![false; layout.buckets.len()];
    let used = route.visits.iter().flat_map(|planned| &planned.weights).map(|used| used.bucket);
    let all = used.chain(0..listed.len()).filter(|&bucket| layout.buckets[bucket].trained);
    all.filter(|&bucket| !std::mem::replace(&mut listed[bucket], true)).collect()
}
