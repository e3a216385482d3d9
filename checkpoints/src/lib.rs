//! The checkpoint file format of flatshard.
//!
//! `docs/checkpoint-format.md` specifies it. [`Writer`] commits checkpoints, and [`Checkpoint`] reads them.
//! [`import()`] makes one from PyTorch's, and [`average()`], [`weights_only`] and [`diff()`] work on finished ones.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

#[cfg(target_endian = "big")]
compile_error!("checkpoints are little-endian, and tensors are copied to and from them as they lie in memory");

mod abandon;
mod average;
mod base;
mod claim;
mod cleanup;
mod commit;
mod diff;
pub mod disk;
mod dtype;
mod error;
mod folder;
mod grown;
mod header;
pub mod hf;
mod import;
mod json;
mod lineage;
mod lock;
mod manifest;
mod new_run;
mod open;
mod ranks;
mod read;
mod retention;
mod shard;
mod tensor_box;
mod torch;

pub use abandon::{abandon_others, abandoned};
pub use average::{average, weights_only};
pub use base::{BASE_FILE, BaseWeight, BaseWeights, Fingerprint};
pub use commit::{Contents, Saved, Writer};
pub use diff::{Diff, TensorDiff, diff};
pub use error::failure;
pub use flatshard_base::{DType, Error, ErrorKind, Result};
pub use folder::{find, has_checkpoints, is_run_folder, list};
pub use grown::GrownMatrix;
pub use import::{ImportModel, Imported, import};
pub use lineage::{Lineage, Start};
pub use lock::check_unlocked;
pub use manifest::{Label, VERSION, Validation, check_file_name};
pub use ranks::{Alone, Combine, Ranks, all_or_error, on_rank_zero, reduce_results};
pub use read::{Checkpoint, Tensor};
pub use retention::Retention;
pub use shard::Piece;
pub use tensor_box::TensorBox;
pub use torch::is_torch_folder;

/// What the names of main weights start with; the parameter's name follows.
pub const WEIGHTS: &str = "weights/";
/// What the names of optimizer state start with; the state's name, a slash and the parameter's name follow.
pub const OPTIMIZER: &str = "optimizer/";
/// The attached file with the engine's own state.
pub const ENGINE_FILE: &str = "engine.json";
/// The attached file with the caller's state.
pub const STATE_FILE: &str = "state.json";
