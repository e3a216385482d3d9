//! The error type and the element types that all of flatshard shares.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

mod dtype;
mod error;
mod paths;
mod printable;

pub use dtype::DType;
pub use error::{Error, ErrorKind, IoContext, Result, explain_limit, panic_message};
pub use paths::absolute;
pub use printable::printable;
