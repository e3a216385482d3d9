//! The subcommands, one module each.

mod checkpoint;
mod data;
mod doctor;
mod launch;
mod log;
mod size;
mod stress;
mod train;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use flatshard_kernels::Result;
use tracing::level_filters::LevelFilter;

/// Fully sharded data-parallel training, on CUDA GPUs and CPUs.
#[derive(Parser)]
#[command(name = "flatshard", version, max_term_width = 120)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much to say on stderr: off, error, warn, info, debug or trace; from debug on, every rank speaks
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", help_heading = "Options")]
    log_level: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Train or fine-tune a language model
    Train(Box<train::Args>),
    /// Look at data as a run would see it, or tokenise it ahead
    #[command(subcommand)]
    Data(data::Command),
    /// Start the ranks of any program, on one node or many
    Launch(launch::Args),
    /// List GPUs, libraries and the launcher, and check that they compute the right answers
    Doctor(doctor::Args),
    /// Test overlap and fusion on this machine: random models under random delays, against an unsharded reference
    Stress(stress::Args),
    /// Inspect, verify or export a checkpoint, without a GPU
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
}

impl Cli {
    pub(crate) fn run(self) -> Result<ExitCode> {
        log::start(self.log_level);
        match self.command {
            Command::Train(args) => train::run(*args),
            Command::Data(command) => data::run(command),
            Command::Launch(args) => launch::run(args),
            Command::Doctor(args) => doctor::run(args),
            Command::Stress(args) => stress::run(args),
            Command::Checkpoint(command) => checkpoint::run(command),
        }
    }
}
