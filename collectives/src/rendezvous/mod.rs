//! How the processes of a job find each other: rank 0 listens, and the others connect and prove that they belong.

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod guest;
mod handshake;
mod host;
mod listener;
mod secret;
#[cfg(test)]
mod tests;
mod torch_store;

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result, ensure, explain_limit};

pub(crate) use self::listener::reserve_port;
pub(crate) use self::secret::Secret;
use crate::control::Control;
use crate::identity::{Identity, host_name};
use crate::world::LONGEST_TIMEOUT;

const VERSION: &str = env!("CARGO_PKG_VERSION");
/// The longest that one attempt to connect, or one handshake, may take.
const ATTEMPT: Duration = Duration::from_secs(3);

/// Everything that a process needs to join its job.
#[derive(Clone)]
pub(crate) struct Meeting {
    pub rank: usize,
    pub size: usize,
    /// The launchers of a job on several nodes meet as ranks do.
    pub of_launchers: bool,
    pub reach: Reach,
    pub place: Place,
    pub job: String,
    pub secret: Secret,
}

/// From where rank 0 can be reached.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Reach {
    Loopback,
    /// Nothing says how many nodes there are, so every rank must be on this host.
    PresumedLoopback(String),
    Network,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Place {
    /// Rank 0 is on one of these hosts, and listens on the first of these ports that is free.
    Direct { hosts: Vec<String>, ports: Vec<u16> },
    /// Rank 0 listens on any port, and says where under this key of torchrun's store.
    TorchStore { host: String, port: u16, key: String },
}

impl Place {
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

impl Meeting {
    /// Returns when every rank has joined.
    pub fn join(&self, timeout: Duration) -> Result<Joined> {
        let me = Identity::of_this_process(self.rank, self.of_launchers);
        if let Reach::PresumedLoopback(host) = &self.reach {
            ensure!(
                *host == host_name() || !listener::own_addresses(host).is_empty(),
                "{me} is not on {host}, where rank 0 is, and nothing says that the job has several nodes; set \
                 LOCAL_WORLD_SIZE to the ranks of each node, or FLATSHARD_SECRET to the same random text on all"
            );
        }
        let timeout = timeout.min(LONGEST_TIMEOUT);
        if self.rank == 0 { host::gather(self, me, timeout) } else { guest::join(self, me, timeout) }
    }

    /// `token` tells one start from another, where the job's id does not.
    fn name(&self, token: &str) -> String {
        format!("{}/{}/{token}", self.of_launchers, self.job)
    }
}

fn connect(host: &str, port: u16) -> io::Result<TcpStream> {
    let mut last = io::ErrorKind::AddrNotAvailable.into();
    for address in (host, port).to_socket_addrs()? {
        match TcpStream::connect_timeout(&address, ATTEMPT) {
            Ok(stream) => return stream.set_nodelay(true).map(|()| stream),
            Err(error) => last = error,
        }
    }
    Err(last)
}

fn io_error(doing: impl std::fmt::Display, error: io::Error) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot {doing}: {}", explain_limit(&error)))
}

/// A stream with one deadline for all its reads, so that a trickle of bytes cannot hold it open.
struct Timed<'a> {
    stream: &'a TcpStream,
    deadline: Instant,
}

impl<'a> Timed<'a> {
    fn new(stream: &'a TcpStream, time: Duration) -> Self {
        Self { stream, deadline: Instant::now() + time }
    }

    fn remaining(&self) -> io::Result<Duration> {
        let remaining = self.deadline.saturating_duration_since(Instant::now());
        if remaining.is_zero() { Err(io::ErrorKind::TimedOut.into()) } else { Ok(remaining) }
    }
}

impl Read for Timed<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.stream.set_read_timeout(Some(self.remaining()?))?;
        let timed_out = |error: io::Error| {
            if error.kind() == io::ErrorKind::WouldBlock { io::ErrorKind::TimedOut.into() } else { error }
        };
        self.stream.read(bytes).map_err(timed_out)
    }
}

impl Write for Timed<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.stream.set_write_timeout(Some(self.remaining()?))?;
        self.stream.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
