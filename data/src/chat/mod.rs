//! Chats: their messages, their text under a model's template, and which of its tokens count in the loss.
//!
//! | file | job |
//! |---|---|
//! | `message` | a chat, and the spellings of a message, brought into the one that templates read |
//! | `jinja`, `tojson` | Transformers' Jinja environment |
//! | `guard` | a template that overflows the stack |
//! | `marks` | where the messages lie in the text |
//! | `turns` | which of that text the assistant writes |
//! | `dropped` | whether the template has left any of it out |

mod dropped;
mod guard;
mod jinja;
mod marks;
mod message;
mod tojson;
mod turns;

use flatshard_base::{Error, Result};
use serde::Serialize;
use serde_json::{Map, Value};

use self::jinja::Templates;
pub(crate) use self::message::parsed;
pub use self::message::{Chat, Message};
use self::turns::ReplyFormat;
use crate::model::ModelFiles;
use crate::tokenizer::Tokenizer;

/// What a run decides for all its chats.
#[derive(Clone, Debug, Default, Serialize)]
pub struct ChatOptions {
    /// Variables of the template.
    pub arguments: Map<String, Value>,
    /// Only the replies after the user's last message count.
    pub last_turn_only: bool,
    /// A template may leave out text that would have counted.
    pub allow_dropped_text: bool,
}

/// A model's chat template.
pub struct ChatTemplate {
    templates: Templates,
    reply_format: ReplyFormat,
    options: ChatOptions,
}

impl ChatTemplate {
    /// The template among a model's files.
    pub fn new(files: &ModelFiles, tokenizer: &Tokenizer, options: ChatOptions) -> Result<Self> {
        let sources = files.chat_templates()?.ok_or_else(|| {
            Error::invalid(format_args!(
                "chats need a template, and {} has none; name a Jinja file or another model with --chat-template",
                files.origin
            ))
        })?;
        let templates = Templates::new(&sources, tokenizer.named_tokens(), &options.arguments)?;
        let reply_format = ReplyFormat::learn(&templates, tokenizer)?;
        Ok(Self { templates, reply_format, options })
    }

    /// The text of `chat`.
    pub fn text(&self, chat: &Chat) -> Result<String> {
        self.templates.renderer(chat).text(&chat.messages)
    }

    /// The text of `chat`, up to where the assistant's next reply starts.
    pub fn prompt(&self, chat: &Chat) -> Result<String> {
        self.templates.renderer(chat).prompt(&chat.messages)
    }

    /// The tokens of `chat`, each with whether it counts.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<(u32, bool)>> {
        self.encode_with(chat, tokenizer, &self.options)
    }

    /// The same, with other choices of what counts. The template's variables stay.
    pub fn encode_with(&self, chat: &Chat, tokenizer: &Tokenizer, options: &ChatOptions) -> Result<Vec<(u32, bool)>> {
        self.encode_messages(chat, &chat.messages, tokenizer, options).or_else(|error| {
            // Some templates read the content of a message that only calls tools.
            let filled: Vec<_> = chat.messages.iter().map(Message::with_some_content).collect();
            if filled == chat.messages { Err(error) } else { self.encode_messages(chat, &filled, tokenizer, options) }
        })
    }

    fn encode_messages(
        &self,
        chat: &Chat,
        messages: &[Message],
        tokenizer: &Tokenizer,
        options: &ChatOptions,
    ) -> Result<Vec<(u32, bool)>> {
        let renderer = self.templates.renderer(chat);
        let marked = marks::render(&renderer, messages)?;
        let tokens = tokenizer.encode_with_ranges(&marked.text)?;
        let turns = turns::find(&marked, &tokens, &renderer, &self.reply_format)?;

        let last_user = messages.iter().rposition(|message| message.role() == "user");
        let is_early = |message: usize| options.last_turn_only && last_user.is_some_and(|user| message < user);
        let mut counted = Vec::new();
        let mut added_stop = None;
        for turn in turns.iter().filter(|turn| messages[turn.message].counts && !is_early(turn.message)) {
            if !options.allow_dropped_text {
                dropped::check(&marked, turn)?;
            }
            counted.extend(turn.written.iter().map(|bytes| turns::overlapping(&tokens, bytes)));
            if turn.lacks_stop && turn.message + 1 == messages.len() {
                added_stop = Some(self.reply_format.stop_to_add(tokenizer)?);
            }
        }
        if !options.allow_dropped_text && !counted.is_empty() {
            dropped::check_prompt(&marked.text, messages, chat.tools.as_ref())?;
        }
        let mut encoded: Vec<_> = tokens.into_iter().map(|token| (token.id, false)).collect();
        for token in counted.into_iter().flatten() {
            encoded[token].1 = true;
        }
        if let Some(stop) = added_stop {
            encoded.push((stop, true));
        }
        Ok(encoded)
    }

    /// The tokens with which the template closes a reply, and at which the tokenizer's own model would not stop.
    pub(crate) fn own_stop_tokens(&self) -> &[u32] {
        self.reply_format.own_stops()
    }
}
