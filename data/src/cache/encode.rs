//! Tokenises records, in parallel, into the files of a cache entry.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::Path;

use bytemuck::{Zeroable, bytes_of};
use flatshard_base::{IoContext, Result, ensure};
use rayon::ThreadPool;
use rayon::prelude::*;
use xxhash_rust::xxh3::Xxh3;

use super::index::{Document, Entry, FileSize, RecordId};
use super::samples::COUNTS;
use crate::chat::ChatTemplate;
use crate::formats::data_file::{DataFile, Format};
use crate::formats::record::Record;
use crate::tokenizer::Tokenizer;
use crate::{files, threads};

/// Documents, one after the other, each with its end token.
pub(crate) const TEXT: &str = "text.bin";
/// A [`Document`] for each of them.
pub(crate) const TEXT_INDEX: &str = "text.idx";
/// Chats and completions, one after the other.
pub(crate) const SAMPLES: &str = "samples.bin";
/// An [`Entry`] for each of them.
pub(crate) const SAMPLES_INDEX: &str = "samples.idx";
/// A [`FileSize`] for each of the user's files.
pub(crate) const FILES_INDEX: &str = "files.idx";

/// For pairs, an [`Entry`] for each side. For prompts, where each one's JSON ends in [`RECORDS`], as a `u64`.
pub(crate) const DETAILS_INDEX: &str = "details.idx";
pub(crate) const RECORDS: &str = "records.bin";

/// How much text waits for each thread.
const BATCH_BYTES_PER_THREAD: usize = 1 << 19;

/// A chat or completion is tokenised whole, in up to 20 times its size.
const MAX_SAMPLE_BYTES: usize = 64 << 20;

/// A record, and where it is from.
struct Pending {
    record: Record,
    /// Among the encoder's inputs.
    file: usize,
    /// Only a record's last piece has its whole hash.
    id: RecordId,
}

enum Encoded {
    Text(Vec<u32>),
    /// One, or the two sides of a pair.
    Samples(Vec<Vec<(u32, bool)>>),
}

pub(crate) struct Encoder<'a> {
    tokenizer: &'a Result<Tokenizer>,
    template: &'a Result<ChatTemplate>,
    inputs: &'a [&'a DataFile],
    threads: ThreadPool,
    pending: Vec<Pending>,
    pending_bytes: usize,
    /// Of the record that is being added.
    hash: Xxh3,
    /// How many whole records each input has given.
    counts: Vec<u64>,
    sizes: Vec<FileSize>,
    folder: &'a Path,
    token_bytes: usize,
    text: BufWriter<File>,
    text_index: BufWriter<File>,
    samples: BufWriter<File>,
    samples_index: BufWriter<File>,
    details_index: BufWriter<File>,
    records: BufWriter<File>,
    record_bytes: u64,
    text_tokens: u64,
    document_start: u64,
    sample_tokens: u64,
}

