//! Devices, streams, tensors and the math on them, for flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.

mod error;

pub use error::{Error, ErrorKind, Result};
