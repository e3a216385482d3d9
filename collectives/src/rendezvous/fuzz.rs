//! What must hold whatever a peer sends. A seeded property test and the fuzzer both check it.

use std::io::{self, Read, Write};

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::handshake::{self, Greeting, Key};
use super::torch_store;
use crate::control::message::{FromHub, JoinReply, JoinRequest, ToHub, frame, read_frame};

/// Panics if these bytes pass a handshake, or break a parser.
pub fn fuzz_rendezvous(bytes: &[u8]) {
    let key = Key::new("job", "secret");
    assert!(handshake::challenge(&mut Script(bytes), &key, [0; 16], [1; 16]).is_err());
    let hub = &mut Script(bytes);
    assert!(Greeting::read(hub, "job").and_then(|greeting| greeting.respond(hub, &key, [2; 16])).is_err());
    assert!(
        is_stable::<JoinRequest>(bytes)
            && is_stable::<JoinReply>(bytes)
            && is_stable::<ToHub>(bytes)
            && is_stable::<FromHub>(bytes)
    );
    if let Ok(entry) = torch_store::fetch(&mut Script(bytes), "key") {
        assert!(entry.token.len() + entry.hosts.len() < bytes.len());
    }
}

/// What parses must be written back as something that parses alike.
fn is_stable<T: Serialize + DeserializeOwned + PartialEq>(mut bytes: &[u8]) -> bool {
    let Ok(value) = read_frame::<T>(&mut bytes) else { return true };
    read_frame::<T>(&mut &*frame(&value)).is_ok_and(|again| again == value)
}

/// A peer that says these bytes, whatever it is told.
struct Script<'a>(&'a [u8]);

impl Read for Script<'_> {
    fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
        self.0.read(bytes)
    }
}

impl Write for Script<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
