//! One piece of data before it is tokenised.

use flatshard_base::{Error, Result, ensure};
use serde_json::{Value, json};
use xxhash_rust::xxh3::Xxh3;

use super::prompt::{PromptRecord, PromptText};
use super::tokenised::{self, LOSS_FIELDS, Tokenised};
use crate::chat::{Chat, Message, parsed};

/// The most text in a JSON record, or in a row of a table.
pub(crate) const MAX_RECORD_BYTES: usize = 256 << 20;

/// Takes a record with the line or row on which it starts.
pub(crate) type Sink<'a> = &'a mut dyn FnMut(Record, usize) -> Result<()>;

type Fields = serde_json::Map<String, Value>;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Record {
    /// A document, or a piece of a long one.
    Text {
        text: String,
        first: bool,
        last: bool,
    },
    Completion {
        prompt: String,
        completion: String,
        counts: bool,
    },
    Chat(Chat),
    /// A document that is tokenised already.
    TokenDocument(Vec<u32>),
    /// Such a sample, each token with whether it counts.
    TokenSample(Vec<(u32, bool)>),
    /// A chosen and a rejected chat or completion.
    Pair(Box<[Record; 2]>),
    Prompt(PromptRecord),
}

impl Record {
    /// The fields that can hold a record's data, beside the text field.
    pub const FIELDS: [&str; 29] = [
        "messages",
        "conversations",
        "prompt",
        "completion",
        "instruction",
        "input",
        "output",
        "history",
        "system",
        "tools",
        "functions",
        "documents",
        "chat_template_kwargs",
        "label",
        "kto_tag",
        "chosen",
        "rejected",
        "image",
        "images",
        "videos",
        "audios",
        "input_ids",
        "labels",
        "completion_mask",
        "assistant_masks",
        "loss_mask",
        "attention_mask",
        "position_ids",
        "seq_lengths",
    ];

    /// Every record has one of these.
    pub const MAIN_FIELDS: [&str; 6] = ["text", "messages", "conversations", "completion", "output", "input_ids"];

    /// A chat with one of these is about more than its text.
    pub const MEDIA_FIELDS: [&str; 4] = ["image", "images", "videos", "audios"];

    /// The main fields, for messages.
    pub const KINDS: &str = "text, messages, prompt and completion, instruction and output, or input_ids";

    /// `None` if it has no field to train on. A `text_key` names the one with the text or the messages.
    pub fn from_fields(mut fields: Fields, text_key: Option<&str>) -> Result<Option<Self>> {
        let has = |name: &str| fields.contains_key(name);
        let key = text_key.or_else(|| ["messages", "conversations"].into_iter().find(|key| has(key)));
        // Beside a text, which fits any tokenizer, tokens are read only for what they say of the loss.
        let has_text = Self::MAIN_FIELDS.iter().any(|&name| name != "input_ids" && has(name));
        let has_mask = LOSS_FIELDS.iter().any(|&name| fields.get(name).is_some_and(Value::is_array));
        if has("input_ids") && text_key.map_or(has_mask || !has_text, |key| key == "input_ids") {
            return Ok(Some(match tokenised::read(fields)? {
                Tokenised::Document(ids) => Self::TokenDocument(ids),
                Tokenised::Sample(tokens) => Self::TokenSample(tokens),
            }));
        }
        if key.is_none() && has("completion") {
            return Self::from_completion(fields).map(Some);
        }
        // Alpaca's own files also have a text, which is the other fields in one template.
        if key.is_none() && has("instruction") && has("output") {
            return Self::from_alpaca(fields).map(Some);
        }
        let key = key.unwrap_or("text");
        match fields.shift_remove(key) {
            None => Ok(None),
            Some(Value::String(text)) if !["messages", "conversations"].contains(&key) => {
                Ok(Some(Self::Text { text, first: true, last: true }))
            }
            Some(_) if key == "text" => Err(Error::invalid("text must be a string")),
            Some(messages) => match parsed(messages, key)? {
                Value::Array(messages) => chat(messages, 0, fields).map(|chat| Some(Self::Chat(chat))),
                _ => Err(Error::invalid(format_args!("{key} must be a list of messages, or a text field a string"))),
            },
        }
    }

