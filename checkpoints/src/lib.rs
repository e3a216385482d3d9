//! The checkpoint file format of flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("checkpoints are little-endian, and tensors are copied to and from them as they lie in memory");

mod dtype;
mod error;
mod header;
pub mod hf;
mod json;

pub use dtype::DType;
pub use error::{Error, ErrorKind, Result};
