//! What a process brings to the rendezvous, and what it leaves with.

use std::net::IpAddr;

use super::secret::Secret;
use crate::control::Control;

pub(super) const VERSION: &str = env!("CARGO_PKG_VERSION");

/// Everything that a process needs to join its job.
#[derive(Clone)]
pub(crate) struct Rendezvous {
    pub rank: usize,
    pub size: usize,
    /// The launchers of a job on several nodes meet as ranks do.
    pub of_launchers: bool,
    pub scope: Scope,
    pub endpoint: Endpoint,
    pub job: String,
    pub secret: Secret,
}

impl Rendezvous {
    /// `token` tells one start from another, where the job's id does not.
    pub(super) fn name(&self, token: &str) -> String {
        format!("{}/{}/{token}", self.of_launchers, self.job)
    }
}

/// From where rank 0 can be reached.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Scope {
    Loopback,
    /// Nothing says how many nodes there are, so every rank must be on this host.
    PresumedLoopback(String),
    Network,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Endpoint {
    /// Rank 0 is on one of these hosts, and listens on the first of these ports that is free.
    Direct { hosts: Vec<String>, ports: Vec<u16> },
    /// Rank 0 listens on any port, and says where under this key of torchrun's store.
    TorchStore { host: String, port: u16, key: String },
}

impl Endpoint {
    pub const LOOPBACK: &str = "127.0.0.1";
}

/// A process that has joined its job.
pub(crate) struct Joined {
    pub control: Control,
    /// What all of them have proved that they know.
    pub secret: String,
    /// Where the others have reached rank 0.
    pub address: IpAddr,
}
