//! Flags about the model and its tokenizer.

use std::path::Path;

use flatshard_base::Result;

use crate::model::{ModelSource, TOKENIZER};

/// The model and its tokenizer.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelSettings {
    /// A Hugging Face folder or hub name to fine-tune, or a config.json or its text to train from scratch [default: built in]
    #[arg(long)]
    pub model: Option<String>,

    /// The branch, tag or commit of a model on the hub
    #[arg(long, default_value = "main")]
    pub revision: String,

    /// What replaces the model's own tokenizer.
    #[command(flatten)]
    pub tokenizer: TokenizerSettings,
}

impl ModelSettings {
    /// Finds the model, and reads its small files.
    pub fn open(&self) -> Result<ModelSource> {
        self.tokenizer.apply(match &self.model {
            Some(name) => ModelSource::open(name, &self.revision)?,
            None => ModelSource::builtin(),
        })
    }
}

/// What replaces a model's own tokenizer and chat template.
#[derive(Clone, Debug, clap::Args)]
pub struct TokenizerSettings {
    /// A folder, hub name or tokenizer.json whose tokenizer replaces the model's
    #[arg(long, alias = "tokenizer", value_name = "MODEL")]
    pub tokenizer_model: Option<String>,

    /// A Jinja file, or another model's folder or hub name, whose chat template replaces the model's
    #[arg(long, value_name = "FILE")]
    pub chat_template: Option<String>,
}

impl TokenizerSettings {
    /// With the tokenizer of a PEFT folder as the default, since its adapters may have been trained with more tokens or
    /// another template.
    #[must_use]
    pub fn or_of_adapter(&self, folder: Option<&Path>) -> Self {
        let of_adapter = folder.filter(|folder| folder.join(TOKENIZER).exists());
        let tokenizer_model = self.tokenizer_model.clone().or(of_adapter.map(|folder| folder.display().to_string()));
        Self { tokenizer_model, ..self.clone() }
    }

    /// Makes those replacements, and room for any added tokens.
    pub fn apply(&self, mut source: ModelSource) -> Result<ModelSource> {
        match &self.tokenizer_model {
            Some(name) => source.files.replace_tokenizer(name).map_err(|error| error.context("--tokenizer-model"))?,
            None => source.files.grow_vocabulary()?,
        }
        if let Some(name) = &self.chat_template {
            source.files.replace_chat_template(name).map_err(|error| error.context("--chat-template"))?;
        }
        Ok(source)
    }
}
