//! The side of the rendezvous of every rank but 0.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result, explain_limit};

use super::config::{Endpoint, Joined, Rendezvous, VERSION};
use super::handshake::{Greeting, Key};
use super::socket::{CONNECT_TIMEOUT, DeadlineStream, connect};
use super::{secret, torch_store};
use crate::control::Control;
use crate::control::message::{JoinReply, JoinRequest, frame, read_frame};
use crate::error::system_error;
use crate::identity::{Identity, random_bytes};

/// How long a shared folder may take to show rank 0's secret.
const SECRET_PATIENCE: Duration = Duration::from_secs(3);

/// Why an attempt failed. A later kind says more than an earlier one.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum ConnectError {
    Unreachable(String),
    Stranger(String),
    Secret(String),
}

pub(super) fn join(rendezvous: &Rendezvous, me: Identity, timeout: Duration) -> Result<Joined> {
    let noun = me.noun();
    let deadline = Instant::now() + timeout;
    let request =
        [frame(&(VERSION, me.to_string())), frame(&JoinRequest { size: rendezvous.size, identity: me.clone() })]
            .concat();
    loop {
        let (stream, secret) = find_hub(rendezvous, &me, deadline, timeout)?;
        // Rank 0 started before this connection, so with the same timeout its answer comes first.
        let timed = &mut DeadlineStream::new(&stream, timeout + Duration::from_secs(1));
        return match timed.write_all(&request).and_then(|()| read_frame(timed)) {
            Ok(JoinReply::Start { rank, rank_table, timeout })
                if rank_table.size() == rendezvous.size && rank < rendezvous.size =>
            {
                let start = || {
                    let address = stream.peer_addr()?.ip();
                    Ok(Joined {
                        control: Control::of_client(rank, Arc::new(rank_table), stream, timeout)?,
                        secret,
                        address,
                    })
                };
                start().map_err(|error| system_error("start threads", error))
            }
            Ok(JoinReply::Start { rank_table, .. }) => Err(Error::new(
                ErrorKind::Mismatch,
                format_args!("{noun} 0 has {} {noun}s, not {}", rank_table.size(), rendezvous.size),
            )),
            Ok(JoinReply::Refused(why)) => Err(Error::new(ErrorKind::Mismatch, why)),
            // Rank 0 reports this itself.
            Ok(JoinReply::TimedOut(why)) => Err(Error::new(ErrorKind::Peer, why)),
            Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Error::new(
                ErrorKind::Timeout,
                format_args!(
                    "{noun} 0 did not start the job within {} s; it is stopped, or still waits for another {noun}",
                    timeout.as_secs_f64()
                ),
            )),
            // torchrun restarts its nodes one by one, so that may have been the rank 0 of the last attempt.
            Err(_) if matches!(rendezvous.endpoint, Endpoint::TorchStore { .. }) && Instant::now() < deadline => {
                continue;
            }
            Err(_) => Err(Error::new(ErrorKind::Io, format_args!("{noun} 0 died while the {noun}s were joining"))),
        };
    }
}

/// Tries again and again, since rank 0 may start last, and a stale address may be replaced.
fn find_hub(
    rendezvous: &Rendezvous,
    me: &Identity,
    deadline: Instant,
    timeout: Duration,
) -> Result<(TcpStream, String)> {
    let noun = me.noun();
    let mut pause = Duration::from_millis(5);
    let mut refused_since = None;
    loop {
        let is_late = Instant::now() + pause > deadline;
        match try_everywhere(rendezvous, deadline) {
            Ok(found) => return Ok(found),
            Err(ConnectError::Secret(why)) => {
                if is_late || refused_since.get_or_insert_with(Instant::now).elapsed() > SECRET_PATIENCE {
                    return Err(Error::invalid(format_args!("{me} cannot join {noun} 0 at {why}; {}", secret::REMEDY)));
                }
            }
            Err(ConnectError::Unreachable(why) | ConnectError::Stranger(why)) if is_late => {
                let message = format!(
                    "{me} did not reach {noun} 0 within {} s ({why}); check that {noun} 0 was started, and that \
                     --master-addr or MASTER_ADDR names its host",
                    timeout.as_secs_f64()
                );
                return Err(Error::new(ErrorKind::Timeout, message));
            }
            Err(_) => {}
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

fn try_everywhere(rendezvous: &Rendezvous, deadline: Instant) -> Result<(TcpStream, String), ConnectError> {
    let (hosts, ports, job) = match &rendezvous.endpoint {
        Endpoint::Direct { hosts, ports } => (hosts.clone(), ports.clone(), rendezvous.name("")),
        Endpoint::TorchStore { host, port, key } => {
            let deadline = deadline.max(Instant::now() + CONNECT_TIMEOUT);
            let entry = connect(host, *port)
                .and_then(|stream| torch_store::fetch(&mut DeadlineStream { stream: &stream, deadline }, key))
                .map_err(|error| ConnectError::Unreachable(format!("torchrun's store at {host}:{port}: {error}")))?;
            (entry.hosts, vec![entry.port], rendezvous.name(&entry.token))
        }
    };
    let mut failure = ConnectError::Unreachable(String::new());
    for &port in &ports {
        for host in &hosts {
            match try_at(rendezvous, host, port, &job) {
                Ok(found) => return Ok(found),
                Err(other) => failure = failure.max(other),
            }
        }
    }
    Err(failure)
}

fn try_at(rendezvous: &Rendezvous, host: &str, port: u16, job: &str) -> Result<(TcpStream, String), ConnectError> {
    let describe = |error: io::Error| format!("{host}:{port}: {}", explain_limit(&error));
    let stream = connect(host, port).map_err(describe).map_err(ConnectError::Unreachable)?;
    let timed = &mut DeadlineStream::new(&stream, CONNECT_TIMEOUT);
    let greeting = Greeting::read(timed, job).map_err(describe).map_err(ConnectError::Stranger)?;
    let secret =
        rendezvous.secret.find(greeting.secret).map_err(|why| ConnectError::Secret(format!("{host}:{port}: {why}")))?;
    let nonce = random_bytes().map_err(|error| ConnectError::Unreachable(error.to_string()))?;
    match greeting.respond(timed, &Key::new(job, &secret), nonce) {
        Ok(()) => Ok((stream, secret)),
        Err(error) if error.kind() == io::ErrorKind::PermissionDenied => Err(ConnectError::Secret(describe(error))),
        Err(error) => Err(ConnectError::Stranger(describe(error))),
    }
}
