//! The side of the rendezvous of every rank but 0.

use std::io::{self, Write};
use std::net::TcpStream;
use std::thread;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result};

use super::{ATTEMPT, Meeting, Place, Timed, VERSION, connect, handshake, io_error, torch_store};
use crate::control::Control;
use crate::control::message::{Hello, Welcome, frame, read_frame};
use crate::identity::{Identity, random_bytes};

pub(super) fn join(meeting: &Meeting, me: Identity, timeout: Duration) -> Result<Control> {
    let noun = me.noun();
    let stream = find_hub(meeting, &me, timeout)?;
    // Rank 0 started before this connection, so with the same timeout its answer comes first.
    let timed = &mut Timed::new(&stream, timeout + Duration::from_secs(1));
    let hello = [frame(&(VERSION, me.to_string())), frame(&Hello { size: meeting.size, identity: me })].concat();
    match timed.write_all(&hello).and_then(|()| read_frame(timed)) {
        Ok(Welcome::Start { ranks, timeout }) if ranks.len() == meeting.size => {
            Control::of_spoke(meeting.rank, ranks.into(), stream, timeout)
                .map_err(|error| io_error("start threads", error))
        }
        Ok(Welcome::Start { ranks, .. }) => Err(Error::new(
            ErrorKind::Mismatch,
            format_args!("{noun} 0 has {} {noun}s, not {}", ranks.len(), meeting.size),
        )),
        Ok(Welcome::Refused(why)) => Err(Error::new(ErrorKind::Mismatch, why)),
        // Rank 0 reports this itself.
        Ok(Welcome::TimedOut(why)) => Err(Error::new(ErrorKind::Peer, why)),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => Err(Error::new(
            ErrorKind::Timeout,
            format_args!(
                "{noun} 0 did not start the job within {} s; it is stopped, or still waits for another {noun}",
                timeout.as_secs_f64()
            ),
        )),
        Err(_) => Err(Error::new(ErrorKind::Io, format_args!("{noun} 0 died while the {noun}s were joining"))),
    }
}

/// Tries again and again, since rank 0 may start last, and a stale address may be replaced.
fn find_hub(meeting: &Meeting, me: &Identity, timeout: Duration) -> Result<TcpStream> {
    let deadline = Instant::now() + timeout;
    let mut pause = Duration::from_millis(5);
    loop {
        let obstacle = match try_everywhere(meeting, deadline) {
            Ok(stream) => return Ok(stream),
            Err(obstacle) => obstacle,
        };
        if Instant::now() + pause > deadline {
            let noun = me.noun();
            let message = format!(
                "{me} did not reach {noun} 0 within {} s ({obstacle}); check that {noun} 0 was started, and that \
                 --master-addr or MASTER_ADDR names its host",
                timeout.as_secs_f64()
            );
            return Err(Error::new(ErrorKind::Timeout, message));
        }
        thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(200));
    }
}

/// The error is the most telling obstacle: a refused handshake says more than a closed port.
fn try_everywhere(meeting: &Meeting, deadline: Instant) -> Result<TcpStream, String> {
    let (hosts, ports, key) = match &meeting.place {
        Place::Direct { hosts, ports } => (hosts.clone(), ports.clone(), meeting.key("")),
        Place::TorchStore { host, port, key } => {
            let notice = connect(host, *port)
                .and_then(|stream| torch_store::fetch(&mut Timed { stream: &stream, deadline }, key));
            let notice = notice.map_err(|error| format!("torchrun's store at {host}:{port}: {error}"))?;
            (notice.hosts, vec![notice.port], meeting.key(&notice.token))
        }
    };
    let mut obstacle = None;
    for (host, port) in ports.iter().flat_map(|port| hosts.iter().map(move |host| (host, *port))) {
        let describe = |error: io::Error| format!("{host}:{port}: {error}");
        match connect(host, port) {
            Ok(stream) => {
                let nonce = random_bytes().map_err(|error| error.to_string())?;
                match handshake::respond(&mut Timed::new(&stream, ATTEMPT), &key, nonce) {
                    Ok(()) => return Ok(stream),
                    Err(error) => obstacle = Some(describe(error)),
                }
            }
            Err(error) => obstacle = obstacle.or(Some(describe(error))),
        }
    }
    Err(obstacle.unwrap_or_default())
}
