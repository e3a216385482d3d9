//! The error type of this crate.

use std::path::Path;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

/// A result with this crate's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The operating system refused to read or write.
    Io,
    /// There is no checkpoint, tensor or file of that name.
    NotFound,
    /// A file is missing, cut short, changed, or not what it claims to be.
    Damaged,
    /// The file needs another version of flatshard.
    Unsupported,
    /// Another live run writes to the folder.
    Locked,
    /// The folder holds the work of another run.
    Occupied,
    /// The ranks lost touch with each other.
    Peer,
    /// An argument cannot work.
    InvalidInput,
}

/// A failure, with a message that names the file and, where there is one, the remedy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: String,
}

impl Error {
    /// An error of any kind.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: message.to_string() }
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    pub(crate) fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    pub(crate) fn damaged(path: &Path, why: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Damaged, format_args!("{} is damaged: {why}", path.display()))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// Says which file an I/O error is about, as the operating system does not.
pub(crate) trait IoContext<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            let (kind, remedy) = match cause.kind() {
                io::ErrorKind::NotFound => (ErrorKind::NotFound, ""),
                io::ErrorKind::UnexpectedEof => return Error::damaged(path, "it is cut short"),
                io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => {
                    (ErrorKind::Io, "; free some space, or write to another disk")
                }
                _ => (ErrorKind::Io, ""),
            };
            Error::new(kind, format_args!("cannot {verb} {}: {cause}{remedy}", path.display()))
        })
    }
}
