//! Hugging Face model folders.

mod weights;

pub use weights::{TensorInfo, Weights};
