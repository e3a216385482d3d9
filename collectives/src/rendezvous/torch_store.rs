//! A client of the `TCPStore` that torchrun's agent keeps on `MASTER_PORT`. Rank 0 publishes its own address there.

use std::io::{self, Read, Write};

use serde::{Deserialize, Serialize};

use super::handshake::read_array;
use crate::control::message::{decode, encode};

const VALIDATE: u8 = 0;
const SET: u8 = 1;
const GET: u8 = 3;
const WAIT: u8 = 6;
const VALIDATION_MAGIC: u32 = 0x3C85_F7CE;
const MAX_VALUE: u64 = 4096;

/// The store outlives restarts, so an entry can be stale: the token makes the handshake with a stale one fail.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct StoreEntry {
    pub hosts: Vec<String>,
    pub port: u16,
    pub token: String,
}

pub(super) fn publish(store: &mut (impl Read + Write), key: &str, entry: &StoreEntry) -> io::Result<()> {
    store.write_all(&[&request()[..], &[SET], &name(key), &sized(&encode(entry))].concat())?;
    // SET has no answer; this one shows that it has arrived.
    wait(store, key)
}

/// Blocks until the key exists.
pub(super) fn fetch(store: &mut (impl Read + Write), key: &str) -> io::Result<StoreEntry> {
    store.write_all(&request())?;
    wait(store, key)?;
    store.write_all(&[&[GET][..], &name(key)].concat())?;
    let length = u64::from_ne_bytes(read_array(store)?);
    if length > MAX_VALUE {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "it does not answer as torchrun's store does"));
    }
    let mut value = vec![0; length as usize];
    store.read_exact(&mut value)?;
    decode(&value)
}

fn wait(store: &mut (impl Read + Write), key: &str) -> io::Result<()> {
    store.write_all(&[&[WAIT][..], &1u64.to_ne_bytes(), &name(key)].concat())?;
    read_array::<1>(store).map(drop)
}

fn request() -> Vec<u8> {
    [&[VALIDATE][..], &VALIDATION_MAGIC.to_ne_bytes()].concat()
}

fn name(key: &str) -> Vec<u8> {
    sized(format!("/{key}").as_bytes())
}

fn sized(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u64).to_ne_bytes(), bytes].concat()
}
