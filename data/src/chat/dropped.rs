//! Whether a template has left out text that was to be trained on.
//!
//! Templates trim, quote and rearrange what they print, so the words are compared, and not the text.

use flatshard_base::{Error, Result};
use serde_json::Value;

use super::marks::{Marked, has_mark, without_marks};
use super::message::Message;
use super::turns::Turn;

/// Each is looked for in the whole text.
const MAX_INSTRUCTIONS: usize = 16;
const END_OF_REASONING: &str = "</think>";

/// Refuses a reply of which anything is missing, or the message that it answers. Only the last reply's reasoning must be there, since a
/// served model does not see its earlier reasoning either.
pub(super) fn check(marked: &Marked, turn: &Turn) -> Result<()> {
    let messages = &marked.messages;
    let reply = turn.message;
    let text = &marked.text[turn.surroundings.clone()];
    if let Some(before) = reply.checked_sub(1).filter(|&before| turn.anchor != Some(before)) {
        let content = messages[before].content();
        if has_mark(content) && !without_marks(content).trim().is_empty() {
            return Err(refusal(format_args!("message {reply}, of the role {:?}", messages[before].role())));
        }
    }

    let message = &messages[reply];
    let (inline_reasoning, content) =
        message.content().rsplit_once(END_OF_REASONING).unwrap_or(("", message.content()));
    let inline_reasoning = inline_reasoning.trim_start().trim_start_matches("<think>");
    let is_missing = |part: &str| lacks(text, part);
    let what = if is_missing(content) {
        "text"
    } else if message.calls().any(|call| is_missing(call["name"].as_str().unwrap_or_default())) {
        "tool calls"
    } else if reply + 1 == messages.len() && (is_missing(inline_reasoning) || is_missing(message.reasoning())) {
        "reasoning"
    } else {
        return Ok(());
    };
    Err(refusal(format_args!("the {what} of message {}, which was to be trained on", reply + 1)))
}

/// Refuses a text without the chat's instructions or tools: the model would learn replies that nothing has asked for.
pub(super) fn check_prompt(text: &str, messages: &[Message], tools: Option<&Value>) -> Result<()> {
    let is_instruction = |message: &&Message| ["system", "developer"].contains(&message.role());
    let mut instructions = messages.iter().take_while(is_instruction).take(MAX_INSTRUCTIONS).enumerate();
    if let Some((index, message)) = instructions.find(|(_, message)| lacks(text, message.content())) {
        return Err(refusal(format_args!("message {}, of the role {:?}", index + 1, message.role())));
    }
    let name = tools.and_then(|tools| tools[0].get("function").unwrap_or(&tools[0])["name"].as_str());
    if name.is_some_and(|name| lacks(text, name)) { Err(refusal(format_args!("the tools"))) } else { Ok(()) }
}

/// Whether `text` does not have all words of `part` in their order.
fn lacks(mut text: &str, part: &str) -> bool {
    for word in words(part) {
        let Some((_, after)) = text.split_once(word) else { return true };
        text = after;
    }
    false
}

fn refusal(what: std::fmt::Arguments) -> Error {
    Error::invalid(format_args!(
        "the chat template leaves out {what}; name another template with --chat-template, or accept the loss with \
         --allow-dropped-text"
    ))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
}
