//! Data, the training loop and metrics of the flatshard command.
//!
//! Only what the `flatshard` crate re-exports is stable.

pub mod chat;
mod course;
pub mod data;
mod eval;
mod files;
mod forecast;
mod generate;
mod hashes;
mod job;
mod memory;
mod progress;
mod ranks;
mod run;
mod schedule;
pub mod settings;
mod signals;
pub mod source;
mod text;
mod tokenizer;
mod trace;
mod trainer;
mod training_loop;
mod validation;
mod watch;

pub use course::{Course, Position};
pub use eval::evaluate;
pub use forecast::Forecast;
pub use generate::Generation;
pub use job::Job;
pub use memory::free_bytes;
pub use progress::suspend as suspend_progress;
pub use run::{Preview, planned_job};
pub use schedule::Schedule;
pub use signals::catch_signals;
pub use text::{decode as decode_text, read_text};
pub use tokenizer::Tokenizer;
pub use trainer::Trainer;
pub use training_loop::train;

/// Property tests run the same cases every time. `FLATSHARD_FUZZ` multiplies their number.
#[cfg(test)]
fn seeded_cases(cases: u32) -> proptest::test_runner::Config {
    use proptest::test_runner::{Config, RngSeed};
    let cases = cases * files::variable("FLATSHARD_FUZZ").map_or(1, |factor| factor.parse().unwrap());
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
