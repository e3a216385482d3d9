//! Which of a chat's text the assistant writes.
//!
//! A reply lies between the marks of the messages around it. It starts where the text parts from the prompt that a
//! server would build for it, and ends with its stop token. A template's `{% generation %}` blocks overrule that.
//!
//! That prompt is rendered from the few messages before the reply, so a chat's time grows only with its length.

use std::ops::Range;

use flatshard_base::{Error, ErrorKind, Result};

use super::jinja::{Renderer, Templates};
use super::marks::{Marked, mark, without_marks};
use super::message::{Chat, Message};
use crate::text::{common_prefix, floor_char_boundary};
use crate::tokenizer::{Token, Tokenizer};

/// What a template puts around any reply, as seen in a few made-up chats.
pub(super) struct ReplyFormat {
    /// What stands before a reply, in a prompt as in the history.
    header: String,
    /// The tokens that can end a reply.
    stops: Vec<u32>,
    /// Those of them that the model's files do not name.
    own_stops: Vec<u32>,
    /// The one that ends a reply before the user's next message.
    usual_stop: Option<u32>,
}

/// One message of the assistant.
pub(super) struct Turn {
    pub message: usize,
    /// The bytes that count.
    pub written: Vec<Range<usize>>,
    /// The bytes between the messages around it.
    pub surroundings: Range<usize>,
    /// The last message before it that the text shows.
    pub anchor: Option<usize>,
    pub lacks_stop: bool,
}

impl ReplyFormat {
    /// A template that refuses the made-up chats has no header, and only the model's stop tokens.
    pub fn learn(templates: &Templates, tokenizer: &Tokenizer) -> Result<Self> {
        let renderer = templates.renderer(&Chat::default());
        let roles = ["user", "assistant", "user", "assistant"];
        let messages = Vec::from_iter(roles.iter().enumerate().map(|(index, role)| Message::new(role, &mark(index))));
        // One that runs wild on these must not get the fuel of a large chat.
        if let Some(error) = renderer.text(&messages).err().filter(|error| error.kind() == ErrorKind::OutOfMemory) {
            return Err(error);
        }
        let after = |text: Result<String>, message: usize| {
            let text = text.unwrap_or_default();
            let rest = text.split_once(&mark(message)).map_or("", |(_, rest)| rest);
            rest.split(&mark(message + 1)).next().unwrap_or_default().to_owned()
        };
        let in_prompt = after(renderer.prompt(&messages[..1]), 0);
        let in_history = after(renderer.text(&messages), 0);
        let before_header = common_prefix(&in_prompt, &after(renderer.text(&messages[..1]), 0));
        let header = in_prompt.get(before_header..common_prefix(&in_prompt, &in_history)).unwrap_or_default();

        // A base model's end token is not the one that a template closes turns with.
        let closer = |text: String| {
            let tokens = tokenizer.encode(&text)?;
            let known = tokens.iter().find(|token| tokenizer.stop_tokens().contains(token));
            Ok::<_, Error>(known.or(tokens.iter().find(|&&token| tokenizer.is_special(token))).copied())
        };
        let usual_stop = closer(after(renderer.text(&messages), 1))?;
        let last_stop = closer(after(renderer.text(&messages), 3))?;
        let mut own_stops: Vec<u32> = usual_stop.into_iter().chain(last_stop).collect();
        own_stops.dedup();
        own_stops.retain(|token| !tokenizer.stop_tokens().contains(token));
        let stops = [tokenizer.stop_tokens(), &own_stops].concat();
        Ok(Self { header: header.to_owned(), stops, own_stops, usual_stop })
    }

    pub fn own_stops(&self) -> &[u32] {
        &self.own_stops
    }

    /// For a last reply that the template leaves open.
    pub fn stop_to_add(&self, tokenizer: &Tokenizer) -> Result<u32> {
        self.usual_stop.map_or_else(|| tokenizer.end_token(), Ok)
    }
}

