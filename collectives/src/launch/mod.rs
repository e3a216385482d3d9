//! Starting the ranks of any program on one node or many, and starting them again after a failure.

mod crew;
mod nodes;
pub(crate) mod report;
mod supervise;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use flatshard_kernels::{Error, ErrorKind, Result, cuda, ensure, explain_limit};

use self::crew::Crew;
use self::nodes::{Attempt, Nodes};
use self::report::Inbox;
use self::supervise::{Outcome, Supervisor};
use crate::control::message::{Blame, Verdict};
use crate::environment::{self, MAX_RANKS, Variables};
use crate::signals::{self, Listener};
use crate::{Launcher, World, tuning};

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
    program: OsString,
    args: Vec<OsString>,
    nproc_per_node: usize,
    nnodes: usize,
    node_rank: usize,
    master_addr: Option<String>,
    master_port: Option<u16>,
    max_restarts: usize,
    timeout: Option<Duration>,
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
        let program = std::env::current_exe()
            .map_err(|error| Error::new(ErrorKind::Io, error).context("cannot find this program"))?;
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

    /// Runs the job to its end. The error is the first cause of its last failure. If the ranks ended for a signal, as
    /// with [`World::stop`], the status is 128 + that signal.
    ///
    /// Meanwhile this process passes SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGUSR2, SIGXCPU and SIGTSTP on to the ranks,
    /// and announces each restart on stderr. Ranks that refuse their input before their first step are not restarted.
    /// However it ends, the ranks and their children end with it.
    pub fn run(&self) -> Result<ExitCode> {
        self.validate()?;
        let timeout = self.timeout.map_or_else(|| Variables::PROCESS.timeout(), |timeout| Ok(Some(timeout)))?;
        let timeout = timeout.unwrap_or(World::DEFAULT_TIMEOUT);
        signals::exit_on_stop_signals();
        signals::report_children_and_file_limits();
        let mut restarts = 0;
        loop {
            // Neither nodes that disagree nor a program that cannot start get better by trying again.
            let met = Nodes::meet(self, timeout)?;
            let nodes = &met.world;
            let attempt = met.plan_attempt(self, restarts).inspect_err(|error| nodes.abort(error))?;
            // Only while there are ranks to pass them on to: a wait for other nodes ends on a signal.
            let listener = Listener::new().and_then(Listener::with_suspension)?;
            let (crew, inbox) = self.start(&met, &attempt).inspect_err(|error| nodes.abort(error))?;
            // Nodes may finish hours apart; a dead one is still noticed.
            let _busy = nodes.busy("running its ranks");
            let first_rank = attempt.first_rank;
            let supervisor = Supervisor { crew, inbox, nodes, first_rank, timeout, forwarded: Vec::new() };
            let (cause, may_restart) = match supervisor.run(listener) {
                Outcome::Finished => match nodes.finish() {
                    Ok(()) => return Ok(ExitCode::SUCCESS),
                    Err(cause) => (cause, true),
                },
                Outcome::Stopped(signal) => {
                    nodes.stop(signal);
                    return Ok(Blame::Stopped(signal).exit_status().into());
                }
                Outcome::Failed { cause, may_restart } => (cause, may_restart),
            };
            // The other nodes must not wait for this one to come back if it will not.
            let blame = if may_restart { Blame::Gone(nodes.rank()) } else { Blame::Refused(nodes.rank()) };
            nodes.control().fail(Verdict { blame, message: cause.to_string() });
            if let Some(stopped @ Blame::Stopped(_)) = nodes.control().mailbox.blame() {
                return Ok(stopped.exit_status().into());
            }
            restarts = attempt.restarts + 1;
            if !may_restart || restarts > self.max_restarts {
                return Err(cause);
            }
            let _ =
                writeln!(io::stderr(), "warning: {cause}\nrestarting all ranks ({restarts} of {})", self.max_restarts);
        }
    }

    fn validate(&self) -> Result<()> {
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

    fn start(&self, nodes: &Nodes, attempt: &Attempt) -> Result<(Crew, Inbox)> {
        let mut crew = Crew::new();
        let inbox = Inbox::open()?;
        let one_node = nodes.world.size() == 1;
        let has_one_gpu = one_node && attempt.size > 1 && cuda::gpu_count() == Ok(1);
        for local_rank in 0..self.nproc_per_node {
            let rank = attempt.first_rank + local_rank;
            let numbers = [
                ("RANK", rank),
                ("WORLD_SIZE", attempt.size),
                ("LOCAL_RANK", local_rank),
                ("LOCAL_WORLD_SIZE", self.nproc_per_node),
                ("GROUP_RANK", nodes.world.rank()),
                ("MASTER_PORT", attempt.port.into()),
                (environment::RESTART_COUNT, attempt.restarts),
            ];
            let mut command = Command::new(&self.program);
            command.args(&self.args).envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env("MASTER_ADDR", &nodes.master_host).env(environment::JOB_ID, &attempt.job);
            command.env(environment::SECRET, &nodes.secret);
            command.envs(tuning::nccl_variables(Variables::PROCESS, rank, one_node, has_one_gpu));
            command.env(environment::REPORT_TO, inbox.address());
            command.envs(self.timeout.map(|timeout| (environment::TIMEOUT, timeout.as_secs_f64().to_string())));
            // Left by an outer torchrun, they would send the ranks to its store.
            command.env_remove("TORCHELASTIC_RUN_ID").env_remove("TORCHELASTIC_USE_AGENT_STORE");
            // Reading the terminal from outside its process group would stop the rank.
            if local_rank > 0 || io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            crew.start(command).map_err(|error| {
                let program = self.program.display();
                Error::new(ErrorKind::Io, format_args!("cannot start {program}: {}", explain_limit(&error)))
            })?;
        }
        Ok((crew, inbox))
    }
}
