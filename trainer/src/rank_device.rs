//! Opens a rank's device, and checks that the job fits on it before anything is allocated.

use std::num::NonZero;

use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldDevices, WorldExchange};
use flatshard_kernels::{Device, FreeHostMemory, Result};

use crate::rehearsal::Rehearsal;
use crate::{Cluster, Job, JobEstimate, chosen_flags, memory};

/// A rank's device, which has room for the job.
pub(crate) struct RankDevice {
    pub device: Device,
    /// What all ranks plan for. On GPUs, that is the least memory that any has free.
    cluster: Cluster,
    /// What a job may take at the most, which also counts what the GPU's context has taken already.
    limits: Cluster,
    /// What this rank will have left of the host's memory, and what a save takes of that.
    pub host_bytes_left: Option<usize>,
    pub snapshot_bytes: u64,
    pub rehearsal: Option<Rehearsal>,
}

impl RankDevice {
    /// Collective. No rank allocates before all have measured, since they agree on their settings in between.
    pub fn open(job: &Job, world: &World) -> Result<Self> {
        let neighbours = world.local_size();
        let free_on_host = FreeHostMemory::measure();
        let host_bytes = free_on_host.map(|free| free.with_swap / neighbours);
        let engine = &job.settings.engine;
        let (device, cluster, limits) = if job.on_gpu {
            let device = world.gpu()?;
            let sharing = world.ranks_on_device(&device)?;
            let free = memory::free_bytes(&device)?.map_or(usize::MAX, |free| free / sharing);
            let on_host = free_on_host.map(|free| free.resident).into_iter().chain(engine.host_memory).min();
            let own = [free, on_host.unwrap_or(usize::MAX) / neighbours, neighbours];
            let least =
                |all: Vec<[usize; 3]>| all.into_iter().reduce(|a, b| [0, 1, 2].map(|index| a[index].min(b[index])));
            let of_all: Option<_> = world.reduce("the free memory of the GPUs", &own, least)?;
            let [free, host_memory, ranks_per_node] = of_all.unwrap_or(own);
            let allowed = engine.gpu_memory.unwrap_or(usize::MAX);
            let cluster = Cluster { nodes: world.size() / ranks_per_node, memory: free.min(allowed), host_memory };
            (device, cluster, Cluster { memory: free.saturating_add(memory::CUDA_BYTES).min(allowed), ..cluster })
        } else {
            if engine.gpu_memory.is_some() {
                tracing::info!("this run is on the CPU, so --gpu-memory limits nothing");
            }
            let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
            let threads = engine.threads.map_or(cores / neighbours, usize::from);
            let cluster = Cluster { nodes: 1, memory: host_bytes.unwrap_or(usize::MAX), host_memory: usize::MAX };
            (Device::cpu_with_threads(threads), cluster, cluster)
        };

        // Choosing takes a moment, and is done anyway once the data is known.
        let mut way = JobEstimate::new(job.clone())?;
        if !cluster.has_margin(&way) {
            way = JobEstimate::new(cluster.choose(job)?)?;
        }
        memory::check(job, &way, limits)?;
        let taken = if job.on_gpu { way.host_bytes() } else { way.total_bytes() };
        Ok(Self {
            rehearsal: job.on_gpu.then(|| Rehearsal::start(job, cluster, &device)),
            host_bytes_left: host_bytes.map(|free| free.saturating_sub(taken)),
            snapshot_bytes: way.plan.snapshot_bytes() / job.ranks as u64,
            device,
            cluster,
            limits,
        })
    }

    /// The job with the flags that suit the ranks' devices. It is checked again, since the data may have long chats.
    pub fn choose(&self, asked: &Job) -> Result<Job> {
        let chosen = self.cluster.choose(asked)?;
        let why = match asked.longest_prompt {
            0 => format!("the longest chat has {} tokens, unless --seq-length cuts it", asked.longest_sample),
            tokens => format!("the longest prompt has {tokens} tokens, and --max-new-tokens come on top"),
        };
        if asked.longest_sample > asked.seq_length() || asked.longest_prompt > 0 {
            memory::check(asked, &JobEstimate::new(chosen.clone())?, self.limits)
                .map_err(|error| error.context(why))?;
        }
        Ok(chosen)
    }

    pub fn announce_choice(&self, asked: &Job, chosen: &Job) -> Result<()> {
        let flags = chosen_flags(asked, chosen);
        if !flags.is_empty() {
            tracing::info!("chosen for speed and memory: {flags}");
        }
        if let Some(flag) = chosen.settings.engine.offload_flag() {
            let way = JobEstimate::new(chosen.clone())?;
            let bytes = indicatif::HumanBytes(way.host_bytes() as u64);
            let suggestion = self.cluster.suggestion(asked, &way);
            let between = if suggestion.is_empty() { "" } else { "; " };
            tracing::info!("{flag} takes {bytes} of the host's memory for each rank{between}{suggestion}");
        }
        Ok(())
    }
}