impl<'a> Encoder<'a> {
    /// Writes into `folder`, with `token_bytes` bytes for each token of a document.
    pub fn new(
        tokenizer: &'a Result<Tokenizer>,
        template: &'a Result<ChatTemplate>,
        inputs: &'a [&'a DataFile],
        folder: &'a Path,
        token_bytes: usize,
    ) -> Result<Self> {
        let create = |name| files::create(&folder.join(name)).map(BufWriter::new);
        Ok(Self {
            template,
            tokenizer,
            inputs,
            threads: threads::pool()?,
            pending: Vec::new(),
            pending_bytes: 0,
            hash: Xxh3::new(),
            counts: vec![0; inputs.len()],
            sizes: vec![FileSize::zeroed(); inputs.len()],
            folder,
            token_bytes,
            text: create(TEXT)?,
            text_index: create(TEXT_INDEX)?,
            samples: create(SAMPLES)?,
            samples_index: create(SAMPLES_INDEX)?,
            details_index: create(DETAILS_INDEX)?,
            records: create(RECORDS)?,
            record_bytes: 0,
            text_tokens: 0,
            document_start: 0,
            sample_tokens: 0,
        })
    }

    /// Adds a record that starts on this line or row of input number `file`.
    pub fn add(&mut self, record: Record, file: usize, line: usize) -> Result<()> {
        record.hash(&mut self.hash);
        let id = RecordId { hash: self.hash.digest(), number: self.counts[file] + 1, line: line as u64 };
        if !matches!(record, Record::Text { last: false, .. }) {
            self.counts[file] += 1;
            self.hash.reset();
        }
        self.pending_bytes += record.size() + size_of::<Pending>();
        self.pending.push(Pending { record, file, id });
        if self.pending_bytes < BATCH_BYTES_PER_THREAD * self.threads.current_num_threads() {
            Ok(())
        } else {
            self.flush()
        }
    }

    pub fn finish(mut self) -> Result<()> {
        self.flush()?;
        let mut sizes = BufWriter::new(files::create(&self.folder.join(FILES_INDEX))?);
        sizes.write_all(bytemuck::cast_slice(&self.sizes)).to("write to", self.folder)?;
        for file in [
            &mut self.text,
            &mut self.text_index,
            &mut self.samples,
            &mut self.samples_index,
            &mut self.details_index,
            &mut self.records,
            &mut sizes,
        ] {
            file.flush().and_then(|()| file.get_ref().sync_all()).to("write to", self.folder)?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let encoded: Vec<_> =
            self.threads.install(|| self.pending.par_iter().map(|pending| self.encode(&pending.record)).collect());
        for (pending, encoded) in std::mem::take(&mut self.pending).into_iter().zip(encoded) {
            let file = self.inputs[pending.file];
            let unit = if file.format == Format::Parquet { "row" } else { "line" };
            let place = || format!("{}: {unit} {}", file.path.display(), pending.id.line);
            match encoded.map_err(|error| error.context(place()))? {
                Encoded::Text(tokens) => self.write_text(&pending, &tokens),
                Encoded::Samples(sides) => self.write_sample(&pending, &sides),
            }
            .to("write to", self.folder)?;
        }
        self.pending_bytes = 0;
        Ok(())
    }

    fn encode(&self, record: &Record) -> Result<Encoded> {
        ensure!(
            record.size() <= MAX_SAMPLE_BYTES,
            "the record has over {} MiB of text, with 256 bytes counted for each message; split it",
            MAX_SAMPLE_BYTES >> 20
        );
        let tokenizer = self.tokenizer.as_ref().map_err(Clone::clone);
        let template = self.template.as_ref().map_err(Clone::clone);
        Ok(match record {
            Record::TokenSample(tokens) => Encoded::Samples(vec![tokens.clone()]),
            Record::TokenDocument(tokens) => {
                let highest = tokens.iter().max().map_or(0, |&id| u64::from(id));
                ensure!(highest >> (8 * self.token_bytes) == 0, "token {highest} is not one of the model's tokenizer");
                Encoded::Text(tokens.clone())
            }
            Record::Text { text, first: true, last: true } if text.trim().is_empty() => Encoded::Text(Vec::new()),
            Record::Text { text, first, last } => Encoded::Text(encode_text(tokenizer?, text, *first, *last)?),
            Record::Completion { prompt, completion, counts } => {
                Encoded::Samples(vec![encode_completion(tokenizer?, prompt, completion, *counts)?])
            }
            Record::Chat(chat) => Encoded::Samples(vec![template?.encode(chat, tokenizer?)?]),
            Record::Pair(sides) => {
                let mut both = Vec::new();
                for (name, side) in ["chosen", "rejected"].into_iter().zip(&**sides) {
                    if let Encoded::Samples(one) = self.encode(side).map_err(|error| error.context(name))? {
                        both.extend(one);
                    }
                }
                Encoded::Samples(both)
            }
            Record::Prompt(prompt) => {
                let tokens = prompt.text.encode(tokenizer?, || template)?;
                // A stand-in for the first token of the reply gives it a place for each of its own.
                Encoded::Samples(vec![tokens.into_iter().map(|token| (token, false)).chain([(0, true)]).collect()])
            }
        })
    }

    fn write_text(&mut self, pending: &Pending, tokens: &[u32]) -> io::Result<()> {
        for id in tokens {
            self.text.write_all(&id.to_le_bytes()[..self.token_bytes])?;
        }
        self.text_tokens += tokens.len() as u64;
        self.sizes[pending.file].document_tokens += tokens.len() as u64;
        if matches!(pending.record, Record::Text { last: true, .. } | Record::TokenDocument(_))
            && self.text_tokens > self.document_start
        {
            self.text_index.write_all(bytes_of(&Document { start: self.document_start, id: pending.id }))?;
            self.sizes[pending.file].documents += 1;
            self.document_start = self.text_tokens;
        }
        Ok(())
    }

    fn write_sample(&mut self, pending: &Pending, sides: &[Vec<(u32, bool)>]) -> io::Result<()> {
        let entries =
            sides.iter().map(|tokens| self.write_tokens(tokens, pending.id)).collect::<io::Result<Vec<_>>>()?;
        match &pending.record {
            Record::Pair(_) => self.details_index.write_all(bytemuck::cast_slice(&entries))?,
            Record::Prompt(prompt) => {
                self.records.write_all(prompt.json.as_bytes())?;
                self.record_bytes += prompt.json.len() as u64;
                self.details_index.write_all(bytes_of(&self.record_bytes))?;
            }
            _ => {}
        }
        self.sizes[pending.file].samples += 1;
        self.sizes[pending.file].chats += u64::from(pending.record.is_chat());
        self.samples_index.write_all(bytes_of(&Entry { length: self.sample_tokens - entries[0].start, ..entries[0] }))
    }

    fn write_tokens(&mut self, tokens: &[(u32, bool)], id: RecordId) -> io::Result<Entry> {
        for &(token, counts) in tokens {
            self.samples.write_all(&(token | if counts { COUNTS } else { 0 }).to_le_bytes())?;
        }
        // Nothing predicts a sample's first token.
        let first_counted = (1..tokens.len()).find(|&at| tokens[at].1).map_or(u64::MAX, |at| at as u64);
        let entry = Entry { start: self.sample_tokens, length: tokens.len() as u64, first_counted, id };
        self.sample_tokens += entry.length;
        Ok(entry)
    }
}

/// A piece of a document. The first gets any begin token, and the last the end token.
fn encode_text(tokenizer: &Tokenizer, text: &str, is_first: bool, is_last: bool) -> Result<Vec<u32>> {
    let mut tokens = if is_first { tokenizer.encode_with_start(text)? } else { tokenizer.encode_continuation(text)? };
    let end = tokenizer.end_token()?;
    if is_last && tokens.last() != Some(&end) {
        tokens.push(end);
    }
    Ok(tokens)
}

/// Both are tokenised as one text. A token that reaches into the completion belongs to it.
fn encode_completion(tokenizer: &Tokenizer, prompt: &str, completion: &str, counts: bool) -> Result<Vec<(u32, bool)>> {
    let body = tokenizer.encode_with_ranges(&format!("{prompt}{completion}"))?;
    let start = tokenizer.missing_start(body.iter().map(|token| token.id));
    let mut tokens: Vec<_> = start.iter().map(|&id| (id, false)).collect();
    tokens.extend(body.iter().map(|token| (token.id, counts && token.bytes().end > prompt.len())));
    let end = (tokenizer.end_token()?, counts);
    if tokens.last() != Some(&end) {
        tokens.push(end);
    }
    Ok(tokens)
}
