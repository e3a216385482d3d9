//! `flatshard launch`, and the flags that `flatshard train` shares with it.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use flatshard_collectives::Launch;
use flatshard_kernels::{Error, ErrorKind, Result};

/// The nodes of a job, and its restarts.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Nodes and restarts")]
pub(super) struct Nodes {
    /// Nodes in the job; run the same command on each
    #[arg(long, value_name = "N", default_value_t = 1)]
    nnodes: usize,
    /// This node's number, from 0
    #[arg(long, value_name = "N", default_value_t = 0, alias = "node_rank")]
    node_rank: usize,
    /// Name or address of node 0
    #[arg(long, value_name = "HOST", alias = "master_addr")]
    master_addr: Option<String>,
    /// Port on node 0 [default: 29500; any free one for a single node]
    #[arg(long, value_name = "PORT", alias = "master_port")]
    master_port: Option<u16>,
    /// After a failure, start all ranks again, up to N times
    #[arg(long, value_name = "N", default_value_t = 0, alias = "max_restarts")]
    max_restarts: usize,
}

impl Nodes {
    pub(super) fn count(&self) -> usize {
        self.nnodes
    }

    /// Whether even a single rank on this node needs a launcher above it.
    pub(super) fn need_launcher(&self) -> bool {
        self.nnodes != 1 || self.node_rank != 0 || self.max_restarts > 0
    }

    /// Starts `ranks` processes on this node, and waits for the job's end.
    pub(super) fn launch(&self, program: Launch, ranks: usize, timeout: Option<Duration>) -> Result<ExitCode> {
        let mut launch = program.nproc_per_node(ranks).nnodes(self.nnodes).node_rank(self.node_rank);
        if let Some(address) = &self.master_addr {
            launch = launch.master_addr(address);
        }
        if let Some(port) = self.master_port {
            launch = launch.master_port(port);
        }
        if let Some(timeout) = timeout {
            launch = launch.timeout(timeout);
        }
        launch.max_restarts(self.max_restarts).run()
    }
}

#[derive(clap::Args)]
pub(super) struct Args {
    /// Ranks to start on this node, one process each
    #[arg(long, value_name = "N", default_value_t = 1, alias = "nproc_per_node")]
    nproc_per_node: usize,
    /// How long to wait for a rank or a node [default: 300]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
    #[command(flatten)]
    nodes: Nodes,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let program = Launch::new(&args.command[0]).args(&args.command[1..]);
    args.nodes.launch(program, args.nproc_per_node, args.timeout)
}

/// What each rank of one of flatshard's own commands runs.
pub(super) fn this_program(arguments: &[OsString]) -> Result<Launch> {
    let program = std::env::current_exe()
        .map_err(|cause| Error::new(ErrorKind::Io, cause).context("cannot find this program"))?;
    Ok(Launch::new(program).args(arguments))
}

/// Parses the value of `--timeout`.
pub(super) fn seconds(text: &str) -> Result<Duration, &'static str> {
    let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    time.filter(|time| !time.is_zero()).ok_or("give a positive number of seconds")
}
