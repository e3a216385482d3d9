//! Reads this rank's micro-batches ahead of the step that needs them.

use std::ops::Range;
use std::sync::mpsc::{self, Receiver};
use std::thread;

use flatshard_base::{Error, ErrorKind, Result};

use crate::{Dataset, MicroBatchData, PromptData, Share};

/// How many steps are read ahead.
const AHEAD: usize = 2;

/// A rank holds its tokens of a few steps in the host's memory.
pub const MAX_STEP_TOKENS: usize = 1 << 27;

/// One rank's part of a step.
#[derive(Debug, Default)]
pub struct StepData {
    /// What it computes.
    pub micro_batches: Vec<MicroBatchData>,
    /// In place of those, if its records are prompts: those of all ranks.
    pub prompts: Vec<PromptData>,
    /// The tokens of all ranks, without padding.
    pub global_tokens: u64,
}

/// A thread that reads a run's steps.
pub struct Loader(Receiver<Result<StepData>>);

impl Loader {
    /// Reads this rank's share of each step's samples, until it is dropped.
    pub fn start(
        data: Dataset,
        share: Share,
        steps: impl Iterator<Item = Range<u64>> + Send + 'static,
    ) -> Result<Self> {
        let (sender, receiver) = mpsc::sync_channel(AHEAD);
        let mut steps = steps.map(move |samples| read_step(&data, &share, samples));
        let reading =
            thread::Builder::new().name("data".into()).spawn(move || steps.try_for_each(|step| sender.send(step)));
        reading.map_err(|cause| {
            Error::new(ErrorKind::Io, format_args!("cannot start the thread that reads data: {cause}"))
        })?;
        Ok(Self(receiver))
    }

    /// This rank's part of the next step.
    pub fn next(&self) -> Result<StepData> {
        self.0.recv().map_err(|_| Error::new(ErrorKind::Io, "the thread that reads data has stopped"))?
    }
}

/// The lengths come from the index, so a rank reads only its own tokens.
fn read_step(data: &Dataset, share: &Share, samples: Range<u64>) -> Result<StepData> {
    if let Some(prompts) = data.prompts(samples.clone())? {
        return Ok(StepData { prompts, ..StepData::default() });
    }
    let lengths: Vec<usize> = samples.clone().map(|sample| data.length(sample)).collect();
    let read = |indices: Vec<usize>| {
        let mut batch = data.read(indices.into_iter().map(|index| samples.start + index as u64))?;
        batch.pad(share.padded(batch.tokens.len()));
        Ok(batch)
    };
    Ok(StepData {
        micro_batches: share.of(&lengths).into_iter().map(read).collect::<Result<_>>()?,
        prompts: Vec::new(),
        global_tokens: lengths.iter().sum::<usize>() as u64,
    })
}
