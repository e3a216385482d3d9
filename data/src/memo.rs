//! Small results that are kept in the cache. A memo only saves time, so one that cannot be read or written is no failure.

use std::fs;
use std::io::{self, Write};
use std::path::Path;

use serde::Serialize;
use serde::de::DeserializeOwned;

pub(crate) fn read<T: DeserializeOwned>(path: &Path) -> Option<T> {
    serde_json::from_slice(&fs::read(path).ok()?).ok()
}

/// With one rename, since other processes read and write it too.
pub(crate) fn write(path: &Path, value: &impl Serialize) {
    let folder = path.parent().unwrap_or(path);
    let write = || {
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(&serde_json::to_vec(value)?)?;
        file.persist(path).map(drop).map_err(io::Error::from)
    };
    if let Err(cause) = write() {
        tracing::debug!("cannot write {}: {cause}", path.display());
    }
}
