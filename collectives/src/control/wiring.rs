//! Connecting ranks to their hub: directly for threads, over the rendezvous connections for processes.

use std::io;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::connection::{Connections, Outbox, listen, spawn};
use super::hub::{Hub, Route};
use super::mailbox::Mailbox;
use super::message::{FromHub, ToHub, frame};
use super::stall::{self, RankState};
use super::{Control, Link};
use crate::identity::{Identity, RankTable};

/// Calls `beat` once a tick, until the returned sender is dropped.
fn every_tick(timeout: Duration, mut beat: impl FnMut() + Send + 'static) -> io::Result<mpsc::Sender<()>> {
    let (running, stop) = mpsc::channel();
    spawn("flatshard-watch", move || {
        while stop.recv_timeout(stall::tick(timeout)) == Err(mpsc::RecvTimeoutError::Timeout) {
            beat();
        }
    })?;
    Ok(running)
}

impl Control {
    pub fn of_threads(size: usize, timeout: Duration) -> Vec<Self> {
        let rank_table = Arc::new(RankTable::new(size, (0..size).map(|rank| Identity { rank, process: None })));
        let mailboxes: Vec<_> = (0..size).map(Mailbox::new).collect();
        let hub = Hub::new(rank_table.clone(), mailboxes.iter().cloned().map(Route::Local).collect(), timeout);
        let control = |(rank, mailbox)| {
            let link = Link::Local(hub.clone());
            Self { rank, rank_table: rank_table.clone(), timeout, mailbox, link, connections: None, left: false.into() }
        };
        mailboxes.into_iter().enumerate().map(control).collect()
    }

    /// Rank 0, with a connection to each other rank in order.
    pub fn of_hub(rank_table: Arc<RankTable>, streams: Vec<TcpStream>, timeout: Duration) -> io::Result<Self> {
        let mailbox = Mailbox::new(0);
        let open = |stream| Outbox::open(&stream).map(|outbox| (stream, outbox));
        let streams = streams.into_iter().map(Arc::new).map(open).collect::<io::Result<Vec<_>>>()?;
        let remote = streams.iter().map(|(_, outbox)| Route::Remote(outbox.clone()));
        let hub =
            Hub::new(rank_table.clone(), [Route::Local(mailbox.clone())].into_iter().chain(remote).collect(), timeout);

        let closing = Arc::new(AtomicBool::new(false));
        let (reading, readers) = mpsc::channel();
        for (rank, (stream, outbox)) in (1..).zip(&streams) {
            let hub = hub.clone();
            let outbox = outbox.clone();
            let closing = closing.clone();
            let reading = reading.clone();
            listen(stream.clone(), move |message| match message {
                Some(message) => hub.handle(rank, message),
                None => {
                    let _held_until_now = &reading;
                    if !closing.load(Ordering::Acquire) {
                        hub.lost(rank);
                    }
                    outbox.close();
                }
            })?;
        }
        let watcher = hub.clone();
        let _heartbeats = every_tick(timeout, move || watcher.watch())?;
        let connections = Connections { streams, closing, readers: readers.into(), _heartbeats };
        Ok(Self {
            rank: 0,
            rank_table,
            timeout,
            mailbox,
            link: Link::Local(hub),
            connections: Some(connections),
            left: false.into(),
        })
    }

    /// Any other rank, with its connection to rank 0.
    pub fn of_client(
        rank: usize,
        rank_table: Arc<RankTable>,
        stream: TcpStream,
        timeout: Duration,
    ) -> io::Result<Self> {
        let stream = Arc::new(stream);
        let client = Arc::new(HubClient {
            rank,
            rank_table: rank_table.clone(),
            timeout,
            mailbox: Mailbox::new(rank),
            outbox: Outbox::open(&stream)?,
            heard: Mutex::new(Instant::now()),
            closing: Arc::default(),
        });
        let (reading, readers) = mpsc::channel();
        let reader = client.clone();
        listen(stream.clone(), move |message| {
            let _held_until_the_end = &reading;
            reader.receive(message);
        })?;
        let watcher = client.clone();
        let mut last_beat = Instant::now();
        let _heartbeats = every_tick(timeout, move || watcher.beat(&mut last_beat))?;
        let connections = Some(Connections {
            streams: vec![(stream, client.outbox.clone())],
            closing: client.closing.clone(),
            readers: readers.into(),
            _heartbeats,
        });
        let mailbox = client.mailbox.clone();
        let link = Link::Remote(client.outbox.clone());
        Ok(Self { rank, rank_table, timeout, mailbox, link, connections, left: false.into() })
    }
}

/// The hub watches every rank but its own: that one is watched from here.
struct HubClient {
    rank: usize,
    rank_table: Arc<RankTable>,
    timeout: Duration,
    mailbox: Arc<Mailbox>,
    outbox: Outbox,
    heard: Mutex<Instant>,
    closing: Arc<AtomicBool>,
}

impl HubClient {
    fn receive(&self, message: Option<FromHub>) {
        *self.heard.lock() = Instant::now();
        if let Some(message) = message {
            return self.mailbox.deliver(message);
        }
        if !self.mailbox.has_left(0) && !self.closing.load(Ordering::Acquire) {
            self.mailbox.fail(stall::died(&self.rank_table.get(0), &self.mailbox.status()), true);
        }
        self.mailbox.lose_hub();
        self.outbox.close();
    }

    fn beat(&self, last_beat: &mut Instant) {
        let now = Instant::now();
        if stall::overslept(now - std::mem::replace(last_beat, now), self.timeout) {
            *self.heard.lock() = now;
        }
        let status = self.mailbox.heartbeat();
        let silent = self.heard.lock().elapsed();
        let root_cause = if self.mailbox.hub_is_gone() {
            // Rank 0 has finished, and groups without it go on: only this rank's own wait can be judged.
            let own = RankState { identity: &self.rank_table.get(self.rank), status: &status, silent: Duration::ZERO };
            stall::diagnose(&[own], silent, self.timeout)
        } else {
            (silent > self.timeout).then(|| stall::stopped_answering(&self.rank_table.get(0), &status, self.timeout))
        };
        match root_cause {
            Some(root_cause) => self.mailbox.fail(root_cause, true),
            None => self.outbox.send(Arc::new(frame(&ToHub::Heartbeat(status)))),
        }
    }
}
