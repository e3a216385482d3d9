//! Where a model comes from: a folder, a bare config, the hub, or this program.

mod builtin;
mod contents;
mod hub;
mod sizes;
mod token_ids;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, IoContext, Result, ensure};
use serde::Serialize;
use serde_json::{Value, json};

pub(crate) use self::builtin::TEXT as BUILTIN_TEXT;
use self::hub::Repository;
pub use self::hub::trusting_the_cache;
pub use self::token_ids::ids;
use crate::text;

/// The name of the config.
pub const CONFIG: &str = "config.json";
/// The name of the defaults for sampling.
pub const GENERATION_CONFIG: &str = "generation_config.json";
const WEIGHTS: &str = "model.safetensors";
const WEIGHTS_INDEX: &str = "model.safetensors.index.json";
/// The name of the tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";
/// Where Transformers saves the template for chats with tools.
const TOOL_USE_TEMPLATE: &str = "additional_chat_templates/tool_use.jinja";
const TOKENIZER_FILES: [&str; 4] = [TOKENIZER, TOKENIZER_CONFIG, "special_tokens_map.json", CHAT_TEMPLATE];

/// The small files that make a model folder out of weights: its config and its tokenizer.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct ModelFiles {
    /// Where they came from, for messages.
    pub origin: String,
    /// Each file's text, by its name in a model folder.
    pub texts: BTreeMap<String, String>,
    /// The tokenizer's files as they lie on the disk, for exports.
    pub originals: BTreeMap<String, Vec<u8>>,
    /// The size of the vocabulary before added tokens raised it, which is that of any weights.
    pub grown_from: Option<usize>,
}

impl ModelFiles {
    /// The text of a file, if there is one.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.texts.get(name).map(String::as_str)
    }

    /// A JSON file's content, or null if it is absent.
    pub fn json(&self, name: &str) -> Result<Value> {
        let parsed = self.text(name).map_or(Ok(Value::Null), serde_json::from_str);
        parsed.map_err(|cause| Error::invalid(cause).context(self.place(name)))
    }

    /// What messages call a file.
    pub fn place(&self, name: &str) -> String {
        if self.origin.ends_with(name) { self.origin.clone() } else { format!("{name} of {}", self.origin) }
    }

    fn add(&mut self, place: &Place, names: &[&str]) -> Result<()> {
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
            self.add(&Place::beside(path), &TOKENIZER_FILES[1..])?;
            // The vocabulary beside a file of another name may be that of another tokenizer.
            self.originals.clear();
            if path.ends_with(TOKENIZER) {
                self.keep_originals(&Place::beside(path))?;
            }
            self.texts.insert(TOKENIZER.to_owned(), text::read_text(path)?);
        } else {
            let place = Place::find(name, "main", TOKENIZER)?;
            self.add(&place, &TOKENIZER_FILES)?;
            self.keep_originals(&place)?;
        }
        ensure!(self.text(TOKENIZER).is_some(), "{name} has no {TOKENIZER}");
        self.grow_vocabulary()?;
        self.follow_tokenizer(&old)
    }

    /// Replaces the chat template by a Jinja file, or by that of another model's folder or hub name.
    pub fn replace_chat_template(&mut self, name: &str) -> Result<()> {
        let templates = if Path::new(name).is_file() {
            ChatTemplates { default: text::read_text(Path::new(name))?, tool_use: None }
        } else {
            ensure!(!name.ends_with(".jinja"), "the chat template {name} does not exist");
            let mut other = Self { origin: name.to_owned(), ..Self::default() };
            other.add(&Place::find(name, "main", TOKENIZER_CONFIG)?, &[TOKENIZER_CONFIG, CHAT_TEMPLATE])?;
            other.chat_templates()?.ok_or_else(|| Error::invalid(format_args!("{name} has no chat template")))?
        };
        self.set_chat_templates(templates)
    }

    fn set_chat_templates(&mut self, templates: ChatTemplates) -> Result<()> {
        let Some(tool_use) = templates.tool_use else {
            self.texts.insert(CHAT_TEMPLATE.to_owned(), templates.default);
            return Ok(());
        };
        // A checkpoint's files lie in one folder, and there only the tokenizer's config can hold several.
        let mut config = self.json(TOKENIZER_CONFIG)?.as_object().cloned().unwrap_or_default();
        let named = [("default", templates.default), ("tool_use", tool_use)];
        let named = named.map(|(name, template)| json!({ "name": name, "template": template }));
        config.insert("chat_template".into(), named.into_iter().collect());
        self.texts.insert(TOKENIZER_CONFIG.to_owned(), format!("{:#}", Value::Object(config)));
        self.texts.remove(CHAT_TEMPLATE);
        Ok(())
    }

    /// The Jinja sources of the chat templates, if there are any.
    pub fn chat_templates(&self) -> Result<Option<ChatTemplates>> {
        let config = self.json(TOKENIZER_CONFIG)?;
        let inside = &config["chat_template"];
        let named = |name: &str| {
            let entry = inside.as_array()?.iter().find(|entry| entry["name"] == name)?;
            entry["template"].as_str().map(str::to_owned)
        };
        Ok(match self.text(CHAT_TEMPLATE).or(inside.as_str()) {
            Some(only) => Some(ChatTemplates { default: only.to_owned(), tool_use: None }),
            None => named("default").map(|default| ChatTemplates { default, tool_use: named("tool_use") }),
        })
    }
}

