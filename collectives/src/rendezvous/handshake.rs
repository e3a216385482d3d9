//! Both sides prove that they know the job's key, which never travels. Nothing of variable length is read before.

use std::io::{self, Read, Write};

use hmac_sha256::HMAC;

const MAGIC: [u8; 12] = *b"flatshard/1\n";

pub(super) type Nonce = [u8; 16];

/// Made of the job's name and the shared secret.
#[derive(Clone, Copy)]
pub(super) struct Key([u8; 32]);

impl Key {
    pub fn new(job: &str, secret: &str) -> Self {
        Self(HMAC::mac(job, secret))
    }

    fn proof(&self, role: &[u8], hub: &Nonce, rank: &Nonce) -> [u8; 32] {
        HMAC::mac([role, hub, rank].concat(), self.0)
    }
}

/// The hub's side.
pub(super) fn challenge(stream: &mut (impl Read + Write), key: &Key, nonce: Nonce) -> io::Result<()> {
    stream.write_all(&[&MAGIC[..], &nonce].concat())?;
    let theirs = read_greeting(stream)?;
    if let Err(error) = expect(stream, key.proof(b"rank", &nonce, &theirs)) {
        // A wrong proof in return lets the other side say why it was refused.
        stream.write_all(&[0; 32])?;
        return Err(error);
    }
    stream.write_all(&key.proof(b"hub", &nonce, &theirs))
}

/// A rank's side. It sends nothing to a server that does not greet as a hub.
pub(super) fn respond(stream: &mut (impl Read + Write), key: &Key, nonce: Nonce) -> io::Result<()> {
    let theirs = read_greeting(stream)?;
    stream.write_all(&[&MAGIC[..], &nonce, &key.proof(b"rank", &theirs, &nonce)].concat())?;
    expect(stream, key.proof(b"hub", &theirs, &nonce))
}

fn read_greeting(stream: &mut impl Read) -> io::Result<Nonce> {
    if read_array(stream)? != MAGIC {
        return Err(io::Error::new(io::ErrorKind::InvalidData, "another program answers there"));
    }
    read_array(stream)
}

fn expect(stream: &mut impl Read, proof: [u8; 32]) -> io::Result<()> {
    let given: [u8; 32] = read_array(stream)?;
    // Without an early exit, so that the time taken says nothing.
    match given.iter().zip(proof).fold(0, |difference, (a, b)| difference | (a ^ b)) {
        0 => Ok(()),
        _ => Err(io::Error::new(
            io::ErrorKind::PermissionDenied,
            "it belongs to another job, or has another FLATSHARD_SECRET",
        )),
    }
}

pub(super) fn read_array<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
