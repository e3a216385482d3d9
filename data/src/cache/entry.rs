//! Where one tokenisation lies in a cache that other ranks, jobs and users may share.

use std::fs::{self, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use flatshard_base::{IoContext, Result};
use tempfile::TempDir;

use crate::files;

/// An unfinished folder in which nothing was written for this long was left by a process that was killed.
const ABANDONED: Duration = Duration::from_secs(600);

pub(super) struct EntryPlace {
    cache: PathBuf,
    id: String,
    /// Whether all users can read the data. If not, the entry is its maker's alone.
    is_public: bool,
}

impl EntryPlace {
    pub fn new(cache: &Path, id: &str, is_public: bool) -> Self {
        Self { cache: cache.to_owned(), id: id.to_owned(), is_public }
    }

    /// Best first. A user falls back on a folder of their own if another's is of no use and cannot be replaced.
    fn folders(&self) -> Vec<PathBuf> {
        let own = format!("{}-of-{}", self.id, rustix::process::geteuid().as_raw());
        let names = self.is_public.then(|| self.id.clone()).into_iter().chain([own]);
        names.map(|name| self.cache.join(name)).collect()
    }

    pub fn claim_path(&self) -> PathBuf {
        self.folders()[0].with_extension("claim")
    }

    /// What `open` makes of the first folder that it accepts.
    pub fn find<T>(&self, open: impl Fn(&Path) -> Result<T>) -> Option<T> {
        self.folders().into_iter().filter(|folder| files::has_appeared(folder)).find_map(|folder| open(&folder).ok())
    }

    /// A new folder that no other process writes to. It is removed when it is dropped.
    pub fn begin(&self) -> Result<TempDir> {
        self.remove_abandoned();
        let mode = Permissions::from_mode(if self.is_public { 0o777 } else { 0o700 });
        let folder = tempfile::Builder::new().prefix(&self.partial_prefix()).permissions(mode).tempdir_in(&self.cache);
        folder.to("write to", &self.cache)
    }

    /// Gives a finished folder its name, unless another process was faster. A damaged one makes way.
    pub fn publish<T>(&self, finished: &Path, open: impl Fn(&Path) -> Result<T>) -> Result<()> {
        let mut outcome = Ok(());
        for folder in self.folders() {
            if files::has_appeared(&folder) {
                if open(&folder).is_ok() {
                    return Ok(());
                }
                self.discard(&folder);
            }
            outcome = fs::rename(finished, &folder).to("create", &folder);
            if outcome.is_ok() || open(&folder).is_ok() {
                return Ok(());
            }
        }
        outcome
    }

    /// For when the entry is complete. A live writer loses its folder too, and then finds the entry. Another user
    /// might not be able to read that, and keeps theirs.
    pub fn remove_partials(&self) {
        let prefix = self.partial_prefix();
        let user = rustix::process::geteuid().as_raw();
        // Listed first, since discarding makes such folders.
        let partials = list(&self.cache).filter(|entry| entry.file_name().to_string_lossy().starts_with(&prefix));
        for partial in Vec::from_iter(partials) {
            if partial.metadata().is_ok_and(|found| found.uid() == user) {
                self.discard(&partial.path());
            }
        }
    }

    /// Differs between a public and a private entry, as one does not stand in for the other.
    fn partial_prefix(&self) -> String {
        format!("{}.partial-", self.folders()[0].file_name().unwrap_or_default().display())
    }

    /// Whole, so that nobody finds or publishes half of it.
    fn discard(&self, folder: &Path) {
        if let Ok(bin) = tempfile::Builder::new().prefix(&self.partial_prefix()).tempdir_in(&self.cache) {
            let _ = fs::rename(folder, bin.path().join("discarded"));
        }
    }

    fn remove_abandoned(&self) {
        let is_idle = |path: &Path| {
            let age = || fs::metadata(path).ok()?.modified().ok()?.elapsed().ok();
            age().is_some_and(|age| age > ABANDONED)
        };
        let partials = list(&self.cache).filter(|entry| entry.file_name().to_string_lossy().contains(".partial-"));
        for partial in partials.map(|entry| entry.path()) {
            if is_idle(&partial) && list(&partial).all(|file| is_idle(&file.path())) {
                self.discard(&partial);
            }
        }
    }
}

fn list(folder: &Path) -> impl Iterator<Item = fs::DirEntry> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}