/// Jinja sources, under the names that Transformers chooses among.
#[derive(Debug, PartialEq, Serialize)]
pub struct ChatTemplates {
    /// For any other chat.
    pub default: String,
    /// For a chat with tools.
    pub tool_use: Option<String>,
}

#[derive(Debug)]
enum Place {
    Folder(PathBuf),
    Hub(Box<Repository>),
}

impl Place {
    fn find(name: &str, revision: &str, probe: &str) -> Result<Self> {
        if !Path::new(name).exists() && hub::is_name(name) {
            return Ok(Self::Hub(Box::new(Repository::open(name, revision, probe)?)));
        }
        fs::read_dir(name).to("open", Path::new(name))?;
        Ok(Self::Folder(name.into()))
    }

    fn beside(file: &Path) -> Self {
        Self::Folder(file.parent().map(Path::to_owned).unwrap_or_default())
    }

    fn file(&self, name: &str) -> Result<Option<PathBuf>> {
        Ok(match self {
            Self::Folder(folder) => Some(folder.join(name)).filter(|path| path.exists()),
            Self::Hub(repository) => repository.fetch(name)?.then(|| repository.folder().join(name)),
        })
    }
}

/// A model's files, and the way to its weights.
#[derive(Debug)]
pub struct ModelSource {
    /// Its config and tokenizer.
    pub files: ModelFiles,
    weights: Option<Place>,
}

impl ModelSource {
    /// Opens a model folder, a hub name at `revision`, or a bare config, which takes the tokenizer beside it.
    /// No weights are downloaded yet.
    pub fn open(name: &str, revision: &str) -> Result<Self> {
        let path = Path::new(name);
        let mut files = ModelFiles { origin: name.to_owned(), ..ModelFiles::default() };
        let bare = path.is_file();
        let place = if bare { Place::beside(path) } else { Place::find(name, revision, CONFIG)? };
        if bare {
            ensure!(!name.ends_with(".safetensors"), "{name} holds only weights; name the folder that it lies in");
            files.texts.insert(CONFIG.to_owned(), text::read_text(path)?);
        } else {
            files.add(&place, &[CONFIG])?;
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
    pub fn builtin() -> Self {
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
            Some(Place::Folder(folder)) => return Ok(Some(folder.clone())),
            Some(Place::Hub(repository)) => repository,
        };
        if !repository.fetch(WEIGHTS)? {
            if !repository.fetch(WEIGHTS_INDEX)? {
                return Err(repository.lacks(WEIGHTS));
            }
            let path = repository.folder().join(WEIGHTS_INDEX);
            let index: Value = serde_json::from_str(&text::read_text(&path)?)
                .map_err(|cause| Error::invalid(cause).context(path.display()))?;
            let places = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
            for file in places.filter_map(Value::as_str).collect::<BTreeSet<_>>() {
                if !repository.fetch(file)? {
                    return Err(repository.lacks(file));
                }
            }
        }
        Ok(Some(repository.folder()))
    }
}
