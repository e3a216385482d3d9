//! What ranks and the hub say to each other, and how it is framed on a connection.

use std::io::{self, Read};
use std::sync::Arc;
use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::identity::{Identity, RankTable};

/// The most bytes that all ranks together may put into one exchange.
pub(crate) const MAX_EXCHANGE: usize = 1 << 30;
/// Leaves room for labels and lengths beside the largest exchange.
const MAX_FRAME: u64 = MAX_EXCHANGE as u64 + (16 << 20);

/// Names one exchange: the channel, and how many came before it there.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) struct ExchangeId {
    pub channel: String,
    pub number: u64,
}

/// The root cause of a job's end, in the words that every rank gets.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct RootCause {
    pub kind: CauseKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum CauseKind {
    /// This rank gave up with an error of its own.
    Failed(usize),
    /// The same, for the job's input and before its first step: a restart would meet the same input.
    Refused(usize),
    /// Nothing failed: this signal asked the job to end.
    Stopped(i32),
    /// This rank's process ended, or it left while it was needed.
    Gone(usize),
    Stalled,
    Disagreement,
}

impl CauseKind {
    /// Whether it is `rank`'s own error.
    pub fn is_error_of(self, rank: usize) -> bool {
        self == Self::Failed(rank) || self == Self::Refused(rank)
    }

    /// The status with which the job's processes exit.
    pub fn exit_status(self) -> u8 {
        match self {
            Self::Stopped(signal) => 128 | signal as u8,
            _ => 1,
        }
    }
}

/// What a rank is doing, as its heartbeats tell the hub.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub step: Option<u64>,
    pub last_collective: Option<String>,
    pub waiting: Option<Waiting>,
    pub busy: bool,
    pub issued: Vec<Issued>,
}

/// The collectives that a rank has queued on one communicator.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Issued {
    /// The same on all its members.
    pub communicator: u64,
    pub count: u64,
    /// Of their kinds, names and sizes, in order.
    pub hash: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Waiting {
    pub what: String,
    pub time: Duration,
    pub background: bool,
}

impl Status {
    /// Where the run is, as a phrase that can follow a verb: " at step 3 (last collective: ...)".
    pub fn place(&self) -> String {
        let last = self.last_collective.as_ref().map(|last| format!(" (last collective: {last})"));
        format!("{}{}", self.at_step(), last.unwrap_or_default())
    }

    pub fn at_step(&self) -> String {
        self.step.map(|step| format!(" at step {step}")).unwrap_or_default()
    }
}

/// One rank's part in an exchange.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contribution {
    pub exchange_id: ExchangeId,
    pub what: String,
    /// Ranks with the same value get one answer, made of their contributions alone.
    pub team: u128,
    /// Empty for a background thread, which is in no order with the collectives.
    pub issued: Vec<Issued>,
    pub bytes: Vec<u8>,
}

/// From a rank to the hub.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum ToHub {
    Heartbeat(Status),
    Contribution(Contribution),
    Fail(RootCause),
    Leave(Vec<Issued>),
}

/// From the hub to a rank.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum FromHub {
    Heartbeat,
    Answer {
        exchange_id: ExchangeId,
        bytes: Arc<Vec<u8>>,
    },
    Fail(RootCause),
    /// Rank 0, or a rank of the same machine.
    Left(usize),
    AllLeft,
}

/// A rank's introduction, after the handshake and its version.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct JoinRequest {
    pub size: usize,
    pub identity: Identity,
}

/// The hub's answer to a [`JoinRequest`].
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum JoinReply {
    // First, so that its encoding stays the same in every version: it is how a version is refused.
    Refused(String),
    TimedOut(String),
    Start { rank: usize, rank_table: RankTable, timeout: Duration },
}

pub(crate) fn encode(value: &impl Serialize) -> Vec<u8> {
    postcard::to_allocvec(value).expect("plain data always encodes")
}

pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    postcard::from_bytes(bytes).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error.to_string()))
}

/// A message behind its length.
pub(crate) fn frame(message: &impl Serialize) -> Vec<u8> {
    let body = encode(message);
    [&(body.len() as u64).to_le_bytes()[..], &body].concat()
}

/// Reads one frame. Memory grows with the bytes that arrive, not with the length that is claimed.
pub(crate) fn read_frame<T: DeserializeOwned>(from: &mut impl Read) -> io::Result<T> {
    let mut length = [0; 8];
    from.read_exact(&mut length)?;
    let length = u64::from_le_bytes(length);
    if length > MAX_FRAME {
        return Err(io::Error::new(io::ErrorKind::InvalidData, format!("a message of {length} bytes")));
    }
    let mut body = Vec::new();
    if from.take(length).read_to_end(&mut body)? as u64 != length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    decode(&body)
}