/// The tokens that hold any of these bytes.
pub(super) fn overlapping(tokens: &[Token], bytes: &Range<usize>) -> Range<usize> {
    let first = tokens.partition_point(|token| token.bytes().end <= bytes.start);
    let end = tokens.partition_point(|token| token.bytes().start < bytes.end);
    first..if bytes.is_empty() { first } else { end.max(first) }
}

pub(super) fn find(
    marked: &Marked,
    tokens: &[Token],
    renderer: &Renderer,
    reply_format: &ReplyFormat,
) -> Result<Vec<Turn>> {
    let finder = Finder { marked, tokens, renderer, reply_format };
    let mut turns: Vec<Turn> = Vec::new();
    let mut last_user = None;
    let mut next_mark = 0;
    let mut floor = 0;
    for (index, message) in marked.messages.iter().enumerate() {
        if message.role() == "user" {
            last_user = Some(index);
        }
        if !message.is_reply() {
            continue;
        }
        while marked.marks.get(next_mark).is_some_and(|&(_, message)| message < index) {
            next_mark += 1;
        }
        let anchor = next_mark.checked_sub(1).map(|previous| marked.marks[previous]);
        let start = anchor.map_or(0, |(place, _)| place);
        let next = marked.marks.get(next_mark);
        let place = Place {
            message: index,
            surroundings: start..next.map_or(marked.text.len(), |&(place, _)| place),
            anchor: anchor.map(|(_, message)| message),
            is_shared: next.map_or(marked.messages.len(), |&(_, message)| message) > index + 1,
            floor,
        };
        let turn = finder.turn(&place, &window(&marked.messages, last_user, place.anchor.unwrap_or(0), index))?;
        floor = turn.written[0].end;
        turns.push(turn);
    }
    if !marked.generation.is_empty() {
        follow_generation_blocks(&mut turns, &marked.generation);
    }
    Ok(turns)
}

/// The messages that decide the text from message `anchor` to `reply`, which is the last of them: the system's, the
/// user's last, and the call that a tool's result answers.
fn window(messages: &[Message], last_user: Option<usize>, anchor: usize, reply: usize) -> Vec<Message> {
    let first = match last_user {
        Some(user) if user == anchor => user,
        _ => messages[..anchor].iter().rposition(Message::is_reply).unwrap_or(0),
    };
    let system = if messages[0].role() == "system" { Some(0) } else { None };
    let earlier = system.into_iter().chain(last_user).filter(|&index| index < first);
    earlier.chain(first..=reply).map(|index| messages[index].clone()).collect()
}

/// A block belongs to the first reply that does not end before it starts.
fn follow_generation_blocks(turns: &mut [Turn], blocks: &[Range<usize>]) {
    let ends: Vec<usize> = turns.iter_mut().map(|turn| std::mem::take(&mut turn.written)[0].end).collect();
    let starts: Vec<usize> = turns.iter().map(|turn| turn.surroundings.start).collect();
    for block in blocks {
        let last_begun = starts.partition_point(|&start| start <= block.start).saturating_sub(1);
        if let Some(turn) = turns.get_mut(ends.partition_point(|&end| end <= block.start).min(last_begun)) {
            turn.written.push(block.clone());
        }
    }
}

/// What the marks say of a reply.
struct Place {
    message: usize,
    surroundings: Range<usize>,
    /// The message at whose mark they start.
    anchor: Option<usize>,
    /// Whether a later message lies in them too.
    is_shared: bool,
    /// Where the reply before it ended.
    floor: usize,
}

struct Finder<'a> {
    marked: &'a Marked,
    tokens: &'a [Token],
    renderer: &'a Renderer,
    reply_format: &'a ReplyFormat,
}

