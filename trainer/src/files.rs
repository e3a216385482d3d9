//! Small helpers for files: errors that name the path, cache folders and locks.

use std::env;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use flatshard_kernels::{Error, ErrorKind, Result, ensure};

/// Says which file an I/O error is about, as the operating system does not.
pub(crate) trait IoContext<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::new(ErrorKind::Io, format_args!("cannot {verb} {}: {cause}", path.display())))
    }
}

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
pub(crate) fn create(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::create(path).to("create", path)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).to("create the folder", folder))
}

/// Waits until no other process holds the lock at `path`, and holds it until the result is dropped.
pub(crate) fn lock(path: &Path) -> Result<File> {
    let file = create(path)?;
    match file.try_lock() {
        Ok(()) => {}
        Err(TryLockError::WouldBlock) => {
            tracing::debug!("waiting for the process that holds {}", path.display());
            file.lock().to("lock", path)?;
        }
        Err(TryLockError::Error(cause)) => return Err(cause).to("lock", path),
    }
    Ok(file)
}

/// Refuses to write over a file that the flag `--{kind}` did not write, as told by how such files start.
pub(crate) fn check_replaceable(path: &Path, kind: &str, expected: &[u8]) -> Result<()> {
    let mut start = Vec::new();
    if path.is_file() {
        File::open(path).and_then(|file| file.take(expected.len() as u64).read_to_end(&mut start)).to("read", path)?;
    }
    let path = path.display();
    ensure!(expected.starts_with(&start), "{path} holds something else than {kind} output; give --{kind} another name");
    Ok(())
}
