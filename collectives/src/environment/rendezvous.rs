//! Where a launcher's ranks find each other, and how they know that they belong together.

use std::env;
use std::net::IpAddr;
use std::path::PathBuf;

use flatshard_kernels::{Error, Result, ensure};

use super::{JOB_ID, Kind, Launcher, NODE_COUNTS, SECRET, SECRET_FOLDER, Variables, nodelist};
use crate::rendezvous::{Endpoint, Rendezvous, Scope, Secret};

impl Variables<'_> {
    /// The secret that is given, or else where one can be passed on.
    pub(crate) fn secret(self, scope: &Scope) -> Secret {
        let home = self.text("HOME").map(PathBuf::from).or_else(env::home_dir);
        let second = match scope {
            Scope::Network => self.text(SECRET_FOLDER).map(PathBuf::from),
            // Not `TMPDIR`, which a launcher may make each rank's own.
            Scope::Loopback | Scope::PresumedLoopback(_) => Some("/tmp".into()),
        };
        let folders = home.map(|home| home.join(".cache/flatshard")).into_iter().chain(second);
        self.text(SECRET).map_or_else(|| Secret::InFolders(folders.collect()), Secret::Given)
    }
}

impl Launcher {
    /// Whether anything says that the job has several nodes. If nothing does, no socket is opened to the network.
    pub(crate) fn spans_nodes(&self, vars: Variables) -> bool {
        let names_several = |name: &&str| vars.number(name).is_ok_and(|nodes| nodes > Some(1));
        match self.local_size {
            Some(local_size) => local_size < self.size,
            None => NODE_COUNTS.iter().any(names_several) || vars.text(SECRET).is_some(),
        }
    }

    pub(crate) fn rendezvous(&self, vars: Variables) -> Result<Rendezvous> {
        let address = vars.text("MASTER_ADDR").map(|address| address.trim_matches(['[', ']']).to_owned());
        let hosts = match &address {
            _ if self.local_size == Some(self.size) => Vec::new(),
            Some(address) => vec![address.clone()],
            None => self.likely_hosts(vars)?,
        };
        let scope = match hosts.first() {
            None => Scope::Loopback,
            Some(_) if self.spans_nodes(vars) => Scope::Network,
            Some(host) => Scope::PresumedLoopback(host.clone()),
        };
        let job = self.job(vars, &scope);
        let port = vars.number("MASTER_PORT")?;
        let port = port.map(|port| u16::try_from(port).ok().filter(|port| *port > 0).ok_or(port)).transpose();
        let port = port.map_err(|port| Error::invalid(format_args!("MASTER_PORT is {port}; a port is 1 to 65535")))?;

        let endpoint = if self.kind == Kind::Torchrun && vars.is_on("TORCHELASTIC_USE_AGENT_STORE") {
            let (Some(host), Some(port)) = (address, port) else {
                return Err(Error::invalid(
                    "torchrun's MASTER_ADDR or MASTER_PORT is not set; pass both on to the ranks",
                ));
            };
            // Not the count of restarts: each node keeps its own, and they differ.
            Endpoint::TorchStore { host, port, key: format!("flatshard/{job}/{}", self.size) }
        } else {
            let hosts = if scope == Scope::Network { hosts } else { vec![Endpoint::LOOPBACK.into()] };
            Endpoint::Direct { hosts, ports: port.map_or_else(|| ports_of_job(&job), |port| vec![port]) }
        };
        let secret = vars.secret(&scope);
        Ok(Rendezvous { rank: self.rank, size: self.size, of_launchers: false, scope, endpoint, job, secret })
    }

    fn job(&self, vars: Variables, scope: &Scope) -> String {
        let names: &[&str] = match self.kind {
            Kind::Flatshard | Kind::Variables | Kind::Mpich => &[JOB_ID],
            Kind::Torchrun => &[JOB_ID, "TORCHELASTIC_RUN_ID"],
            Kind::OpenMpi => {
                &[JOB_ID, "PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_precondition_transports"]
            }
            Kind::Mvapich => &[JOB_ID, "MPIRUN_ID"],
            Kind::Slurm => &[JOB_ID, "SLURM_JOB_ID", "SLURM_STEP_ID"],
            Kind::Pmi => &[JOB_ID, "PMI_JOBID"],
        };
        let mut parts: Vec<String> = names.iter().filter_map(|name| vars.text(name)).collect();
        if self.kind == Kind::Mpich && *scope == Scope::Loopback && vars.text("MASTER_PORT").is_none() {
            // MPICH gives a job no name, but its ranks on a node have one parent.
            parts.push(std::os::unix::process::parent_id().to_string());
        }
        parts.join("/")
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
            "the {} ranks of {} cannot find each other: set MASTER_ADDR to rank 0's host{how}",
            self.size,
            self.name()
        );
        Ok(hosts)
    }
}

/// A few ports below Linux's ephemeral range that every rank of a job computes alike. Rank 0 takes the first free one.
fn ports_of_job(job: &str) -> Vec<u16> {
    let hash = hmac_sha256::Hash::hash(job.as_bytes());
    hash.chunks(2).take(4).map(|pair| 20_000 + u16::from_le_bytes([pair[0], pair[1]]) % 9_000).collect()
}
