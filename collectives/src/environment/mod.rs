//! What each launcher's environment variables say about this process.

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod nodelist;
#[cfg(test)]
mod tests;

use std::net::IpAddr;
use std::time::Duration;
use std::{env, fmt};

use flatshard_kernels::{Error, Result, ensure};

use crate::rendezvous::{Meeting, Place};

/// Ranks with different values of this variable never join each other.
pub(crate) const JOB_ID: &str = "FLATSHARD_JOB_ID";
pub(crate) const SECRET: &str = "FLATSHARD_SECRET";
pub(crate) const TIMEOUT: &str = "FLATSHARD_TIMEOUT";
pub(crate) const RESTART_COUNT: &str = "FLATSHARD_RESTART_COUNT";
/// The name of the launcher's socket, which anyone can list, and a token that only the ranks know.
pub(crate) const REPORT_TO: &str = "FLATSHARD_REPORT_TO";

pub(crate) const MAX_RANKS: usize = 1 << 20;
/// Slurm numbers its batch, extern and interactive steps from here. They run one process, whatever they were given.
const SLURM_SPECIAL_STEPS: usize = 0xffff_fff0;

/// The launcher that started this process as one of its ranks.
#[derive(Clone, Debug, PartialEq)]
pub struct Launcher {
    pub(crate) kind: Kind,
    pub(crate) rank: usize,
    pub(crate) size: usize,
    pub(crate) local_rank: Option<usize>,
    pub(crate) local_size: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Kind {
    Flatshard,
    Torchrun,
    /// `RANK` and `WORLD_SIZE`, from a script or a cluster's operator.
    Variables,
    OpenMpi,
    Mpich,
    Slurm,
}

/// Looks variables up; tests give their own.
#[derive(Clone, Copy)]
pub(crate) struct Variables<'a>(pub &'a dyn Fn(&str) -> Option<String>);

impl Variables<'_> {
    pub const PROCESS: Variables<'static> =
        Variables(&|name| env::var_os(name).map(|value| value.to_string_lossy().into_owned()));

    /// Blanks, and the carriage return of a script saved on Windows, are no part of a value. Empty is unset.
    pub fn text(self, name: &str) -> Option<String> {
        (self.0)(name).map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
    }

    fn number(self, name: &str) -> Result<Option<usize>> {
        let parse = |text: String| {
            text.parse().map_err(|_| Error::invalid(format_args!("{name} is {text:?}, not a whole number")))
        };
        self.text(name).map(parse).transpose()
    }

    pub fn timeout(self) -> Result<Option<Duration>> {
        let Some(text) = self.text(TIMEOUT) else { return Ok(None) };
        let time = text.parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
        ensure!(time.is_some_and(|time| !time.is_zero()), "{TIMEOUT} is {text:?}, not a positive number of seconds");
        Ok(time)
    }
}

impl Launcher {
    /// The variables that make a process a rank. A rank removes them for a child that is none.
    pub const VARIABLES: [&str; 6] =
        ["RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", REPORT_TO];

    /// Reads the environment. `None` means that this process is on its own, and may start ranks itself.
    pub fn detect() -> Result<Option<Self>> {
        Self::read(Variables::PROCESS)
    }

