//! `flatshard train`.

use std::process::ExitCode;

use flatshard_kernels::{Error, Result};

#[derive(clap::Args)]
pub(super) struct Args {}

pub(super) fn run(_: Args) -> Result<ExitCode> {
    Err(Error::invalid("training is not built yet"))
}
