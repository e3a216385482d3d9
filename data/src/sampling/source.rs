//! A source: files that are shuffled as one, opened and ready to read.

use std::ops::Range;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, Result, ensure};

use super::config::SamplingConfig;
use super::part::{Content, MOCK_SAMPLES, Part};
use crate::cache::Cache;
use crate::cache::samples::{Details, Samples};
use crate::formats::data_file::{DataFile, Format};
use crate::formats::fields::RecordKind;
use crate::formats::tokens::Tokens;
use crate::formats::{megatron, npy, raw};
use crate::inputs::HashedSource;
use crate::progress::counted;

/// How many tokens of a source are checked against the vocabulary at the start. The rest is checked as it is read.
const CHECKED_AT_START: u64 = 1 << 24;
const CHECKED_AT_ONCE: u64 = 1 << 16;

#[derive(Debug)]
pub(crate) struct Source {
    /// What messages call it.
    pub name: PathBuf,
    pub weight: f64,
    pub paths: Vec<PathBuf>,
    /// For each file, its Megatron index if it has one.
    pub indices: Vec<Option<PathBuf>>,
    /// For each file, what tells its content from any other.
    pub contents: Vec<String>,
    /// Token files first, then documents, then chats and completions.
    pub parts: Vec<Part>,
    /// Changes with the tokens that its text gets.
    pub encoding: String,
    pub has_chats: bool,
}

impl Source {
    pub fn mock(seed: u64, kind: RecordKind) -> Self {
        let name = "random tokens";
        Self {
            name: name.into(),
            weight: 1.0,
            paths: vec![name.into()],
            indices: vec![None],
            contents: vec![name.into()],
            parts: vec![Part::new(Content::Mock(seed, kind), [(0, MOCK_SAMPLES)])],
            encoding: String::new(),
            has_chats: false,
        }
    }

    /// Opens its token files, and tokenises the others unless they are in the cache.
    pub fn open(HashedSource { listing, hashes }: &HashedSource, cache: &Cache) -> Result<Self> {
        let mut parts = Vec::new();
        let mut contents = Vec::new();
        let mut plain = Vec::new();
        for (number, (file, hashed)) in listing.files.iter().zip(hashes).enumerate() {
            let has_fields = matches!(file.format, Format::Json | Format::Parquet | Format::Table | Format::Unnamed);
            cache.fields.kind.check_format(file)?;
            check_is_no_pointer(&file.content_path(), hashed.stamp.bytes)?;
            contents.push(if has_fields { hashed.hash.clone() + &cache.fields.id() } else { hashed.hash.clone() });
            let tokens = match file.format {
                Format::Npy if npy::has_header(&file.path)? => npy::open(&file.path, hashed.stamp)?,
                // OLMo's files are raw arrays with that ending.
                Format::Npy | Format::Raw => raw::open(&file.path, hashed.stamp, cache.token_type)?,
                Format::Megatron => megatron::open(&file.path, hashed.stamp)?,
                Format::Text | Format::Json | Format::Table | Format::Parquet | Format::Unnamed => {
                    plain.push(number);
                    continue;
                }
            };
            let len = tokens.len();
            parts.push(Part::new(Content::Tokens(tokens), [(number, len)]));
        }

        let mut encoding = String::new();
        let mut has_chats = false;
        if !plain.is_empty() {
            let inputs: Vec<_> = plain.iter().map(|&number| (&listing.files[number], &hashes[number])).collect();
            let cached = cache.open(&listing.name, &inputs)?;
            let sizes = || plain.iter().copied().zip(cached.sizes.iter());
            let text_sizes = sizes().map(|(number, size)| (number, size.document_tokens));
            parts.push(Part::new(Content::Text(cached.text, cached.documents), text_sizes));
            parts.push(Part::new(
                Content::Samples(cached.samples),
                sizes().map(|(number, size)| (number, size.samples)),
            ));
            has_chats = cached.sizes.iter().any(|size| size.chats > 0);
            encoding = cached.id;
        }
        parts.retain(|part| !part.extents.is_empty());
        Ok(Self {
            name: listing.name.clone(),
            weight: listing.weight,
            paths: listing.files.iter().map(DataFile::content_path).collect(),
            indices: listing.files.iter().map(DataFile::index_path).collect(),
            contents,
            parts,
            encoding,
            has_chats,
        })
    }

    /// Finds at the start most of what would fail or be lost later.
    pub fn check(&self, sampling: SamplingConfig, vocab_size: usize) -> Result<()> {
        for part in &self.parts {
            if let Content::Samples(samples) = &part.content {
                samples.report_losses(sampling.chat_limit())?;
                samples.report_equal_pairs(sampling.chat_limit())?;
                samples.check_first(self.share_of_a_part(), sampling.chat_limit(), vocab_size)?;
            }
            let Some(tokens) = part.stream() else { continue };
            for range in self.checked_at_start(tokens) {
                tokens.read(range, vocab_size)?;
            }
        }
        Ok(())
    }

