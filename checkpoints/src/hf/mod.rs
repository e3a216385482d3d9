//! Hugging Face model folders.

mod config;
mod destination;
mod experts;
mod export;
mod heads;
mod model;
mod names;
mod weights;

pub use experts::{ExpertNames, StoredPart};
pub use export::{Export, Exported, ReadTensor};
pub use model::{Model, ModelTensor};
pub use names::FILES;
pub use weights::{TensorInfo, Weights};