    fn from_alpaca(mut fields: Fields) -> Result<Self> {
        let mut text = |key: &str| match fields.shift_remove(key) {
            None => Ok(String::new()),
            Some(Value::String(text)) => Ok(text),
            Some(_) => Err(Error::invalid(format_args!("{key} must be a string"))),
        };
        let instruction = text("instruction")?;
        let input = text("input")?;
        let output = text("output")?;
        let mut messages = alpaca_prompt(take_json(&mut fields, "history")?, &instruction, &input)?;
        messages.push(message("assistant", &output));
        chat(messages, 0, fields).map(Self::Chat)
    }

    fn from_completion(mut fields: Fields) -> Result<Self> {
        match ["prompt", "completion"].map(|key| fields.shift_remove(key)) {
            [Some(Value::String(prompt)), Some(Value::String(completion))] => {
                Ok(Self::Completion { prompt, completion, counts: is_wanted(&fields) })
            }
            [Some(Value::Array(prompt)), Some(Value::Array(completion))] => {
                let prompt_messages = prompt.len();
                chat([prompt, completion].concat(), prompt_messages, fields).map(Self::Chat)
            }
            _ => Err(Error::invalid("prompt and completion must both be strings, or both lists of messages")),
        }
    }

    /// Adds its text to the hash of the record, which may come in pieces. Checkpoints rely on what is held out by such
    /// hashes, so they never change.
    pub fn hash(&self, hash: &mut Xxh3) {
        match self {
            Self::Text { text, .. } | Self::Prompt(PromptRecord { text: PromptText::Plain(text), .. }) => {
                hash.update(text.as_bytes())
            }
            Self::Completion { prompt, completion, .. } => {
                hash.update(prompt.as_bytes());
                hash.update(completion.as_bytes());
            }
            Self::Pair(sides) => sides.iter().for_each(|side| side.hash(hash)),
            Self::Chat(chat) | Self::Prompt(PromptRecord { text: PromptText::Chat(chat), .. }) => {
                for text in chat.messages.iter().map(Message::content) {
                    hash.update(text.as_bytes());
                }
            }
            Self::TokenDocument(tokens) => hash.update(bytemuck::cast_slice(tokens)),
            Self::TokenSample(tokens) => {
                for (token, _) in tokens {
                    hash.update(&token.to_le_bytes());
                }
            }
        }
    }

    /// Whether it goes through the chat template.
    pub fn is_chat(&self) -> bool {
        match self {
            Self::Pair(sides) => sides[0].is_chat(),
            _ => matches!(self, Self::Chat(_) | Self::Prompt(PromptRecord { text: PromptText::Chat(_), .. })),
        }
    }

    /// About how many bytes of text it holds.
    pub fn size(&self) -> usize {
        match self {
            Self::Text { text, .. } => text.len(),
            Self::Completion { prompt, completion, .. } => prompt.len() + completion.len(),
            Self::Chat(chat) => chat.size(),
            Self::Pair(sides) => sides.iter().map(Self::size).sum(),
            Self::Prompt(prompt) => prompt.json.len(),
            Self::TokenDocument(tokens) => size_of_val(&tokens[..]),
            Self::TokenSample(tokens) => size_of_val(&tokens[..]),
        }
    }
}

/// Enough of a record's names for a message.
pub(super) fn first_names(fields: &Fields) -> Vec<String> {
    fields.keys().take(12).cloned().collect()
}

/// KTO's data marks an answer that the model should not give with `label: false`.
fn is_wanted(fields: &Fields) -> bool {
    ["label", "kto_tag"].iter().all(|&key| fields.get(key) != Some(&Value::Bool(false)))
}

