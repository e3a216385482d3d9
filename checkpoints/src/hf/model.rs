//! What an export holds: tensors by name, and the small files beside them.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use flatshard_base::ensure;

use super::config::Config;
use super::names::{ADAPTER_CONFIG, CONFIG, FILES};
use crate::error::{IoContext, Result, damaged, failure};
use crate::read::Checkpoint;
use crate::{OPTIMIZER, WEIGHTS, json};

/// What the [sources](ModelTensor::source) of weights that a checkpoint leaves out start with.
pub(super) const BASE: &str = "base/";

/// A model to export. Its values are read only when they are written.
#[derive(Clone, Debug, Default)]
pub struct Model {
    /// By their names in the export.
    pub tensors: BTreeMap<String, ModelTensor>,
    /// The config, the tokenizer and the like, by their names in the folder.
    pub files: BTreeMap<String, Vec<u8>>,
}

/// One tensor of a [`Model`].
#[derive(Clone, Debug)]
pub struct ModelTensor {
    /// The name by which its values are asked for.
    pub source: String,
    /// Its sides, outermost first.
    pub shape: Vec<u64>,
}

impl ModelTensor {
    pub(super) fn elements(&self) -> u64 {
        self.shape.iter().copied().fold(1, u64::saturating_mul)
    }
}

pub(super) fn is_token_table(name: &str) -> bool {
    name.ends_with(".embed_tokens.weight") || name.ends_with(".wte.weight")
}

impl Model {
    /// A checkpoint's weights and attached files. The optimizer's `state` stands in for the weights of each parameter
    /// that has it. Base weights that it leaves out are listed too, for [`WithBase`](super::WithBase) to read.
    pub fn of(checkpoint: &Checkpoint, state: Option<&str>) -> Result<Self> {
        if let Some(state) = state {
            checkpoint.check_has_state(state)?;
        }
        let mut model = Self::default();
        for weights in checkpoint.tensors() {
            let Some(name) = weights.name.strip_prefix(WEIGHTS) else { continue };
            let stand_in = state.and_then(|state| checkpoint.tensor(&format!("{OPTIMIZER}{state}/{name}")));
            let tensor = stand_in.unwrap_or(weights);
            let tensor = ModelTensor { source: tensor.name.to_owned(), shape: tensor.shape.to_vec() };
            model.tensors.insert(name.to_owned(), tensor);
        }
        if model.tensors.is_empty() {
            return Err(failure(format_args!("{} holds no weights", checkpoint.path().display())));
        }
        for (name, weight) in checkpoint.base_weights()? {
            let shape = weight.shape.iter().map(|&side| side as u64).collect();
            model.tensors.insert(name.clone(), ModelTensor { source: format!("{BASE}{name}"), shape });
        }
        checkpoint.open_shards()?;
        for &name in FILES {
            model.files.extend(checkpoint.file(name)?.map(|bytes| (name.to_owned(), bytes)));
        }
        model.config().map_err(|cause| damaged(&checkpoint.path().join(CONFIG), cause))?;
        Ok(model)
    }

    /// Unless it has a config of its own, it takes that and the tokenizer from the folder of its base model.
    pub fn inherit_files(&mut self, base: &Path) -> Result<()> {
        if self.files.contains_key(CONFIG) {
            return Ok(());
        }
        for (name, path) in FILES.iter().map(|&name| (name, base.join(name))).filter(|(_, path)| path.is_file()) {
            self.files.entry(name.to_owned()).or_insert(fs::read(&path).to("read", &path)?);
        }
        let vocab_size = self.config().ok().flatten().and_then(|config| config.get("vocab_size")?.as_u64());
        let table = self.tensors.iter().find(|(name, _)| is_token_table(name));
        ensure!(
            vocab_size.zip(table).is_none_or(|(tokens, (_, table))| table.shape.first() == Some(&tokens)),
            "the model has other tokens than its base model {}, so it needs a config and a tokenizer of its own; export \
             it with `Export::pretrained`",
            base.display()
        );
        Ok(())
    }

    /// Its config's `model_type`, if it has one.
    pub fn model_type(&self) -> Option<String> {
        Some(self.config().ok()??.get("model_type")?.as_str()?.to_owned())
    }

    /// The elements of all tensors together.
    pub fn parameters(&self) -> u64 {
        self.tensors.values().map(ModelTensor::elements).fold(0, u64::saturating_add)
    }

    pub(super) fn is_peft(&self) -> bool {
        self.files.contains_key(ADAPTER_CONFIG)
    }

    pub(super) fn config(&self) -> serde_json::Result<Option<Config>> {
        self.files.get(CONFIG).map(|text| serde_json::from_str(&json::text(text))).transpose()
    }
}
