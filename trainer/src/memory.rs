//! Checks the memory plan before anything is allocated, and says what would fit instead.

use flatshard_fsdp::{Keep, Strategy, Transport};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, ErrorKind, FreeHostMemory, Result};
use indicatif::HumanBytes;

use crate::meshes::{changed_sizes, meshes};
use crate::planner::USABLE_SHARE;
use crate::{Cluster, Job, JobEstimate};

/// A GPU's context, its loaded kernels, and cuBLASLt with its workspace.
pub(crate) const CUDA_BYTES: usize = 768 << 20;
/// The buffers of one NCCL communicator.
const NCCL_BYTES: usize = 512 << 20;
/// The most ranks that a suggestion names.
const MOST_RANKS: usize = 1 << 14;
/// The GPUs of a usual node.
const NODE: usize = 8;

/// The free bytes of the GPU, or of this machine as far as this process may use them.
pub fn free_bytes(device: &Device) -> Result<Option<usize>> {
    match device.context() {
        Some(context) => Ok(Some(context.free_and_total_bytes()?.0)),
        None => Ok(FreeHostMemory::measure().map(|free| free.with_swap)),
    }
}

/// An estimate of what CUDA's libraries take besides the buffers.
pub(crate) fn library_bytes(job: &Job) -> usize {
    if !job.on_gpu {
        return 0;
    }
    let engine = &job.settings.engine;
    let replica_ranks = job.ranks / engine.replicas;
    let is_hybrid = engine.replicas > 1 && engine.replicas != job.ranks;
    // With replicas there are groups within one, across them, and of all ranks.
    let mut communicators = match job.ranks {
        1 => 0,
        _ if is_hybrid => 3,
        _ => 1,
    };
    communicators += usize::from(engine.context_parallel_size > 1);
    // An axis that cuts parameters brings its own, and those that shard each of its parts.
    for size in [engine.tensor_model_parallel_size, engine.expert_model_parallel_size] {
        if size > 1 {
            communicators += 1;
        }
        if size > 1 && replica_ranks > size {
            communicators += if is_hybrid { 2 } else { 1 };
        }
    }
    let engines = 1 + usize::from(job.has_reference_engine());
    CUDA_BYTES + engines * communicators * NCCL_BYTES
}

/// Refuses a job if the way that was `chosen` for it needs more than the cluster has.
pub(crate) fn check(asked: &Job, chosen: &JobEstimate, cluster: Cluster) -> Result<()> {
    if cluster.fits(chosen) {
        return Ok(());
    }
    let (needed, place, free) = match chosen.job.on_gpu {
        _ if chosen.total_bytes() <= cluster.memory => (chosen.host_bytes(), "the host's memory", cluster.host_memory),
        true => (chosen.total_bytes(), "GPU memory", cluster.memory),
        false => (chosen.total_bytes(), "memory", cluster.memory),
    };
    let [needed, free] = [needed, free].map(|bytes| HumanBytes(bytes as u64));
    let remedy = cluster.remedy(asked, chosen);
    let message = format!("this run needs {needed} of {place} on each rank, and {free} is free for each; {remedy}");
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

/// The savings that cost least come first. `memory` must hold CUDA's libraries too, and on a GPU the planner's margin.
pub(crate) fn remedy(job: &Job, memory: usize) -> String {
    let memory = if job.on_gpu { (memory as f64 * USABLE_SHARE) as usize } else { memory };
    let fits = |job: &Job| JobEstimate::new(job.clone()).is_ok_and(|way| way.total_bytes() <= memory);
    type MemorySaver = (&'static str, fn(&mut Job));
    let savings: [MemorySaver; 5] = [
        ("--keep-gathered never", |job| job.settings.engine.keep_gathered = Keep::Never),
        ("--data-parallel-sharding-strategy optim_grads_params", |job| {
            job.settings.engine.data_parallel_sharding_strategy = Strategy::OptimGradsParams;
        }),
        ("--replicas 1", |job| job.settings.engine.replicas = 1),
        ("--micro-batch-size 1", |job| job.settings.run.micro_batch_size = Some(1)),
        ("--recompute", |job| job.settings.engine.recompute = true),
    ];
    let peak = |job: &Job| job.plan().map_or(usize::MAX, |plan| plan.peak_memory_bytes());
    let mut job = job.clone();
    let mut flags = Vec::new();
    // Peers cannot shard beyond their node.
    let leave_peers = |job: &mut Job, flags: &mut Vec<&str>| {
        if std::mem::replace(&mut job.settings.engine.transport, Transport::Collectives) == Transport::Peer {
            flags.push("--transport collectives");
        }
    };
    if job.settings.engine.replicas > 1 {
        leave_peers(&mut job, &mut flags);
    }
    for (flag, save) in savings {
        let mut leaner = job.clone();
        save(&mut leaner);
        if peak(&leaner) <= peak(&job) {
            if peak(&leaner) < peak(&job) {
                flags.push(flag);
            }
            job = leaner;
        }
        if fits(&job) {
            return format!("it would fit with {}", flags.join(" "));
        }
    }
    leave_peers(&mut job, &mut flags);
    let Some(smallest) = fewest_ranks(&job, fits) else {
        return "more ranks would not help; shorten --seq-length, or take a smaller model".to_owned();
    };
    let mut flags = Vec::from_iter(flags.into_iter().map(str::to_owned));
    for (flag, size) in changed_sizes(&smallest, &job) {
        // A size that the planner has chosen needs no flag to go back to 1.
        if size > 1 || job.settings.is_given(flag) {
            flags.push(format!("{flag} {size}"));
        }
    }
    let flags = flags.join(" ");
    let with_flags = if flags.is_empty() { String::new() } else { format!(", with {flags}") };
    match smallest.ranks {
        ranks if ranks == job.ranks && !flags.is_empty() => format!("it would fit with {flags}"),
        ranks => format!("it would fit on {ranks} ranks that each have as much{with_flags}"),
    }
}

/// The job on the mesh that `fits` with the fewest ranks, and no fewer than it has. Beyond one node, nodes are whole.
fn fewest_ranks(job: &Job, fits: impl Fn(&Job) -> bool) -> Option<Job> {
    let mut best: Option<Job> = None;
    for mesh in meshes(job).into_iter().filter(|mesh| mesh.settings.engine.tensor_model_parallel_size <= NODE) {
        let engine = &mesh.settings.engine;
        let is_usual = |ranks: usize| {
            let has_whole_nodes = ranks.is_multiple_of(NODE) && NODE.is_multiple_of(engine.tensor_model_parallel_size);
            engine.check_ranks(ranks).is_ok() && (ranks < NODE || ranks == job.ranks || has_whole_nodes)
        };
        let most = best.as_ref().map_or(MOST_RANKS, |best| best.ranks - 1);
        let counts = Vec::from_iter((job.ranks..=most).filter(|&ranks| is_usual(ranks)));
        let on = |ranks: usize| Job { ranks, ..mesh.clone() };
        if counts.last().is_some_and(|&most| fits(&on(most))) {
            best = counts.get(counts.partition_point(|&ranks| !fits(&on(ranks)))).map(|&ranks| on(ranks));
        }
    }
    best
}
