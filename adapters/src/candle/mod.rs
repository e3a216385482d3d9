//! Sharded training of a model that is written in [candle](candle_core) 0.11, with candle's autograd.
//!
//! 1. Make the model from [`Builder::var_builder`] instead of a `VarMap`. Its parameters then take no memory.
//! 2. Group them into [units](Builder::unit), and run each unit's code inside [`MicroBatch::forward`], which lends
//!    it the gathered weights.
//! 3. Take linear layers, norms, softmax and rotary embeddings from [`nn`] instead of `candle_nn`.
//!
//! ```
//! # extern crate self as flatshard;
//! # pub use {flatshard_adapters::candle, flatshard_collectives::World, flatshard_fsdp::{AdamW, Options}};
//! use candle_core::{Device, Module, Tensor};
//! use flatshard::candle::{Sharded, nn};
//!
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! let builder = Sharded::builder(flatshard::Options::new(), &Device::Cpu)?;
//! let hidden = nn::linear(2, 16, builder.var_builder().pp("hidden"))?;
//! let out = nn::linear(16, 1, builder.var_builder().pp("out"))?;
//! let builder = builder.unit("first", ["hidden"]).unit("second", ["out"]);
//! let mut sharded = builder.optimizer(flatshard::AdamW::new(0.02)).build(&flatshard::World::from_env()?)?;
//!
//! let x = Tensor::new(&[[0f32, 0.], [0., 1.], [1., 0.], [1., 1.]], &Device::Cpu)?;
//! let xor = Tensor::new(&[[0f32], [1.], [1.], [0.]], &Device::Cpu)?;
//! let mut loss = f64::NAN;
//! for _ in 0..100 {
//!     let mut step = sharded.step(1)?;
//!     let mut pass = step.micro_batch()?;
//!     let h = pass.forward("first", || hidden.forward(&x)?.relu())?;
//!     let y = pass.forward("second", || out.forward(&h))?;
//!     pass.finish(&candle_nn::loss::mse(&y, &xor)?, 4)?;
//!     loss = step.finish()?.loss();
//! }
//! assert!(loss < 0.01);
//! # Ok(()) }
//! ```

mod builder;
mod memory;
mod model;
pub mod nn;
mod param;
mod products;
mod registry;
mod sharded;
mod step;
mod tape;

pub use builder::Builder;
pub use sharded::Sharded;
pub use step::{MicroBatch, Step};
