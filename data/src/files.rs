//! Small helpers for files: cache folders and locks.

use std::env;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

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

/// A path from the root, as it is saved and compared. Links are not followed, so it is what the user named.
pub fn absolute(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.components().collect::<PathBuf>().to_string_lossy().into_owned()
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

/// Waits until no other process holds the lock at `path`, and holds it until the result is dropped. `doing`
/// says what the holder does.
pub(crate) fn lock(path: &Path, doing: impl Display) -> Result<File> {
    let file = create(path)?;
    let begun = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(cause)) => return Err(cause).to("lock", path),
            // A job's own ranks often wait for each other for a moment, which is no news.
            Err(TryLockError::WouldBlock) if begun.elapsed().as_secs() < 1 => sleep(Duration::from_millis(5)),
            Err(TryLockError::WouldBlock) => break,
        }
    }
    tracing::info!("waiting for another rank or job that is {doing}, and holds the lock {}", path.display());
    file.lock().to("lock", path)?;
    Ok(file)
}
