//! The training loop, runs and metrics of the flatshard command.
//!
//! Only what the `flatshard` crate re-exports is stable.

mod course;
mod eval;
mod forecast;
mod generate;
mod job;
mod logs;
mod memory;
mod model_config;
mod ranks;
mod run;
mod schedule;
pub mod settings;
mod signals;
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
pub use model_config::data_options;
pub use run::{Preview, planned_job};
pub use schedule::Schedule;
pub use signals::catch_signals;
pub use trainer::Trainer;
pub use training_loop::train;
