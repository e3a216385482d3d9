//! One piece of data before it is tokenised.

use flatshard_kernels::{Error, Result, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use crate::chat::Chat;

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Record {
    /// A document, or a piece of a long one.
    Text {
        text: String,
        first: bool,
        last: bool,
    },
    Completion {
        prompt: String,
        completion: String,
    },
    Chat(Chat),
}

impl Record {
    /// The fields that can hold a record's data, beside the text field.
    pub const FIELDS: [&str; 5] = ["messages", "conversations", "tools", "prompt", "completion"];

    /// Reads a JSON object. A `text_key` is the only field looked at; without one, the object's fields decide.
    pub fn from_json(mut object: Value, text_key: Option<&str>) -> Result<Self> {
        let Some(fields) = object.as_object_mut() else { return Err(Error::invalid("a record must be a JSON object")) };
        let names: Vec<String> = fields.keys().take(12).cloned().collect();
        let mut take = |key: &str| fields.get_mut(key).map_or(Value::Null, Value::take);
        // Tables store a list of tools, whose shapes differ, as JSON in a string.
        let tools = match take("tools") {
            Value::String(text) => serde_json::from_str(&text).unwrap_or(Value::String(text)),
            tools => tools,
        };
        let chat = |messages: Vec<Value>, prompt_messages| {
            let messages = messages.into_iter().enumerate().map(message).collect::<Result<_>>()?;
            Ok(Self::Chat(Chat { messages, tools, prompt_messages }))
        };
        let key = text_key.or_else(|| ["messages", "conversations"].into_iter().find(|key| !object[key].is_null()));
        let mut take = |key: &str| object.get_mut(key).map_or(Value::Null, Value::take);
        if key.is_none() {
            match (take("prompt"), take("completion")) {
                (Value::String(prompt), Value::String(completion)) => {
                    return Ok(Self::Completion { prompt, completion });
                }
                (Value::Array(prompt), Value::Array(completion)) => {
                    let count = prompt.len();
                    return chat([prompt, completion].concat(), count);
                }
                (_, Value::Null) => {}
                _ => {
                    return Err(Error::invalid(
                        "prompt and completion must both be strings, or both lists of messages",
                    ));
                }
            }
        }
        let key = key.unwrap_or("text");
        match take(key) {
            Value::String(text) if !Self::FIELDS[..2].contains(&key) => {
                Ok(Self::Text { text, first: true, last: true })
            }
            Value::Array(messages) => chat(messages, 0),
            Value::Null => Err(Error::invalid(format_args!(
                "the record has no value for {}; its fields are {names:?}, and --json-key names the one to train on",
                if text_key.is_some() { key } else { "text, messages, or prompt and completion" }
            ))),
            _ if key == "text" => Err(Error::invalid("text must be a string")),
            _ => Err(Error::invalid(format_args!("{key} must be a list of messages, or a text field a string"))),
        }
    }

    /// Adds its text to the hash of the record, which may come in pieces. Checkpoints rely on what is held out by such
    /// hashes, so they never change.
    pub fn hash(&self, hash: &mut Xxh3) {
        match self {
            Self::Text { text, .. } => hash.update(text.as_bytes()),
            Self::Completion { prompt, completion } => {
                hash.update(prompt.as_bytes());
                hash.update(completion.as_bytes());
            }
            Self::Chat(chat) => {
                for text in chat.messages.iter().filter_map(|message| message["content"].as_str()) {
                    hash.update(text.as_bytes());
                }
            }
        }
    }

    /// About how many bytes of text it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::Completion { prompt, completion } => prompt.len() + completion.len(),
            Self::Chat(chat) => {
                chat.messages.iter().map(|message| message["content"].as_str().map_or(256, str::len)).sum()
            }
        }
    }
}

/// A message with a role and a content, which ShareGPT's files call `from` and `value`.
fn message((index, mut message): (usize, Value)) -> Result<Value> {
    if let (Some(from), Value::Null) = (message["from"].as_str(), &message["role"]) {
        let from = from.trim().to_lowercase();
        let role = match from.as_str() {
            "human" => "user",
            "gpt" => "assistant",
            other => other,
        };
        return self::message((index, json!({ "role": role, "content": message["value"] })));
    }
    let complete = message["role"].is_string() && (message["content"].is_string() || message["tool_calls"].is_array());
    ensure!(complete, "message {} needs a role and a content, both strings", index + 1);
    // A template would copy "Assistant" into the text, and the reply would not count.
    let spelled = message["role"].as_str().unwrap_or_default().trim();
    if let Some(role) = ["system", "user", "assistant", "tool"].iter().find(|role| role.eq_ignore_ascii_case(spelled)) {
        message["role"] = json!(role);
    }
    Ok(message)
}
