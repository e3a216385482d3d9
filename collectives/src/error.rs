//! The operating system's errors, with what was being done.

use flatshard_kernels::{Error, ErrorKind, explain_limit};

pub(crate) fn system_error(doing: impl std::fmt::Display, error: std::io::Error) -> Error {
    let kind = if error.kind() == std::io::ErrorKind::OutOfMemory { ErrorKind::OutOfMemory } else { ErrorKind::Io };
    Error::new(kind, format_args!("cannot {doing}: {}", explain_limit(&error)))
}
