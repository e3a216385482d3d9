//! Hugging Face model folders.

mod config;
mod export;
mod weights;

pub use export::{Export, Exported, FILES};
pub use weights::{TensorInfo, Weights};
