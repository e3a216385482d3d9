//! Who and where a rank is.

use std::{fmt, fs, process};

use flatshard_kernels::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub rank: usize,
    /// `None` for a thread of this process.
    pub process: Option<Process>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Process {
    pub host: String,
    pub pid: u32,
    /// Tells machines apart that have one name, and finds containers with different names on one machine.
    pub boot: String,
    /// Processes with the same value and `boot` reach each other over loopback.
    pub network: String,
    /// A launcher stands for its node when the launchers of a job meet.
    pub is_launcher: bool,
}

impl Identity {
    pub fn of_this_process(rank: usize, is_launcher: bool) -> Self {
        let host = host_name();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.clone());
        let network = fs::read_link("/proc/self/ns/net").unwrap_or_default().display().to_string();
        Self { rank, process: Some(Process { host, pid: process::id(), boot, network, is_launcher }) }
    }

    pub fn shares_machine(&self, other: &Self) -> bool {
        self.process.as_ref().map(|p| &p.boot) == other.process.as_ref().map(|p| &p.boot)
    }

    pub fn shares_loopback(&self, other: &Self) -> bool {
        self.shares_machine(other)
            && self.process.as_ref().map(|p| &p.network) == other.process.as_ref().map(|p| &p.network)
    }

    /// "rank" or "node".
    pub fn noun(&self) -> &'static str {
        if self.process.as_ref().is_some_and(|p| p.is_launcher) { "node" } else { "rank" }
    }
}

impl fmt::Display for Identity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.noun(), self.rank)?;
        match &self.process {
            Some(Process { host, pid, .. }) => write!(f, " (host {host}, pid {pid})"),
            None => Ok(()),
        }
    }
}

pub(crate) fn host_name() -> String {
    fs::read_to_string("/proc/sys/kernel/hostname").map_or_else(|_| "unknown".into(), |name| name.trim().into())
}

/// The first few items in full, and a count of the rest.
pub(crate) fn some_of<T: fmt::Display>(items: impl IntoIterator<Item = T>) -> String {
    const SHOWN: usize = 4;
    let mut items = items.into_iter();
    let shown = items.by_ref().take(SHOWN).map(|item| item.to_string()).collect::<Vec<_>>().join(", ");
    match items.count() {
        0 => shown,
        more => format!("{shown} and {more} more"),
    }
}

pub(crate) fn random_bytes() -> Result<[u8; 16]> {
    let mut bytes = [0; 16];
    getrandom::fill(&mut bytes).map_err(|error| Error::new(ErrorKind::Io, format_args!("no random bytes: {error}")))?;
    Ok(bytes)
}

/// 128 random bits, in hexadecimal.
pub(crate) fn random_token() -> Result<String> {
    Ok(format!("{:032x}", u128::from_le_bytes(random_bytes()?)))
}
