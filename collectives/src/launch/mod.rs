//! Starting the ranks of any program on one node or many, and starting them again after a failure.

mod config;
mod nodes;
pub(crate) mod report;
mod supervise;
mod worker_group;

use std::io::{self, IsTerminal, Write};
use std::process::{Command, ExitCode, Stdio};

use flatshard_kernels::{Result, cuda};

pub use self::config::Launch;
use self::nodes::{Attempt, Nodes};
use self::report::Inbox;
use self::supervise::{Outcome, Supervisor};
use self::worker_group::WorkerGroup;
use crate::control::message::{CauseKind, RootCause};
use crate::environment::{self, Variables};
use crate::error::system_error;
use crate::signals::{self, Listener};
use crate::{World, tuning};

impl Launch {
    /// Runs the job to its end. The error is the root cause of its last failure. If the ranks ended for a signal, as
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
            let (workers, inbox) = self.start(&met, &attempt).inspect_err(|error| nodes.abort(error))?;
            // Nodes may finish hours apart; a dead one is still noticed.
            let _busy = nodes.busy("running its ranks");
            let first_rank = attempt.first_rank;
            let supervisor = Supervisor { workers, inbox, nodes, first_rank, timeout, forwarded: Vec::new() };
            let (cause, may_restart) = match supervisor.run(listener) {
                Outcome::Finished => match nodes.finish() {
                    Ok(()) => return Ok(ExitCode::SUCCESS),
                    Err(cause) => (cause, true),
                },
                Outcome::Stopped(signal) => {
                    nodes.stop(signal);
                    return Ok(CauseKind::Stopped(signal).exit_status().into());
                }
                Outcome::Failed { cause, may_restart } => (cause, may_restart),
            };
            // The other nodes must not wait for this one to come back if it will not.
            let cause_kind = if may_restart { CauseKind::Gone(nodes.rank()) } else { CauseKind::Refused(nodes.rank()) };
            nodes.control().fail(RootCause { kind: cause_kind, message: cause.to_string() });
            if let Some(stopped @ CauseKind::Stopped(_)) = nodes.control().mailbox.cause_kind() {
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

    fn start(&self, nodes: &Nodes, attempt: &Attempt) -> Result<(WorkerGroup, Inbox)> {
        let mut workers = WorkerGroup::new();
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
            workers
                .start(command)
                .map_err(|error| system_error(format_args!("start {}", self.program.display()), error))?;
        }
        Ok((workers, inbox))
    }
}
