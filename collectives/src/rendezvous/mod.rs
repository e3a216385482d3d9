//! How the processes of a job find each other: rank 0 listens, and the others connect and prove that they belong.

mod client;
mod config;
#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod handshake;
mod listener;
mod secret;
mod server;
mod socket;
#[cfg(test)]
mod tests;
mod torch_store;

use std::time::Duration;

use flatshard_kernels::{Result, ensure};

pub(crate) use self::config::{Endpoint, Joined, Rendezvous, Scope};
pub(crate) use self::listener::reserve_port;
pub(crate) use self::secret::Secret;
use crate::control::LONGEST_TIMEOUT;
use crate::identity::{Identity, host_name};

impl Rendezvous {
    /// Returns when every rank has joined.
    pub fn join(&self, timeout: Duration) -> Result<Joined> {
        let me = Identity::of_this_process(self.rank, self.of_launchers);
        if let Scope::PresumedLoopback(host) = &self.scope {
            ensure!(
                *host == host_name() || !listener::own_addresses(host).is_empty(),
                "{me} is not on {host}, where rank 0 is, and nothing says that the job has several nodes; set \
                 LOCAL_WORLD_SIZE to the ranks of each node, or FLATSHARD_SECRET to the same random text on all"
            );
        }
        let timeout = timeout.min(LONGEST_TIMEOUT);
        if self.rank == 0 { server::gather(self, me, timeout) } else { client::join(self, me, timeout) }
    }
}
