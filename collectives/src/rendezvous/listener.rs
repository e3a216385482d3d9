//! Rank 0's listening socket, on no more interfaces than the others need.

use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs, UdpSocket};
use std::time::{Duration, Instant};

use socket2::{Domain, Socket, Type};

pub(super) const LOOPBACK: IpAddr = IpAddr::V4(Ipv4Addr::LOCALHOST);
/// How long other nodes have to turn out to be on this machine.
const BEFORE_WIDENING: Duration = Duration::from_secs(3);

/// Where to listen.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Interface {
    Only(IpAddr),
    /// The address is unlikely to be the one that other nodes use. If some are missing after a while, all are opened.
    First(IpAddr),
    All,
}

impl Interface {
    /// For ranks on other nodes that know this one as one of `hosts`.
    pub fn for_other_nodes(hosts: &[String]) -> Self {
        let own: Vec<IpAddr> = hosts.iter().flat_map(|host| own_addresses(host)).collect();
        match own.iter().find(|address| !address.is_loopback()).or(own.first()) {
            // Such as behind a Kubernetes service.
            None => Self::All,
            // Debian resolves a host's own name to loopback, and scripts name node 0 `localhost` on itself.
            Some(&address) if address.is_loopback() || hosts.len() > 1 => Self::First(address),
            Some(&address) => Self::Only(address),
        }
    }
}

/// Those of the host's addresses that are this machine's.
pub(super) fn own_addresses(host: &str) -> Vec<IpAddr> {
    let addresses = (host, 0).to_socket_addrs().into_iter().flatten();
    addresses.filter(|address| UdpSocket::bind(address).is_ok()).map(|address| address.ip()).collect()
}

pub(super) struct Listener {
    /// `None` only while it is replaced.
    socket: Option<TcpListener>,
    pub address: SocketAddr,
    widen_at: Option<Instant>,
}

impl Listener {
    pub fn open(interface: Interface, port: u16) -> io::Result<Self> {
        let socket = bind(interface, port)?;
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        let socket = TcpListener::from(socket);
        let widen_at = matches!(interface, Interface::First(_)).then(|| Instant::now() + BEFORE_WIDENING);
        Ok(Self { address: socket.local_addr()?, socket: Some(socket), widen_at })
    }

    pub fn widen_if_due(&mut self) -> io::Result<()> {
        if self.widen_at.is_some_and(|time| Instant::now() > time) {
            self.socket = None;
            *self = Self::open(Interface::All, self.address.port())?;
        }
        Ok(())
    }

    /// It does not wait.
    pub fn accept(&self) -> io::Result<TcpStream> {
        self.socket.as_ref().ok_or(io::ErrorKind::NotConnected)?.accept().map(|(stream, _)| stream)
    }
}

/// Keeps the system from giving a port away, for as long as the socket lives. A [`Listener`] can still take it.
pub(crate) fn reserve_port(port: u16) -> io::Result<(Socket, u16)> {
    let socket = bind(Interface::Only(LOOPBACK), port)?;
    let address = socket.local_addr()?.as_socket().ok_or(io::ErrorKind::AddrNotAvailable)?;
    Ok((socket, address.port()))
}

fn bind(interface: Interface, port: u16) -> io::Result<Socket> {
    let bind_to = |address: IpAddr| {
        let address = SocketAddr::new(address, port);
        let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        if address.is_ipv6() {
            socket.set_only_v6(false)?;
        }
        socket.bind(&address.into()).map(|()| socket)
    };
    match interface {
        Interface::Only(address) | Interface::First(address) => bind_to(address),
        Interface::All => bind_to(Ipv6Addr::UNSPECIFIED.into()).or_else(|_| bind_to(Ipv4Addr::UNSPECIFIED.into())),
    }
}
