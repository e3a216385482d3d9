//! TensorBoard's event files: records with checksums, each a small protocol buffer.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use flatshard_base::IoContext;
use flatshard_data::files;
use flatshard_kernels::Result;

use crate::logs;

// Field numbers from TensorBoard's `event.proto` and `summary.proto`.
const WALL_TIME: u64 = 1;
const STEP: u64 = 2;
const FILE_VERSION: u64 = 3;
const SUMMARY: u64 = 5;
const SESSION_LOG: u64 = 7;
const SESSION_STATUS: u64 = 1;
const SESSION_START: u64 = 1;
const SUMMARY_VALUE: u64 = 1;
const VALUE_TAG: u64 = 1;
const VALUE_SIMPLE: u64 = 2;

/// An open event file.
pub(crate) struct EventWriter {
    path: PathBuf,
    file: File,
}

impl EventWriter {
    /// Starts a new file in `folder`. It tells TensorBoard to forget what earlier files say from `first_step` on, as
    /// those steps were lost with the run that logged them.
    pub fn create(folder: &Path, first_step: u64) -> Result<Self> {
        // TensorBoard reads files in the order of their names.
        let time = now();
        let pid = std::process::id();
        let path = folder.join(format!("events.out.tfevents.{:010}.{:06}.{pid}", time.as_secs(), time.subsec_micros()));
        let mut events = Self { file: files::create(&path)?, path };
        events.write(0, FILE_VERSION, b"brain.Event:2")?;
        events.write(first_step, SESSION_LOG, &Message::default().integer(SESSION_STATUS, SESSION_START).0)?;
        Ok(events)
    }

    /// Logs named values of one step.
    pub fn scalars<'a>(&mut self, step: u64, values: impl IntoIterator<Item = (&'a str, f64)>) -> Result<()> {
        self.write(step, SUMMARY, &summary(values))
    }

    fn write(&mut self, step: u64, field: u64, content: &[u8]) -> Result<()> {
        logs::append_whole(&mut self.file, &record(&event(now(), step, field, content))).to("write", &self.path)
    }
}

fn summary<'a>(values: impl IntoIterator<Item = (&'a str, f64)>) -> Vec<u8> {
    let value = |(tag, value): (&str, f64)| {
        Message::default().bytes(VALUE_TAG, tag.as_bytes()).float(VALUE_SIMPLE, value as f32)
    };
    values.into_iter().map(value).fold(Message::default(), |summary, value| summary.bytes(SUMMARY_VALUE, &value.0)).0
}

fn event(time: Duration, step: u64, field: u64, content: &[u8]) -> Vec<u8> {
    Message::default().double(WALL_TIME, time.as_secs_f64()).integer(STEP, step).bytes(field, content).0
}

fn now() -> Duration {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// TensorFlow's framing: the length and the data, each with a masked CRC-32C.
fn record(data: &[u8]) -> Vec<u8> {
    let checksum = |bytes| crc32c::crc32c(bytes).rotate_right(15).wrapping_add(0xA282_EAD8).to_le_bytes();
    let length = (data.len() as u64).to_le_bytes();
    [&length[..], &checksum(&length), data, &checksum(data)].concat()
}

/// A protocol buffer, written field by field. The low three bits of a field's key say how its value is laid out.
#[derive(Default)]
struct Message(Vec<u8>);

impl Message {
    fn varint(mut self, mut value: u64) -> Self {
        while value >= 0x80 {
            self.0.push(value as u8 | 0x80);
            value >>= 7;
        }
        self.raw(&[value as u8])
    }

    fn raw(mut self, bytes: &[u8]) -> Self {
        self.0.extend_from_slice(bytes);
        self
    }

    fn integer(self, field: u64, value: u64) -> Self {
        self.varint(field << 3).varint(value)
    }

    fn double(self, field: u64, value: f64) -> Self {
        self.varint(field << 3 | 1).raw(&value.to_le_bytes())
    }

    fn bytes(self, field: u64, value: &[u8]) -> Self {
        self.varint(field << 3 | 2).varint(value.len() as u64).raw(value)
    }

    fn float(self, field: u64, value: f32) -> Self {
        self.varint(field << 3 | 5).raw(&value.to_le_bytes())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_has_the_bytes_that_tensorboards_own_writer_gives() {
        let bytes = record(&event(Duration::from_millis(1500), 300, SUMMARY, &summary([("loss", 0.25)])));
        let hex: String = bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        assert_eq!(hex, "1b000000000000001a0d9e1309000000000000f83f10ac022a0d0a0b0a046c6f7373150000803e9908deed");
    }
}
