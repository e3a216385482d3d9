//! How the processes of a job find each other: rank 0 listens, and the others connect and prove that they belong.

#[cfg(any(test, feature = "fuzzing"))]
pub(crate) mod fuzz;
mod guest;
mod handshake;
mod host;
#[cfg(test)]
mod tests;
mod torch_store;

use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result};
use socket2::{Domain, Socket, Type};

use self::handshake::Key;
use crate::control::Control;
use crate::identity::Identity;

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
    /// Nothing listens beyond loopback.
    pub one_node: bool,
    pub place: Place,
    pub job: String,
    pub secret: String,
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

impl Meeting {
    /// Returns when every rank has joined.
    pub fn join(&self, timeout: Duration) -> Result<Control> {
        let me = Identity::of_this_process(self.rank, self.of_launchers);
        if self.rank == 0 { host::gather(self, me, timeout) } else { guest::join(self, me, timeout) }
    }

    fn key(&self, token: &str) -> Key {
        Key::new(&format!("{}/{}/{token}", self.of_launchers, self.job), &self.secret)
    }
}

/// A socket that is bound but does not listen yet. Until it does, another one from here can take the same port.
pub(crate) fn bind(one_node: bool, port: u16) -> io::Result<Socket> {
    let bind_to = |address: SocketAddr| {
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into()).map(|()| socket)
    };
    if one_node {
        return bind_to((Ipv4Addr::LOCALHOST, port).into());
    }
    bind_to((Ipv6Addr::UNSPECIFIED, port).into()).or_else(|_| bind_to((Ipv4Addr::UNSPECIFIED, port).into()))
}

pub(crate) fn port_of(socket: &Socket) -> io::Result<u16> {
    socket.local_addr()?.as_socket().map(|address| address.port()).ok_or(io::ErrorKind::AddrNotAvailable.into())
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
    Error::new(ErrorKind::Io, format_args!("cannot {doing}: {error}"))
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
