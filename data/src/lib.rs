//! From users' files and the hub to micro-batches. It knows no device.
//!
//! | stage | modules |
//! |---|---|
//! | a model's config, tokenizer and chat template | `model`, `tokenizer`, `chat` |
//! | find the data, and hash it | `formats`, `inputs`, `hashes` |
//! | tokenise it, once | `cache` |
//! | choose and order its samples | `open`, `sampling` |
//! | fill micro-batches, and read them ahead | `share`, `batch`, `loader` |
//!
//! Only what the `flatshard` crate re-exports is stable.

mod batch;
mod cache;
pub mod chat;
mod claim;
pub mod files;
mod formats;
pub mod hashes;
mod inputs;
mod loader;
pub mod model;
mod open;
pub mod progress;
#[cfg(test)]
mod resume_tests;
mod sampling;
pub mod settings;
mod share;
pub mod text;
mod threads;
mod tokenizer;

pub use batch::{IGNORED, MicroBatchData};
pub use formats::paths::{weights as blend_weights, would_find};
pub use inputs::Inputs;
pub use loader::{Loader, StepData};
pub use open::{Data, DataOptions, Start};
pub use sampling::dataset::Dataset;
pub use sampling::first_release::CountedPosition;
pub use sampling::part::Origin;
pub use sampling::position::DataPosition;
pub use share::Share;
pub use tokenizer::Tokenizer;

/// Property tests run the same cases every time. `FLATSHARD_FUZZ` multiplies their number.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let cases = cases * files::variable("FLATSHARD_FUZZ").map_or(1, |factor| factor.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
