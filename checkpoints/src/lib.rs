//! The checkpoint file format of flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.
