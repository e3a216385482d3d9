//! The sharding engine of flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.
