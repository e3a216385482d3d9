//! Which tokens of a chat count in the loss: each assistant turn, up to and with its stop token.
//!
//! Turns are found by their place in the rendered text. Counting the prompt's tokens would fail where a reply's first
//! characters merge with the header before it, and going by token ids where the padding token is the stop token.

use std::ops::Range;

use flatshard_kernels::{Error, Result};

use super::{Chat, ChatTemplate};
use crate::tokenizer::Tokenizer;

/// Stands for a reply's content, to see where a template puts it.
const MARK: &str = "\u{e000}reply\u{e001}";

impl ChatTemplate {
    /// The tokens of `chat`, each with whether it counts.
    pub fn encode(&self, chat: &Chat, tokenizer: &Tokenizer) -> Result<Vec<(u32, bool)>> {
        let text = self.render(&chat.messages, &chat.tools, false)?;
        let tokens = tokenizer.encode_with_ranges(&text)?;
        let mut marked: Vec<_> = tokens.iter().map(|&(id, _)| (id, false)).collect();
        for turn in
            (chat.prompt_messages..chat.messages.len()).filter(|&turn| chat.messages[turn]["role"] == "assistant")
        {
            let span = self.turn_span(chat, turn, &text)?;
            let first = tokens.partition_point(|(_, bytes)| bytes.end <= span.start);
            let end = tokens.partition_point(|(_, bytes)| bytes.start < span.end).max(first);
            let reply = &tokens[first..end];
            let is_blank = |bytes: &Range<usize>| text.get(bytes.clone()).is_some_and(|text| text.trim().is_empty());
            // A base model's end token is not the one that its template closes turns with.
            let closing = || {
                reply.iter().rposition(|(_, bytes)| !is_blank(bytes)).filter(|&at| tokenizer.is_special(reply[at].0))
            };
            let stop = reply.iter().rposition(|(id, _)| tokenizer.stop_tokens().contains(id)).or_else(closing);
            for (_, counts) in &mut marked[first..stop.map_or(end, |stop| first + stop + 1)] {
                *counts = true;
            }
        }
        Ok(marked)
    }

    /// The bytes of `text` that the model would have to write after the prompt for this turn.
    fn turn_span(&self, chat: &Chat, turn: usize, text: &str) -> Result<Range<usize>> {
        let Chat { messages, tools, .. } = chat;
        let prefix = |count: usize, open_reply: bool| {
            let rendered = self.render(&messages[..count], tools, open_reply).ok()?;
            text.starts_with(&rendered).then_some(rendered.len())
        };
        let start = prefix(turn, true);
        if let (Some(start), Some(end)) = (start, prefix(turn + 1, false)) {
            return Ok(start..end);
        }

        // The template treats the last turn differently, as Qwen3's does, so follow the content through it.
        let mut marked = messages.clone();
        marked[turn]["content"] = MARK.into();
        let (whole, up_to_turn) = (self.render(&marked, tools, false)?, self.render(&marked[..=turn], tools, false)?);
        let ((before, after), (_, tail)) =
            whole.split_once(MARK).zip(up_to_turn.split_once(MARK)).ok_or_else(|| {
                Error::invalid(format_args!("the chat template does not show where message {} lies", turn + 1))
            })?;
        let later_turns = after.len() - common_prefix(after, tail);
        Ok(start.unwrap_or_else(|| common_prefix(text, before))..text.len().saturating_sub(later_turns))
    }
}

fn common_prefix(a: &str, b: &str) -> usize {
    a.bytes().zip(b.bytes()).take_while(|(a, b)| a == b).count()
}
