//! What a checkpoint holds of a run besides the engine, and how a resumed run differs from that.

use std::collections::BTreeMap;

use flatshard_checkpoints::hf;
use flatshard_fsdp::Checkpoint;
use flatshard_kernels::Result;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

use crate::settings::Settings;
use crate::source::ModelFiles;
use crate::{Position, Trainer};

/// `state.json`. Every later release reads it, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Record {
    pub position: Position,
    /// The run's `--model`; `None` for the built-in one.
    pub model: Option<String>,
    /// Whether the run began with trained weights, which decides its default learning rate.
    pub fine_tunes: bool,
    pub global_batch_size: usize,
    /// The settings that decide what is learned, by flag.
    pub settings: BTreeMap<String, String>,
    /// Tells a launcher's restart of the same command from another run.
    pub command: String,
}

impl Record {
    /// Of a trainer that was started with `command`.
    pub fn new(trainer: &Trainer, command: &Settings) -> Self {
        Self {
            position: trainer.position,
            model: trainer.job.settings.model.model.clone(),
            fine_tunes: trainer.fine_tunes,
            global_batch_size: trainer.job.global_batch_size(),
            settings: trainer.course.settings.iter().cloned().collect(),
            command: command_hash(command),
        }
    }

    /// One line for each setting that `trainer` has changed.
    pub fn changes(&self, trainer: &Trainer) -> Vec<String> {
        let changed = |(flag, now): &(String, String)| {
            let was = self.settings.get(flag).filter(|was| *was != now)?;
            let [was, now] = [was, now].map(|value| if value.is_empty() { "not given" } else { value });
            Some(format!("{flag} was {was}, and is now {now}"))
        };
        trainer.course.settings.iter().filter_map(changed).collect()
    }
}

pub(super) fn command_hash(settings: &Settings) -> String {
    format!("{:016x}", xxh3_64(format!("{settings:?}").as_bytes()))
}

/// The config and tokenizer that are attached to a checkpoint.
pub(crate) fn model_files(checkpoint: &Checkpoint) -> Result<ModelFiles> {
    let mut files = ModelFiles { origin: checkpoint.path().display().to_string(), ..ModelFiles::default() };
    for &name in hf::FILES {
        checkpoint.file(name)?.map_or(Ok(()), |bytes| files.insert(name, bytes))?;
    }
    Ok(files)
}
