//! The model that `flatshard generate` is given: its files, and where its weights lie.

use std::path::{Path, PathBuf};

use flatshard_checkpoints::hf::{Adapter, Lora, has_weights};
use flatshard_data::model::ModelSource;
use flatshard_kernels::{Result, ensure};
use serde_json::{Map, Value};

use crate::run::RunCheckpoint;
use crate::settings::TokenizerSettings;
use crate::weights::{BaseModel, WeightSources, is_checkpoint};

#[derive(Clone, Debug, clap::Args)]
pub(super) struct SourceFlags {
    /// A run's folder, for its newest checkpoint; one step's folder; or a Hugging Face folder or hub name
    #[arg(long, visible_alias = "load")]
    model: String,

    /// The branch, tag or commit of a model on the hub
    #[arg(long, default_value = "main")]
    revision: String,

    /// A PEFT folder or a LoRA run, whose adapters go on top of the model
    #[arg(long, value_name = "DIR")]
    adapter: Option<PathBuf>,

    #[command(flatten)]
    tokenizer: TokenizerSettings,
}

/// Each run is opened once, since one that still trains gets a newer checkpoint at any time.
pub(super) struct Source {
    pub model: ModelSource,
    run: Option<RunCheckpoint>,
    adapter_run: Option<RunCheckpoint>,
    adapter_folder: Option<PathBuf>,
}

impl SourceFlags {
    /// Reads the config and the tokenizer, and downloads no weights yet.
    pub fn open(&self) -> Result<Source> {
        let run = self.open_run()?;
        let mut model = match &run {
            Some(run) => ModelSource::from_files(run.model_files()?),
            None => ModelSource::open(&self.model, &self.revision)?,
        };
        ensure!(
            model.has_weights() || run.is_some(),
            "{} is only a config; name a model's folder or a checkpoint",
            self.model
        );

        let adapter_run = self.adapter.as_deref().map_or(Ok(None), open_if_run)?;
        let adapter_folder = self.adapter.clone().filter(|_| adapter_run.is_none());
        if let Some(run) = adapter_run.as_ref().filter(|run| run.has_config()) {
            model.files = run.model_files()?;
        }
        let tokenizer = self.tokenizer.or_of_adapter(adapter_folder.as_deref());
        Ok(Source { model: tokenizer.apply(model)?, run, adapter_run, adapter_folder })
    }

    /// A folder may hold both a model and a run that began or was exported there. The run is the newer of the two, but
    /// adapters belong on the model.
    fn open_run(&self) -> Result<Option<RunCheckpoint>> {
        let path = Path::new(&self.model);
        let is_both = has_weights(path) && flatshard_checkpoints::list(path)?.iter().any(|step| step != path);
        if !is_both || self.adapter.is_some() {
            return open_if_run(path);
        }
        let run = RunCheckpoint::open(path)?;
        tracing::info!("{} holds both a model and a run, so this is from {}", self.model, run.path().display());
        Ok(Some(run))
    }
}

fn open_if_run(path: &Path) -> Result<Option<RunCheckpoint>> {
    is_checkpoint(path).then(|| RunCheckpoint::open(path)).transpose()
}

impl Source {
    /// The variables of the chat template that the adapters' run, or else the model's, was trained with.
    pub fn template_arguments(&self) -> Map<String, Value> {
        let run = self.adapter_run.as_ref().or(self.run.as_ref());
        run.and_then(RunCheckpoint::template_arguments).unwrap_or_default()
    }

    /// The seed of any weights that are random.
    pub fn seed(&self) -> u64 {
        self.run.as_ref().and_then(RunCheckpoint::seed).unwrap_or_default()
    }

    /// Where the weights lie, the adapters among them.
    pub fn weights(&self) -> Result<(WeightSources, Option<Lora>)> {
        let mut weights = WeightSources { model: self.model.weights_folder()?, ..WeightSources::default() };
        let mut lora = None;
        if let Some(run) = &self.run {
            weights.checkpoint = Some(run.path().into());
            if let Some(config) = run.adapter_config()? {
                ensure!(
                    self.adapter_run.is_none() && self.adapter_folder.is_none(),
                    "{} has adapters of its own; give --model their base model",
                    run.path().display()
                );
                weights.model = BaseModel::of(&config).folder()?;
                lora = Some(config.lora);
            }
        }
        if let Some(run) = &self.adapter_run {
            lora = run.adapter_config()?.map(|config| config.lora);
            ensure!(lora.is_some(), "{} has no adapters; give it as --model", run.path().display());
            weights.model = weights.checkpoint.replace(run.path().into()).or(weights.model);
        }
        if let Some(folder) = &self.adapter_folder {
            lora = Some(weights.adapter.insert(Adapter::open(folder)?).lora().clone());
        }
        Ok((weights, lora))
    }
}