    /// The launcher's usual name.
    pub fn name(&self) -> &'static str {
        match self.kind {
            Kind::Flatshard => "flatshard launch",
            Kind::Torchrun => "torchrun",
            Kind::Variables => "RANK and WORLD_SIZE",
            Kind::OpenMpi => "Open MPI",
            Kind::Mpich => "MPICH",
            Kind::Slurm => "Slurm",
        }
    }

    /// This process's rank.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// The number of ranks in the job.
    pub fn size(&self) -> usize {
        self.size
    }

    /// The innermost launcher wins: Slurm starts torchrun and mpirun, never the reverse.
    pub(crate) fn read(vars: Variables) -> Result<Option<Self>> {
        let has = |name| vars.text(name).is_some();
        let (kind, names) = if has("RANK") {
            let kind = match () {
                () if has("TORCHELASTIC_RUN_ID") => Kind::Torchrun,
                () if has(RESTART_COUNT) => Kind::Flatshard,
                () => Kind::Variables,
            };
            (kind, ["RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"])
        } else if has("OMPI_COMM_WORLD_RANK") {
            let local = ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"];
            (Kind::OpenMpi, ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", local[0], local[1]])
        } else if has("PMI_RANK") && has("MPI_LOCALRANKID") {
            (Kind::Mpich, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
        } else if has("SLURM_PROCID") && vars.number("SLURM_STEP_ID")?.is_some_and(|step| step < SLURM_SPECIAL_STEPS) {
            let size = if has("SLURM_STEP_NUM_TASKS") { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
            let one_node = vars.number("SLURM_STEP_NUM_NODES")? == Some(1);
            (Kind::Slurm, ["SLURM_PROCID", size, "SLURM_LOCALID", if one_node { size } else { "" }])
        } else {
            let size = vars.number("WORLD_SIZE")?.unwrap_or(1);
            ensure!(size <= 1, "WORLD_SIZE is {size}, but RANK is not set; set both, or neither to run alone");
            return Ok(None);
        };
        let [rank_name, size_name, local_rank_name, local_size_name] = names;
        let (Some(rank), Some(size)) = (vars.number(rank_name)?, vars.number(size_name)?) else {
            return Err(Error::invalid(format_args!(
                "{rank_name} is set, but {size_name} is not; set both, or neither to run alone"
            )));
        };
        ensure!((1..=MAX_RANKS).contains(&size), "{size_name} is {size}; a job has 1 to {MAX_RANKS} ranks");
        ensure!(rank < size, "{rank_name} is {rank}, but {size_name} is {size}, and ranks count from 0");
        let (local_rank, local_size) = (vars.number(local_rank_name)?, vars.number(local_size_name)?);
        let on_node = local_size.unwrap_or(size);
        ensure!((1..=size).contains(&on_node), "{local_size_name} is {on_node}, but {size_name} is {size}");
        if let Some(local) = local_rank {
            ensure!(local < on_node, "{local_rank_name} is {local}, but this node has at most {on_node} ranks");
        }
        // `srun --pty bash` is a shell on a node, not a job of one rank.
        Ok((kind != Kind::Slurm || size > 1).then_some(Self { kind, rank, size, local_rank, local_size }))
    }

    /// Where the ranks find each other, and how they know that they belong together.
    pub(crate) fn meeting(&self, vars: Variables) -> Result<Meeting> {
        let job_names: &[&str] = match self.kind {
            Kind::Flatshard | Kind::Variables | Kind::Mpich => &[JOB_ID],
            Kind::Torchrun => &[JOB_ID, "TORCHELASTIC_RUN_ID"],
            Kind::OpenMpi => {
                &[JOB_ID, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"]
            }
            Kind::Slurm => &[JOB_ID, "SLURM_JOB_ID", "SLURM_STEP_ID"],
        };
        let mut job = job_names.iter().filter_map(|name| vars.text(name)).collect::<Vec<_>>().join("/");
        let address = vars.text("MASTER_ADDR").map(|address| address.trim_matches(['[', ']']).to_owned());
        let one_node = self.local_size == Some(self.size) || address.as_deref().is_some_and(is_loopback);
        if self.kind == Kind::Mpich && one_node {
            // MPICH gives a job no name, but its ranks on a node have one parent.
            job += &format!("/{}", std::os::unix::process::parent_id());
        }
        let port = vars.number("MASTER_PORT")?;
        let port = port.map(|port| u16::try_from(port).ok().filter(|port| *port > 0).ok_or(port)).transpose();
        let port = port.map_err(|port| Error::invalid(format_args!("MASTER_PORT is {port}; a port is 1 to 65535")))?;

        let agent_store =
            vars.text("TORCHELASTIC_USE_AGENT_STORE").is_some_and(|value| value.eq_ignore_ascii_case("true"));
        let place = if self.kind == Kind::Torchrun && agent_store {
            let (Some(host), Some(port)) = (address, port) else {
                return Err(Error::invalid(
                    "torchrun's MASTER_ADDR or MASTER_PORT is not set; pass both on to the ranks",
                ));
            };
            let attempt = vars.text("TORCHELASTIC_RESTART_COUNT").unwrap_or_default();
            Place::TorchStore { host, port, key: format!("flatshard/{job}/{attempt}") }
        } else {
            let hosts = match address {
                _ if one_node => vec![Place::LOOPBACK.into()],
                Some(address) => vec![address],
                None => self.likely_hosts(vars)?,
            };
            Place::Direct { hosts, ports: port.map_or_else(|| ports_of_job(&job), |port| vec![port]) }
        };
        let secret = vars.text(SECRET).unwrap_or_default();
        Ok(Meeting { rank: self.rank, size: self.size, of_launchers: false, one_node, place, job, secret })
    }

    /// Where rank 0 is when nobody says. The handshake rejects a wrong guess.
    fn likely_hosts(&self, vars: Variables) -> Result<Vec<String>> {
        let mut hosts = Vec::new();
        let list_name = if self.kind == Kind::Slurm { "SLURM_STEP_NODELIST" } else { "SLURM_JOB_NODELIST" };
        if let Some(list) = vars.text(list_name) {
            let explain = |why| {
                Error::invalid(format_args!(
                    "cannot read {list_name}={list:?}: {why}; set MASTER_ADDR to rank 0's host"
                ))
            };
            hosts.push(nodelist::first_host(&list).map_err(explain)?);
        }
        // "1234.0;tcp://10.0.0.1,10.1.0.1:40000": the host of mpirun, which by default also runs rank 0.
        if let Some(uri) = vars.text("OMPI_MCA_orte_hnp_uri") {
            let lists = uri.split(';').filter_map(|part| part.strip_prefix("tcp://")?.split(':').next());
            hosts.extend(
                lists.flat_map(|list| list.split(',')).filter(|host| host.parse::<IpAddr>().is_ok()).map(str::to_owned),
            );
        }
        let how = match self.kind {
            Kind::OpenMpi => " (mpirun -x MASTER_ADDR=HOST)",
            Kind::Mpich => " (mpiexec -genv MASTER_ADDR HOST)",
            _ => "",
        };
        ensure!(
            !hosts.is_empty(),
            "the {} ranks cannot find each other: set MASTER_ADDR to rank 0's host{how}",
            self.size
        );
        Ok(hosts)
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, rank {} of {}", self.name(), self.rank, self.size)
    }
}

/// By spelling only: a host's own name often resolves to loopback there, and to its real address elsewhere.
pub(crate) fn is_loopback(host: &str) -> bool {
    host == "localhost" || host.parse::<IpAddr>().is_ok_and(|address| address.is_loopback())
}

/// A few ports below Linux's ephemeral range that every rank of a job computes alike. Rank 0 takes the first free one.
fn ports_of_job(job: &str) -> Vec<u16> {
    let hash = hmac_sha256::Hash::hash(job.as_bytes());
    hash.chunks(2).take(4).map(|pair| 20_000 + u16::from_le_bytes([pair[0], pair[1]]) % 9_000).collect()
}
