//! Tokenises records, in parallel, into the three files of a cache entry.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use flatshard_kernels::Result;
use rayon::prelude::*;

use super::record::Record;
use super::samples::{COUNTS, Entry};
use crate::chat::ChatTemplate;
use crate::files::{self, IoContext};
use crate::source::ModelFiles;
use crate::tokenizer::Tokenizer;

/// Documents, one after the other, each with its end token.
pub(super) const TEXT: &str = "text.bin";
/// Chats and completions, one after the other.
pub(super) const SAMPLES: &str = "samples.bin";
/// An [`Entry`] for each of them.
pub(super) const INDEX: &str = "samples.idx";

/// How much text waits for each thread.
const BATCH_BYTES_PER_THREAD: usize = 1 << 19;

/// A record, and where it is from.
struct Pending<'a> {
    record: Record,
    file: &'a Path,
    place: (&'static str, usize),
}

enum Encoded {
    Text(Vec<u32>),
    Sample(Vec<(u32, bool)>),
}

pub(super) struct Encoder<'a> {
    tokenizer: Tokenizer,
    /// Text needs no template, so the lack of one is an error only when a chat comes.
    template: Result<ChatTemplate>,
    pending: Vec<Pending<'a>>,
    pending_bytes: usize,
    folder: &'a Path,
    token_bytes: usize,
    text: BufWriter<File>,
    samples: BufWriter<File>,
    index: BufWriter<File>,
    sample_tokens: u64,
}

impl<'a> Encoder<'a> {
    /// Writes into `folder`, with `token_bytes` bytes for each token of a document.
    pub fn new(model: &ModelFiles, tokenizer: Tokenizer, folder: &'a Path, token_bytes: usize) -> Result<Self> {
        let create = |name| files::create(&folder.join(name)).map(BufWriter::new);
        Ok(Self {
            template: ChatTemplate::new(model, &tokenizer),
            tokenizer,
            pending: Vec::new(),
            pending_bytes: 0,
            folder,
            token_bytes,
            text: create(TEXT)?,
            samples: create(SAMPLES)?,
            index: create(INDEX)?,
            sample_tokens: 0,
        })
    }

    /// Adds a record that starts at `place` in `file`, such as `("line", 7)`.
    pub fn add(&mut self, record: Record, file: &'a Path, place: (&'static str, usize)) -> Result<()> {
        self.pending_bytes += record.size() + size_of::<Pending>();
        self.pending.push(Pending { record, file, place });
        if self.pending_bytes < BATCH_BYTES_PER_THREAD * rayon::current_num_threads() { Ok(()) } else { self.flush() }
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        for file in [&mut self.text, &mut self.samples, &mut self.index] {
            file.flush().and_then(|()| file.get_ref().sync_all()).to("write to", self.folder)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let encoded: Vec<_> = self.pending.par_iter().map(|pending| self.encode(&pending.record)).collect();
        for (Pending { file, place: (unit, number), .. }, encoded) in
            std::mem::take(&mut self.pending).into_iter().zip(encoded)
        {
            let encoded =
                encoded.map_err(|error| error.context(format_args!("{}: {unit} {number}", file.display())))?;
            self.write(&encoded).to("write to", self.folder)?;
        }
        self.pending_bytes = 0;
        Ok(())
    }

    fn encode(&self, record: &Record) -> Result<Encoded> {
        let tokenizer = &self.tokenizer;
        Ok(match record {
            Record::Text { text, first: true, last: true } if text.trim().is_empty() => Encoded::Text(Vec::new()),
            Record::Text { text, first, last } => {
                let mut tokens = match first {
                    true => [tokenizer.start_tokens(), &tokenizer.encode(text)?].concat(),
                    false => tokenizer.encode_continuation(text)?,
                };
                let end = tokenizer.end_token()?;
                tokens.extend((*last && tokens.last() != Some(&end)).then_some(end));
                Encoded::Text(tokens)
            }
            Record::Completion { prompt, completion } => {
                let start = tokenizer.start_tokens().iter().map(|&id| (id, false));
                let body = tokenizer.encode_with_ranges(&format!("{prompt}{completion}"))?;
                let mut tokens: Vec<_> =
                    start.chain(body.iter().map(|(id, bytes)| (*id, bytes.end > prompt.len()))).collect();
                let end = (tokenizer.end_token()?, true);
                tokens.extend((tokens.last() != Some(&end)).then_some(end));
                Encoded::Sample(tokens)
            }
            Record::Chat(chat) => {
                Encoded::Sample(self.template.as_ref().map_err(Clone::clone)?.encode(chat, tokenizer)?)
            }
        })
    }

    fn write(&mut self, encoded: &Encoded) -> std::io::Result<()> {
        match encoded {
            Encoded::Text(tokens) => {
                tokens.iter().try_for_each(|id| self.text.write_all(&id.to_le_bytes()[..self.token_bytes]))
            }
            Encoded::Sample(tokens) => {
                for &(id, counts) in tokens {
                    self.samples.write_all(&(id | if counts { COUNTS } else { 0 }).to_le_bytes())?;
                }
                // Nothing predicts a sample's first token.
                let first_counted = (1..tokens.len()).find(|&at| tokens[at].1).map_or(u64::MAX, |at| at as u64);
                let entry = Entry { start: self.sample_tokens, length: tokens.len() as u64, first_counted };
                self.sample_tokens += entry.length;
                self.index.write_all(bytemuck::bytes_of(&entry))
            }
        }
    }
}
