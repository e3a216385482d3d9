//! The candle adapter, against plain candle.

#[cfg(feature = "cuda")]
mod cuda;
mod graphs;
mod mistakes;
mod stand_ins;
mod support;
mod training;
mod transformer;
