//! Whether a template has left out text that was to be trained on.
//!
//! Templates trim, quote and rearrange what they print, so the words are compared, and not the text.

use flatshard_base::{Error, Result};

use super::marks::{Marked, has_mark, without_marks};
use super::turns::Turn;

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
    let is_missing = |part: &str| {
        let mut rest = text;
        !words(part).all(|word| rest.split_once(word).map(|(_, after)| rest = after).is_some())
    };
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

fn refusal(what: std::fmt::Arguments) -> Error {
    Error::invalid(format_args!(
        "the chat template leaves out {what}; name another template with --chat-template, or accept the loss with \
         --allow-dropped-text"
    ))
}

fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(|character: char| !character.is_alphanumeric()).filter(|word| !word.is_empty())
}
