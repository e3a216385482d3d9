//! The training loop, runs and metrics of the flatshard command.
//!
//! Only what the `flatshard` crate re-exports is stable.

mod batch_sizes;
mod estimate;
mod eval;
mod generate;
mod job;
mod logs;
mod memory;
mod meshes;
mod metrics;
mod model_config;
mod objective;
mod offloading;
mod planner;
mod rank_device;
mod ranks;
mod rehearsal;
mod run;
mod schedule;
pub mod settings;
mod shell;
mod signals;
mod trace;
mod trainer;
mod training_loop;
mod validation;
mod weights;

pub use estimate::{JobEstimate, NVLINK_GB_PER_S};
pub use eval::evaluate;
pub use generate::Generation;
pub use job::Job;
pub use memory::free_bytes;
pub use meshes::describe_mesh;
pub use model_config::data_options;
pub use planner::{Cluster, chosen_flags};
pub use run::{Preview, import, planned_job};
pub use signals::catch_signals;
pub use trainer::Trainer;
pub use training_loop::train;
pub use weights::BaseModel;
