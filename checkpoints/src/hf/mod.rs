//! Hugging Face model folders.

mod config;
mod destination;
mod export;
mod names;
mod weights;

pub use export::{Export, Exported};
pub use names::FILES;
pub use weights::{TensorInfo, Weights};
