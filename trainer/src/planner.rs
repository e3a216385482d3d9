//! Chooses the flags that only trade memory for speed, where a job on GPUs leaves them out. Nothing is timed.

use std::cmp::Reverse;

use flatshard_fsdp::{Keep, OuterStrategy, Strategy, Transport};
use flatshard_kernels::Result;

use crate::meshes::{EXPERT_SIZE, changed_sizes, meshes, most_expert_groups};
use crate::{Job, JobEstimate};

/// The share of the memory that a choice may take, CUDA's libraries included.
pub(crate) const USABLE_SHARE: f64 = 0.95;
/// Ways that are within this factor of the fastest count as equally fast, and the smallest of them is taken.
const EQUALLY_FAST: f64 = 1.01;
/// Larger micro-batches are no faster.
const MOST_TOKENS: usize = 32_768;

const MICRO_BATCH_SIZE: &str = "--micro-batch-size";
const STRATEGY: &str = "--data-parallel-sharding-strategy";
const KEEP_GATHERED: &str = "--keep-gathered";
const REPLICAS: &str = "--replicas";
const OUTER_STRATEGY: &str = "--outer-dp-sharding-strategy";
const RECOMPUTE: &str = "--recompute";
const OFFLOAD: &str = "--offload";

/// What a job runs on.
#[derive(Clone, Copy, Debug)]
pub struct Cluster {
    /// How many nodes share the ranks.
    pub nodes: usize,
    /// The bytes that each rank may use.
    pub memory: usize,
    /// Those of the host that each may offload to.
    pub host_memory: usize,
}

impl Cluster {
    /// The job with the fastest of those flags that fit, or with the leanest if none do. It keeps the global batch.
    pub fn choose(self, job: &Job) -> Result<Job> {
        let chosen = self.choose_with(job, !job.settings.is_given(OFFLOAD))?;
        self.with_most_samples_at_once(chosen)
    }

    /// Generation gets the memory that training leaves.
    fn with_most_samples_at_once(self, job: Job) -> Result<Job> {
        if !job.on_gpu || job.settings.objective.samples_at_once.is_some() {
            return Ok(job);
        }
        for size in job.sizes_at_once() {
            let mut larger = job.clone();
            larger.settings.objective.samples_at_once = Some(size);
            let way = JobEstimate::of_memory(larger)?;
            if self.has_margin(&way) {
                return Ok(way.job);
            }
        }
        Ok(job)
    }

    /// Widens the search only as far as it must: to recomputation, then to another mesh, then to offload.
    pub(crate) fn choose_with(self, job: &Job, may_offload: bool) -> Result<Job> {
        if !job.on_gpu {
            return Ok(job.clone());
        }
        let mut job = job.clone();
        job.settings.run.global_batch_size = Some(job.global_batch_size());
        let mut ways = self.ways(&job)?;
        // Whoever gives a micro-batch size may mean to fill the memory.
        let is_tuned = job.settings.run.micro_batch_size.is_some();
        let fits = |way: &JobEstimate| self.has_margin(way) || (is_tuned && self.fits(way));
        let is_short_of_memory = !ways.iter().any(fits);
        let may_add_recompute = is_short_of_memory
            && !job.settings.is_given(RECOMPUTE)
            && !job.settings.engine.recompute()
            && !job.only_evaluates;
        let mut variants = vec![job.clone()];
        if may_add_recompute {
            job.settings.engine.recompute = true;
            ways.extend(self.ways(&job)?);
            variants.push(job.clone());
        }

        // The mesh changes FP8's scales and deterministic mode's bits, as the micro-batch size does.
        let has_idle_ranks = job.global_batch_size() < job.data_parallel_size();
        if (is_short_of_memory || has_idle_ranks) && !job.depends_on_mesh() {
            ways.extend(self.ways_on_best_mesh(&variants)?);
        }
        if may_offload && !ways.iter().any(fits) {
            // One micro-batch may be too large for any offload, and need a mesh too.
            variants.extend(on_leanest_mesh(&job, &ways));
            ways.extend(self.offloaded_ways(&variants)?);
        }
        Ok(self.best(&ways)?.map_or(job, |way| way.job.clone()))
    }

