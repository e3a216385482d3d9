//! Checks the memory plan before anything is allocated, and says what would fit instead.

use std::fs;
use std::path::Path;

use flatshard_fsdp::{Keep, Strategy, Transport};
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, ErrorKind, Result};
use indicatif::HumanBytes;

use crate::Job;

/// The most ranks that a suggestion names.
const MOST_RANKS: usize = 1 << 14;
/// The GPUs of a usual node.
const NODE: usize = 8;

/// The free bytes of the GPU, or of this machine as far as this process may use them.
pub fn free_bytes(device: &Device) -> Result<Option<usize>> {
    match device.context() {
        Some(context) => Ok(Some(context.free_and_total_bytes()?.0)),
        None => Ok(free_host_bytes()),
    }
}

pub(crate) fn free_host_bytes() -> Option<usize> {
    let memory = fs::read_to_string("/proc/meminfo").unwrap_or_default();
    let kibibytes = |key: &str| memory.split_once(key)?.1.split_whitespace().next()?.parse::<usize>().ok();
    let available = kibibytes("MemAvailable:").map(|free| 1024 * (free + kibibytes("SwapFree:").unwrap_or(0)));
    let groups = fs::read_to_string("/proc/self/cgroup").unwrap_or_default();
    let group =
        Path::new("/sys/fs/cgroup").join(groups.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or(""));
    let limits =
        group.ancestors().filter_map(|group| fs::read_to_string(group.join("memory.max")).ok()?.trim().parse().ok());
    limits.chain(available).min()
}

/// Refuses a job that needs more than `free` bytes on each rank.
pub(crate) fn check(job: &Job, free: usize) -> Result<()> {
    let needed = job.plan()?.peak_memory_bytes();
    if needed <= free {
        return Ok(());
    }
    let [needed, free_text] = [needed, free].map(|bytes| HumanBytes(bytes as u64));
    let place = if job.on_gpu { "GPU memory" } else { "memory" };
    let message = format!(
        "this run needs {needed} of {place} on each rank, and {free_text} is free for each; {}",
        remedy(job, free)
    );
    Err(Error::new(ErrorKind::OutOfMemory, message))
}

/// The savings that cost least come first.
pub(crate) fn remedy(job: &Job, free: usize) -> String {
    let fits = |job: &Job| job.plan().is_ok_and(|plan| plan.peak_memory_bytes() <= free);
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
    let with_flags = if flags.is_empty() { String::new() } else { format!(", with {}", flags.join(" ")) };
    let counts =
        Vec::from_iter((job.ranks + 1..=MOST_RANKS).filter(|&ranks| ranks < NODE || ranks.is_multiple_of(NODE)));
    match counts.get(counts.partition_point(|&ranks| !fits(&Job { ranks, ..job.clone() }))) {
        Some(ranks) => format!("it would fit on {ranks} ranks that each have as much{with_flags}"),
        None => "more ranks would not help; shorten --seq-length, or take a smaller model".to_owned(),
    }
}
