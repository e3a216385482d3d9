//! Rank 0's side of the rendezvous.

use std::io::{self, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result};

use super::handshake::{self, Key};
use super::torch_store::{self, Notice};
use super::{ATTEMPT, Meeting, Place, Timed, VERSION, bind, connect, io_error, port_of};
use crate::control::message::{Hello, Welcome, frame, read_frame};
use crate::control::{Control, spawn};
use crate::identity::{Identity, host_name, random_bytes, random_token, some_of};

/// Further connections wait in the backlog while this many are in their handshake.
const MAX_HANDSHAKES: usize = 256;
const POLL: Duration = Duration::from_millis(5);

enum Visitor {
    Rank(TcpStream, Hello),
    OtherVersion(TcpStream, String),
    Stranger(String),
}

pub(super) fn gather(meeting: &Meeting, me: Identity, timeout: Duration) -> Result<Control> {
    let deadline = Instant::now() + timeout;
    let (listener, port, key) = open(meeting, timeout)?;
    let noun = me.noun();
    let mut guests = Guests { places: (1..meeting.size).map(|_| None).collect(), missing: meeting.size - 1 };
    let (arrive, arrivals) = mpsc::channel();
    let (mut handshakes, mut turned_away) = (0, None);
    while guests.missing > 0 {
        while handshakes < MAX_HANDSHAKES {
            match listener.accept() {
                Ok((stream, _)) => {
                    let arrive = arrive.clone();
                    let started = spawn("flatshard-greet", move || drop(arrive.send(greet(stream, &key))));
                    handshakes += usize::from(started.is_ok());
                }
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && handshakes == 0 => {
                    return Err(io_error(format_args!("accept {} ranks (raise `ulimit -n`)", meeting.size), error));
                }
                Err(_) => break,
            }
        }
        let visitor = arrivals.recv_timeout(POLL).ok();
        handshakes -= usize::from(visitor.is_some());
        match visitor {
            Some(Visitor::Rank(stream, hello)) => {
                if let Err(why) = guests.admit(stream, hello) {
                    turned_away = Some(why);
                }
            }
            Some(Visitor::OtherVersion(stream, theirs)) => {
                let message = format!("{me} runs flatshard {VERSION}, but {theirs}; install one version everywhere");
                answer(&stream, &frame(&Welcome::Refused(message.clone())));
                guests.tell(&Welcome::Refused(message.clone()));
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
            Some(Visitor::Stranger(why)) => turned_away = Some(why),
            None => {}
        }
        if guests.missing > 0 && Instant::now() > deadline {
            let absent = (1..).zip(&guests.places).filter(|(_, place)| place.is_none());
            let message = format!(
                "{} did not reach {me} on port {port} within {} s{}; check that every {noun} was started, with the \
                 same master address and port, or raise the timeout (--timeout)",
                some_of(absent.map(|(rank, _)| format!("{noun} {rank}"))),
                timeout.as_secs_f64(),
                turned_away.map(|why| format!(" (turned away: {why})")).unwrap_or_default(),
            );
            guests.tell(&Welcome::TimedOut(message.clone()));
            return Err(Error::new(ErrorKind::Timeout, message));
        }
    }
    // From here on nothing listens, so a running job has no port to disturb.
    drop(listener);
    let ranks: Vec<_> = [me].into_iter().chain(guests.places.iter().flatten().map(|(_, who)| who.clone())).collect();
    guests.tell(&Welcome::Start { ranks: ranks.clone(), timeout });
    let streams = guests.places.into_iter().flatten().map(|(stream, _)| stream).collect();
    Control::of_hub(Arc::from(ranks), streams, timeout).map_err(|error| io_error("serve the other ranks", error))
}

fn open(meeting: &Meeting, timeout: Duration) -> Result<(TcpListener, u16, Key)> {
    let listen = |port| {
        let socket = bind(meeting.one_node, port)?;
        socket.listen(i32::MAX)?;
        socket.set_nonblocking(true)?;
        port_of(&socket).map(|port| (TcpListener::from(socket), port))
    };
    match &meeting.place {
        Place::Direct { ports, .. } => {
            let first_free = ports[1..].iter().fold(listen(ports[0]), |found, port| found.or_else(|_| listen(*port)));
            let doing = format!("listen on port {} (choose another with --master-port or MASTER_PORT)", some_of(ports));
            let (listener, port) = first_free.map_err(|error| io_error(doing, error))?;
            Ok((listener, port, meeting.key("")))
        }
        Place::TorchStore { host, port: store_port, key } => {
            let (listener, port) = listen(0).map_err(|error| io_error("listen for the other ranks", error))?;
            let token = random_token()?;
            let publish = || {
                let store = connect(host, *store_port)?;
                // The address that reaches the store reaches the other nodes too, unless the store is on this one.
                let own = store.local_addr()?.ip();
                let hosts = match meeting.one_node {
                    true => vec![Place::LOOPBACK.into()],
                    false if own.is_loopback() => vec![host.clone(), host_name()],
                    false => vec![own.to_string(), host_name()],
                };
                torch_store::publish(
                    &mut Timed::new(&store, timeout),
                    key,
                    &Notice { hosts, port, token: token.clone() },
                )
            };
            publish()
                .map_err(|error| io_error(format_args!("write to torchrun's store at {host}:{store_port}"), error))?;
            Ok((listener, port, meeting.key(&token)))
        }
    }
}

fn greet(stream: TcpStream, key: &Key) -> Visitor {
    let from =
        stream.peer_addr().map_or_else(|_| "a closed connection".into(), |peer| peer.ip().to_canonical().to_string());
    let introduce = || {
        stream.set_nodelay(true)?;
        let timed = &mut Timed::new(&stream, ATTEMPT);
        handshake::challenge(timed, key, random_bytes().map_err(io::Error::other)?)?;
        // These two strings come first in every version; what follows may change.
        let (version, who): (String, String) = read_frame(timed)?;
        let hello = read_frame::<Hello>(timed);
        if version == VERSION { hello.map(Ok) } else { Ok(Err(format!("{who} runs {version}"))) }
    };
    match introduce() {
        Ok(Ok(hello)) => Visitor::Rank(stream, hello),
        Ok(Err(theirs)) => Visitor::OtherVersion(stream, theirs),
        Err(error) => Visitor::Stranger(format!("{from}, because {error}")),
    }
}

/// The ranks from 1 up.
struct Guests {
    places: Vec<Option<(TcpStream, Identity)>>,
    missing: usize,
}

impl Guests {
    /// A process that does not fit is refused alone: it may be of another job that was given the same port.
    fn admit(&mut self, stream: TcpStream, Hello { size, identity }: Hello) -> Result<(), String> {
        let (expected, noun) = (self.places.len() + 1, identity.noun());
        let place =
            identity.rank.checked_sub(1).and_then(|index| self.places.get_mut(index)).filter(|_| size == expected);
        let why = match place {
            None => format!("{identity} expects {size} {noun}s, but {noun} 0 expects {expected}"),
            Some(Some((open, first))) if is_open(open) => {
                format!("{first} has joined, and {identity} has the same number")
            }
            Some(place) => {
                self.missing -= usize::from(place.replace((stream, identity)).is_none());
                return Ok(());
            }
        };
        answer(&stream, &frame(&Welcome::Refused(why.clone())));
        Err(why)
    }

    fn tell(&self, welcome: &Welcome) {
        let framed = frame(welcome);
        self.places.iter().flatten().for_each(|(stream, _)| answer(stream, &framed));
    }
}

/// A rank that cannot be told is dead, and the hub finds that out as soon as it starts.
fn answer(stream: &TcpStream, framed: &[u8]) {
    let _ = Timed::new(stream, ATTEMPT).write_all(framed);
}

fn is_open(stream: &TcpStream) -> bool {
    let peeked = stream.set_nonblocking(true).and_then(|()| stream.peek(&mut [0]));
    stream.set_nonblocking(false).is_ok() && peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}
