//! Language models on the flatshard engine: Llama, Mistral, Qwen2, Qwen3 and GPT-2, with a hand-written backward pass.
//!
//! They use only the engine's public API, and know no sharding strategy.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

mod batch;
mod blueprint;
mod buffers;
mod config;
mod layers;
mod model;
mod weights;

pub use batch::Batch;
pub use blueprint::{Blueprint, ModelOptions};
pub use config::Config;
pub use model::LanguageModel;
