//! One array of a source's data, and how to read it.
//!
//! A part is counted in **units**, which no setting moves: tokens, or else whole chats and completions. Unit i of tokens
//! is the task of predicting token i from those before it, so a range of units needs one token more, and there is no
//! unit 0.

use std::ops::Range;
use std::path::PathBuf;

use flatshard_base::{Error, Result};
use serde::Serialize;

use super::config::SamplingConfig;
use super::order::mix;
use crate::batch::{DocumentEnds, MicroBatchData};
use crate::cache::index::{Document, RecordId, Table};
use crate::cache::samples::Samples;
use crate::formats::fields::RecordKind;
use crate::formats::tokens::Tokens;

/// How many samples of random tokens there are.
pub(crate) const MOCK_SAMPLES: u64 = 1 << 40;

#[derive(Debug)]
pub(crate) enum Content {
    /// A token file.
    Tokens(Tokens),
    /// The documents of all a source's other files, one after the other.
    Text(Tokens, Table<Document>),
    /// Their chats and completions.
    Samples(Samples),
    /// Random tokens from a seed. A unit is a whole row.
    Mock(u64, RecordKind),
}

/// The units of a part that come from one file.
#[derive(Clone, Debug)]
pub(crate) struct Extent {
    /// Among the source's files.
    pub file: usize,
    pub units: Range<u64>,
}

#[derive(Debug)]
pub(crate) struct Part {
    pub content: Content,
    /// In order, and none empty.
    pub extents: Vec<Extent>,
}

/// How stored tokens become a model's input.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub(crate) struct ReadOptions {
    #[serde(skip)]
    pub vocab_size: usize,
    /// For documents that were tokenised here, whose ends are known.
    pub text_ends: DocumentEnds,
    /// For ready streams, in which a document ends with `end_token`.
    pub stream_ends: DocumentEnds,
    pub end_token: Option<u32>,
    /// In ready streams it does not count, and is read as token 0. Only Megatron's order has one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pad_token: Option<u32>,
    #[serde(skip)]
    pub kind: RecordKind,
}

impl ReadOptions {
    fn push_ready_stream(&self, stream: &[u32], batch: &mut MicroBatchData) {
        let firsts: Vec<usize> = (1..stream.len()).filter(|&at| Some(stream[at - 1]) == self.end_token).collect();
        let start = batch.tokens.len();
        batch.push_stream(stream, &firsts, self.stream_ends);
        if let Some(pad_token) = self.pad_token {
            batch.mask_pad_token(start, pad_token);
        }
    }
}

/// Where a stretch of a sample comes from.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Origin {
    /// The user's file.
    pub file: String,
    /// The number of the document or chat in that file, from 1.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<u64>,
    /// The line or row on which that starts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub line: Option<u64>,
    /// The tokens that are predicted, counted from 0 in the document or the token file.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Range<u64>>,
}

impl Part {
    /// From each file's number of units, in order.
    pub fn new(content: Content, sizes: impl IntoIterator<Item = (usize, u64)>) -> Self {
        let mut extents = Vec::new();
        let mut end = 0;
        for (file, len) in sizes.into_iter().filter(|&(_, len)| len > 0) {
            extents.push(Extent { file, units: end..end + len });
            end += len;
        }
        Self { content, extents }
    }

    /// Its tokens, if they are its units.
    pub fn stream(&self) -> Option<&Tokens> {
        match &self.content {
            Content::Tokens(tokens) | Content::Text(tokens, _) => Some(tokens),
            Content::Samples(_) | Content::Mock(..) => None,
        }
    }

    /// All its units.
    pub fn units(&self) -> Range<u64> {
        u64::from(self.stream().is_some())..self.extents.last().map_or(0, |last| last.units.end)
    }