impl Finder<'_> {
    fn turn(&self, place: &Place, window: &[Message]) -> Result<Turn> {
        let Place { message, anchor, floor, .. } = *place;
        let surroundings = place.surroundings.clone();
        let from_anchor = |text: Result<String>| {
            let text = text.ok()?;
            let rest = anchor.map_or(Some(&text[..]), |anchor| Some(text.rsplit_once(&mark(anchor))?.1))?;
            Some(without_marks(rest))
        };
        let prompt = from_anchor(self.renderer.prompt(&window[..window.len() - 1]));
        let as_last = from_anchor(self.renderer.text(window)).unwrap_or_default();

        let text = &self.marked.text[surroundings.clone()];
        let floor = floor.saturating_sub(surroundings.start).min(text.len());
        let start = self.start(text, prompt.as_deref(), floor, self.marked.messages[message].content());
        let start = start.ok_or_else(|| {
            Error::invalid(format_args!("the chat template does not show where message {} starts", message + 1))
        })?;
        let end = self.end(place, &as_last, start);
        let written = surroundings.start + start..end.unwrap_or_else(|open_end| open_end);
        Ok(Turn { message, written: vec![written], surroundings, anchor, lacks_stop: end.is_err() })
    }

    /// Counted from the start of `text`.
    fn start(&self, text: &str, prompt: Option<&str>, floor: usize, content: &str) -> Option<usize> {
        let header = &self.reply_format.header;
        let prompt = prompt.unwrap_or_default();
        let matched = common_prefix(text, prompt);
        let header_start = prompt.rfind(header).unwrap_or(prompt.len());
        // What follows the header in a prompt, such as an empty reasoning, need not be in the history.
        if !prompt.is_empty() && matched >= prompt.len().min(header_start + header.len()).max(floor) {
            return Some(matched);
        }
        // The template treats the last message differently, or refuses to end with it.
        let from = floor.max(floor_char_boundary(text, matched.saturating_sub(header.len())));
        let after_header = search(text, from, header).map(|found| found.end);
        let within_header = Some(matched).filter(|&matched| matched > header_start && matched >= floor);
        let at_content = || search(text, from, content.trim()).map(|found| found.start);
        after_header.or(within_header).or_else(at_content).or((matched > floor).then_some(matched))
    }

    /// The end of its stop token in the whole text, or else that of its own text.
    fn end(&self, place: &Place, as_last: &str, start: usize) -> Result<usize, usize> {
        let text = &self.marked.text[place.surroundings.clone()];
        let offset = place.surroundings.start;
        let stops_in = |bytes: Range<usize>| {
            let tokens = &self.tokens[overlapping(self.tokens, &(offset + bytes.start..offset + bytes.end))];
            tokens.iter().filter(|token| self.reply_format.stops.contains(&token.id)).map(|token| token.bytes().end)
        };
        let matched = common_prefix(text, as_last).max(start);
        let content = self.marked.messages[place.message].content().trim();
        let content_end = search(text, start, content).map_or(start, |found| found.end);
        // A stop token that the reply only quotes is not its end.
        let quoted_end = if content_end <= matched { content_end } else { start };
        let is_like_last = matched > start && matched >= as_last.trim_end().len();
        let stop = if is_like_last {
            stops_in(quoted_end..matched).next_back().or_else(|| stops_in(matched..text.len()).next())
        } else {
            let next_header =
                if place.is_shared { search(text, matched.max(content_end), &self.reply_format.header) } else { None };
            stops_in(quoted_end..next_header.map_or(text.len(), |found| found.start)).next_back()
        };
        let ends_in_stop = || stops_in(start..content_end).next_back().filter(|&end| end == offset + content_end);
        let last_word = if is_like_last { "" } else { as_last.split_whitespace().next_back().unwrap_or_default() };
        let open_end = search(text, matched, last_word).map_or(matched, |found| found.end).max(content_end);
        stop.or_else(ends_in_stop).ok_or(offset + open_end)
    }
}

/// The first place of `wanted` in `text` from a byte on. Nothing is no text to find.
fn search(text: &str, from: usize, wanted: &str) -> Option<Range<usize>> {
    if wanted.is_empty() {
        return None;
    }
    let start = from + text[from..].find(wanted)?;
    Some(start..start + wanted.len())
}
