//! Makes a plan: the size of each buffer, and their order in the arena.

use std::borrow::Cow;

use flatshard_kernels::{DType, Result, ensure};

use super::activations::Activations;
use super::arena::{Arena, MemoryKind};
use super::buffers::{BufferPlanner, Buffers};
use super::peers::{exchange_bytes, local_grads_len};
use super::{PassKind, Placements, Plan, Reduction, Region, Route, SCALE_STRIDE, UpdatePlan, totals};
use crate::layout::Layout;
use crate::mesh::Mesh;
use crate::optimizer::OptimizerNeeds;
use crate::{ModelSpec, Options, ParamSpec, Wire};

/// Elements of the fp32 buffer through which 16-bit frozen weights and states get their values.
const STAGING: usize = 1 << 20;

/// The most 64-bit words of [`Plan::readout`].
const READOUT: usize = 1 << 17;

impl Plan {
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
        let training = &routes[PassKind::Training as usize];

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
        let update_order = update_order(&layout, training);
        let update = UpdatePlan::new(&planner, &buffers, &update_order, &mut arena);

        let transposes = planner.take_transposes(&mut arena, &placements);
        // Any sharded bucket fits, on the route or not, so that all weights can be streamed out.
        let largest_bucket = pooled_bytes(&layout, &placements).flatten().max().unwrap_or(0);
        let pool_bytes = routes.iter().map(|route| route.pool_bytes).fold(largest_bucket, usize::max);
        let pool = arena.take(MemoryKind::Buckets, DType::U8, pool_bytes);
        let [send, receive] = planner.take_wire_buffers(&mut arena, &placements);
        let local_grads = local_grads_len(&spec, &largest, &placements, training);
        let local_grads = arena.take(MemoryKind::Buckets, DType::F32, local_grads);
        let exchange = arena.take(MemoryKind::Buckets, DType::U8, exchange_bytes(&spec, &options));
        let totals = arena.take(MemoryKind::Scratch, DType::I64, totals::len(&spec));
        let scales = arena.take(MemoryKind::ComputeWeights, DType::F32, layout.scales * SCALE_STRIDE);
        let candidate_scales = arena.take(MemoryKind::Scratch, DType::F32, ranks * layout.scales * SCALE_STRIDE);
        let unfused = arena.take(MemoryKind::Scratch, DType::U8, planner.unfused_bytes());
        let readout = arena.take(MemoryKind::Scratch, DType::I64, planner.readout_len());
        let staging = arena.take(MemoryKind::Scratch, DType::F32, planner.staging_len(&buffers));

        let mut activations = Activations::place(&spec, &options, &mut arena, &mut routes)?;
        if spec.generates() {
            activations.place_generation(&spec, pooled_bytes(&layout, &placements), pool, &mut arena);
        }

        let plan = Self {
            spec,
            options,
            mesh,
            layout,
            placements,
            buffers,
            routes,
            update_order,
            optimizer,
            update,
            pool,
            send,
            receive,
            local_grads,
            exchange,
            totals,
            scales,
            candidate_scales,
            transposes,
            unfused,
            staging,
            readout,
            activations,
            arena,
        };
        plan.check_peers()?;
        Ok(plan)
    }
}

impl BufferPlanner<'_> {
    fn take_transposes(&self, arena: &mut Arena, placements: &[Placements]) -> Vec<Region> {
        let mut lens = vec![0; self.layout.scales];
        for info in &self.largest.params {
            if self.layout.buckets[info.bucket].dtype == DType::F8E4M3 && !placements[info.bucket].pools_weights() {
                lens[info.scale] += info.padded_len();
            }
        }
        lens.into_iter().map(|len| arena.take(MemoryKind::ComputeWeights, DType::F8E4M3, len)).collect()
    }

    /// [`Plan::send`] and [`Plan::receive`].
    fn take_wire_buffers(&self, arena: &mut Arena, placements: &[Placements]) -> [Region; 2] {
        let is_rounded = self.options.wire == Wire::Bf16;
        let mut send = 0;
        let mut receive = 0;
        for (bucket, placements) in self.layout.buckets.iter().zip(placements).filter(|(bucket, _)| bucket.trained) {
            let Reduction::AllToAll(placement) = placements.reduction else { continue };
            if is_rounded {
                send = send.max(bucket.len);
            }
            if self.mesh.sharded_over(placement, bucket.kind).is_some() {
                receive = receive.max(bucket.len);
            }
        }
        let dtype = if is_rounded { DType::BF16 } else { DType::F32 };
        [send, receive].map(|len| arena.take(MemoryKind::Buckets, dtype, len))
    }

    /// Room for any matrix in its own type (bf16 for FP8), and for one of its rows in fp32.
    fn unfused_bytes(&self) -> usize {
        if self.options.fusion {
            return 0;
        }
        let mut bytes = 0;
        for info in self.largest.params.iter().chain(&self.largest.stacks) {
            let bucket = &self.layout.buckets[info.bucket];
            if bucket.trained {
                let matrix = info.rows * info.cols * bucket.dtype.size().max(DType::BF16.size());
                bytes = bytes.max(matrix).max(info.cols * DType::F32.size());
            }
        }
        bytes
    }

    /// Two fp32 values go into each word.
    fn readout_len(&self) -> usize {
        let longest = self.spec.params.iter().map(ParamSpec::elements).max().unwrap_or(0);
        if self.mesh.world_size() > 1 { longest.div_ceil(2).min(READOUT) } else { 0 }
    }

    fn staging_len(&self, buffers: &[Buffers]) -> usize {
        let has_narrow_states = self.optimizer.states.iter().any(|state| state.dtype != DType::F32);
        let is_narrow = |buffers: &&Buffers| {
            buffers.main.region.dtype != DType::F32 || (has_narrow_states && buffers.grad.is_some())
        };
        buffers.iter().filter(is_narrow).map(|buffers| buffers.main.region.len.min(STAGING)).max().unwrap_or(0)
    }
}

/// For each bucket: the size of its weights, if they must be gathered or uploaded.
fn pooled_bytes(layout: &Layout, placements: &[Placements]) -> impl Iterator<Item = Option<usize>> {
    layout.buckets.iter().zip(placements).map(|(bucket, placed)| placed.pools_weights().then(|| bucket.bytes()))
}

fn update_order(layout: &Layout, route: &Route) -> Vec<usize> {
    let on_route = route.visits.iter().flat_map(|planned| &planned.weights).map(|used| used.bucket);
    let mut is_listed = vec![false; layout.buckets.len()];
    let mut order = Vec::new();
    for bucket in on_route.chain(0..layout.buckets.len()) {
        if layout.buckets[bucket].trained && !is_listed[bucket] {
            is_listed[bucket] = true;
            order.push(bucket);
        }
    }
    order
}