    /// The ways on one other mesh. It is picked by its leanest way alone, since all would take too long to plan.
    fn ways_on_best_mesh(self, variants: &[Job]) -> Result<Vec<JobEstimate>> {
        let mut candidates = Vec::new();
        let mut leanest = Vec::new();
        for job in variants {
            let is_allowed = |mesh: &Job| {
                let changed = changed_sizes(mesh, job);
                !changed.is_empty() && !changed.iter().any(|(flag, _)| job.settings.is_given(flag))
            };
            for mesh in self.meshes(job).filter(is_allowed) {
                let engine = &mesh.settings.engine;
                if engine.transport == Transport::Peer && !mesh.data_parallel_size().is_multiple_of(self.nodes) {
                    continue;
                }
                let Some(mut way) = self.shardings(&mesh).into_iter().min_by_key(sharding_order) else { continue };
                way.settings.run.micro_batch_size = micro_batch_sizes(&mesh).pop();
                // A layer may be too narrow for it.
                if let Ok(estimate) = JobEstimate::new(way) {
                    candidates.push(mesh);
                    leanest.push(estimate);
                }
            }
        }
        let best = self.best(&leanest)?.and_then(|best| leanest.iter().position(|way| std::ptr::eq(way, best)));
        best.map_or(Ok(Vec::new()), |index| self.ways(&candidates[index]))
    }

    /// Those that the job's ranks can form. Tensor groups send the most, so they lie within a node unless the job says otherwise.
    fn meshes(self, job: &Job) -> impl Iterator<Item = Job> {
        meshes(job).into_iter().filter(move |mesh| {
            let engine = &mesh.settings.engine;
            let is_sensible = self.has_tensor_groups_in_nodes(mesh) || changed_sizes(mesh, job).is_empty();
            is_sensible && (job.ranks / engine.replicas).is_multiple_of(engine.model_parallel_size())
        })
    }

    /// Whether no tensor group reaches beyond its node.
    pub fn has_tensor_groups_in_nodes(self, job: &Job) -> bool {
        (job.ranks / self.nodes).is_multiple_of(job.settings.engine.tensor_model_parallel_size)
    }

    /// The job, fully sharded, on each mesh, without and with recomputation.
    pub fn on_each_mesh(self, job: &Job) -> Vec<[JobEstimate; 2]> {
        let mut job = job.clone();
        let engine = &mut job.settings.engine;
        engine.data_parallel_sharding_strategy = Strategy::OptimGradsParams;
        engine.keep_gathered = Keep::Never;
        engine.recompute_granularity = None;
        if engine.transport != Transport::Peer {
            engine.replicas = 1;
        }
        let estimate = |mut mesh: Job, recompute| {
            mesh.settings.engine.recompute = recompute;
            JobEstimate::new(mesh).ok()
        };
        self.meshes(&job).filter_map(|mesh| Some([estimate(mesh.clone(), false)?, estimate(mesh, true)?])).collect()
    }

