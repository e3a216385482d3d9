//! A model's config and tokenizer files, as texts.

use std::collections::BTreeMap;

use flatshard_base::{Error, Result};
use serde::Serialize;
use serde_json::{Value, json};

/// The name of the config.
pub const CONFIG: &str = "config.json";
/// The name of the defaults for sampling.
pub const GENERATION_CONFIG: &str = "generation_config.json";
/// The name of the tokenizer.
pub const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
pub(crate) const SPECIAL_TOKENS: &str = "special_tokens_map.json";
pub(crate) const CHAT_TEMPLATE: &str = "chat_template.jinja";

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

    pub(super) fn set_chat_templates(&mut self, templates: ChatTemplates) -> Result<()> {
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

/// One id or a list of them.
pub fn ids(value: Option<&Value>) -> Vec<u32> {
    let all = value.map_or(&[][..], |value| value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice));
    all.iter().filter_map(Value::as_u64).filter_map(|id| u32::try_from(id).ok()).collect()
}
