//! Transformer layers on the flatshard engine. Each is made from a config, declares its parameters and buffers in a
//! [`Builder`], and has a forward and a backward pass. None knows a model family or a sharding strategy.
//!
//! ```text
//! Decoder ─┬─ Embedding
//!          ├─ Block ─┬─ Residual<Attention> ── Norm, Linear, Rope
//!          │         └─ Residual<Mlp> ──────── Norm, Linear
//!          └─ Head ───── Norm
//! ```
//!
//! `x` is a layer's input and `y` its output, and `dx` and `dy` are their gradients. All have one row for each token.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

mod attention;
mod batch;
mod block;
mod buffer;
mod builder;
mod context;
mod decoder;
mod embedding;
mod fp8;
mod head;
mod linear;
mod mlp;
mod norm;
mod residual;
mod rope;

pub use attention::{Attention, AttentionConfig, QkNorm};
pub use batch::Batch;
pub use block::{Block, BlockConfig};
pub use buffer::{Buffer, Buffers};
pub use builder::{Builder, Keep, Parameter, Settings};
pub use context::{Context, Inputs};
pub use decoder::{Decoder, DecoderConfig};
pub use embedding::{Embedding, EmbeddingConfig, LearnedPositions};
pub use head::{Head, HeadConfig};
pub use linear::{Linear, LinearConfig, WeightGrad};
pub use mlp::{Activation, Mlp, MlpConfig};
pub use norm::{Norm, NormConfig, NormKind};
pub use residual::{Norms, PendingAdd, Sublayer};
pub use rope::{Rope, RopeConfig, RopeScaling, Ropes};
