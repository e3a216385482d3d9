//! The subcommands, one module each.

mod checkpoint;
mod doctor;
mod launch;
mod size;
mod train;

use std::process::ExitCode;

use clap::{Parser, Subcommand};
use flatshard_kernels::Result;

/// Fully sharded data-parallel training, on CUDA GPUs and CPUs.
#[derive(Parser)]
#[command(name = "flatshard", version, max_term_width = 120)]
pub(crate) struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Train or fine-tune a language model
    Train(Box<train::Args>),
    /// Start the ranks of any program, on one node or many
    Launch(launch::Args),
    /// List GPUs, libraries and the launcher, and check that they compute the right answers
    Doctor(doctor::Args),
    /// Inspect, verify or export a checkpoint, without a GPU
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
}

impl Cli {
    pub(crate) fn run(self) -> Result<ExitCode> {
        match self.command {
            Command::Train(args) => train::run(*args),
            Command::Launch(args) => launch::run(args),
            Command::Doctor(args) => doctor::run(args),
            Command::Checkpoint(command) => checkpoint::run(command),
        }
    }
}
