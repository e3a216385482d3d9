//! The one error type.

use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

use crate::printable;

/// A result with flatshard's [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum ErrorKind {
    /// An argument, option or input file cannot work.
    InvalidInput,
    /// The device or the host has too little memory.
    OutOfMemory,
    /// A GPU, its driver or one of its libraries is missing or failed.
    Device,
    /// Reading or writing a file or connection failed.
    Io,
    /// Ranks were started with different versions, models or options.
    Mismatch,
    /// Another rank failed; the message holds its cause.
    Peer,
    /// Another rank did not answer in time.
    Timeout,
    /// A unit was visited where the route does not lead.
    OffRoute,
    /// Too many steps in a row had a non-finite gradient.
    NonFinite,
    /// A checkpoint could not be written or read.
    Checkpoint,
    /// A checkpoint's file is missing, cut short or changed. An older checkpoint may still be whole.
    DamagedCheckpoint,
    /// The caller's own code failed or panicked.
    Caller,
}

/// A failure, with a message that names the cause and, where there is one, the remedy.
///
/// It is cheap to clone, because one failure reaches every stream and rank that waits for the failed work.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Error {
    kind: ErrorKind,
    message: Arc<str>,
}

impl Error {
    /// An error of any kind. Control characters in the message, as from a file's name, are spelt out.
    pub fn new(kind: ErrorKind, message: impl fmt::Display) -> Self {
        Self { kind, message: printable(message).into() }
    }

    /// An [`ErrorKind::InvalidInput`] error.
    pub fn invalid(message: impl fmt::Display) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// Wraps a failure of the caller's code, so that it can leave a closure that the engine runs.
    pub fn caller(cause: impl fmt::Display) -> Self {
        Self::new(ErrorKind::Caller, cause)
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.kind
    }

    /// The same error, with `place` (a file, a unit, a step) in front of its message.
    #[must_use]
    pub fn context(self, place: impl fmt::Display) -> Self {
        Self::new(self.kind, format_args!("{place}: {}", self.message))
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {}", self.kind, self.message)
    }
}

impl std::error::Error for Error {}

/// Says which file an I/O error is about, as the operating system does not.
pub trait IoContext<T> {
    /// The error becomes "cannot `verb` `path`", and its cause.
    fn to(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| {
            Error::new(ErrorKind::Io, format_args!("cannot {verb} {}: {}", path.display(), explain_limit(&cause)))
        })
    }
}

/// The operating system's words for an error, and the limit to look at if it may have met one.
pub fn explain_limit(cause: &io::Error) -> String {
    const EMFILE: i32 = 24;
    let remedy = match cause.kind() {
        io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded => "free some space, or write to another disk",
        io::ErrorKind::FileTooLarge => "raise `ulimit -f`",
        io::ErrorKind::OutOfMemory => "check `ulimit -v`, and the memory that the job or container was given",
        // How the start of a thread or a process fails.
        io::ErrorKind::WouldBlock => {
            "raise the limit on threads: `ulimit -u`, `ulimit -v`, or the container's pids limit"
        }
        _ if cause.raw_os_error() == Some(EMFILE) => "raise `ulimit -n`",
        _ => return cause.to_string(),
    };
    format!("{cause}; {remedy}")
}

/// Returns an [`ErrorKind::InvalidInput`] error with the formatted message unless the condition holds.
#[macro_export]
#[doc(hidden)]
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        match $condition {
            true => {}
            false => return Err($crate::Error::invalid(format_args!($($message)+))),
        }
    };
}

/// The text of a caught panic.
pub fn panic_message(payload: &(dyn std::any::Any + Send)) -> &str {
    let text = payload.downcast_ref::<&str>().copied();
    text.or(payload.downcast_ref::<String>().map(String::as_str)).unwrap_or("no message")
}
