//! A conversation, and its tokens.

use flatshard_base::{Error, Result, ensure};
use flatshard_data::chat::{self, ChatOptions, Message};
use serde::Serialize;
use serde_json::Value;

/// Messages for a chat template, and the choice of which replies count in the loss.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct Chat {
    pub(crate) inner: chat::Chat,
    pub(crate) options: ChatOptions,
}

impl Chat {
    /// A chat with no message yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// From a list of messages in any spelling that a data file may have: with tool calls, reasoning, a `weight` of 0,
    /// or ShareGPT's `from` and `value`.
    pub fn from_messages(messages: &impl Serialize) -> Result<Self> {
        let Value::Array(messages) = to_json("the messages", messages)? else {
            return Err(Error::invalid("the messages must be a list, of objects with a role and a content"));
        };
        let mut chat = Self::new();
        for (number, message) in (1..).zip(messages) {
            let message = Message::from_json(message).map_err(|error| error.context(format_args!("message {number}")));
            chat.inner.messages.push(message?);
        }
        Ok(chat)
    }

    /// Appends a message of plain text. Templates know the roles `system`, `user` and `assistant`.
    pub fn message(mut self, role: &str, content: &str) -> Self {
        self.inner.messages.push(Message::new(role, content));
        self
    }

    /// Describes the tools that the assistant may call, as a list of JSON schemas.
    pub fn tools(mut self, tools: &impl Serialize) -> Result<Self> {
        let tools = to_json("the tools", tools)?;
        ensure!(tools.is_array(), "the tools must be a list");
        self.inner.tools = Some(tools);
        Ok(self)
    }

    /// Sets a variable of the template, such as `enable_thinking`.
    pub fn template_argument(mut self, name: &str, value: impl Serialize) -> Result<Self> {
        self.inner.arguments.insert(name.to_owned(), to_json(name, &value)?);
        Ok(self)
    }

    /// Counts only the replies after the user's last message.
    pub fn last_turn_only(mut self, last_turn_only: bool) -> Self {
        self.options.last_turn_only = last_turn_only;
        self
    }

    /// Accepts a template that leaves out some of a reply's text, tool calls or reasoning.
    pub fn allow_dropped_text(mut self, allow_dropped_text: bool) -> Self {
        self.options.allow_dropped_text = allow_dropped_text;
        self
    }
}

/// The tokens of a [`Chat`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct ChatTokens {
    /// All of them, from the first on. They are not shifted.
    pub tokens: Vec<u32>,
    /// For each, whether the assistant writes it, so that its prediction counts in the loss.
    pub loss_mask: Vec<bool>,
}

pub(crate) fn to_json(what: &str, value: &impl Serialize) -> Result<Value> {
    serde_json::to_value(value).map_err(|cause| Error::invalid(format_args!("{what} cannot be JSON: {cause}")))
}
