//! Cuts global batches into micro-batches, and reads this rank's ahead of the step that needs them.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use flatshard_kernels::{Error, ErrorKind, Result};

use super::{Dataset, MicroBatch};

/// How many steps are read ahead.
const AHEAD: usize = 2;

/// One rank's share of each batch.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Share {
    pub micro_batch_size: usize,
    pub rank: usize,
    pub ranks: usize,
}

impl Share {
    /// This rank's micro-batches among `samples`. Micro-batch j goes to rank j mod W, and the last one may be short.
    pub fn of(self, samples: Range<u64>) -> impl Iterator<Item = Range<u64>> + Clone {
        let starts = samples.clone().step_by(self.micro_batch_size).skip(self.rank).step_by(self.ranks);
        starts.map(move |start| start..samples.end.min(start + self.micro_batch_size as u64))
    }
}

pub(crate) struct Loader(Receiver<Result<Vec<MicroBatch>>>);

impl Loader {
    /// Reads this rank's share of each step's samples, until it is dropped.
    pub fn start(
        data: Dataset,
        share: Share,
        steps: impl Iterator<Item = Range<u64>> + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(AHEAD);
        let batches = steps.map(move |samples| share.of(samples).map(|samples| data.read(samples)).collect());
        let reading = thread::Builder::new()
            .name("data".into())
            .spawn(move || { batches }.try_for_each(|batch| sender.send(batch)));
        reading.map_err(|cause| {
            Error::new(ErrorKind::Io, format_args!("cannot start the thread that reads data: {cause}"))
        })?;
        Ok(Self(receiver))
    }

    /// This rank's micro-batches of the next step.
    pub fn next(&self) -> Result<Vec<MicroBatch>> {
        self.0.recv().map_err(|_| Error::new(ErrorKind::Io, "the thread that reads data has stopped"))?
    }
}