    /// Whether it has only token files, and none has `token` among those that [`check`](Self::check) reads.
    pub fn lacks_token(&self, token: u32) -> Result<bool> {
        for part in &self.parts {
            let Content::Tokens(tokens) = &part.content else { return Ok(false) };
            for range in self.checked_at_start(tokens) {
                if tokens.stored(range)?.contains(&token.into()) {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    fn share_of_a_part(&self) -> u64 {
        CHECKED_AT_START / self.parts.len().max(1) as u64
    }

    fn checked_at_start(&self, tokens: &Tokens) -> impl Iterator<Item = Range<u64>> + use<> {
        let end = tokens.len().min(self.share_of_a_part());
        (0..end).step_by(CHECKED_AT_ONCE as usize).map(move |start| start..end.min(start + CHECKED_AT_ONCE))
    }

    /// Hands the JSON of each of its prompts to `check`, whose error gets the prompt's place.
    pub fn check_prompts(&self, check: impl Fn(&serde_json::Value) -> Result<()>) -> Result<()> {
        for part in &self.parts {
            let Content::Samples(samples) = &part.content else { continue };
            for unit in part.units() {
                let Some(json) = samples.json(unit) else { break };
                if let Err(error) = serde_json::from_slice(json).map_err(Error::invalid).and_then(|json| check(&json)) {
                    let origin = part.origins(unit..unit + 1, &self.paths).remove(0);
                    return Err(error.context(format_args!(
                        "{}, line {}",
                        origin.file,
                        origin.line.unwrap_or_default()
                    )));
                }
            }
        }
        Ok(())
    }

    /// The places of its longest chat or completion. One over the model's `max_positions` is an error.
    pub fn longest_whole(&self, max_positions: usize) -> Result<usize> {
        let Some(part) = self.parts.last() else { return Ok(0) };
        let Content::Samples(samples) = &part.content else { return Ok(0) };
        let longest_of = |number| samples.sequences(number).iter().map(|entry| entry.places(u64::MAX) as usize).max();
        let lengths = (0..samples.entries.len() as u64).filter_map(longest_of);
        let longest = lengths.clone().max().unwrap_or(0);
        let mut too_long = (0..).zip(lengths).filter(|&(_, length)| length > max_positions);
        let Some((number, length)) = too_long.next() else { return Ok(longest) };
        let origin = part.origins(number..number + 1, &self.paths).remove(0);
        let others = match too_long.count() {
            0 => String::new(),
            count => format!(", like {count} more with up to {longest}"),
        };
        let cut = if matches!(samples.details, Details::Prompts(..)) { "leave such out" } else { "cut off the ends" };
        Err(Error::invalid(format_args!(
            "{}: line {}: the record has {length} tokens{others}, and the model was made for {max_positions}; give \
             --seq-length {max_positions} to {cut}, or --seq-length {longest} to train past the model's limit",
            origin.file,
            origin.line.unwrap_or_default()
        )))
    }

    /// The tokens of its longest prompt that is not left out, or 0.
    pub fn longest_prompt(&self, sampling: SamplingConfig) -> u64 {
        let of_part = |part: &Part| match &part.content {
            Content::Samples(Samples { details: Details::Prompts(..), .. }) => {
                part.units().map(|unit| part.length(unit..unit + 1, sampling)).max()
            }
            Content::Mock(_, RecordKind::Prompts) => Some(part.length(0..1, sampling)),
            _ => None,
        };
        self.parts.iter().filter_map(of_part).max().unwrap_or(0)
    }

    /// What it holds, in words.
    pub fn summary(&self) -> String {
        let mut kinds = Vec::new();
        let token_files = self.parts.iter().filter(|part| matches!(part.content, Content::Tokens(_)));
        let ready_tokens: u64 = token_files.map(|part| part.units().end).sum();
        if ready_tokens > 0 {
            kinds.push(counted(ready_tokens, "token"));
        }
        for part in &self.parts {
            match &part.content {
                Content::Text(tokens, documents) => {
                    let documents = counted(documents.len() as u64, "document");
                    kinds.push(format!("{documents} of {}", counted(tokens.len(), "token")));
                }
                Content::Samples(samples) => kinds.push(self.summary_of(samples)),
                Content::Tokens(_) | Content::Mock(..) => {}
            }
        }
        let mut summary = format!("{}: {}", self.name.display(), kinds.join(", and "));
        if self.paths.len() > 1 {
            summary += &format!(", in {}", counted(self.paths.len() as u64, "file"));
        }
        summary
    }

    fn summary_of(&self, samples: &Samples) -> String {
        let kind = match (&samples.details, self.has_chats) {
            (Details::Text, true) => "chat",
            (Details::Text, false) => "completion",
            (Details::Pairs(_), true) => "chat pair",
            (Details::Pairs(_), false) => "plain-text pair",
            (Details::Prompts(..), true) => "chat prompt",
            (Details::Prompts(..), false) => "plain-text prompt",
        };
        let records = samples.entries.len() as u64;
        // Each prompt ends in a stand-in for its reply.
        let stand_ins = if matches!(samples.details, Details::Prompts(..)) { records } else { 0 };
        let tokens = samples.tokens.len().saturating_sub(stand_ins);
        format!("{} of {}", counted(records, kind), counted(tokens, "token"))
    }
}

/// A clone without Git LFS has these few lines in the place of each large file.
fn check_is_no_pointer(path: &Path, bytes: u64) -> Result<()> {
    let is_pointer = bytes < 1024 && std::fs::read(path).is_ok_and(|text| text.starts_with(b"version https://git-lfs"));
    ensure!(!is_pointer, "{} is only a Git LFS pointer to the data; run `git lfs pull`", path.display());
    Ok(())
}
