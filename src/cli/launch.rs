//! `flatshard launch`, and the flags that `flatshard train` shares with it.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use flatshard_collectives::{Launch, Launcher, World, set_variable_before_threads};
use flatshard_kernels::{Error, ErrorKind, Result, ensure};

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

    /// The launcher above this process, if there is one. Its ranks then meet where the flags say.
    pub(super) fn launcher_above(&self) -> Result<Option<Launcher>> {
        let launcher = Launcher::detect()?;
        if launcher.as_ref().is_some_and(|launcher| !launcher.chooses_address()) {
            if let Some(address) = &self.master_addr {
                set_variable_before_threads("MASTER_ADDR", address);
            }
            if let Some(port) = self.master_port {
                set_variable_before_threads("MASTER_PORT", port.to_string());
            }
        }
        Ok(launcher)
    }

    /// Whether this process stands for its node, and is not yet a rank.
    pub(super) fn is_node(&self, launcher: Option<&Launcher>, nproc_per_node: Option<usize>) -> bool {
        launcher.is_none_or(|launcher| {
            let restarts = self.max_restarts > 0 && !launcher.is_own();
            launcher.is_alone_on_node() && (nproc_per_node > Some(1) || restarts)
        })
    }

    /// Refuses flags that ask for another job than the one that `launcher` has started. Collective.
    pub(super) fn check_started(
        &self,
        launcher: &Launcher,
        nproc_per_node: Option<usize>,
        world: &World,
    ) -> Result<()> {
        let name = launcher.name();
        let remedy = "leave the flag out, or start one process on each node with LOCAL_WORLD_SIZE=1";
        let started = world.local_size();
        let asked = nproc_per_node.unwrap_or(started);
        ensure!(
            asked == started,
            "--nproc-per-node is {asked}, but {name} has started {started} on this node; {remedy}"
        );
        if launcher.is_own() {
            return Ok(());
        }
        ensure!(self.max_restarts == 0, "--max-restarts cannot restart ranks that {name} has started; {remedy}");
        let [nodes] = world.sum([f64::from(world.local_rank() == 0)])?;
        let asked = self.nnodes;
        ensure!(
            asked == 1 || asked as f64 == nodes,
            "--nnodes is {asked}, but {name} has started ranks on {nodes}; {remedy}"
        );
        Ok(())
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
