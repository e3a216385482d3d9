//! From users' files and the hub to micro-batches. It knows no device.
//!
//! | stage | modules |
//! |---|---|
//! | a model's config, tokenizer and chat template | `model`, `tokenizer`, `chat` |
//! | find the data, and hash it | `formats`, `inputs`, `hashes`, `memo` |
//! | tokenise it, once | `cache` |
//! | choose and order its samples | `open`, `sampling` |
//! | fill micro-batches, and read them ahead | `share`, `batch`, `loader` |
//!
//! Only what the `flatshard` crate re-exports is stable.

// The parts that every build has hold helpers for the others. The build with all features finds what is really dead.
#![cfg_attr(not(all(feature = "flags", feature = "hub")), allow(dead_code, unused_imports))]

#[cfg(feature = "datasets")]
mod batch;
#[cfg(feature = "datasets")]
mod cache;
pub mod chat;
#[cfg(any(feature = "datasets", feature = "hub"))]
mod claim;
pub mod files;
#[cfg(feature = "datasets")]
mod formats;
#[cfg(feature = "datasets")]
pub mod hashes;
#[cfg(feature = "datasets")]
mod inputs;
#[cfg(feature = "datasets")]
mod loader;
#[cfg(feature = "datasets")]
mod memo;
pub mod model;
#[cfg(feature = "datasets")]
mod open;
#[cfg(any(feature = "datasets", feature = "hub"))]
pub mod progress;
#[cfg(test)]
mod resume_tests;
#[cfg(feature = "datasets")]
mod sampling;
#[cfg(feature = "datasets")]
pub mod settings;
#[cfg(feature = "datasets")]
mod share;
pub mod text;
#[cfg(feature = "datasets")]
mod threads;
mod tokenizer;

#[cfg(feature = "datasets")]
pub use batch::{IGNORED, MicroBatchData};
#[cfg(feature = "datasets")]
pub use formats::fields::RecordKind;
#[cfg(feature = "datasets")]
pub use formats::paths::{weights as blend_weights, would_find};
#[cfg(feature = "datasets")]
pub use formats::prompt::{PromptRecord, PromptText};
#[cfg(feature = "datasets")]
pub use inputs::Inputs;
#[cfg(feature = "datasets")]
pub use loader::{Loader, MAX_STEP_TOKENS, StepData};
#[cfg(feature = "datasets")]
pub use open::{Data, DataOptions, Start};
#[cfg(feature = "datasets")]
pub use sampling::dataset::{Dataset, PromptData, round_up};
#[cfg(feature = "datasets")]
pub use sampling::first_release::CountedPosition;
#[cfg(feature = "datasets")]
pub use sampling::part::Origin;
#[cfg(feature = "datasets")]
pub use sampling::position::DataPosition;
#[cfg(feature = "datasets")]
pub use share::{GPU_TILE_ROWS, Share, room};
pub use tokenizer::Tokenizer;

/// Property tests run the same cases every time. `FLATSHARD_FUZZ` multiplies their number.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let cases = cases * files::variable("FLATSHARD_FUZZ").map_or(1, |factor| factor.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
