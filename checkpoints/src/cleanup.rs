//! Removing old checkpoints and what a crash left behind, and nothing else.

use std::path::{Path, PathBuf};

use crate::abandon;
use crate::disk::{Disk, exists, names};
use crate::error::{Result, failure};
use crate::folder::{self, PARTIAL, REMOVING, REPLACED, parse_step};
use crate::lineage::random_id;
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
            Some(own) if exists(&own) => clear_replaced(disk, folder, &path, &own),
            Some(own) => Ok(disk.rename(&path, &own).and_then(|()| disk.sync_folder(folder))?),
            None if name.starts_with(PARTIAL) => discard_foreign(disk, &path),
            None if parse_step(name).is_some() && !folder::is_checkpoint(&path) && path.is_dir() => remove(disk, &path),
            None => continue,
        };
        warnings.extend(outcome.err().map(|error| error.to_string()));
    }
    Ok(())
}

/// Removes another process's temporary folder. Where locks do not work, that process may be alive. So the folder is
/// first taken from it whole, and it cannot publish one that has lost some files.
pub(crate) fn discard_foreign(disk: &Disk, partial: &Path) -> Result<()> {
    let taken_over = temporary_beside(partial);
    match disk.rename(partial, &taken_over) {
        Err(_) if !exists(partial) => Ok(()),
        renamed => renamed.and_then(|()| disk.remove_temporary(&taken_over)),
    }
}

/// Refuses a file system that cannot rename this temporary folder, before any work depends on that.
pub(crate) fn check_renames(disk: &Disk, partial: &Path) -> Result<()> {
    let elsewhere = temporary_beside(partial);
    disk.rename(partial, &elsewhere).and_then(|()| disk.rename(&elsewhere, partial)).map_err(|cause| {
        let remedy = "write to a disk and copy the result there, such as with --post-save-command";
        failure(format_args!("{cause}. If this is an object store's mount, which renames no folders, {remedy}"))
    })
}

fn temporary_beside(path: &Path) -> PathBuf {
    path.with_file_name(format!("{PARTIAL}{}", random_id()))
}

/// Removes a checkpoint's own files, and its folder if nothing else is in it.
pub(crate) fn remove(disk: &Disk, checkpoint: &Path) -> Result<()> {
    remove_own_files(disk, checkpoint)?;
    if names(checkpoint)?.is_empty() { disk.remove_empty_folder(checkpoint) } else { Ok(()) }
}

/// One rename ends the checkpoint, and keeps the list of its files for whoever has to finish the job.
fn remove_own_files(disk: &Disk, checkpoint: &Path) -> Result<()> {
    let manifest = checkpoint.join(MANIFEST);
    let list = checkpoint.join(REMOVING);
    if !exists(&list) {
        if !exists(&manifest) {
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

/// Whether a folder that had to make way holds anything but an earlier save of its successor's own state.
pub(crate) fn is_abandoned(replaced: &Path, successor: &Path) -> bool {
    let lineage = |path| Checkpoint::open_step(path).ok().map(|checkpoint| checkpoint.lineage());
    folder::is_checkpoint(replaced)
        && !lineage(successor).zip(lineage(replaced)).is_some_and(|(new, old)| new.includes(&old))
}

/// Removes or sets aside what had to make way for `successor`.
pub(crate) fn clear_replaced(disk: &Disk, folder: &Path, replaced: &Path, successor: &Path) -> Result<()> {
    if is_abandoned(replaced, successor) {
        abandon::set_aside(disk, folder, &[replaced.to_owned()]).map(drop)
    } else {
        remove_replaced(disk, replaced, successor)
    }
}

/// Removes a checkpoint that `successor` has replaced. Files that someone else put in it move to the successor.
fn remove_replaced(disk: &Disk, replaced: &Path, successor: &Path) -> Result<()> {
    remove_own_files(disk, replaced)?;
    let others = names(replaced)?;
    if others.is_empty() {
        disk.remove_empty_folder(replaced)
    } else if others.iter().any(|name| exists(&successor.join(name))) {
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
            spare if exists(&spare) => number += 1,
            spare => return spare,
        }
    }
}
