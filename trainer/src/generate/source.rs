//! The model that `flatshard generate` is given: its files, and where its weights lie.

use std::path::{Path, PathBuf};

use flatshard_checkpoints::hf::{Adapter, Lora};
use flatshard_data::model::{ModelSource, TOKENIZER};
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

impl SourceFlags {
    /// Its config and tokenizer, and the checkpoint if it is one.
    pub fn open(&self) -> Result<(ModelSource, Option<RunCheckpoint>)> {
        let path = Path::new(&self.model);
        let checkpoint = is_checkpoint(path).then(|| RunCheckpoint::open(path)).transpose()?;
        let source = match &checkpoint {
            Some(checkpoint) => ModelSource::from_files(checkpoint.model_files()?),
            None => ModelSource::open(&self.model, &self.revision)?,
        };
        ensure!(
            source.has_weights() || checkpoint.is_some(),
            "{} is only a config; name a model's folder or a checkpoint",
            self.model
        );
        Ok((self.with_adapters_tokenizer(source)?, checkpoint))
    }

    /// Adapters may have been trained with more tokens, or another template. The flags win over those.
    fn with_adapters_tokenizer(&self, mut source: ModelSource) -> Result<ModelSource> {
        let mut flags = self.tokenizer.clone();
        match &self.adapter {
            Some(run) if is_checkpoint(run) => source.files = RunCheckpoint::open(run)?.model_files()?,
            Some(folder) if folder.join(TOKENIZER).exists() => {
                flags.tokenizer_model.get_or_insert(folder.display().to_string());
            }
            _ => {}
        }
        flags.apply(source)
    }

    /// The variables of the chat template that the adapters' run, or else the model's, was trained with.
    pub fn template_arguments(&self, checkpoint: Option<&RunCheckpoint>) -> Result<Map<String, Value>> {
        let adapter_run =
            self.adapter.as_deref().filter(|run| is_checkpoint(run)).map(RunCheckpoint::open).transpose()?;
        Ok(adapter_run.as_ref().or(checkpoint).and_then(RunCheckpoint::template_arguments).unwrap_or_default())
    }

    /// Where the weights lie, the adapters among them, and the seed of any that are random.
    pub fn weights(
        &self,
        source: &ModelSource,
        checkpoint: Option<RunCheckpoint>,
    ) -> Result<(WeightSources, Option<Lora>, u64)> {
        let mut weights = WeightSources { model: source.weights_folder()?, ..WeightSources::default() };
        let mut lora = None;
        if let Some(checkpoint) = &checkpoint {
            weights.checkpoint = Some(checkpoint.path().into());
            if let Some(config) = checkpoint.adapter_config()? {
                ensure!(
                    self.adapter.is_none(),
                    "{} has adapters of its own; give --model their base model",
                    self.model
                );
                weights.model = BaseModel::of(&config).folder()?;
                lora = Some(config.lora);
            }
        }
        match &self.adapter {
            Some(run) if is_checkpoint(run) => {
                let run = RunCheckpoint::open(run)?;
                lora = run.adapter_config()?.map(|config| config.lora);
                ensure!(lora.is_some(), "{} has no adapters; give it as --model", run.path().display());
                weights.model = weights.checkpoint.replace(run.path().into()).or(weights.model);
            }
            Some(folder) => lora = Some(weights.adapter.insert(Adapter::open(folder)?).lora().clone()),
            None => {}
        }
        Ok((weights, lora, checkpoint.and_then(|checkpoint| checkpoint.seed()).unwrap_or_default()))
    }
}
