//! Removing old checkpoints and what a crash left behind, and nothing else.

use std::path::{Path, PathBuf};

use crate::disk::{Disk, names, taken};
use crate::error::Result;
use crate::folder::{self, PARTIAL, REMOVING, REPLACED, parse_step};
use crate::manifest::{MANIFEST, Manifest};
use crate::read::Checkpoint;

/// Finishes or undoes whatever an interrupted save left in a locked folder. What cannot be removed is a warning.
pub(crate) fn recover(disk: &Disk, folder: &Path, warnings: &mut Vec<String>) -> Result<()> {
    // A killed run's last rename may not be on the disk yet, and must be before what it replaced is removed.
    disk.sync_folder(folder)?;
    for name in names(folder)?.iter().filter_map(|name| name.to_str()) {
        let path = folder.join(name);
        let outcome = match name.strip_prefix(REPLACED).map(|own| folder.join(own)) {
            _ if path.is_symlink() => continue,
            Some(own) if taken(&own) => remove_replaced(disk, &path, &own),
            Some(own) => Ok(disk.rename(&path, &own).and_then(|()| disk.sync_folder(folder))?),
            None if name.starts_with(PARTIAL) => disk.remove_temporary(&path),
            None if parse_step(name).is_some() && !folder::is_checkpoint(&path) && path.is_dir() => remove(disk, &path),
            None => continue,
        };
        warnings.extend(outcome.err().map(|error| error.to_string()));
    }
    Ok(())
}

/// Removes this run's checkpoints before `step`, but for enough whole ones to make `keep` with `step` itself.
pub(crate) fn keep_last(disk: &Disk, folder: &Path, run: &str, step: u64, keep: usize) -> Result<()> {
    let (mut kept, mut outcome) = (1, Ok(()));
    for (_, path) in folder::steps(folder)?.range(..step).rev().filter(|(_, path)| !path.is_symlink()) {
        let Some(checkpoint) = Checkpoint::open_step(path).ok().filter(|found| found.run() == run) else { continue };
        if kept >= keep {
            outcome = outcome.and(remove(disk, path));
        } else if checkpoint.check_sizes().is_ok() {
            kept += 1;
        }
    }
    outcome
}

/// Removes a checkpoint's own files, and its folder if nothing else is in it.
fn remove(disk: &Disk, checkpoint: &Path) -> Result<()> {
    remove_own_files(disk, checkpoint)?;
    if names(checkpoint)?.is_empty() { disk.remove_empty_folder(checkpoint) } else { Ok(()) }
}

/// One rename ends the checkpoint, and keeps the list of its files for whoever has to finish the job.
fn remove_own_files(disk: &Disk, checkpoint: &Path) -> Result<()> {
    let (manifest, list) = (checkpoint.join(MANIFEST), checkpoint.join(REMOVING));
    if !taken(&list) {
        if !taken(&manifest) {
            return Ok(());
        }
        disk.rename(&manifest, &list)?;
    }
    disk.sync_folder(checkpoint)?;
    for name in Manifest::read(&list)?.0.file_names() {
        disk.remove_file(&checkpoint.join(name))?;
    }
    disk.sync_folder(checkpoint)?;
    disk.remove_file(&list)
}

/// Removes a checkpoint that `successor` has replaced. Files that someone else put in it move to the successor.
pub(crate) fn remove_replaced(disk: &Disk, replaced: &Path, successor: &Path) -> Result<()> {
    remove_own_files(disk, replaced)?;
    let others = names(replaced)?;
    if others.is_empty() {
        disk.remove_empty_folder(replaced)
    } else if others.iter().any(|name| taken(&successor.join(name))) {
        disk.rename(replaced, &spare_name(successor))
    } else {
        others.iter().try_for_each(|name| disk.rename(&replaced.join(name), &successor.join(name)))?;
        disk.sync_folder(successor)?;
        disk.remove_empty_folder(replaced)
    }
}

/// A free name beside a step's folder, for what must make way for it and may not be removed.
pub(crate) fn spare_name(step: &Path) -> PathBuf {
    let mut number = 1;
    loop {
        match step.with_extension(format!("old-{number}")) {
            spare if taken(&spare) => number += 1,
            spare => return spare,
        }
    }
}