/// Replies among the first `prompt_messages` do not count. `fields` are the rest of the record.
pub(super) fn chat(messages: Vec<Value>, prompt_messages: usize, mut fields: Fields) -> Result<Chat> {
    let is_filled =
        |key: &&str| fields.get(*key).is_some_and(|value| value.as_array().is_none_or(|list| !list.is_empty()));
    if let Some(media) = Record::MEDIA_FIELDS.into_iter().find(is_filled) {
        return Err(Error::invalid(format_args!("the chat is about its {media}, and only text can be read")));
    }
    let ends_with_reply = messages.last().and_then(role_of).is_some_and(|role| role == "assistant");
    ensure!(
        ends_with_reply || !fields.contains_key("chosen"),
        "its reply is in the field chosen, as in preference data; give --objective dpo, or append that to its messages"
    );
    let is_wanted = is_wanted(&fields);
    let read = |(index, spelled): (usize, Value)| {
        let mut message =
            Message::from_json(spelled).map_err(|error| error.context(format_args!("message {}", index + 1)))?;
        message.counts &= is_wanted && index >= prompt_messages;
        Ok(message)
    };
    let mut messages: Vec<Message> = messages.into_iter().enumerate().map(read).collect::<Result<_>>()?;
    ensure!(!messages.is_empty(), "the chat has no message");
    if let Some(system) = fields.get("system").and_then(Value::as_str).filter(|text| !text.trim().is_empty()) {
        match messages[0].role() {
            "system" => {
                ensure!(messages[0].content() == system, "system and the first message differ; keep one of them")
            }
            _ => messages.insert(0, Message::new("system", system)),
        }
    }

    let mut arguments = match take_json(&mut fields, "chat_template_kwargs")? {
        Some(Value::Object(arguments)) => arguments,
        Some(_) => return Err(Error::invalid("chat_template_kwargs must be a JSON object")),
        None => Fields::new(),
    };
    arguments.extend(fields.shift_remove("documents").map(|documents| ("documents".to_owned(), documents)));
    let tools = take_json(&mut fields, "tools")?.or(take_json(&mut fields, "functions")?);
    let tools = match tools {
        Some(Value::Array(tools)) if tools.is_empty() => None,
        Some(Value::Array(tools)) => Some(tools.into_iter().map(|tool| parsed(tool, "a tool")).collect::<Result<_>>()?),
        Some(_) => return Err(Error::invalid("tools must be a list")),
        None => None,
    };
    Ok(Chat { messages, tools, arguments })
}

/// Tables store values whose shapes differ as JSON in a string, which is empty where there is none.
pub(super) fn take_json(fields: &mut Fields, key: &str) -> Result<Option<Value>> {
    let value = fields.shift_remove(key).filter(|value| value.as_str().is_none_or(|text| !text.trim().is_empty()));
    Ok(value.map(|value| parsed(value, key)).transpose()?.filter(|value| !value.is_null()))
}

/// As LLaMA-Factory reads them: the pairs of `history`, and then the instruction with its input on the next line.
pub(super) fn alpaca_prompt(history: Option<Value>, instruction: &str, input: &str) -> Result<Vec<Value>> {
    let history = history.map_or(Ok(Vec::new()), serde_json::from_value::<Vec<[String; 2]>>);
    let history = history.map_err(|_| Error::invalid("history must be a list of pairs of strings"))?;
    let mut messages = Vec::new();
    for [request, reply] in history {
        messages.push(message("user", &request));
        messages.push(message("assistant", &reply));
    }
    let separator = if instruction.is_empty() || input.is_empty() { "" } else { "\n" };
    messages.push(message("user", &format!("{instruction}{separator}{input}")));
    Ok(messages)
}

pub(super) fn message(role: &str, content: &str) -> Value {
    json!({ "role": role, "content": content })
}

/// The role of a message in any spelling, unless it is no valid one.
pub(super) fn role_of(message: &Value) -> Option<String> {
    Message::from_json(message.clone()).ok().map(|message| message.role().to_owned())
}
