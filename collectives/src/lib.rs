//! Ranks and how they talk, for flatshard.
//!
//! A [`World`] is one rank's membership in a job. Small messages, heartbeats and failures travel through rank 0
//! (`control`), over the connections that the `rendezvous` made. Tensors travel within a [`Group`] (`backend`).
//!
//! Only what the `flatshard` crate re-exports is stable.

#[cfg(not(target_os = "linux"))]
compile_error!("flatshard runs on Linux only: it needs futexes, memfd and /proc");

mod agreement;
mod backend;
mod channel;
mod collective;
mod control;
mod environment;
mod group;
mod identity;
mod launch;
mod rendezvous;
mod run;
mod world;

pub use channel::{Busy, Channel};
pub use collective::{Collective, Traffic};
pub use environment::Launcher;
pub use group::Group;
pub use launch::{Launch, is_ignored, signal_name};
pub use world::World;
#[cfg(feature = "fuzzing")]
pub use {environment::fuzz::fuzz_environment, rendezvous::fuzz::fuzz_rendezvous};
