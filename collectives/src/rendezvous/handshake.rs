//! Both sides prove that they know the job's key, which never travels. Nothing of variable length is read before.

use std::io::{self, Read, Write};

use hmac_sha256::{HMAC, Hash};

use super::secret::SecretId;

const MAGIC: [u8; 12] = *b"flatshard/2\n";

pub(super) type Nonce = [u8; 16];

/// Made of the job's name and the shared secret.
#[derive(Clone, Copy)]
pub(super) struct Key {
    /// Lets a rank tell another job from its own with another secret.
    job: [u8; 32],
    key: [u8; 32],
}

impl Key {
    pub fn new(job: &str, secret: &str) -> Self {
        Self { job: Hash::hash(job.as_bytes()), key: HMAC::mac(job, secret) }
    }

    fn proof(&self, role: &[u8], hub: &Nonce, rank: &Nonce) -> [u8; 32] {
        HMAC::mac([role, hub, rank].concat(), self.key)
    }
}

/// What the hub says first.
pub(super) struct Greeting {
    nonce: Nonce,
    job: [u8; 32],
    pub secret: SecretId,
}

impl Greeting {
    /// A rank sends nothing to a server that does not greet as the hub of its `job`.
    pub fn read(stream: &mut impl Read, job: &str) -> io::Result<Self> {
        let greeting = Self { nonce: read_nonce(stream)?, job: read_array(stream)?, secret: read_array(stream)? };
        if greeting.job != Hash::hash(job.as_bytes()) {
            return Err(io::Error::new(io::ErrorKind::InvalidData, "it belongs to another job"));
        }
        Ok(greeting)
    }

    /// A rank's side. The kind of the error is `PermissionDenied` if the hub has another key.
    pub fn respond(&self, stream: &mut (impl Read + Write), key: &Key, nonce: Nonce) -> io::Result<()> {
        stream.write_all(&[&MAGIC[..], &nonce, &key.proof(b"rank", &self.nonce, &nonce)].concat())?;
        expect(stream, key.proof(b"hub", &self.nonce, &nonce))
    }
}

/// The hub's side.
pub(super) fn challenge(stream: &mut (impl Read + Write), key: &Key, secret: SecretId, nonce: Nonce) -> io::Result<()> {
    stream.write_all(&[&MAGIC[..], &nonce, &key.job, &secret].concat())?;
    let theirs = read_nonce(stream).map_err(|error| match error.kind() {
        io::ErrorKind::UnexpectedEof => io::Error::other("it belongs to another job, or lacks FLATSHARD_SECRET"),
        _ => error,
    })?;
    if let Err(error) = expect(stream, key.proof(b"rank", &nonce, &theirs)) {
        // A wrong proof in return lets the other side say why it was refused.
        stream.write_all(&[0; 32])?;
        return Err(error);
    }
    stream.write_all(&key.proof(b"hub", &nonce, &theirs))
}

fn read_nonce(stream: &mut impl Read) -> io::Result<Nonce> {
    if read_array(stream)? != MAGIC {
        let problem = "another program, or another version of flatshard, answers there";
        return Err(io::Error::new(io::ErrorKind::InvalidData, problem));
    }
    read_array(stream)
}

fn expect(stream: &mut impl Read, proof: [u8; 32]) -> io::Result<()> {
    let given: [u8; 32] = read_array(stream)?;
    // Without an early exit, so that the time taken says nothing.
    match given.iter().zip(proof).fold(0, |difference, (a, b)| difference | (a ^ b)) {
        0 => Ok(()),
        _ => Err(io::Error::new(io::ErrorKind::PermissionDenied, "it has another FLATSHARD_SECRET")),
    }
}

pub(super) fn read_array<const N: usize>(stream: &mut impl Read) -> io::Result<[u8; N]> {
    let mut bytes = [0; N];
    stream.read_exact(&mut bytes)?;
    Ok(bytes)
}
