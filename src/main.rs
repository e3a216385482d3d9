//! The `flatshard` command.

// These panic when their reader has gone.
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod cli;

use std::process::ExitCode;

fn main() -> ExitCode {
    cli::run().unwrap_or_else(|error| {
        cli::output::note(format_args!("error: {error}"));
        ExitCode::FAILURE
    })
}
