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
mod background;
mod channel;
mod collective;
mod control;
mod environment;
mod error;
mod exchange;
mod gpus;
mod group;
mod identity;
mod launch;
mod open_files;
mod peer;
mod rendezvous;
mod run;
mod sequence;
pub mod signals;
mod tuning;
mod world;

pub use channel::{Busy, Channel};
pub use collective::{Collective, Traffic};
pub use environment::change::set_variable_before_threads;
pub use environment::{Launcher, SECRET_FOLDER};
pub use exchange::NoCommunication;
pub use group::Group;
pub use launch::Launch;
pub use peer::{Direction, PeerMemory};
pub use sequence::Chain;
pub use world::World;
#[cfg(feature = "fuzzing")]
pub use {environment::fuzz::fuzz_environment, rendezvous::fuzz::fuzz_rendezvous};

/// Methods for flatshard's other crates. They are traits, so that the types which `flatshard` exports come without them.
pub mod internal {
    pub use crate::agreement::WorldAgreement;
    pub use crate::backend::fill_absent_part;
    pub use crate::background::Awaited;
    pub use crate::exchange::WorldExchange;
    pub use crate::gpus::WorldDevices;
    pub use crate::group::WorldGroups;
    pub use crate::run::WorldThreads;
    pub use crate::world::WorldInternals;
}