    /// The best of `ways`, if it fits at all, or `asked` itself if that is as good.
    pub fn advise<'a>(
        self,
        asked: &'a JobEstimate,
        ways: impl IntoIterator<Item = &'a JobEstimate>,
    ) -> Result<Option<&'a JobEstimate>> {
        let best = self.best(ways)?;
        let Some(best) = best.filter(|way| self.fits(way)) else { return Ok(None) };
        let is_as_good = self.has_margin(asked)
            && asked.job.settings.engine.recompute() == best.job.settings.engine.recompute()
            && asked.step_seconds(self.nodes)? <= best.step_seconds(self.nodes)? * EQUALLY_FAST;
        Ok(Some(if is_as_good { asked } else { best }))
    }

    /// The job under each transport that it can use, with the flags chosen for that.
    pub fn transports(self, job: &Job) -> Vec<JobEstimate> {
        let under = |&transport| {
            let mut job = job.clone();
            job.settings.engine.transport = transport;
            // A node may have more ranks than can be peers.
            let way = self.choose(&job).and_then(JobEstimate::new).ok()?;
            let is_on_one_node = way.job.settings.engine.replicas.is_multiple_of(self.nodes);
            (transport != Transport::Peer || is_on_one_node).then_some(way)
        };
        Transport::ALL.iter().filter_map(under).collect()
    }

    /// The fastest way that fits with a margin, without recomputation if a resident, data-parallel one does. If none fits, the smallest.
    fn best<'a>(self, ways: impl IntoIterator<Item = &'a JobEstimate>) -> Result<Option<&'a JobEstimate>> {
        let (mut fitting, too_large): (Vec<_>, Vec<_>) = ways.into_iter().partition(|way| self.has_margin(way));
        if fitting.is_empty() {
            return Ok(smallest(too_large));
        }
        let is_plain = |way: &&JobEstimate| {
            let engine = &way.job.settings.engine;
            !engine.recompute() && engine.model_parallel_size() == 1 && engine.offload().is_empty()
        };
        if fitting.iter().any(is_plain) {
            fitting.retain(|way| !way.job.settings.engine.recompute());
        }
        let seconds: Vec<f64> = fitting.iter().map(|way| way.step_seconds(self.nodes)).collect::<Result<_>>()?;
        let least = seconds.iter().copied().fold(f64::INFINITY, f64::min);
        let fastest = fitting.into_iter().zip(seconds).filter(|&(_, seconds)| seconds <= least * EQUALLY_FAST);
        // Some hosts' buses are half as fast as others.
        Ok(fastest
            .map(|(way, _)| way)
            .rev()
            .min_by_key(|way| (way.job.settings.engine.offload().len(), way.total_bytes())))
    }

    /// Whether the devices and the hosts have room for a way.
    pub fn fits(self, way: &JobEstimate) -> bool {
        way.total_bytes() <= self.memory && way.host_bytes() <= self.host_memory
    }

    /// Whether it also leaves 5% of the devices' memory free.
    pub fn has_margin(self, way: &JobEstimate) -> bool {
        self.fits(way) && way.total_bytes() as f64 <= self.memory as f64 * USABLE_SHARE
    }

    /// Each way of sharding with each micro-batch size.
    fn ways(self, job: &Job) -> Result<Vec<JobEstimate>> {
        let mut ways = Vec::new();
        for size in micro_batch_sizes(job) {
            for mut way in self.shardings(job) {
                way.settings.run.micro_batch_size = Some(size);
                ways.push(JobEstimate::new(way)?);
            }
        }
        Ok(ways)
    }

    pub(crate) fn shardings(self, job: &Job) -> Vec<Job> {
        let settings = &job.settings;
        let engine = &settings.engine;
        let is_free = |flag| job.ranks > 1 && !settings.is_given(flag);
        let is_peer = engine.transport == Transport::Peer;
        let strategies = match is_free(STRATEGY) {
            // The others keep whole gradients, and so would add nothing into peers.
            true if is_peer => &[Strategy::OptimGrads, Strategy::OptimGradsParams],
            true => Strategy::ALL,
            false => std::slice::from_ref(&engine.data_parallel_sharding_strategy),
        };
        let has_nodes = self.nodes > 1 && job.data_parallel_size().is_multiple_of(self.nodes);
        let replica_counts = match is_free(REPLICAS) && has_nodes {
            true if is_peer => vec![self.nodes],
            true if self.nodes < job.ranks
                && (job.ranks / self.nodes).is_multiple_of(engine.expert_model_parallel_size) =>
            {
                vec![1, self.nodes]
            }
            _ => vec![engine.replicas],
        };

        let mut shardings = Vec::new();
        for &strategy in strategies {
            let gathers = strategy == Strategy::OptimGradsParams && is_free(KEEP_GATHERED);
            for &keep in if gathers { Keep::ALL } else { std::slice::from_ref(&engine.keep_gathered) } {
                for &replicas in &replica_counts {
                    let mut way = job.clone();
                    let chosen = &mut way.settings.engine;
                    chosen.data_parallel_sharding_strategy = strategy;
                    chosen.keep_gathered = keep;
                    chosen.replicas = replicas;
                    if replicas != engine.replicas && is_free(OUTER_STRATEGY) {
                        chosen.outer_dp_sharding_strategy = OuterStrategy::Optim;
                    }
                    // Expert groups change deterministic mode's bits.
                    let groups = most_expert_groups(&job.config, job.ranks / replicas);
                    if is_free(EXPERT_SIZE) && !engine.deterministic_mode && groups > 1 {
                        let mut shared = way.clone();
                        shared.settings.engine.expert_model_parallel_size = groups;
                        shardings.push(shared);
                    }
                    shardings.push(way);
                }
            }
        }
        shardings
    }
}

