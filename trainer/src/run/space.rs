//! Whether a run can save: its folder, the room on the disk, and the host's memory.

use std::fmt::Display;
use std::path::Path;

use flatshard_checkpoints::{self as format, Checkpoint};
use flatshard_data::model::ModelFiles;
use flatshard_kernels::{Error, Result, ensure};
use indicatif::HumanBytes;
use rustix::fs::{Access, access, statvfs};
use rustix::process::{Resource, getrlimit};

use crate::Job;
use crate::logs::existing_ancestor;
use crate::rank_device::RankDevice;

pub(super) fn cannot_save(cause: impl Display) -> Error {
    Error::invalid(format_args!(
        "this run could not save: {cause}. Give --save another folder, or --no-save to keep nothing"
    ))
}

/// The tensors and the model's files, with a little for checksums, names and the position.
pub(super) fn checkpoint_bytes(job: &Job, files: &ModelFiles) -> Result<u64> {
    let tensors = job.plan()?.checkpoint_bytes();
    let files: usize = files.contents().map(|(_, bytes)| bytes.len()).sum();
    Ok(tensors + files as u64 + tensors / 1000 + (32 << 10))
}

/// Each rank copies its share of a checkpoint into the host's memory, unless it is there already.
pub(super) fn check_host_memory(rank: &RankDevice) -> Result<()> {
    let share = rank.snapshot_bytes;
    match rank.host_bytes_left.map(|free| free as u64).filter(|&free| free < share) {
        None => Ok(()),
        Some(free) => Err(Error::invalid(format_args!(
            "this run could not save: a checkpoint passes through {} of the host's memory for each rank, and {} is \
             free for each. Use more nodes, or give --no-save in place of any --save to keep nothing",
            HumanBytes(share),
            HumanBytes(free)
        ))),
    }
}

/// Refuses a folder that could not take a checkpoint of `job`. It need not exist yet, and is not changed.
pub(super) fn check_folder(folder: &Path, job: &Job, files: &ModelFiles) -> Result<()> {
    format::check_unlocked(folder).map_err(Error::invalid)?;
    let existing = existing_ancestor(folder);
    let path = folder.display();
    if !existing.is_dir() {
        return Err(cannot_save(format_args!("cannot create the folder {path}, as {} is a file", existing.display())));
    }
    if let Err(cause) = access(existing, Access::WRITE_OK | Access::EXEC_OK) {
        return Err(cannot_save(format_args!("cannot write to {path}: {cause}")));
    }
    let needed = checkpoint_bytes(job, files)?;
    if let Some(free) = free_bytes(folder).filter(|&free| free < needed) {
        let [needed, free] = [needed, free].map(HumanBytes);
        let cause = format!("a checkpoint takes {needed}, and the disk of {path} has {free} of space");
        // Another --save alone would start such a run afresh.
        ensure!(
            format::list(folder).unwrap_or_default().is_empty(),
            "this run could not save: {cause}. Remove some of its older steps, or go on elsewhere with --load {path} \
             --save OTHER"
        );
        return Err(cannot_save(cause));
    }
    let shard = job.plan()?.checkpoint_bytes() / job.ranks as u64;
    if let Some(limit) = getrlimit(Resource::Fsize).current.filter(|&limit| limit < shard) {
        let [shard, limit] = [shard, limit].map(HumanBytes);
        return Err(Error::invalid(format_args!(
            "this run could not save: each rank's file takes {shard}, and `ulimit -f` allows {limit}. Raise that limit, \
             use more ranks, or give --no-save in place of any --save to keep nothing"
        )));
    }
    Ok(())
}

/// How many more checkpoints fit in `folder`.
pub(super) struct FreeSpace {
    pub now: u64,
    /// Once its temporary checkpoints are gone.
    pub without_temporary: u64,
}

pub(super) fn room(folder: &Path, checkpoint_bytes: u64) -> FreeSpace {
    let now = free_bytes(folder).map_or(u64::MAX, |free| free / checkpoint_bytes);
    // A long run's manifests take time to read, and with this much room they change no decision.
    let paths = if now < 100 { format::list(folder).unwrap_or_default() } else { Vec::new() };
    let temporary = paths.iter().filter(|path| Checkpoint::open(path).is_ok_and(|found| found.label().temporary));
    FreeSpace { now, without_temporary: now.saturating_add(temporary.count() as u64) }
}

/// `None` where the file system does not say, as an object store's mount may not.
fn free_bytes(folder: &Path) -> Option<u64> {
    let disk = statvfs(existing_ancestor(folder)).ok().filter(|disk| disk.f_blocks > 0)?;
    Some(disk.f_bavail.saturating_mul(disk.f_frsize))
}
