//! Rank 0's side of the rendezvous.

use std::collections::HashMap;
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result};

use super::config::{Endpoint, Joined, Rendezvous, Scope, VERSION};
use super::handshake::{self, Key};
use super::listener::{Interface, LOOPBACK, Listener};
use super::secret::SecretId;
use super::socket::{CONNECT_TIMEOUT, DeadlineStream, connect};
use super::torch_store::{self, StoreEntry};
use crate::control::message::{JoinReply, JoinRequest, frame, read_frame};
use crate::control::{Control, spawn};
use crate::error::system_error;
use crate::identity::{Identity, RankTable, host_name, random_bytes, random_token, some_of};
use crate::open_files::allow_open_files;

/// Further connections wait in the backlog while this many are in their handshake.
const MAX_HANDSHAKES: usize = 256;
const POLL: Duration = Duration::from_millis(5);

enum Incoming {
    Rank(TcpStream, JoinRequest),
    OtherVersion(TcpStream, String),
    Stranger(String),
}

pub(super) fn gather(rendezvous: &Rendezvous, me: Identity, timeout: Duration) -> Result<Joined> {
    let deadline = Instant::now() + timeout;
    // Rank 0 keeps a connection to every other.
    allow_open_files(&format!("rank 0 of {}", rendezvous.size), rendezvous.size + 8)?;
    let secret = rendezvous.secret.publish()?;
    let (mut listener, token) = open(rendezvous, timeout)?;
    let key = Key::new(&rendezvous.name(&token), &secret.text);
    let noun = me.noun();
    let mut clients = Clients { slots: (1..rendezvous.size).map(|_| None).collect(), missing: rendezvous.size - 1 };
    let (arrive, arrivals) = mpsc::channel();
    let mut handshakes = 0;
    let mut turned_away = None;
    while clients.missing > 0 {
        listener.widen_if_due().map_err(|error| system_error("listen for other nodes", error))?;
        while handshakes < MAX_HANDSHAKES {
            match listener.accept() {
                Ok(stream) => {
                    let arrive = arrive.clone();
                    let secret = secret.id;
                    match spawn("flatshard-greet", move || drop(arrive.send(greet(stream, &key, secret)))) {
                        Ok(()) => handshakes += 1,
                        Err(error) if handshakes == 0 => return Err(system_error("start a thread", error)),
                        Err(_) => break,
                    }
                }
                Err(error) if error.raw_os_error() == Some(libc::EMFILE) && handshakes == 0 => {
                    return Err(system_error(format_args!("accept {} ranks", rendezvous.size), error));
                }
                Err(_) => break,
            }
        }
        let incoming = arrivals.recv_timeout(POLL).ok();
        handshakes -= usize::from(incoming.is_some());
        match incoming {
            Some(Incoming::Rank(stream, request)) => {
                if let Err(why) = clients.admit(stream, request) {
                    turned_away = Some(why);
                }
            }
            Some(Incoming::OtherVersion(stream, theirs)) => {
                let message = format!("{me} runs flatshard {VERSION}, but {theirs}; install one version everywhere");
                answer(&stream, &frame(&JoinReply::Refused(message.clone())));
                clients.tell(&JoinReply::Refused(message.clone()));
                return Err(Error::new(ErrorKind::Mismatch, message));
            }
            Some(Incoming::Stranger(why)) => turned_away = Some(why),
            None => {}
        }
        if clients.missing > 0 && Instant::now() > deadline {
            let absent = (1..).zip(&clients.slots).filter(|(_, place)| place.is_none());
            let message = format!(
                "{} did not reach {me} at {} within {} s{}; check that every {noun} was started, with the \
                 same master address and port, or raise the timeout (--timeout)",
                some_of(absent.map(|(rank, _)| format!("{noun} {rank}"))),
                listener.address,
                timeout.as_secs_f64(),
                turned_away.map(|why| format!(" (turned away: {why})")).unwrap_or_default(),
            );
            clients.tell(&JoinReply::TimedOut(message.clone()));
            return Err(Error::new(ErrorKind::Timeout, message));
        }
    }
    // From here on nothing listens, so a running job has no port to disturb.
    drop(listener);
    let clients = clients.slots.into_iter().flatten().collect();
    start(rendezvous, me, clients, secret.text.clone(), timeout)
        .map_err(|error| system_error("start threads for the other ranks", error))
}

/// Gives the clients their numbers, and tells each of rank 0 and of those on its own machine.
fn start(
    rendezvous: &Rendezvous,
    me: Identity,
    mut clients: Vec<(TcpStream, Identity)>,
    secret: String,
    timeout: Duration,
) -> io::Result<Joined> {
    if !rendezvous.of_launchers {
        number_by_node(&me, &mut clients);
    }
    let everyone = [me.clone()].into_iter().chain(clients.iter().map(|(_, identity)| identity.clone()));
    let rank_table = Arc::new(RankTable::new(rendezvous.size, everyone));
    for machine in rank_table.machines() {
        let known =
            RankTable::new(rendezvous.size, machine.iter().map(|&rank| rank_table.get(rank)).chain([me.clone()]));
        for rank in machine.into_iter().filter(|&rank| rank > 0) {
            answer(&clients[rank - 1].0, &frame(&JoinReply::Start { rank, rank_table: known.clone(), timeout }));
        }
    }
    let address =
        clients.last().map_or(Ok(LOOPBACK), |(stream, _)| stream.local_addr().map(|own| own.ip().to_canonical()))?;
    let streams = clients.into_iter().map(|(stream, _)| stream).collect();
    Ok(Joined { control: Control::of_hub(rank_table, streams, timeout)?, secret, address })
}

