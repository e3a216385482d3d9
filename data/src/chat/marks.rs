//! Where messages lie in a chat's text.
//!
//! The chat is rendered once more, with a mark in each message beside a reply. If that text is the real one but for
//! the marks, their places are exact, whatever the template does and whatever the messages say.

use std::ops::Range;

use flatshard_base::{Error, Result};

use super::jinja::{GENERATION_VARIABLES, Renderer};
use super::message::Message;

/// A mark is a name between these. Plain letters pass through `tojson`, `trim` and `lower` unchanged.
const OPEN: &str = "qzjxv";
const CLOSE: &str = "vxjzq";
const GENERATION_MARKS: [&str; 2] = ["start", "end"];

/// Where in a message's content its mark goes. A template may look at a content's start, or at whether it is empty.
#[derive(Clone, Copy)]
enum Placement {
    Start,
    StartUnlessEmpty,
    AfterFirstWord,
}

pub(super) struct Marked {
    /// The real text.
    pub text: String,
    /// The messages with their marks.
    pub messages: Vec<Message>,
    /// Each mark's place in the text, in order, with its message.
    pub marks: Vec<(usize, usize)>,
    /// The text of the template's `{% generation %}` blocks, if it has any.
    pub generation: Vec<Range<usize>>,
}

pub(super) fn mark(name: impl std::fmt::Display) -> String {
    format!("{OPEN}{name}{CLOSE}")
}

pub(super) fn render(renderer: &Renderer, messages: &[Message]) -> Result<Marked> {
    let text = renderer.text(messages)?;
    let [start, end] = GENERATION_MARKS.map(|name| minijinja::Value::from(mark(name)));
    let generation_marks = [(GENERATION_VARIABLES[0], start), (GENERATION_VARIABLES[1], end)];
    for variables in [&generation_marks[..], &[]] {
        for placement in [Placement::Start, Placement::StartUnlessEmpty, Placement::AfterFirstWord] {
            let messages = Vec::from_iter((0..messages.len()).map(|index| with_mark(messages, index, placement)));
            let Ok(with_marks) = renderer.with(&messages, variables) else { continue };
            let marked = take_marks(&with_marks, messages);
            if marked.text == text {
                return Ok(marked);
            }
        }
    }
    Err(Error::invalid("the chat template does not show where the messages lie; name another with --chat-template"))
}

pub(super) fn has_mark(text: &str) -> bool {
    text.contains(OPEN)
}

/// `text` without its marks.
pub(super) fn without_marks(text: &str) -> String {
    take_marks(text, Vec::new()).text
}

fn with_mark(messages: &[Message], index: usize, placement: Placement) -> Message {
    let message = &messages[index];
    let content = message.content();
    let is_beside_reply =
        messages[index.saturating_sub(1)..messages.len().min(index + 2)].iter().any(Message::is_reply);
    let start = content.len() - content.trim_start().len();
    let place = match placement {
        _ if message.is_reply() || !is_beside_reply => None,
        Placement::Start => Some(start),
        _ if start == content.len() => None,
        Placement::StartUnlessEmpty => Some(start),
        Placement::AfterFirstWord => {
            let words = content.trim();
            let ends_word = |character: char| character.is_whitespace() || character == '>';
            let end = words.char_indices().find(|&(_, character)| ends_word(character));
            Some(start + end.map_or(words.len(), |(at, character)| at + character.len_utf8()))
        }
    };
    match place {
        Some(at) => message.with_content(&[&content[..at], &mark(index), &content[at..]].concat()),
        None => message.clone(),
    }
}

fn take_marks(with_marks: &str, messages: Vec<Message>) -> Marked {
    let mut pieces = with_marks.split(OPEN);
    let text = pieces.next().unwrap_or_default().to_owned();
    let mut marked = Marked { text, messages, marks: Vec::new(), generation: Vec::new() };
    let mut generation_start = 0;
    for piece in pieces {
        let (name, rest) = piece.split_once(CLOSE).unwrap_or(("", piece));
        let here = marked.text.len();
        match name.parse() {
            Ok(message) => marked.marks.push((here, message)),
            Err(_) if name == GENERATION_MARKS[0] => generation_start = here,
            Err(_) if name == GENERATION_MARKS[1] => marked.generation.push(generation_start..here),
            Err(_) => {}
        }
        marked.text.push_str(rest);
    }
    marked
}
