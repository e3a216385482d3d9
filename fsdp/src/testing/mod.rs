//! Tools to prove that sharding, fusion and overlap change no gradient, on one's own model and machine.
//!
//! A [`Case`] is a model, a mesh, options and delays. Running it drives the real engine through the model's route on
//! small integers, for which every sum is exact, and compares the result with an unsharded reference that shares no
//! code with the engine. [`Stress`] runs many random cases and shrinks the first that fails. [`check_schedule`] looks
//! for races without running anything. [`check_loop`] tests one's own kernels and loop. To disturb a real
//! training run, see [`Perturbation`](crate::Perturbation).

mod case;
mod checker;
mod driver;
mod exchanges;
#[cfg(test)]
mod flags;
mod loops;
#[cfg(test)]
mod overlap;
mod peers;
mod ranks;
mod recorder;
mod reference;
mod run;
mod saved;
mod strategies;
mod stress;
mod workload;

pub use case::Case;
pub use checker::check_schedule;
pub use loops::{LoopCheck, Trial, check_loop};
pub use strategies::{Mesh, cases, meshes, model_parallel_meshes, models, options, perturbations, routes};
pub use stress::{Failure, Sizes, Stress};

#[cfg(test)]
mod tests;
