//! Data, the training loop and metrics of the flatshard command.
//!
//! Only what the `flatshard` crate re-exports is stable.
