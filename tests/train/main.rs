//! `train` and the commands around it, run as a user runs them.

mod export;
mod fp8;
mod hub;
mod plan;
mod profiling;
mod pytorch;
mod refusals;
mod released;
mod resume;
mod support;
mod usage;
