//! Starting the ranks of any program on one node or many, and starting them again after a failure.

mod crew;
pub(crate) mod report;
mod signals;
mod supervise;

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitCode, Stdio};
use std::time::Duration;

use flatshard_kernels::{Error, ErrorKind, Result, ensure};

use self::crew::Crew;
use self::report::Inbox;
use self::signals::Signals;
pub use self::signals::{is_ignored, signal_name};
use self::supervise::{Outcome, Supervisor};
use crate::control::message::{Blame, Verdict, decode, encode};
use crate::environment::{self, MAX_RANKS, Variables};
use crate::identity::random_token;
use crate::rendezvous::{self, Meeting, Place};
use crate::{Launcher, World};

const DEFAULT_PORT: u16 = 29_500;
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

    /// The number of nodes, each with a launcher of its own.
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
    /// and announces
    /// each restart on stderr. Ranks that refuse their input before their first step are not restarted. However it
    /// ends, the ranks and their children end with it.
    pub fn run(&self) -> Result<ExitCode> {
        self.validate()?;
        let timeout = self.timeout.map_or_else(|| Variables::PROCESS.timeout(), |timeout| Ok(Some(timeout)))?;
        let timeout = timeout.unwrap_or(World::DEFAULT_TIMEOUT);
        let mut restarts = 0;
        loop {
            // Neither nodes that disagree nor a program that cannot start get better by trying again.
            let nodes = self.meet_other_nodes(timeout)?;
            let plan = self.plan(&nodes, restarts).inspect_err(|error| nodes.abort(error))?;
            // Only while there are ranks to pass them on to: a wait for other nodes ends on a signal as usual.
            let signals = Signals::catch();
            let (crew, inbox) = self.start(&plan).inspect_err(|error| nodes.abort(error))?;
            // Nodes may finish hours apart; a dead one is still noticed.
            let _busy = nodes.busy("running its ranks");
            let first_rank = plan.first_rank;
            let supervisor = Supervisor { crew, inbox, nodes: &nodes, first_rank, timeout, forwarded: Vec::new() };
            let (cause, may_restart) = match supervisor.run(signals) {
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
            let blame = if may_restart { Blame::Gone(self.node_rank) } else { Blame::Refused(self.node_rank) };
            nodes.control().fail(Verdict { blame, message: cause.to_string() });
            if let Some(stopped @ Blame::Stopped(_)) = nodes.control().mailbox.blame() {
                return Ok(stopped.exit_status().into());
            }
            restarts = plan.restarts + 1;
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

    fn master_host(&self) -> &str {
        let given = self.master_addr.as_deref().filter(|_| self.nnodes > 1);
        given.map_or(Place::LOOPBACK, |address| address.trim().trim_matches(['[', ']']))
    }

    fn meet_other_nodes(&self, timeout: Duration) -> Result<World> {
        if self.nnodes == 1 {
            return Ok(World::alone());
        }
        let meeting = Meeting {
            rank: self.node_rank,
            size: self.nnodes,
            of_launchers: true,
            one_node: environment::is_loopback(self.master_host()),
            place: Place::Direct {
                hosts: vec![self.master_host().into()],
                ports: vec![self.master_port.unwrap_or(DEFAULT_PORT)],
            },
            job: Variables::PROCESS.text(environment::JOB_ID).unwrap_or_default(),
            secret: Variables::PROCESS.text(environment::SECRET).unwrap_or_default(),
        };
        World::join(&meeting, None, timeout)
    }

    /// Each attempt has a port and a name of its own, so that a rank of an earlier one cannot join it.
    fn plan(&self, nodes: &World, restarts: usize) -> Result<Plan> {
        nodes.agree("their flags", &[("--max-restarts".into(), self.max_restarts.to_string())])?;
        let reserve = || {
            let port = self.master_port.filter(|_| self.nnodes == 1).unwrap_or(0);
            let socket = rendezvous::bind(environment::is_loopback(self.master_host()), port)?;
            rendezvous::port_of(&socket).map(|port| (socket, port))
        };
        let reserved = (self.node_rank == 0).then(reserve).transpose();
        let reserved = reserved.map_err(|error| {
            Error::new(ErrorKind::Io, error).context("cannot take a port (try another --master-port)")
        })?;
        let own = (self.nproc_per_node, restarts, reserved.as_ref().map_or(0, |(_, port)| *port), random_token()?);
        let all = nodes.exchange("the nodes' ranks", &encode(&own))?;
        let all = all.iter().map(|bytes| decode(bytes).map_err(Error::invalid));
        let mut all = all.collect::<Result<Vec<(usize, usize, u16, String)>>>()?;
        let ranks_before = |node| all[..node].iter().map(|(ranks, ..)| ranks).sum();
        let (first_rank, size) = (ranks_before(self.node_rank), ranks_before(self.nnodes));
        // A node that was replaced has missed some restarts.
        let restarts = all.iter().map(|(_, restarts, ..)| *restarts).max().unwrap_or_default();
        let (_, _, port, job) = all.swap_remove(0);
        Ok(Plan { first_rank, size, restarts, port, job, _reserved: reserved.map(|(socket, _)| socket) })
    }

    fn start(&self, plan: &Plan) -> Result<(Crew, Inbox)> {
        let (mut crew, inbox) = (Crew::new(), Inbox::open()?);
        for local_rank in 0..self.nproc_per_node {
            let numbers = [
                ("RANK", plan.first_rank + local_rank),
                ("WORLD_SIZE", plan.size),
                ("LOCAL_RANK", local_rank),
                ("LOCAL_WORLD_SIZE", self.nproc_per_node),
                ("GROUP_RANK", self.node_rank),
                ("MASTER_PORT", plan.port.into()),
                (environment::RESTART_COUNT, plan.restarts),
            ];
            let mut command = Command::new(&self.program);
            command.args(&self.args).envs(numbers.map(|(name, number)| (name, number.to_string())));
            command.env("MASTER_ADDR", self.master_host()).env(environment::JOB_ID, &plan.job);
            command.env(environment::REPORT_TO, inbox.address());
            command.envs(self.timeout.map(|timeout| (environment::TIMEOUT, timeout.as_secs_f64().to_string())));
            // Left by an outer torchrun, they would send the ranks to its store.
            command.env_remove("TORCHELASTIC_RUN_ID").env_remove("TORCHELASTIC_USE_AGENT_STORE");
            // Reading the terminal from outside its process group would stop the rank.
            if local_rank > 0 || io::stdin().is_terminal() {
                command.stdin(Stdio::null());
            }
            crew.start(command).map_err(|error| {
                Error::new(ErrorKind::Io, format_args!("cannot start {}: {error}", self.program.display()))
            })?;
        }
        Ok((crew, inbox))
    }
}

/// What the launchers agree on for one attempt.
struct Plan {
    first_rank: usize,
    size: usize,
    restarts: usize,
    port: u16,
    job: String,
    /// Keeps the system from giving the port away before rank 0 listens on it.
    _reserved: Option<socket2::Socket>,
}
