//! Where a command starts, and where it saves. Rank 0 decides, and changes nothing.
//!
//! The first row that applies counts. "The folder" is `--save`, or else one under `runs/`: the one that `--load` lies in,
//! or an unfinished one.
//!
//! | the command | starts from |
//! |---|---|
//! | `--load` is the folder | its newest checkpoint |
//! | `--load` has a checkpoint that goes on from the folder's newest | that one |
//! | the folder's newest comes from this very command | that one |
//! | `--load` names an earlier step of the folder's run | that one, on a new line |
//! | `--save` holds any other checkpoint | nothing: it is refused |
//! | `--load` has a checkpoint | that one |
//! | `--pretrained-checkpoint` | its weights |
//! | any other | `--model` |

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use flatshard_checkpoints as format;
use flatshard_kernels::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

use super::checkpoint::RunCheckpoint;
use super::command::Command;
use super::folders::{Folder, RUNS, RunFolders};
use super::imported;
use super::record::Reference;
use crate::settings::CheckpointSettings;

/// A command that differs from an unfinished run in more ways was not meant to be that run.
const DIFFERENCES_OF_A_SLIP: usize = 4;

/// A folder by the flag that names it, since each node may have its own path to it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum FolderFlag {
    Load,
    Save,
    Pretrained,
    UnderRuns(OsString),
}

impl FolderFlag {
    pub fn path(&self, flags: &CheckpointSettings) -> PathBuf {
        match self {
            Self::Load => flags.resumed().cloned().unwrap_or_default(),
            Self::Save => flags.save.clone().unwrap_or_default(),
            Self::Pretrained => flags.pretrained().cloned().unwrap_or_default(),
            Self::UnderRuns(name) => Path::new(RUNS).join(name),
        }
    }
}

#[derive(Serialize, Deserialize)]
pub(super) struct StartPoint {
    /// `None` for the weights of `--model`.
    pub from: Option<FolderFlag>,
    /// The names of the checkpoints there, newest first. The name of a step's own folder is empty.
    names: Vec<OsString>,
    /// `None` for a new folder under `runs/`, if the run saves at all.
    pub save_to: Option<FolderFlag>,
    /// What a later rerun of this command knows its progress by. `None` if the checkpoint's own record goes on holding.
    pub named: Option<Reference>,
}

impl StartPoint {
    fn fresh(save_to: Option<FolderFlag>) -> Self {
        Self { from: None, names: Vec::new(), save_to, named: None }
    }

    /// Goes on in the run's own folder.
    fn own(place: FolderFlag, folder: &Folder) -> Self {
        Self { named: None, ..Self::named(place.clone(), folder, Some(place)) }
    }

    fn named(place: FolderFlag, folder: &Folder, save_to: Option<FolderFlag>) -> Self {
        let name = |path: &PathBuf| path.strip_prefix(&folder.path).unwrap_or(path).into();
        let names = folder.checkpoints.iter().rev().map(name).collect();
        Self { from: Some(place), names, save_to, named: folder.reference() }
    }

    /// The checkpoints that may be loaded, newest first.
    pub fn checkpoints(&self, flags: &CheckpointSettings) -> Vec<PathBuf> {
        let Some(folder) = self.from.as_ref().map(|place| place.path(flags)) else { return Vec::new() };
        self.names.iter().map(|name| if name.is_empty() { folder.clone() } else { folder.join(name) }).collect()
    }
}

pub(super) fn choose(command: &Command, folders: &RunFolders) -> Result<StartPoint> {
    let save_to = folders.save.as_ref().map(|_| FolderFlag::Save);
    for folder in folders.load.iter().chain(&folders.pretrained).filter(|folder| folder.checkpoints.is_empty()) {
        imported::check_is_not_foreign(&folder.path)?;
    }
    if let Some(save) = &folders.save {
        ensure!(!save.is_step(), "{} is one step's checkpoint; save to its run's folder", save.path.display());
        if !save.checkpoints.is_empty() {
            return in_used_folder(command, folders, save, FolderFlag::Save);
        }
    } else if let Some(start_point) = under_runs(command, folders)? {
        return Ok(start_point);
    }

    let is_save = |folder: &Folder| folders.save.as_ref().is_some_and(|save| save.is(&folder.path));
    if let Some(load) = folders.load.as_ref().filter(|load| !load.checkpoints.is_empty()) {
        return Ok(StartPoint::named(FolderFlag::Load, load, save_to));
    }
    let (flag, folder) = match (&folders.pretrained, &folders.load) {
        (Some(pretrained), _) if !pretrained.checkpoints.is_empty() => {
            return Ok(StartPoint::named(FolderFlag::Pretrained, pretrained, save_to));
        }
        (Some(pretrained), _) if command.settings.checkpoint.pretrained_checkpoint.is_some() => {
            return Err(no_checkpoint("--pretrained-checkpoint", pretrained));
        }
        (Some(folder), _) | (None, Some(folder)) => ("--load", folder),
        (None, None) => return Ok(StartPoint::fresh(save_to)),
    };
    if !is_save(folder) {
        return Err(no_checkpoint(flag, folder));
    }
    tracing::info!("{} has no checkpoint yet, so the run starts fresh", folder.path.display());
    Ok(StartPoint::fresh(save_to))
}

