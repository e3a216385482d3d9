//! Language models on the flatshard engine.
//!
//! Only what the `flatshard` crate re-exports is stable.