    /// The records that overlap `units`, each with all its units. A token file has none.
    pub fn records(&self, units: Range<u64>) -> Box<dyn Iterator<Item = (Range<u64>, RecordId)> + '_> {
        match &self.content {
            Content::Text(tokens, documents) => {
                let first = documents.partition_point(|document| document.start <= units.start) - 1;
                let end = documents.partition_point(|document| document.start < units.end);
                Box::new((first..end).map(|at| {
                    let end = documents.get(at + 1).map_or(tokens.len(), |next| next.start);
                    (documents[at].start..end, documents[at].id)
                }))
            }
            Content::Samples(samples) => {
                Box::new(units.map(|unit| (unit..unit + 1, samples.entries[unit as usize].id)))
            }
            Content::Tokens(_) | Content::Mock(..) => Box::new(std::iter::empty()),
        }
    }

    /// How many places `units` take.
    pub fn length(&self, units: Range<u64>, sampling: SamplingConfig) -> u64 {
        match &self.content {
            Content::Tokens(_) | Content::Text(..) => units.end - units.start,
            Content::Samples(samples) => units.map(|unit| samples.places(unit, sampling.chat_limit())).sum(),
            Content::Mock(_, kind) => mock_lengths(*kind, sampling).iter().sum(),
        }
    }

    /// Appends `units` to the batch.
    pub fn read(
        &self,
        units: Range<u64>,
        sampling: SamplingConfig,
        reading: &ReadOptions,
        batch: &mut MicroBatchData,
    ) -> Result<()> {
        let vocab_size = reading.vocab_size;
        let with_input = units.start.saturating_sub(1)..units.end;
        match &self.content {
            Content::Tokens(tokens) => reading.push_ready_stream(&tokens.read(with_input, vocab_size)?, batch),
            Content::Text(tokens, _) => {
                let starts = self.records(with_input.clone()).skip(1).map(|(whole, _)| whole.start - with_input.start);
                let firsts: Vec<usize> = starts.map(|start| start as usize).collect();
                batch.push_stream(&tokens.read(with_input, vocab_size)?, &firsts, reading.text_ends);
            }
            Content::Samples(samples) => {
                for number in units {
                    samples.read(number, sampling.chat_limit(), vocab_size, batch)?;
                }
            }
            Content::Mock(seed, kind) => push_mock(mix(mix(*seed) ^ units.start), *kind, sampling, reading, batch),
        }
        Ok(())
    }

    /// Appends one sample that consists of these `stretches` of its tokens.
    pub fn read_joined(
        &self,
        stretches: Vec<Range<u64>>,
        reading: &ReadOptions,
        batch: &mut MicroBatchData,
    ) -> Result<()> {
        let tokens = self.stream().ok_or_else(|| Error::invalid("only a token file is read in stretches"))?;
        let mut stream = Vec::new();
        for stretch in stretches {
            stream.extend(tokens.read(stretch, reading.vocab_size)?);
        }
        reading.push_ready_stream(&stream, batch);
        Ok(())
    }

    /// Where `units` come from. `paths` are those of the source's files.
    pub fn origins(&self, units: Range<u64>, paths: &[PathBuf]) -> Vec<Origin> {
        let file = |unit: u64| {
            let extent = &self.extents[self.extents.partition_point(|extent| extent.units.end <= unit)];
            paths[extent.file].display().to_string()
        };
        let tokens = |whole: Range<u64>| {
            self.stream().map(|_| units.start.max(whole.start) - whole.start..units.end.min(whole.end) - whole.start)
        };
        match self.content {
            Content::Tokens(_) | Content::Mock(..) => {
                vec![Origin { file: file(units.start), record: None, line: None, tokens: tokens(0..u64::MAX) }]
            }
            Content::Text(..) | Content::Samples(_) => {
                let origin = |(whole, id): (Range<u64>, RecordId)| Origin {
                    file: file(whole.start),
                    record: Some(id.number),
                    line: Some(id.line),
                    tokens: tokens(whole),
                };
                self.records(units.clone()).map(origin).collect()
            }
        }
    }
}

/// Appends the random sample that `key` chooses. The second half of each side of a pair is its reply.
fn push_mock(key: u64, kind: RecordKind, sampling: SamplingConfig, reading: &ReadOptions, batch: &mut MicroBatchData) {
    let mut tokens = (0..).map(|at: u64| (mix(key ^ at) % reading.vocab_size as u64) as u32);
    if kind == RecordKind::Text {
        return reading.push_ready_stream(&Vec::from_iter(tokens.take(sampling.seq_length + 1)), batch);
    }
    for length in mock_lengths(kind, sampling) {
        let counts = (0..=length).map(|at| kind == RecordKind::Pairs && 2 * at > length);
        batch.push(&Vec::from_iter(counts.zip(&mut tokens).map(|(counts, token)| (token, counts))));
    }
}

/// The places of each sequence of a random sample.
fn mock_lengths(kind: RecordKind, sampling: SamplingConfig) -> Vec<u64> {
    let full = sampling.seq_length as u64;
    match kind {
        RecordKind::Text => vec![full],
        RecordKind::Pairs => vec![full; 2],
        RecordKind::Prompts => vec![full.div_ceil(4)],
    }
}
