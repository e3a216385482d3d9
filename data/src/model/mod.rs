//! Where a model comes from: a folder, a bare config, the hub, or this program.

mod builtin;
mod contents;
pub(crate) mod files;
#[cfg(feature = "hub")]
mod hub;
#[cfg(not(feature = "hub"))]
#[path = "no_hub.rs"]
mod hub;
mod location;
mod sizes;
mod token_ids;

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, Result, ensure};
use flatshard_checkpoints::has_checkpoints;
use flatshard_checkpoints::hf::ADAPTER_CONFIG;
use serde_json::Value;

pub(crate) use self::builtin::TEXT as BUILTIN_TEXT;
use self::files::{CHAT_TEMPLATE, SPECIAL_TOKENS, TOKENIZER_CONFIG};
pub use self::files::{CONFIG, ChatTemplates, GENERATION_CONFIG, ModelFiles, TOKENIZER, ids};
pub use self::hub::trusting_the_cache;
use self::location::Location;
use crate::text;

const WEIGHTS: &str = "model.safetensors";
/// The one file of weights and the index of several, in each format. The first that a repository has is taken.
const WEIGHT_FILES: [[&str; 2]; 2] =
    [[WEIGHTS, "model.safetensors.index.json"], ["pytorch_model.bin", "pytorch_model.bin.index.json"]];
/// Where Transformers saves the template for chats with tools.
const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const TOKENIZER_FILES: [&str; 4] = [TOKENIZER, TOKENIZER_CONFIG, SPECIAL_TOKENS, CHAT_TEMPLATE];

impl ModelFiles {
    fn add(&mut self, place: &Location, names: &[&str]) -> Result<()> {
        for &name in names {
            if let Some(path) = place.file(name)? {
                self.texts.insert(name.to_owned(), text::read_text(&path)?);
            }
        }
        if let Some(default) = self.text(CHAT_TEMPLATE)
            && names.contains(&CHAT_TEMPLATE)
            && let Some(path) = place.file(TOOL_USE_TEMPLATE)?
        {
            self.set_chat_templates(ChatTemplates {
                default: default.to_owned(),
                tool_use: Some(text::read_text(&path)?),
            })?;
        }
        Ok(())
    }

    /// Replaces the tokenizer by that of a folder, a hub name or a `tokenizer.json`.
    pub fn replace_tokenizer(&mut self, name: &str) -> Result<()> {
        let old = self.clone();
        self.texts.retain(|file, _| !TOKENIZER_FILES.contains(&file.as_str()));
        let path = Path::new(name);
        if path.is_file() {
            self.add(&Location::beside(path), &TOKENIZER_FILES[1..])?;
            // The vocabulary beside a file of another name may be that of another tokenizer.
            self.originals.clear();
            if path.ends_with(TOKENIZER) {
                self.keep_originals(&Location::beside(path))?;
            }
            self.texts.insert(TOKENIZER.to_owned(), text::read_text(path)?);
        } else {
            let place = Location::find(name, "main", TOKENIZER)?;
            self.add(&place, &TOKENIZER_FILES)?;
            self.keep_originals(&place)?;
        }
        ensure!(self.text(TOKENIZER).is_some(), "{name} has no {TOKENIZER}");
        self.grow_vocabulary()?;
        self.follow_tokenizer(&old)?;
        if path.join(ADAPTER_CONFIG).exists() {
            // Adapters may have learnt to close their replies with a token that the base model does not stop at.
            let mut of_adapter = Self { origin: name.to_owned(), ..Self::default() };
            of_adapter.add(&Location::Folder(path.into()), &[GENERATION_CONFIG])?;
            self.add_stop_tokens(&ids(of_adapter.json(GENERATION_CONFIG)?.get("eos_token_id")))?;
        }
        Ok(())
    }

