//! Records to generate from: a prompt, and whatever else a reward needs.

use std::borrow::Borrow;
use std::path::Path;

use encoding_rs::Encoding;
use flatshard_base::{Error, Result};
use indicatif::ProgressBar;
use serde_json::{Map, Value, json};

use super::fields::{Fields, RecordKind};
use super::paths::{self, Purpose};
use super::reader;
use super::record::{Record, alpaca_prompt, chat, first_names, take_json};
use crate::Tokenizer;
use crate::chat::{Chat, ChatTemplate};

pub(super) const NAMING_A_PROMPT: &str =
    "--data-columns instruction=FIELD names a user's request, or prompt=FIELD a text to continue";

/// A string or messages. An `instruction` makes messages, as in Alpaca's records.
pub(super) fn take_prompt(fields: &mut Map<String, Value>) -> Result<Option<Value>> {
    let Some(Value::String(instruction)) = fields.shift_remove("instruction") else {
        return Ok(["prompt", "messages", "conversations"].into_iter().find_map(|name| fields.shift_remove(name)));
    };
    let history = take_json(fields, "history")?;
    // An input that is no text, such as a list of test cases, is for the reward.
    let input = fields.get("input").and_then(Value::as_str).unwrap_or_default();
    Ok(Some(alpaca_prompt(history, &instruction, input)?.into()))
}

/// A prompt before it is tokenised.
#[derive(Clone, Debug, PartialEq)]
pub enum PromptText {
    /// A string.
    Plain(String),
    /// Messages, which wait for a reply.
    Chat(Chat),
}

impl PromptText {
    /// Its tokens, and at least one. A chat's end where the assistant's reply begins.
    pub fn encode<T: Borrow<ChatTemplate>>(
        &self,
        tokenizer: &Tokenizer,
        template: impl FnOnce() -> Result<T>,
    ) -> Result<Vec<u32>> {
        let tokens = match self {
            Self::Plain(text) => tokenizer.encode_with_start(text)?,
            Self::Chat(chat) => tokenizer.encode(&template()?.borrow().prompt(chat)?)?,
        };
        // In training, a document follows the end of the one before.
        if tokens.is_empty() { Ok(vec![tokenizer.end_token()?]) } else { Ok(tokens) }
    }
}

/// A prompt, and the record that it came in.
#[derive(Clone, Debug, PartialEq)]
pub struct PromptRecord {
    /// What the model continues.
    pub text: PromptText,
    /// An object of the `prompt` and the whole `record`, as the user's file has them.
    pub json: String,
    /// The other fields beside a string, such as its `system`, which only a chat uses.
    chat_fields: Map<String, Value>,
}

impl PromptRecord {
    /// `fields` are those of `record`, by flatshard's names.
    pub(super) fn new(mut fields: Map<String, Value>, record: Map<String, Value>) -> Result<Self> {
        let Some(prompt) = take_prompt(&mut fields)? else {
            let names = first_names(&record);
            return Err(Error::invalid(format_args!(
                "the record has no prompt; its fields are {names:?}, and {NAMING_A_PROMPT}"
            )));
        };
        let json = json!({ "prompt": prompt, "record": record }).to_string();
        // Any reply that the record holds is the reward's business.
        fields.retain(|name, _| !["chosen", "label", "kto_tag"].contains(&name.as_str()));
        let text = match prompt {
            Value::String(text) => return Ok(Self { text: PromptText::Plain(text), json, chat_fields: fields }),
            Value::Array(messages) => {
                let chat = chat(messages, 0, fields)?;
                if chat.messages.last().is_some_and(|last| last.role() == "assistant") {
                    return Err(Error::invalid("the prompt ends with the assistant's reply; leave that out"));
                }
                PromptText::Chat(chat)
            }
            _ => return Err(Error::invalid("prompt must be a string or a list of messages")),
        };
        Ok(Self { text, json, chat_fields: Map::new() })
    }

    /// Makes a string the user's turn, with the record's system message, tools and variables of the template.
    pub fn into_chat(self) -> Result<Self> {
        let PromptText::Plain(content) = self.text else { return Ok(self) };
        let chat = chat(vec![json!({ "role": "user", "content": content })], 0, self.chat_fields)?;
        Ok(Self { text: PromptText::Chat(chat), json: self.json, chat_fields: Map::new() })
    }

    /// One that is only a string, such as a line of a text file.
    pub fn of_text(text: &str) -> Self {
        let json = json!({ "prompt": text, "record": { "prompt": text } }).to_string();
        Self { text: PromptText::Plain(text.to_owned()), json, chat_fields: Map::new() }
    }

    /// Hands each prompt of a file or a folder to `sink`, whose error gets the prompt's place.
    pub fn read_all(
        path: &Path,
        columns: &[(String, String)],
        encoding: Option<&'static Encoding>,
        mut sink: impl FnMut(Self) -> Result<()>,
    ) -> Result<()> {
        let fields = Fields { columns: columns.to_vec(), kind: RecordKind::Prompts, ..Fields::default() };
        let encoding = encoding.unwrap_or(encoding_rs::UTF_8);
        for file in paths::sources(&[path.to_owned()], Purpose::Training)?.iter().flat_map(|source| &source.files) {
            fields.kind.check_format(file)?;
            reader::read(file, &fields, encoding, &ProgressBar::hidden(), &mut |record, line| {
                let Record::Prompt(prompt) = record else { return Ok(()) };
                sink(prompt).map_err(|error| error.context(format_args!("{}: line {line}", file.path.display())))
            })?;
        }
        fields.check_all_were_found().map_err(|error| error.context(path.display()))
    }
}