/// A mesh puts its busiest axes on ranks that follow each other, so those must share a node. They do not where a
/// launcher deals numbers to the nodes in turn, as `srun -m cyclic` does.
pub(super) fn number_by_node<T>(first: &Identity, others: &mut [(T, Identity)]) {
    let node =
        |identity: &Identity| identity.process.as_ref().map(|process| (process.boot.clone(), process.host.clone()));
    let mut lowest_rank = HashMap::from([(node(first), 0)]);
    for (_, identity) in others.iter() {
        lowest_rank.entry(node(identity)).or_insert(identity.rank);
    }
    others.sort_by_cached_key(|(_, identity)| lowest_rank[&node(identity)]);
    for (rank, (_, identity)) in (1..).zip(others) {
        identity.rank = rank;
    }
}

/// Also returns the token that the others need besides the job's id.
fn open(rendezvous: &Rendezvous, timeout: Duration) -> Result<(Listener, String)> {
    let is_local = rendezvous.scope != Scope::Network;
    match &rendezvous.endpoint {
        Endpoint::Direct { hosts, ports } => {
            let interface = if is_local { Interface::Only(LOOPBACK) } else { Interface::for_other_nodes(hosts) };
            let listen = |port| Listener::open(interface, port);
            let first_free = ports[1..].iter().fold(listen(ports[0]), |found, port| found.or_else(|_| listen(*port)));
            let unless = if rendezvous.of_launchers { ", unless this node lacks its --node-rank" } else { "" };
            let doing =
                format!("listen on port {} (choose another with --master-port or MASTER_PORT{unless})", some_of(ports));
            Ok((first_free.map_err(|error| system_error(doing, error))?, String::new()))
        }
        Endpoint::TorchStore { host, port, key } => {
            let token = random_token()?;
            let publish = || {
                let store = connect(host, *port)?;
                // The address that reaches the store reaches the other nodes too, unless the store is on this one.
                let own = store.local_addr()?.ip();
                let (interface, hosts) = match is_local {
                    true => (Interface::Only(LOOPBACK), vec![Endpoint::LOOPBACK.into()]),
                    false if own.is_loopback() => {
                        (Interface::First(own), vec![host.clone(), host_name(), own.to_string()])
                    }
                    false => (Interface::Only(own), vec![own.to_string()]),
                };
                let listener = Listener::open(interface, 0)?;
                let entry = StoreEntry { hosts, port: listener.address.port(), token: token.clone() };
                torch_store::publish(&mut DeadlineStream::new(&store, timeout), key, &entry).map(|()| listener)
            };
            let doing = format_args!("announce this rank in torchrun's store at {host}:{port}");
            Ok((publish().map_err(|error| system_error(doing, error))?, token))
        }
    }
}

fn greet(stream: TcpStream, key: &Key, secret: SecretId) -> Incoming {
    let from =
        stream.peer_addr().map_or_else(|_| "a closed connection".into(), |peer| peer.ip().to_canonical().to_string());
    let introduce = || {
        stream.set_nodelay(true)?;
        let timed = &mut DeadlineStream::new(&stream, CONNECT_TIMEOUT);
        handshake::challenge(timed, key, secret, random_bytes().map_err(io::Error::other)?)?;
        // These two strings come first in every version; what follows may change.
        let (version, who): (String, String) = read_frame(timed)?;
        let request = read_frame::<JoinRequest>(timed);
        if version == VERSION { request.map(Ok) } else { Ok(Err(format!("{who} runs {version}"))) }
    };
    match introduce() {
        Ok(Ok(request)) => Incoming::Rank(stream, request),
        Ok(Err(theirs)) => Incoming::OtherVersion(stream, theirs),
        Err(error) => Incoming::Stranger(format!("{from}, because {error}")),
    }
}

/// The ranks from 1 up.
struct Clients {
    slots: Vec<Option<(TcpStream, Identity)>>,
    missing: usize,
}

impl Clients {
    /// A process that does not fit is refused alone: it may be of another job that was given the same port.
    fn admit(&mut self, stream: TcpStream, JoinRequest { size, identity }: JoinRequest) -> Result<(), String> {
        let expected = self.slots.len() + 1;
        let noun = identity.noun();
        let slot = if size == expected && identity.rank > 0 { self.slots.get_mut(identity.rank - 1) } else { None };
        let why = match slot {
            None => format!("{identity} expects {size} {noun}s, but {noun} 0 expects {expected}"),
            Some(Some((open, first))) if is_open(open) => {
                format!("{first} has joined, and {identity} has the same number")
            }
            Some(slot) => {
                self.missing -= usize::from(slot.replace((stream, identity)).is_none());
                return Ok(());
            }
        };
        answer(&stream, &frame(&JoinReply::Refused(why.clone())));
        Err(why)
    }

    fn tell(&self, reply: &JoinReply) {
        let framed = frame(reply);
        for (stream, _) in self.slots.iter().flatten() {
            answer(stream, &framed);
        }
    }
}

/// A rank that cannot be told is dead, and the hub finds that out as soon as it starts.
fn answer(stream: &TcpStream, framed: &[u8]) {
    let _ = DeadlineStream::new(stream, CONNECT_TIMEOUT).write_all(framed);
}

fn is_open(stream: &TcpStream) -> bool {
    let peeked = stream.set_nonblocking(true).and_then(|()| stream.peek(&mut [0]));
    stream.set_nonblocking(false).is_ok() && peeked.is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
}
