//! A checkpoint on the disk, with what must be known of it before an engine is built.

use std::path::Path;

use flatshard_checkpoints::{Checkpoint, Lineage, STATE_FILE, hf};
use flatshard_data::DataPosition;
use flatshard_data::hashes::Hashed;
use flatshard_data::model::{CONFIG, ModelFiles, ModelSource};
use flatshard_kernels::{Error, Result};
use serde::de::DeserializeOwned;

use super::record::{DATA_FILE, HASHES_FILE, Record};
use super::{first_release, imported};
use crate::weights::{BaseModel, is_checkpoint};

pub(crate) struct RunCheckpoint {
    checkpoint: Checkpoint,
    pub(super) lineage: Lineage,
    /// `None` if another program saved it.
    record: Option<Record>,
}

impl RunCheckpoint {
    /// The newest checkpoint in a run's folder, or the one that `path` names.
    pub fn open(path: &Path) -> Result<Self> {
        let checkpoint = Checkpoint::open(path)?;
        let state = checkpoint.file(STATE_FILE)?.unwrap_or_default();
        let record = serde_json::from_slice(&state).ok().or_else(|| first_release::convert(&state));
        let record = record.or_else(|| imported::convert(&state));
        Ok(Self { lineage: checkpoint.lineage(), checkpoint, record })
    }

    pub fn path(&self) -> &Path {
        self.checkpoint.path()
    }

    /// Depends on every byte of it.
    pub(super) fn checksum(&self) -> &str {
        self.checkpoint.checksum()
    }

    pub(super) fn record(&self) -> Result<&Record> {
        self.record.as_ref().ok_or_else(|| {
            let path = self.path().display();
            Error::invalid(format_args!(
                "{path} was not saved by `flatshard train`, or has only weights; --pretrained-checkpoint takes its weights"
            ))
        })
    }

    /// A program's own loop may have attached none.
    pub fn has_config(&self) -> bool {
        self.checkpoint.files().any(|(name, _)| name == CONFIG)
    }

    /// Its config and tokenizer, or else those of the model under its adapters.
    pub fn model_files(&self) -> Result<ModelFiles> {
        if !self.has_config()
            && let Some(config) = self.adapter_config()?
            && let Some(base) = BaseModel::of(&config).folder()?
        {
            return match is_checkpoint(&base) {
                true => Self::open(&base)?.attached_files(),
                false => Ok(ModelSource::open(&base.to_string_lossy(), "main")?.files),
            };
        }
        self.attached_files()
    }

    /// Whether its tokenizer is that of the run that its adapters began from, and so may not be their base model's.
    pub(super) fn has_inherited_files(&self) -> Result<bool> {
        Ok(self.record()?.model.pretrained.is_some() && self.adapter_config()?.is_some())
    }

    fn attached_files(&self) -> Result<ModelFiles> {
        let mut files = ModelFiles { origin: self.path().display().to_string(), ..ModelFiles::default() };
        for &name in hf::FILES {
            if let Some(bytes) = self.checkpoint.file(name)? {
                files.insert(name, bytes)?;
            }
        }
        Ok(files)
    }

    /// The settings of its adapters, if those are all that it holds.
    pub fn adapter_config(&self) -> Result<Option<hf::AdapterConfig>> {
        self.checkpoint.adapter_config()
    }

    /// Whether a later save of its run will remove it.
    pub(super) fn is_temporary(&self) -> bool {
        self.checkpoint.label().temporary
    }

    /// That of its run, which decides any random weights under its adapters.
    pub fn seed(&self) -> Option<u64> {
        self.record.as_ref()?.flags.get("--seed")?.first()?.parse().ok()
    }

    /// The `--chat-template-kwargs` of its run.
    pub fn template_arguments(&self) -> Option<serde_json::Map<String, serde_json::Value>> {
        serde_json::from_str(self.record.as_ref()?.flags.get("--chat-template-kwargs")?.first()?).ok()
    }

    pub(super) fn data_position(&self) -> Result<DataPosition> {
        let position: Option<DataPosition> = self.json(DATA_FILE)?;
        position.ok_or_else(|| Error::invalid(format_args!("{} has no {DATA_FILE}", self.path().display())))
    }

    /// They only save time, so there are none if they cannot be read.
    pub(super) fn hashes(&self) -> Vec<Hashed> {
        self.json(HASHES_FILE).ok().flatten().unwrap_or_default()
    }

    fn json<T: DeserializeOwned>(&self, name: &str) -> Result<Option<T>> {
        let parse = |bytes: Vec<u8>| serde_json::from_slice(&bytes);
        let parsed = self.checkpoint.file(name)?.map(parse).transpose();
        parsed.map_err(|cause| Error::invalid(cause).context(self.path().join(name).display()))
    }
}
