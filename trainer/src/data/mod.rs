//! From users' files to micro-batches.
//!
//! `paths` finds the files. Token files (`npy`, `megatron`) are mapped as they are. The others go through `reader` and
//! `encode` into the `cache` once. A `dataset` gives the result an `order`, and the `loader` reads it ahead.

mod batch;
mod cache;
mod dataset;
mod encode;
mod loader;
mod megatron;
mod npy;
mod order;
mod parquet;
mod paths;
mod reader;
mod record;
mod samples;
mod tokens;

use std::path::PathBuf;

use flatshard_kernels::{Result, ensure};

pub use self::batch::MicroBatch;
use self::cache::Cache;
pub use self::dataset::Dataset;
use self::dataset::{Part, Slice};
pub(crate) use self::loader::{Loader, Share};
use self::paths::{Format, Source};
use crate::files::{self, IoContext};
use crate::settings::DataSettings;
use crate::source::{BUILTIN_TEXT, ModelFiles};

/// How many tokens of a source are checked against the vocabulary at the start. The rest is checked as it is read.
const CHECKED_AT_START: usize = 1 << 24;

/// What a run trains on, and what it is judged on.
#[derive(Clone, Debug)]
pub struct Data {
    /// The training samples.
    pub train: Dataset,
    /// The validation samples, if there are any.
    pub validation: Option<Dataset>,
}

impl Data {
    /// Opens the data that `settings` name, or the built-in text, and tokenises what is not yet in the cache.
    pub fn open(settings: &DataSettings, model: &ModelFiles, seq_length: usize, seed: u64) -> Result<Self> {
        let folder = settings.data_cache_path.clone().unwrap_or_else(|| files::user_cache().join("flatshard/data"));
        let opener = Opener {
            cache: Cache { folder, model, text_key: settings.json_key.as_deref() },
            seq_length,
            vocab_size: model.config()?.vocab_size(),
            pack: settings.pack,
        };
        let mut train = if settings.mock_data {
            vec![(1.0, opener.slice(vec![Part::Mock(seed)]))]
        } else if settings.data_path.is_empty() {
            let folder = tempfile::tempdir().to("create", "a temporary folder".as_ref())?;
            let path = folder.path().join("built-in.txt");
            std::fs::write(&path, BUILTIN_TEXT).to("write", &path)?;
            let cache = Cache { folder: folder.path().to_owned(), ..opener.cache };
            Opener { cache, ..opener }.open(&[path])?
        } else {
            opener.open(&settings.data_path)?
        };

        let mut validation = opener.open(&settings.valid_data_path)?;
        if let Some([train_share, validation_share]) = settings.split {
            for (weight, slice) in &mut train {
                let count = slice.samples.end;
                let held_out =
                    if validation_share > 0.0 { ((count as f64 * validation_share).round() as u64).max(1) } else { 0 };
                let kept = ((count as f64 * train_share).round() as u64).min(count - held_out);
                ensure!(
                    kept > 0,
                    "--split leaves none of {count} samples to train on; use more data or a shorter --seq-length"
                );
                slice.samples.end = kept;
                validation.extend(
                    (held_out > 0).then(|| (*weight, Slice { samples: kept..kept + held_out, ..slice.clone() })),
                );
            }
        }
        let dataset = |sources, shuffle| Dataset::new(sources, seq_length, opener.vocab_size, shuffle);
        Ok(Self {
            train: dataset(train, (!settings.no_shuffle).then_some(seed)),
            // Shuffled, so that its first batches stand for all of it; in the same way for any seed, so that runs compare.
            validation: (!validation.is_empty()).then(|| dataset(validation, Some(0))),
        })
    }
}

struct Opener<'a> {
    cache: Cache<'a>,
    seq_length: usize,
    vocab_size: usize,
    pack: bool,
}

impl Opener<'_> {
    fn open(&self, words: &[PathBuf]) -> Result<Vec<(f64, Slice)>> {
        paths::sources(words)?.iter().map(|source| Ok((source.weight, self.slice(self.parts(source)?)))).collect()
    }

    fn parts(&self, source: &Source) -> Result<Vec<Part>> {
        let (tokenised, plain): (Vec<_>, Vec<_>) = source.files.iter().partition(|file| file.format.is_tokenised());
        let (mut streams, mut parts) = (Vec::new(), Vec::new());
        for file in tokenised {
            streams.push(if file.format == Format::Npy { npy::open(&file.path) } else { megatron::open(&file.path) }?);
        }
        if !plain.is_empty() {
            let (text, samples) = self.cache.open(&source.name, &plain)?;
            streams.push(text);
            if !samples.entries().is_empty() {
                parts.push(Part::Rows(samples.into_rows(self.seq_length, self.pack)?));
            }
        }
        let longest = streams.iter().map(|tokens| tokens.len()).max().unwrap_or(0);
        ensure!(
            longest > self.seq_length || !parts.is_empty(),
            "{} has {longest} tokens, and one sample needs {}; use more data or a shorter --seq-length",
            source.name.display(),
            self.seq_length + 1
        );
        for tokens in &streams {
            let checked = tokens.len().min(CHECKED_AT_START / streams.len());
            tokens.read(0..checked, self.vocab_size).try_for_each(|token| token.map(drop))?;
        }
        Ok(streams.into_iter().map(Part::Stream).chain(parts).collect())
    }

    fn slice(&self, parts: Vec<Part>) -> Slice {
        let mut end = 0;
        let numbered = |part: Part| {
            let first = end;
            end += part.samples(self.seq_length);
            (end > first).then_some((first, part))
        };
        Slice { parts: parts.into_iter().filter_map(numbered).collect(), samples: 0..end }
    }
}
