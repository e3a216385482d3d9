//! The names in a run's folder, and which of them are committed checkpoints.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use crate::disk::{exists, names};
use crate::error::{Result, failure};
use crate::lineage::Lineage;
use crate::lock::LOCK;
use crate::manifest::{MANIFEST, Manifest};
use crate::shard::is_shard_name;

/// What the name of a folder that is being written starts with.
pub(crate) const PARTIAL: &str = ".flatshard-partial-";
/// What stands before a checkpoint's name while another of the same step takes its place.
pub(crate) const REPLACED: &str = ".flatshard-replaced-";
/// The manifest's name while its checkpoint is being removed.
pub(crate) const REMOVING: &str = ".flatshard-removing";

pub(crate) fn step_name(step: u64) -> String {
    format!("step-{step:08}")
}

pub(crate) fn parse_step(name: &str) -> Option<u64> {
    name.strip_prefix("step-")?.parse().ok().filter(|&step| step_name(step) == name)
}

pub(crate) fn has_shards(folder: &Path) -> Result<bool> {
    Ok(names(folder)?.iter().filter_map(|name| name.to_str()).any(is_shard_name))
}

/// Whether a folder is a checkpoint, be it damaged. One that cannot be listed counts, so that its error is seen.
pub(crate) fn is_checkpoint(folder: &Path) -> bool {
    folder.is_dir()
        && !exists(&folder.join(REMOVING))
        && (exists(&folder.join(MANIFEST)) || has_shards(folder).unwrap_or(true))
}

/// The committed checkpoints in a run's folder by step, damaged ones too.
pub(crate) fn steps(folder: &Path) -> Result<BTreeMap<u64, PathBuf>> {
    let mut steps = BTreeMap::new();
    for name in names(folder)?.iter().filter_map(|name| name.to_str()) {
        // A crash between the two renames that replace a checkpoint leaves the old one under this name.
        let replaced = name.strip_prefix(REPLACED).filter(|own| !exists(&folder.join(own)));
        if let Some(step) = parse_step(replaced.unwrap_or(name))
            && is_checkpoint(&folder.join(name))
        {
            steps.insert(step, folder.join(name));
        }
    }
    Ok(steps)
}

/// A committed checkpoint in a run's folder.
pub(crate) struct Entry {
    pub step: u64,
    pub path: PathBuf,
    /// `None` if its manifest is damaged.
    pub lineage: Option<Lineage>,
}

/// The committed checkpoints of all lines in a run's folder, oldest first.
pub(crate) fn entries(folder: &Path) -> Result<Vec<Entry>> {
    let entry = |(step, path): (u64, PathBuf)| {
        let lineage = Manifest::read(&path.join(MANIFEST)).ok().map(|(manifest, _)| manifest.lineage());
        Entry { step, path, lineage }
    };
    Ok(steps(folder)?.into_iter().map(entry).collect())
}

/// Leaves out the checkpoints that are not on the way to the last one of the latest start. A writer sets those aside,
/// but a crash can stop it, and a copy that is only ever added to keeps them.
fn live(mut entries: Vec<Entry>) -> Vec<Entry> {
    let lineages = || entries.iter().filter_map(|entry| entry.lineage.as_ref());
    let run = lineages().next_back().map(Lineage::run);
    let of_run = lineages().filter(|lineage| Some(lineage.run()) == run);
    if let Some(tip) = of_run.max_by_key(|lineage| (lineage.latest().time, lineage.step())).cloned() {
        entries.retain(|entry| entry.lineage.as_ref().is_none_or(|own| own.run() != tip.run() || tip.includes(own)));
    }
    entries
}

/// Whether a writer has used this folder, or it is a checkpoint.
pub fn is_run_folder(folder: &Path) -> bool {
    exists(&folder.join(LOCK)) || (exists(&folder.join(MANIFEST)) && has_shards(folder).unwrap_or(false))
}

/// The checkpoints at `path`, oldest first: the live line of a run's folder, or the one that it names. Damaged ones
/// count.
pub fn list(path: impl AsRef<Path>) -> Result<Vec<PathBuf>> {
    let path = path.as_ref();
    if path.is_file() {
        let path = path.display();
        return Err(failure(format_args!("{path} is a file; name the folder of a run or of one of its steps")));
    }
    let entries = match entries(path) {
        Err(_) if path.try_exists().is_ok_and(|exists| !exists) => return Ok(Vec::new()),
        entries => entries?,
    };
    if entries.is_empty() && is_checkpoint(path) {
        return Ok(vec![path.to_owned()]);
    }
    Ok(live(entries).into_iter().map(|entry| entry.path).collect())
}

/// Whether [`list`] finds any.
pub fn has_checkpoints(path: &Path) -> bool {
    list(path).is_ok_and(|checkpoints| !checkpoints.is_empty())
}

/// The newest checkpoint at `path`, which is a run's folder or one step's.
pub fn find(path: impl AsRef<Path>) -> Result<PathBuf> {
    let path = path.as_ref();
    list(path)?.pop().ok_or_else(|| {
        let why = if !path.exists() && path.parent().is_some_and(is_run_folder) {
            "its run has no such step, or has just removed it for a newer one; name the run's folder, or try again"
        } else if !path.exists() {
            "it does not exist"
        } else if path.join("config.json").exists() {
            "it is a model folder, which --model takes, or `Pretrained::open` in the library"
        } else {
            "it has no folder named like step-00000100, and no manifest.json"
        };
        failure(format_args!("there is no checkpoint in {}: {why}", path.display()))
    })
}
