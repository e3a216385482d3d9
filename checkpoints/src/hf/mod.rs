//! Hugging Face model folders.

mod config;
mod destination;
mod experts;
mod export;
mod heads;
pub mod lora;
mod merge;
mod model;
mod names;
mod peft;
mod weights;
mod with_base;

pub use experts::{ExpertNames, StoredPart};
pub use export::{Export, Exported, ReadTensor};
pub use lora::Lora;
pub use merge::Merger;
pub use model::{Model, ModelTensor};
pub(crate) use names::CONFIG;
pub use names::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, FILES};
pub use peft::{Adapter, AdapterConfig};
pub use weights::{TensorInfo, Weights, has_weights};
pub use with_base::WithBase;