/// `job` on the mesh of the smallest of `ways`, if that has groups of another size.
fn on_leanest_mesh(job: &Job, ways: &[JobEstimate]) -> Option<Job> {
    let leanest = &smallest(ways.iter().collect())?.job.settings.engine;
    if leanest.model_parallel_size() == job.settings.engine.model_parallel_size() {
        return None;
    }
    let mut job = job.clone();
    job.settings.engine.tensor_model_parallel_size = leanest.tensor_model_parallel_size;
    job.settings.engine.context_parallel_size = leanest.context_parallel_size;
    Some(job)
}

/// The way that takes the least memory comes first.
pub(crate) fn sharding_order(way: &Job) -> impl Ord + use<> {
    let engine = &way.settings.engine;
    let strategy = Strategy::ALL.iter().rev().position(|&strategy| strategy == engine.data_parallel_sharding_strategy);
    (strategy, engine.keep_gathered != Keep::Never, engine.replicas, Reverse(engine.expert_model_parallel_size))
}

/// On a tie the last wins, which is the most sharded.
fn smallest(ways: Vec<&JobEstimate>) -> Option<&JobEstimate> {
    ways.into_iter().rev().min_by_key(|way| way.total_bytes())
}

/// A few sizes, each of which cuts a rank's samples into about equal micro-batches.
pub(crate) fn micro_batch_sizes(job: &Job) -> Vec<usize> {
    if job.depends_on_micro_batch_size() || job.settings.run.micro_batch_size.is_some() {
        return vec![job.micro_batch_size()];
    }
    let samples = job.global_batch_size().div_ceil(job.data_parallel_size());
    let mut sizes = Vec::new();
    let mut most = samples
        .min(MOST_TOKENS * job.settings.engine.context_parallel_size / job.seq_length() / job.room_per_sample())
        .max(1);
    while most > 0 {
        let size = samples.div_ceil(samples.div_ceil(most));
        sizes.push(size);
        most = size * 2 / 3;
    }
    sizes
}

/// The flags that turn the job `asked` into the one that was `chosen` for it.
pub fn chosen_flags(asked: &Job, chosen: &Job) -> String {
    let values = |job: &Job| {
        let engine = &job.settings.engine;
        [
            format!("{MICRO_BATCH_SIZE} {}", job.plain_micro_batch_size()),
            format!("{STRATEGY} {}", engine.data_parallel_sharding_strategy),
            format!("{KEEP_GATHERED} {}", engine.keep_gathered),
            format!("{REPLICAS} {}", engine.replicas),
            format!("{EXPERT_SIZE} {}", engine.expert_model_parallel_size),
            format!("{OUTER_STRATEGY} {}", engine.outer_dp_sharding_strategy),
            (if engine.recompute() { RECOMPUTE } else { "" }).to_owned(),
            engine.offload_flag().unwrap_or_default(),
            job.samples_at_once().map(|samples| format!("--samples-at-once {samples}")).unwrap_or_default(),
        ]
    };
    let changed = values(chosen).into_iter().zip(values(asked)).filter(|(chosen, asked)| chosen != asked);
    let mut flags = Vec::from_iter(changed.map(|(chosen, _)| chosen));
    flags.extend(changed_sizes(chosen, asked).into_iter().map(|(flag, size)| format!("{flag} {size}")));
    // Its default follows from the micro-batch size.
    if asked.plain_micro_batch_size() != chosen.micro_batch_size() && asked.settings.run.global_batch_size.is_none() {
        flags.push(format!("--global-batch-size {}", chosen.global_batch_size()));
    }
    flags.join(" ")
}
