//! What a timeline is made of.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Event, Result};

/// What a stream is doing during a [`Span`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activity {
    /// A visit or an update of a unit. Its kernels lie inside it.
    Unit,
    /// One operation.
    Kernel,
    /// Communication that all ranks of a group take part in.
    Collective,
    /// A copy to or from the host, one from other ranks' memory, or a wait for their flags. None takes a multiprocessor.
    Peer,
    /// The part of a visit in which it does nothing but wait for one of its own collectives.
    Wait,
}

/// A stretch of one stream's time, in seconds from the start of its [`Timeline`](crate::Timeline).
#[derive(Clone, Debug)]
pub struct Span {
    /// The stream's name.
    pub stream: Arc<str>,
    /// The kind of work.
    pub activity: Activity,
    /// Such as `matmul [8, 16, 4]`. A kernel's name is its first word.
    pub name: String,
    /// When the stream reached it.
    pub start: f64,
    /// When it was done.
    pub end: f64,
}

pub(crate) type Queued = Mutex<Vec<(Span, Result<[Event; 2]>)>>;
