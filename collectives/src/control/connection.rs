//! A TCP connection with a thread for each direction, so that a stopped peer blocks nobody.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;
use serde::de::DeserializeOwned;

use super::message::read_frame;

/// How long a failing or leaving rank waits for the hub to answer.
pub(super) const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

/// The sending side of a connection.
#[derive(Clone)]
pub(super) struct Outbox(mpsc::Sender<Option<Arc<Vec<u8>>>>);

impl Outbox {
    pub fn open(stream: &Arc<TcpStream>) -> io::Result<Self> {
        let (sender, frames) = mpsc::channel::<Option<Arc<Vec<u8>>>>();
        let stream = stream.clone();
        stream.set_write_timeout(None)?;
        spawn("flatshard-send", move || {
            while let Ok(Some(frame)) = frames.recv() {
                if (&*stream).write_all(&frame).is_err() {
                    break;
                }
            }
            let _ = stream.shutdown(Shutdown::Write);
        })?;
        Ok(Self(sender))
    }

    /// A broken connection is noticed, and reported, by the side that reads it.
    pub fn send(&self, frame: Arc<Vec<u8>>) {
        let _ = self.0.send(Some(frame));
    }

    /// Closes this direction after what was sent so far.
    pub fn close(&self) {
        let _ = self.0.send(None);
    }
}

/// Calls `receive` with each message, and with `None` when the connection ends or carries garbage.
pub(super) fn listen<T: DeserializeOwned>(
    stream: Arc<TcpStream>,
    mut receive: impl FnMut(Option<T>) + Send + 'static,
) -> io::Result<()> {
    stream.set_read_timeout(None)?;
    spawn("flatshard-recv", move || {
        let mut reader = BufReader::new(&*stream);
        while let Ok(message) = read_frame(&mut reader) {
            receive(Some(message));
        }
        receive(None);
    })
}

/// Rank 0 has two of these threads for every other rank, hence the small stack.
pub(crate) fn spawn(name: &str, body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name(name.into()).stack_size(256 << 10).spawn(body).map(drop)
}

/// A process's connections and the threads that serve them. Dropping it closes them without losing what was sent.
pub(super) struct Connections {
    pub(super) streams: Vec<(Arc<TcpStream>, Outbox)>,
    pub(super) closing: Arc<AtomicBool>,
    /// Disconnects when every reading thread has ended.
    pub(super) readers: Mutex<mpsc::Receiver<()>>,
    /// Dropping it ends the heartbeats.
    pub(super) _heartbeats: mpsc::Sender<()>,
}

impl Drop for Connections {
    fn drop(&mut self) {
        self.closing.store(true, Ordering::Release);
        for (_, outbox) in &self.streams {
            outbox.close();
        }
        // Closing a socket with unread heartbeats resets it, and the peer could lose our last messages.
        let _ = self.readers.get_mut().recv_timeout(CLOSE_TIMEOUT);
        for (stream, _) in &self.streams {
            let _ = stream.shutdown(Shutdown::Both);
        }
    }
}
