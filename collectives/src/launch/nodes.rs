//! The launchers of a job's nodes: how they meet, and what they agree on.

use std::time::Duration;

use flatshard_kernels::Result;

use super::config::Launch;
use crate::agreement::WorldAgreement;
use crate::environment::{JOB_ID, Variables};
use crate::error::system_error;
use crate::exchange::WorldExchange;
use crate::identity::random_token;
use crate::rendezvous::{Endpoint, Rendezvous, Scope, reserve_port};
use crate::{Launcher, World};

const DEFAULT_PORT: u16 = 29_500;

pub(super) struct Nodes {
    /// Its ranks are the launchers.
    pub world: World,
    /// Node 0, as this one reaches it.
    pub master_host: String,
    /// For the ranks.
    pub secret: String,
}

/// One start of all ranks. It has a port and a name of its own, so that a rank of an earlier one cannot join it.
pub(super) struct Attempt {
    pub first_rank: usize,
    pub size: usize,
    pub restarts: usize,
    pub port: u16,
    pub job: String,
    _reserved: Option<socket2::Socket>,
}

impl Nodes {
    pub fn meet(launch: &Launch, timeout: Duration) -> Result<Self> {
        let given = if launch.nnodes > 1 { launch.master_addr.as_deref() } else { None };
        let given = given.map(|address| address.trim().trim_matches(['[', ']']).to_owned());
        let vars = Variables::PROCESS;
        let rendezvous = match &given {
            Some(host) => Rendezvous {
                rank: launch.node_rank,
                size: launch.nnodes,
                of_launchers: true,
                scope: Scope::Network,
                endpoint: Endpoint::Direct {
                    hosts: vec![host.clone()],
                    ports: vec![launch.master_port.unwrap_or(DEFAULT_PORT)],
                },
                job: vars.text(JOB_ID).unwrap_or_default(),
                secret: vars.secret(&Scope::Network),
            },
            None => match Launcher::detect()?.filter(|above| above.size > 1) {
                Some(above) => Rendezvous { of_launchers: true, ..above.rendezvous(vars)? },
                None => {
                    let master_host = Endpoint::LOOPBACK.into();
                    return Ok(Self { world: World::alone(), master_host, secret: random_token()? });
                }
            },
        };
        let joined = rendezvous.join(timeout)?;
        Ok(Self {
            world: World::new(joined.control, None, None),
            master_host: given.unwrap_or(joined.address.to_string()),
            secret: joined.secret,
        })
    }

    pub fn plan_attempt(&self, launch: &Launch, restarts: usize) -> Result<Attempt> {
        let world = &self.world;
        world.agree("their flags", &[("--max-restarts".into(), launch.max_restarts.to_string())])?;
        let wanted_port = if world.size() == 1 { launch.master_port.unwrap_or(0) } else { 0 };
        let reserved = (world.rank() == 0).then(|| reserve_port(wanted_port)).transpose();
        let reserved = reserved.map_err(|error| system_error("take a port (try another --master-port)", error))?;
        let (socket, own_port) = reserved.unzip();
        let own_job = random_token()?;

        let own = (launch.nproc_per_node, restarts);
        let (runs, restarts, port, job) = world.reduce("the nodes' ranks", &own, |all| {
            // Most nodes have as many ranks as the one before, so this list is short.
            let runs: Vec<_> = all.chunk_by(|a, b| a.0 == b.0).map(|run| (run[0].0, run.len())).collect();
            // A node that was replaced has missed some restarts.
            let restarts = all.iter().map(|(_, restarts)| *restarts).max().unwrap_or_default();
            (runs, restarts, own_port.unwrap_or_default(), own_job.clone())
        })?;
        let ranks_of_nodes = runs.into_iter().flat_map(|(ranks, nodes)| std::iter::repeat_n(ranks, nodes));
        let first_rank = ranks_of_nodes.clone().take(world.rank()).sum();
        Ok(Attempt { first_rank, size: ranks_of_nodes.sum(), restarts, port, job, _reserved: socket })
    }
}
