//! What to launch, on how many ranks and nodes: torchrun's flags.

use std::ffi::OsString;
use std::time::Duration;

use flatshard_kernels::{Result, ensure};

use crate::Launcher;
use crate::environment::MAX_RANKS;
use crate::error::system_error;

/// Beyond any real node, and below where a slip of the finger would exhaust the machine.
const MAX_PER_NODE: usize = 1024;

/// Starts a node's ranks with torchrun's environment variables, and watches them.
///
/// ```no_run
/// # use {flatshard_collectives::*, flatshard_kernels::Result};
/// fn main() -> Result<std::process::ExitCode> {
///     if !Launch::is_rank()? {
///         return Launch::of_this_program()?.nproc_per_node(4).run();
///     }
///     Ok(World::run(None, |world| Ok(println!("rank {} of {}", world.rank(), world.size()))))
/// }
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct Launch {
    pub(super) program: OsString,
    pub(super) args: Vec<OsString>,
    pub(super) nproc_per_node: usize,
    pub(super) nnodes: usize,
    pub(super) node_rank: usize,
    pub(super) master_addr: Option<String>,
    pub(super) master_port: Option<u16>,
    pub(super) max_restarts: usize,
    pub(super) timeout: Option<Duration>,
}

impl Launch {
    /// One rank of `program` on one node, without restarts.
    pub fn new(program: impl Into<OsString>) -> Self {
        Self {
            program: program.into(),
            args: Vec::new(),
            nproc_per_node: 1,
            nnodes: 1,
            node_rank: 0,
            master_addr: None,
            master_port: None,
            max_restarts: 0,
            timeout: None,
        }
    }

    /// Whether this process is a rank that some launcher has started, and so should not launch ranks itself.
    pub fn is_rank() -> Result<bool> {
        Launcher::detect().map(|launcher| launcher.is_some())
    }

    /// Ranks of the running program, with its own arguments. In them, [`is_rank`](Self::is_rank) is true.
    pub fn of_this_program() -> Result<Self> {
        let program = std::env::current_exe().map_err(|error| system_error("find this program", error))?;
        Ok(Self::new(program).args(std::env::args_os().skip(1)))
    }

    /// Adds arguments, which reach the program as they are: no shell sees them.
    pub fn args(mut self, args: impl IntoIterator<Item = impl Into<OsString>>) -> Self {
        self.args.extend(args.into_iter().map(Into::into));
        self
    }

    /// The ranks on this node. Other nodes may have other numbers.
    pub fn nproc_per_node(self, nproc_per_node: usize) -> Self {
        Self { nproc_per_node, ..self }
    }

    /// The number of nodes, each with a launcher of its own. Without it, the tasks of a launcher above this one, such
    /// as `srun`, are the nodes.
    pub fn nnodes(self, nnodes: usize) -> Self {
        Self { nnodes, ..self }
    }

    /// This node's number, from 0.
    pub fn node_rank(self, node_rank: usize) -> Self {
        Self { node_rank, ..self }
    }

    /// Node 0's name or address. A single node needs none, and uses loopback.
    pub fn master_addr(self, address: impl Into<String>) -> Self {
        Self { master_addr: Some(address.into()), ..self }
    }

    /// The port on which several nodes' launchers meet, by default 29500, or a single node's ranks, by default any.
    pub fn master_port(self, port: u16) -> Self {
        Self { master_port: Some(port), ..self }
    }

    /// How often all ranks are started again after a failure.
    pub fn max_restarts(self, max_restarts: usize) -> Self {
        Self { max_restarts, ..self }
    }

    /// How long to wait for another node. The ranks get it as `FLATSHARD_TIMEOUT`.
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        let Self { nproc_per_node, nnodes, node_rank, .. } = *self;
        ensure!(
            (1..=MAX_PER_NODE).contains(&nproc_per_node),
            "--nproc-per-node is {nproc_per_node}; it can be 1 to {MAX_PER_NODE}"
        );
        ensure!((1..=MAX_RANKS).contains(&nnodes), "--nnodes is {nnodes}; it can be 1 to {MAX_RANKS}");
        ensure!(node_rank < nnodes, "--node-rank is {node_rank}, but --nnodes is {nnodes}, and nodes count from 0");
        let has_master = self.master_addr.as_ref().is_some_and(|address| !address.trim().is_empty());
        ensure!(nnodes == 1 || has_master, "{nnodes} nodes need --master-addr, the name or address of node 0");
        ensure!(self.master_port != Some(0), "--master-port is 0; a port is 1 to 65535");
        ensure!(self.timeout != Some(Duration::ZERO), "--timeout must be more than 0 seconds");
        Ok(())
    }
}
