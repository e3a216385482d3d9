//! The stock language models: each family's `config.json` as layers of `flatshard-layers`, and its weights.
//!
//! They know no sharding strategy. To add a family, see `families/mod.rs`.
//!
//! Only what the `flatshard` crate re-exports is stable.

#![forbid(unsafe_code)]

mod backbone;
mod batch;
mod blueprint;
mod config;
mod decoder;
mod families;
mod fields;
mod generation;
mod model;
mod objectives;
mod rope;
mod weights;
mod windows;

pub use backbone::Backbone;
pub use batch::Batch;
pub use blueprint::Blueprint;
pub use config::Config;
pub use families::{architecture_of, expert_names_of};
pub use flatshard_layers::{ModelOptions, RoutingReport};
pub use generation::{Completion, FIXED_BATCH, Prompt, Sampling};
pub use model::LanguageModel;
pub use objectives::{Dpo, DpoReport, Grpo, GrpoReport, Reference};
