//! Layers on the flatshard engine, and models that are composed of them. None knows a model family or a sharding strategy.
//!
//! | module | job |
//! |---|---|
//! | `layers` | each layer's config, and its forward and backward pass |
//! | `builder` | declares their parameters and buffers |
//! | `graph` | records how layers are connected, fuses them, and places the values between them in memory |
//! | `batch` | one micro-batch's inputs, and their way to the device |
//! | `parallel` | cuts a micro-batch's rows across ranks, and brings them together |
//! | `model` | walks a finished graph through the engine's units, forward and backward |
//!
//! `x` is a layer's input and `y` its output, and `dx` and `dy` are their gradients.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

mod batch;
mod buffer;
mod builder;
mod context;
mod graph;
mod handles;
mod host;
mod layers;
mod model;
mod options;
mod parallel;

pub use batch::Batch;
pub use buffer::Buffer;
pub use context::Context;
pub use flatshard_checkpoints::hf::{Adapter, Lora};
pub use flatshard_kernels::ops::Activation;
pub use graph::{Blueprint, Graph};
pub use handles::{Ids, Loss, Rows, Shape, Value};
pub use layers::attention::AttentionConfig;
pub use layers::custom::{Layer, LayerBuilder};
pub use layers::embedding::EmbeddingConfig;
pub use layers::experts::ExpertsConfig;
pub use layers::head::{LmHeadConfig, Logits};
pub use layers::linear::LinearConfig;
pub use layers::mlp::MlpConfig;
pub use layers::norm::{NormConfig, NormKind};
pub use layers::pooling::Pooling;
pub use layers::rope::{RopeConfig, RopeScaling};
pub use model::{Gradients, Model, RoutingReport};
pub use options::ModelOptions;

/// What the stock models need beyond the public API, mostly to generate.
pub mod internal {
    pub use crate::batch::mix;
    pub use crate::model::{Decoder, DecoderBlueprint, Decoding, NextToken, TokenRun};
    pub use crate::options::{GenerationRoom, ModelOptionsInternals};
}