    /// Replaces the chat template by a Jinja file, or by that of another model's folder or hub name.
    pub fn replace_chat_template(&mut self, name: &str) -> Result<()> {
        let templates = if Path::new(name).is_file() {
            ChatTemplates { default: text::read_text(Path::new(name))?, tool_use: None }
        } else {
            ensure!(!name.ends_with(".jinja"), "the chat template {name} does not exist");
            let mut other = Self { origin: name.to_owned(), ..Self::default() };
            other.add(&Location::find(name, "main", TOKENIZER_CONFIG)?, &[TOKENIZER_CONFIG, CHAT_TEMPLATE])?;
            other.chat_templates()?.ok_or_else(|| Error::invalid(format_args!("{name} has no chat template")))?
        };
        self.set_chat_templates(templates)
    }
}

/// Whether a model's name is the text of its config.
pub fn is_inline_config(name: &str) -> bool {
    name.starts_with('{')
}

/// A model's files, and the way to its weights.
#[derive(Debug)]
pub struct ModelSource {
    /// Its config and tokenizer.
    pub files: ModelFiles,
    weights: Option<Location>,
}

impl ModelSource {
    /// Opens a model folder, a hub name at `revision`, a config's text, or a bare config, which takes the tokenizer beside it.
    /// No weights are downloaded yet.
    pub fn open(name: &str, revision: &str) -> Result<Self> {
        if is_inline_config(name) {
            let texts = [(CONFIG.to_owned(), name.to_owned())].into();
            return Ok(Self::from_files(ModelFiles {
                origin: "the command line".into(),
                texts,
                ..ModelFiles::default()
            }));
        }
        let path = Path::new(name);
        let mut files = ModelFiles { origin: name.to_owned(), ..ModelFiles::default() };
        let bare = path.is_file();
        let place = if bare { Location::beside(path) } else { Location::find(name, revision, CONFIG)? };
        if bare {
            ensure!(!name.ends_with(".safetensors"), "{name} holds only weights; name the folder that it lies in");
            files.texts.insert(CONFIG.to_owned(), text::read_text(path)?);
        } else {
            ensure!(
                path.join(CONFIG).exists() || !path.join(ADAPTER_CONFIG).exists(),
                "{name} holds only adapters; give it to --adapter, and the model that they belong on to --model"
            );
            files.add(&place, &[CONFIG])?;
            ensure!(
                files.text(CONFIG).is_some() || !has_checkpoints(path),
                "{name} is a run's folder; give it to --load, or start a new run from it with --pretrained-checkpoint"
            );
        }
        files.add(&place, &[GENERATION_CONFIG])?;
        files.add(&place, &TOKENIZER_FILES)?;
        files.keep_originals(&place)?;
        Ok(Self { files, weights: (!bare).then_some(place) })
    }

    /// A model without weights of its own.
    pub fn from_files(files: ModelFiles) -> Self {
        Self { files, weights: None }
    }

    /// The built-in model, whose tokens are bytes.
    pub(crate) fn builtin() -> Self {
        Self::from_files(builtin::files())
    }

    /// Whether the model comes with weights.
    pub fn has_weights(&self) -> bool {
        self.weights.is_some()
    }

    /// The folder that holds the weights, after downloading them if need be.
    pub fn weights_folder(&self) -> Result<Option<PathBuf>> {
        let repository = match &self.weights {
            None => return Ok(None),
            Some(Location::Folder(folder)) => return Ok(Some(folder.clone())),
            Some(Location::Hub(repository)) => repository,
        };
        for [single, index] in WEIGHT_FILES {
            if repository.fetch(single)? {
                return Ok(Some(repository.folder()));
            }
            if !repository.fetch(index)? {
                continue;
            }
            let path = repository.folder().join(index);
            let index: Value = serde_json::from_str(&text::read_text(&path)?)
                .map_err(|cause| Error::invalid(cause).context(path.display()))?;
            let places = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            for file in places.filter_map(Value::as_str).collect::<BTreeSet<_>>() {
                if !repository.fetch(file)? {
                    return Err(repository.lacks(file));
                }
            }
            return Ok(Some(repository.folder()));
        }
        Err(repository.lacks(WEIGHTS))
    }
}
