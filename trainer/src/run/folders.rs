//! What lies in the folders that a command names. Looking changes nothing.

use std::cmp::Reverse;
use std::fs;
use std::path::{Path, PathBuf};

use flatshard_checkpoints::{self as format, Lineage};
use flatshard_data::files;
use flatshard_kernels::Result;

use super::checkpoint::RunCheckpoint;
use super::record::Reference;
use crate::settings::Settings;

/// Where runs without `--save` keep their folders.
pub(super) const RUNS: &str = "runs";

/// A run's folder, or one step's.
pub(super) struct Folder {
    pub path: PathBuf,
    /// The checkpoints of its live line, oldest first.
    pub checkpoints: Vec<PathBuf>,
    /// The newest of them that can be read.
    pub newest: Option<RunCheckpoint>,
}

impl Folder {
    pub fn read(path: &Path) -> Result<Self> {
        let checkpoints = format::list(path)?;
        let newest = checkpoints.iter().rev().find_map(|path| RunCheckpoint::open(path).ok());
        Ok(Self { path: path.to_owned(), checkpoints, newest })
    }

    pub fn is_step(&self) -> bool {
        self.checkpoints.first() == Some(&self.path)
    }

    pub fn lineage(&self) -> Option<&Lineage> {
        self.newest.as_ref().map(|newest| &newest.lineage)
    }

    /// Whether `other` is this folder by any name, or lies in it.
    pub fn holds(&self, other: &Path) -> bool {
        resolved(other).starts_with(resolved(&self.path))
    }

    pub fn is(&self, other: &Path) -> bool {
        resolved(other) == resolved(&self.path)
    }

    pub fn reference(&self) -> Option<Reference> {
        self.lineage().map(|lineage| Reference::new(files::absolute(&self.path), lineage))
    }

    /// Whether a command that names this folder means the checkpoint that an earlier one named.
    pub fn matches(&self, earlier: Option<&Reference>) -> bool {
        earlier.is_some_and(|earlier| earlier.is_named_by(&files::absolute(&self.path), self.is_step(), self.lineage()))
    }
}

fn resolved(path: &Path) -> PathBuf {
    path.canonicalize().unwrap_or_else(|_| files::absolute(path).into())
}

/// Where a command looks for checkpoints.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Search {
    NamedFolders,
    /// Under [`RUNS`] too, if it would save there.
    AlsoRuns,
}

#[derive(Default)]
pub(super) struct RunFolders {
    pub load: Option<Folder>,
    pub pretrained: Option<Folder>,
    pub save: Option<Folder>,
    /// If there is no `--save`: the folder under [`RUNS`] that `--load` lies in, if its run had none either.
    pub home: Option<Folder>,
    /// If there is no `--save`: the runs under [`RUNS`] that have steps left, the one that started last first.
    pub unfinished: Vec<Folder>,
}

impl RunFolders {
    pub fn new(settings: &Settings, search: Search) -> Result<Self> {
        let flags = &settings.checkpoint;
        let read = |path: Option<&PathBuf>| path.map(|path| Folder::read(path)).transpose();
        // A resume may get its data from the checkpoint, and then saves too.
        let may_save = settings.saves() || (flags.resumed().is_some() && !flags.no_save);
        let chooses_folder = search == Search::AlsoRuns && may_save && flags.save.is_none();
        Ok(Self {
            home: if chooses_folder { flags.resumed().and_then(|load| home_of(load)) } else { None },
            load: read(flags.resumed())?,
            pretrained: read(flags.pretrained())?,
            save: read(flags.save.as_ref())?,
            unfinished: if chooses_folder { unfinished_runs() } else { Vec::new() },
        })
    }

    /// The checkpoints that the command might go on from.
    pub fn candidates(&self) -> impl Iterator<Item = &RunCheckpoint> {
        self.load
            .iter()
            .chain(&self.save)
            .chain(&self.home)
            .chain(&self.unfinished)
            .filter_map(|folder| folder.newest.as_ref())
    }
}

fn home_of(load: &Path) -> Option<Folder> {
    let load = resolved(load);
    let name = load.strip_prefix(resolved(RUNS.as_ref())).ok()?.iter().next()?;
    let folder = Folder::read(&Path::new(RUNS).join(name)).ok().filter(|folder| !folder.is_step())?;
    folder.newest.as_ref()?.record().ok()?.chose_folder.then_some(folder)
}

/// Anything may lie there, so what cannot be read is no run.
fn unfinished_runs() -> Vec<Folder> {
    let mut paths: Vec<PathBuf> =
        fs::read_dir(RUNS).into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    paths.sort();
    let is_unfinished = |folder: &Folder| {
        let record = folder.newest.as_ref().and_then(|newest| newest.record().ok());
        !folder.is_step() && record.is_some_and(|record| !record.finished)
    };
    let mut runs: Vec<Folder> = paths.iter().filter_map(|path| Folder::read(path).ok()).filter(is_unfinished).collect();
    runs.sort_by_key(|folder| Reverse(folder.lineage().map(|lineage| (lineage.latest().time, lineage.step()))));
    runs
}
