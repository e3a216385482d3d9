//! The folder that an export goes into: it ends up with one whole model, and keeps all files that are not a model's.

use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::time::Duration;

use super::names::{CONFIG, FILES, GENERATION_CONFIG, INDEX, SINGLE, TORCH_INDEX, TORCH_SINGLE};
use super::weights::read_index;
use crate::cleanup;
use crate::disk::{Disk, exists, names};
use crate::error::{Error, IoContext, Result, failure};
use crate::folder::{self, PARTIAL};
use crate::lineage::random_id;

/// The name of the one staging folder whose files are being moved into place.
const PUBLISHING: &str = ".flatshard-publishing";
/// Keeps that folder from being empty while an export holds it, since a rename does replace an empty folder.
const HELD: &str = ".held";
/// Moving the files takes moments, so a folder of that name which is this old was left by a crash.
const STALE: Duration = Duration::from_secs(60);

/// Dropping it removes what was not published.
pub(super) struct Destination {
    disk: Disk,
    out: PathBuf,
    staging: PathBuf,
    overwrite: bool,
    overwrite_option: &'static str,
    existed: bool,
    _lock: File,
}

impl Destination {
    /// Checks that an export with these files besides its weights may go into `out`, and makes a folder for them.
    pub fn open(out: &Path, files: &[String], overwrite: bool, overwrite_option: &'static str) -> Result<Self> {
        let disk = Disk::default();
        let existed = exists(out);
        if out.is_dir() && folder::has_shards(out)? {
            return Err(failure(format_args!("{} is a checkpoint; export to another folder", out.display())));
        }
        disk.ensure_folder(out)?;
        let lock = File::open(out).to("open", out)?;
        let is_locked = match lock.try_lock() {
            Ok(()) => true,
            Err(TryLockError::WouldBlock) => return Err(busy(out)),
            // Without the lock, the name of `PUBLISHING` still keeps two exports apart.
            Err(TryLockError::Error(_)) => false,
        };
        let staging = out.join(format!("{PARTIAL}{}", random_id()));
        let destination =
            Self { disk, out: out.to_owned(), staging, overwrite, overwrite_option, existed, _lock: lock };
        destination.files_to_replace(files)?;
        destination.remove_leftovers(is_locked)?;
        destination.disk.create_folder(&destination.staging)?;
        let renames = cleanup::check_renames(&destination.disk, &destination.staging);
        renames.map_err(|error| if exists(&destination.staging) { error } else { busy(out) })?;
        Ok(destination)
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    /// Where the export's files are written.
    pub fn staging(&self) -> &Path {
        &self.staging
    }

    /// Gives the written files their places.
    pub fn publish(self, files: &[String]) -> Result<()> {
        // No rename replaces a folder that holds files, so only one export at a time gets past this.
        let publishing = self.out.join(PUBLISHING);
        let marked = self.disk.write_file(&self.staging.join(HELD), b"");
        let renamed = marked.and_then(|()| self.disk.rename(&self.staging, &publishing));
        renamed.map_err(|error| if exists(&publishing) || !exists(&self.staging) { busy(&self.out) } else { error })?;
        let moved = self.move_into_place(&publishing, files);
        // The name is given up in one step. Removing the folder under it could remove the next export's files.
        let released = self.disk.rename(&publishing, &self.staging);
        moved.and(released)
    }

    fn move_into_place(&self, publishing: &Path, files: &[String]) -> Result<()> {
        if !files.iter().all(|name| exists(&publishing.join(name))) {
            return Err(busy(&self.out));
        }

        // Without its config a folder does not load, so that goes first and comes last.
        let mut replaced = self.files_to_replace(files)?;
        replaced.sort_by_key(|name| name != CONFIG);
        for name in replaced {
            self.disk.remove_file(&self.out.join(name))?;
        }
        let mut files = files.to_vec();
        files.sort_by_key(|name| name == CONFIG);
        for name in files {
            self.disk.rename(&publishing.join(&name), &self.out.join(&name))?;
        }
        self.disk.sync_folder(&self.out)
    }

    /// What must go to make way for `files`: the model that is there, and files of the same names.
    fn files_to_replace(&self, files: &[String]) -> Result<Vec<String>> {
        let is_tokenizer = |name: &str| FILES.contains(&name) && ![CONFIG, GENERATION_CONFIG].contains(&name);
        // A file of the old tokenizer would be read as part of the new one.
        let replaces_tokenizer = files.iter().any(|name| is_tokenizer(name));
        let shards_in = |index: &str| read_index(&self.out.join(index)).unwrap_or_default().into_values();
        let shards = Vec::from_iter(shards_in(INDEX).chain(shards_in(TORCH_INDEX)));
        let goes = |name: &String| {
            files.contains(name)
                || [SINGLE, INDEX, TORCH_SINGLE, TORCH_INDEX].contains(&name.as_str())
                || ((name.ends_with(".safetensors") || name.ends_with(".bin")) && shards.contains(name))
                || (replaces_tokenizer && is_tokenizer(name))
        };
        let present = names(&self.out)?.into_iter().filter_map(|name| name.into_os_string().into_string().ok());
        let replaced: Vec<String> = present.filter(goes).collect();
        if !self.overwrite
            && let Some(name) = replaced.first()
        {
            return Err(failure(format_args!(
                "{} already holds {name}; export to another folder, or pass {}",
                self.out.display(),
                self.overwrite_option
            )));
        }
        Ok(replaced)
    }

    /// Removes what killed exports left. In a run's folder, partial folders are those of its saves.
    fn remove_leftovers(&self, is_locked: bool) -> Result<()> {
        let owns_partials = is_locked && !folder::is_run_folder(&self.out);
        for name in names(&self.out)? {
            let path = self.out.join(&name);
            let age = || fs::metadata(&path).ok()?.modified().ok()?.elapsed().ok();
            let is_partial = owns_partials && name.to_string_lossy().starts_with(PARTIAL);
            if is_partial || (name == Path::new(PUBLISHING) && age().is_some_and(|age| age > STALE)) {
                cleanup::discard_foreign(&self.disk, &path)?;
            }
        }
        Ok(())
    }
}

impl Drop for Destination {
    fn drop(&mut self) {
        // What cannot be removed now is removed by the next export.
        let _ = self.disk.remove_temporary(&self.staging);
        if !self.existed {
            let _ = self.disk.remove_empty_folder(&self.out);
        }
    }
}

fn busy(out: &Path) -> Error {
    let message = format!("another export is writing to {}; wait for it, or export to another folder", out.display());
    failure(message)
}
