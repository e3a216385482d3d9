//! Setting aside the checkpoints of a line that a run has left. They are moved whole, and never removed.

use std::path::{Path, PathBuf};

use crate::disk::{Disk, exists, names};
use crate::error::Result;
use crate::folder::{self, REPLACED};
use crate::lineage::Lineage;

/// What the names of the folders of abandoned lines start with. A number follows.
const ABANDONED: &str = "abandoned-";

/// Makes `line` the live one of `folder`, whose writer the caller must be. Returns the folder into which the
/// checkpoints of other lines went, if there were any.
pub fn abandon_others(disk: &Disk, folder: &Path, line: &Lineage) -> Result<Option<PathBuf>> {
    set_aside(disk, folder, &others(folder, line)?)
}

/// The checkpoints in `folder` that are not on the way to `line`, oldest first.
pub(crate) fn others(folder: &Path, line: &Lineage) -> Result<Vec<PathBuf>> {
    let others = folder::entries(folder)?.into_iter().filter(|entry| match &entry.lineage {
        Some(lineage) if lineage.run() == line.run() => !line.includes(lineage),
        // One that is damaged or another run's is in the way only if it would pass for the newest.
        _ => entry.step > line.step(),
    });
    Ok(others.map(|entry| entry.path).collect())
}

/// Moves checkpoints into a new folder. With the oldest first, a reader takes the same one for the newest until the
/// last has gone, so a crash never leaves the run in the middle of the abandoned line.
pub(crate) fn set_aside(disk: &Disk, folder: &Path, checkpoints: &[PathBuf]) -> Result<Option<PathBuf>> {
    if checkpoints.is_empty() {
        return Ok(None);
    }
    let mut number = 1;
    while exists(&folder.join(format!("{ABANDONED}{number}"))) {
        number += 1;
    }
    let aside = folder.join(format!("{ABANDONED}{number}"));
    disk.ensure_folder(&aside)?;
    for checkpoint in checkpoints {
        let name = checkpoint.file_name().unwrap_or_default().to_string_lossy();
        disk.rename(checkpoint, &aside.join(name.trim_start_matches(REPLACED)))?;
        disk.sync_folder(&aside)?;
        disk.sync_folder(folder)?;
    }
    Ok(Some(aside))
}

/// The folders of the abandoned lines in a run's folder. Each is a run's folder in its own right.
pub fn abandoned(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = names(folder)?.into_iter().filter(|name| name.to_string_lossy().starts_with(ABANDONED));
    Ok(names.map(|name| folder.join(name)).filter(|path| path.is_dir()).collect())
}
