//! A TCP connection with a thread for each direction, so that a stopped peer blocks nobody.

use std::io::{self, BufReader, Write};
use std::net::{Shutdown, TcpStream};
use std::sync::{Arc, mpsc};
use std::thread;

use serde::de::DeserializeOwned;

use super::message::read_frame;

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
