//! Ranks and how they talk, for flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.
