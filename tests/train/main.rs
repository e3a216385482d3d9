//! The `train` and `data` commands, run as a user runs them.

mod hub;
mod profiling;
mod pytorch;
mod refusals;
mod support;
mod usage;
