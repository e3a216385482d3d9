//! How ranks tell their launcher why the job failed, so that it prints one message for all.

use std::io;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};

use flatshard_kernels::Result;

use crate::control::message::{RootCause, decode, encode};
use crate::environment::{REPORT_TO, Variables};
use crate::error::system_error;
use crate::identity::random_token;

/// A longer message does not fit a datagram, and the rank prints it itself.
const MAX_BYTES: usize = 64 << 10;

pub(super) struct Inbox {
    socket: UnixDatagram,
    name: String,
    token: String,
}

impl Inbox {
    pub fn open() -> Result<Self> {
        let name = format!("flatshard-{}", random_token()?);
        let token = random_token()?;
        let bind = || {
            let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
            socket.set_nonblocking(true).map(|()| socket)
        };
        let socket = bind().map_err(|error| system_error("open a socket", error))?;
        Ok(Self { socket, name, token })
    }

    /// The value of [`REPORT_TO`].
    pub fn address(&self) -> String {
        format!("{}:{}", self.name, self.token)
    }

    /// Empties the socket, and returns the first report in it.
    pub fn take_first(&self) -> Option<RootCause> {
        let mut bytes = [0; MAX_BYTES];
        let mut first = None;
        while let Ok(length) = self.socket.recv(&mut bytes) {
            let report = decode::<(String, RootCause)>(&bytes[..length]).ok().filter(|(token, _)| *token == self.token);
            first = first.or(report.map(|(_, root_cause)| root_cause));
        }
        first
    }
}

/// Returns whether a launcher has got the report.
pub(crate) fn send(root_cause: &RootCause) -> bool {
    let Some(address) = Variables::PROCESS.text(REPORT_TO) else { return false };
    let Some((name, token)) = address.split_once(':') else { return false };
    let report = encode(&(token, root_cause));
    let send = || {
        let socket = UnixDatagram::unbound()?;
        socket.set_nonblocking(true)?;
        socket.send_to_addr(&report, &SocketAddr::from_abstract_name(name)?)
    };
    // A full socket already holds an earlier report.
    report.len() <= MAX_BYTES && send().map_or_else(|error| error.kind() == io::ErrorKind::WouldBlock, |_| true)
}
