//! This crate's errors, which are of the kind `Checkpoint` or `DamagedCheckpoint`.

use std::path::Path;
use std::{fmt, io};

pub(crate) use flatshard_base::{Error, ErrorKind, Result};

/// A checkpoint cannot be written or read, though no file is damaged.
pub fn failure(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::Checkpoint, message)
}

pub(crate) fn damaged(path: &Path, why: impl fmt::Display) -> Error {
    Error::new(ErrorKind::DamagedCheckpoint, format_args!("{} is damaged: {why}", path.display()))
}

/// As the trait of that name in the base crate, with those kinds.
pub(crate) trait IoContext<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T> {
        match self {
            Err(cause) if cause.kind() == io::ErrorKind::UnexpectedEof => Err(damaged(path, "it is cut short")),
            result => flatshard_base::IoContext::to(result, verb, path).map_err(failure),
        }
    }
}
