//! Other frameworks' autograd on flatshard's engine.
//!
//! Only what the `flatshard` crate re-exports is stable.

pub mod candle;
