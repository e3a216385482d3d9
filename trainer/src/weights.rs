//! Where a model's weights are read from, before its first step.

use std::path::{Path, PathBuf};

use flatshard_checkpoints::has_checkpoints;
use flatshard_checkpoints::hf::{Adapter, AdapterConfig, Lora, has_weights};
use flatshard_data::files;
use flatshard_data::model::{CONFIG, ModelSource};
use flatshard_fsdp::Fsdp;
use flatshard_kernels::Result;
use flatshard_models::LanguageModel;

/// They are read in this order, each over those before. What none of them holds stays random.
#[derive(Default)]
pub(crate) struct WeightSources {
    /// A model's folder, or the checkpoint under a run's adapters.
    pub model: Option<PathBuf>,
    pub checkpoint: Option<PathBuf>,
    pub adapter: Option<Adapter>,
    /// Those of a frozen reference, which is another model.
    pub reference: Option<PathBuf>,
}

impl WeightSources {
    /// Collective.
    pub fn load(&self, model: &LanguageModel, fsdp: &mut Fsdp) -> Result<()> {
        match &self.model {
            Some(path) if is_checkpoint(path) => fsdp.load_checkpoint_weights(path)?,
            Some(folder) => model.load_weights(fsdp, folder)?,
            None => {}
        }
        if let Some(path) = &self.checkpoint {
            fsdp.load_checkpoint_weights(path)?;
        }
        if let Some(adapter) = &self.adapter {
            model.load_adapter(fsdp, adapter)?;
        }
        Ok(())
    }
}

/// Whether `path` is a run's folder or one step's, and no Hugging Face folder.
pub(crate) fn is_checkpoint(path: &Path) -> bool {
    path.is_dir() && !has_weights(path) && (!path.join(CONFIG).exists() || has_checkpoints(path))
}

/// The weights under a run's adapters, or of its frozen reference, which its checkpoints name and leave out.
#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct BaseModel {
    /// A name on the hub, or the absolute path of a model's folder or of a checkpoint. `None` for random weights.
    name: Option<String>,
    revision: Option<String>,
}

impl BaseModel {
    /// The one that a checkpoint names.
    pub fn of(config: &AdapterConfig) -> Self {
        Self { name: config.base_model.clone(), revision: config.revision.clone() }
    }

    pub(crate) fn on_disk(path: &Path) -> Self {
        Self { name: Some(files::absolute(path)), revision: None }
    }

    /// As `--model` and `--revision` give it.
    pub(crate) fn named(name: &str, revision: &str) -> Self {
        match Path::new(name).exists() {
            true => Self::on_disk(name.as_ref()),
            false => Self { name: Some(name.to_owned()), revision: (revision != "main").then(|| revision.to_owned()) },
        }
    }

    /// The model that the command names, if it can stand for this one. The checkpoint will know whether it is the same.
    pub(crate) fn or_given(self, name: Option<&str>, revision: &str) -> Self {
        let is_replaceable = self.name.as_ref().is_some_and(|saved| !is_checkpoint(saved.as_ref()));
        match name {
            Some(name) if is_replaceable && self.name.as_deref() != Some(name) && !Path::new(name).is_file() => {
                Self::named(name, revision)
            }
            _ => self,
        }
    }

    /// What checkpoints say of adapters on it.
    pub(crate) fn adapter_config(&self, lora: &Lora) -> AdapterConfig {
        AdapterConfig {
            base_model: self.name.clone(),
            revision: self.revision.clone(),
            ..AdapterConfig::new(lora.clone())
        }
    }

    /// Where its weights lie, after downloading them if need be.
    pub fn folder(&self) -> Result<Option<PathBuf>> {
        self.find().map_err(|error| {
            error.context(
                "the checkpoint holds only adapters, and needs its base model (--model names it anew, and `generate` \
                 then takes the run as --adapter)",
            )
        })
    }

    pub(crate) fn find(&self) -> Result<Option<PathBuf>> {
        let Some(name) = &self.name else { return Ok(None) };
        if is_checkpoint(name.as_ref()) {
            return Ok(Some(name.into()));
        }
        ModelSource::open(name, self.revision.as_deref().unwrap_or("main"))?.weights_folder()
    }
}
