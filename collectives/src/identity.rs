//! Who and where a rank is.

use std::collections::BTreeMap;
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
    /// A launcher stands for its node when the launchers of a job meet.
    pub is_launcher: bool,
}

impl Identity {
    pub fn of_this_process(rank: usize, is_launcher: bool) -> Self {
        let host = host_name();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_else(|_| host.clone());
        Self { rank, process: Some(Process { host, pid: process::id(), boot, is_launcher }) }
    }

    /// The same for all ranks that can share memory and GPUs.
    pub fn machine(&self) -> Option<&str> {
        self.process.as_ref().map(|process| process.boot.as_str())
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

/// The ranks of a job. Only rank 0 knows where all are: lists for every rank would grow with the square of their number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RankTable {
    size: usize,
    known: BTreeMap<usize, Identity>,
}

impl RankTable {
    pub fn new(size: usize, known: impl IntoIterator<Item = Identity>) -> Self {
        Self { size, known: known.into_iter().map(|identity| (identity.rank, identity)).collect() }
    }

    pub fn size(&self) -> usize {
        self.size
    }

    /// A rank on another machine may come without its host.
    pub fn get(&self, rank: usize) -> Identity {
        self.known.get(&rank).cloned().unwrap_or(Identity { rank, process: None })
    }

    /// The known ranks of each machine, in order.
    pub fn machines(&self) -> Vec<Vec<usize>> {
        let mut machines: BTreeMap<_, Vec<_>> = BTreeMap::new();
        for identity in self.known.values() {
            machines.entry(identity.machine()).or_default().push(identity.rank);
        }
        machines.into_values().collect()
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
