//! Stand-ins for parts of `candle_nn`, under the same paths and with the same arguments.
//!
//! [`Linear`] accumulates its weight gradient straight into `main_grad`. The others replace operations that have no
//! backward pass in candle, and so drop gradients in silence. All work in plain candle too.

mod linear;
mod norm;
pub mod ops;
pub mod rotary_emb;

pub use linear::{Linear, linear, linear_b, linear_no_bias};
pub use norm::{LayerNorm, RmsNorm, layer_norm, rms_norm};
