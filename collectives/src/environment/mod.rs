//! What each launcher's environment variables say about this process.

pub(crate) mod change;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod nodelist;
mod rendezvous;
#[cfg(test)]
mod tests;

use std::time::Duration;
use std::{env, fmt};

use flatshard_kernels::{Error, Result, ensure};

/// Ranks with different values of this variable never join each other.
pub(crate) const JOB_ID: &str = "FLATSHARD_JOB_ID";
pub(crate) const SECRET: &str = "FLATSHARD_SECRET";
/// A folder that all nodes share, through which rank 0 can pass a secret to the others.
pub const SECRET_FOLDER: &str = "FLATSHARD_SECRET_DIR";
pub(crate) const TIMEOUT: &str = "FLATSHARD_TIMEOUT";
pub(crate) const RESTART_COUNT: &str = "FLATSHARD_RESTART_COUNT";
/// The name of the launcher's socket, which anyone can list, and a token that only the ranks know.
pub(crate) const REPORT_TO: &str = "FLATSHARD_REPORT_TO";

pub(crate) const MAX_RANKS: usize = 1 << 20;
/// Slurm numbers its batch, extern and interactive steps from here. They run one process, whatever they were given.
const SLURM_SPECIAL_STEPS: usize = 0xffff_fff0;

/// Launchers that give a process its number in one of these, and say in no variable how many there are.
const RANKS_WITHOUT_SIZE: [&str; 4] = ["PMIX_RANK", "PALS_RANKID", "ALPS_APP_PE", "JSM_NAMESPACE_RANK"];
/// How scripts, Kubeflow, torchrun and Slurm say how many nodes a job has.
const NODE_COUNTS: [&str; 5] = ["NNODES", "PET_NNODES", "GROUP_WORLD_SIZE", "SLURM_STEP_NUM_NODES", "SLURM_NNODES"];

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
    /// MPICH's Hydra, which Intel MPI has too.
    Mpich,
    Mvapich,
    Slurm,
    /// Any other launcher that speaks PMI.
    Pmi,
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

    pub fn is_on(self, name: &str) -> bool {
        self.text(name).is_some_and(|value| ["1", "true", "yes", "on"].contains(&value.to_lowercase().as_str()))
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
    pub const VARIABLES: [&str; 11] = [
        "RANK",
        "WORLD_SIZE",
        "OMPI_COMM_WORLD_RANK",
        "MV2_COMM_WORLD_RANK",
        "PMI_RANK",
        "SLURM_PROCID",
        RANKS_WITHOUT_SIZE[0],
        RANKS_WITHOUT_SIZE[1],
        RANKS_WITHOUT_SIZE[2],
        RANKS_WITHOUT_SIZE[3],
        REPORT_TO,
    ];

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
            Kind::Mvapich => "MVAPICH",
            Kind::Slurm => "Slurm",
            Kind::Pmi => "PMI_RANK and PMI_SIZE",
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

    /// Whether the launcher has said that this is its node's only process.
    pub fn is_alone_on_node(&self) -> bool {
        self.size == 1 || self.local_size == Some(1)
    }

    /// Whether it is flatshard's, which gives its ranks the flags that it has acted on.
    pub fn is_own(&self) -> bool {
        self.kind == Kind::Flatshard
    }

    /// Whether it sets `MASTER_ADDR` and `MASTER_PORT` itself, to what it has reserved.
    pub fn chooses_address(&self) -> bool {
        matches!(self.kind, Kind::Flatshard | Kind::Torchrun)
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
        } else if has("MV2_COMM_WORLD_RANK") {
            let local = ["MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"];
            (Kind::Mvapich, ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", local[0], local[1]])
        } else if has("PMI_RANK") && has("MPI_LOCALRANKID") {
            (Kind::Mpich, ["PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"])
        } else if has("SLURM_PROCID") && vars.number("SLURM_STEP_ID")?.is_some_and(|step| step < SLURM_SPECIAL_STEPS) {
            let size = if has("SLURM_STEP_NUM_TASKS") { "SLURM_STEP_NUM_TASKS" } else { "SLURM_NTASKS" };
            let one_node = vars.number("SLURM_STEP_NUM_NODES")? == Some(1);
            (Kind::Slurm, ["SLURM_PROCID", size, "SLURM_LOCALID", if one_node { size } else { "" }])
        } else if has("PMI_RANK") {
            (Kind::Pmi, ["PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"])
        } else if let Some(name) = RANKS_WITHOUT_SIZE.into_iter().find(|name| has(name)) {
            return Err(Error::invalid(format_args!(
                "{name} is set, so a launcher may have started other ranks, but not which: set RANK=${name}, \
                 WORLD_SIZE, LOCAL_WORLD_SIZE and MASTER_ADDR for each, or unset {name} to run alone"
            )));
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
        let local_rank = vars.number(local_rank_name)?;
        let has_node_each = kind == Kind::Slurm && vars.number("SLURM_STEP_NUM_NODES")? == Some(size);
        let local_size = if has_node_each { Some(1) } else { vars.number(local_size_name)? };
        let on_node = local_size.unwrap_or(size);
        ensure!((1..=size).contains(&on_node), "{local_size_name} is {on_node}, but {size_name} is {size}");
        if let Some(local) = local_rank {
            ensure!(local < on_node, "{local_rank_name} is {local}, but this node has at most {on_node} ranks");
        }
        // `srun --pty bash` is a shell on a node, not a job of one rank.
        Ok((kind != Kind::Slurm || size > 1).then_some(Self { kind, rank, size, local_rank, local_size }))
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, rank {} of {}", self.name(), self.rank, self.size)
    }
}
