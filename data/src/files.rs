//! Small helpers for files and cache folders.

use std::env;
use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

pub use flatshard_base::absolute;
use flatshard_base::{IoContext, Result};

/// An environment variable, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder that holds the caches of this user's programs.
pub(crate) fn user_cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    variable("XDG_CACHE_HOME").map_or_else(home, PathBuf::from)
}

/// Creates a file, and the folders above it.
pub fn create(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::create(path).to("create", path)
}

/// Creates the folders above a file.
pub fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).to("create the folder", folder))
}

/// Whether another node has made this file. Listing its folder makes an NFS client forget that a name was missing.
pub(crate) fn has_appeared(path: &Path) -> bool {
    let is_listed = || {
        let mut entries = fs::read_dir(path.parent()?).ok()?.flatten();
        entries.find(|entry| Some(&*entry.file_name()) == path.file_name() && !entry.path().is_symlink())
    };
    path.exists() || is_listed().is_some() || path.exists()
}

/// Whether every user of the machine can read the file, whatever groups they are in.
pub(crate) fn is_public(path: &Path) -> bool {
    let others_may = |path: &Path, bit: u32| fs::metadata(path).is_ok_and(|found| found.mode() & bit != 0);
    let can_reach = |real: &Path| real.ancestors().skip(1).all(|folder| others_may(folder, 0o001));
    fs::canonicalize(path).is_ok_and(|real| others_may(&real, 0o004) && can_reach(&real))
}