fn in_used_folder(command: &Command, folders: &RunFolders, save: &Folder, place: FolderFlag) -> Result<StartPoint> {
    let load = folders.load.as_ref();
    if load.is_some_and(|load| save.is(&load.path)) {
        return Ok(StartPoint::own(place, save));
    }
    let Some(newest) = &save.newest else {
        // Its damage is what the user has to know.
        return Err(RunCheckpoint::open(&save.path).err().unwrap_or_else(|| occupied(command, save, &[])));
    };
    let loaded = load.and_then(|load| Some((load, load.lineage()?)));
    if let Some((load, _)) = loaded.filter(|(_, lineage)| lineage.includes(&newest.lineage)) {
        return Ok(StartPoint::named(FolderFlag::Load, load, Some(place)));
    }
    let differences = differences(command, folders, newest)?;
    if differences.is_empty() {
        return Ok(StartPoint::own(place, save));
    }
    if let Some((load, lineage)) = loaded {
        let is_own_past = save.holds(&load.path) || (load.is_step() && newest.lineage.includes(lineage));
        if is_own_past && lineage.run() == newest.lineage.run() {
            if newest.record().is_ok_and(|record| load.matches(record.loaded.as_ref())) {
                tracing::info!("this is a new try from that step, since {}", differences.join("; "));
            }
            return Ok(StartPoint::named(FolderFlag::Load, load, Some(place)));
        }
    } else if let Some(load) = load
        && folders.pretrained.is_none()
    {
        return Err(no_checkpoint("--load", load));
    }
    Err(occupied(command, save, &differences))
}

/// The folder under `runs/` that a command without `--save` goes on in.
fn under_runs(command: &Command, folders: &RunFolders) -> Result<Option<StartPoint>> {
    let place = |folder: &Folder| FolderFlag::UnderRuns(folder.path.file_name().unwrap_or_default().into());
    if let Some(home) = &folders.home {
        return in_used_folder(command, folders, home, place(home)).map(Some);
    }
    let mut nearest: Option<(&Folder, Vec<String>)> = None;
    for folder in &folders.unfinished {
        // What cannot be compared is not this command's.
        let Some(Ok(found)) = folder.newest.as_ref().map(|newest| differences(command, folders, newest)) else {
            continue;
        };
        if found.is_empty() {
            return Ok(Some(StartPoint::own(place(folder), folder)));
        }
        if nearest.as_ref().is_none_or(|(_, fewest)| found.len() < fewest.len()) {
            nearest = Some((folder, found));
        }
    }
    if let Some((folder, found)) = nearest
        && folders.load.is_none()
        && found.len() <= DIFFERENCES_OF_A_SLIP
    {
        let folder = folder.path.display();
        tracing::info!(
            "this is not the unfinished run in {folder} ({}); --load {folder} goes on with that",
            found.join("; ")
        );
    }
    Ok(None)
}

/// Why `newest` is not this very command's progress. Nothing, if it is.
fn differences(command: &Command, folders: &RunFolders, newest: &RunCheckpoint) -> Result<Vec<String>> {
    let Ok(record) = newest.record() else { return Ok(vec!["another program saved them".to_owned()]) };
    let falls_to_pretrained = |load: &&Folder| {
        load.checkpoints.is_empty() && folders.pretrained.is_some() && !load.matches(record.loaded.as_ref())
    };
    let Some(load) = folders.load.as_ref().filter(|load| !falls_to_pretrained(load)) else {
        if record.is_of_first_release() {
            return Ok(vec!["version 0.1.0 saved them, and did not record its data".to_owned()]);
        }
        return command.differences_as_new(newest, folders.pretrained.as_ref());
    };
    if !load.matches(record.loaded.as_ref()) {
        return Ok(vec![format!("they do not come from --load {}", load.path.display())]);
    }
    // Going back to one step again with fewer flags is another try. Otherwise, fewer flags mean the same run.
    let base = match &load.newest {
        Some(step) if load.is_step() => step.record().ok(),
        _ => None,
    };
    command.differences_as_resume(base.unwrap_or(record), newest)
}

fn no_checkpoint(flag: &str, folder: &Folder) -> Error {
    let damage = || RunCheckpoint::open(&folder.path).err().map(|error| error.to_string());
    let cause = format::find(&folder.path).err().map(|error| error.to_string()).or_else(damage);
    Error::invalid(format_args!("{flag}: {}", cause.unwrap_or_default()))
}

fn occupied(command: &Command, save: &Folder, differences: &[String]) -> Error {
    let folder = save.path.display();
    let without = if command.settings.checkpoint.finetune { " and no --finetune" } else { "" };
    Error::invalid(format_args!(
        "{folder} holds checkpoints of another run ({}); go on with that run with --load {folder}{without}, or give \
         --save another folder",
        differences.join("; ")
    ))
}
