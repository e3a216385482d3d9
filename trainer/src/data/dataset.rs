//! An endless, indexable sequence of samples: sources blended by weight, each shuffled anew every epoch.

use std::ops::Range;
use std::sync::Arc;

use flatshard_kernels::Result;
use xxhash_rust::xxh3::Xxh3;

use super::batch::MicroBatch;
use super::order::{blend, mix, permute};
use super::samples::Rows;
use super::tokens::Tokens;

#[derive(Debug)]
pub(super) enum Part {
    /// Sample i is `tokens[i·T ..= i·T + T]`.
    Stream(Tokens),
    Rows(Rows),
    /// Random tokens from a seed.
    Mock(u64),
}

impl Part {
    pub fn samples(&self, seq_length: usize) -> u64 {
        match self {
            Self::Stream(tokens) => (tokens.len().saturating_sub(1) / seq_length) as u64,
            Self::Rows(rows) => rows.starts().len() as u64,
            Self::Mock(_) => 1 << 40,
        }
    }

    fn read(&self, sample: u64, vocab_size: usize, batch: &mut MicroBatch) -> Result<()> {
        let length = batch.seq_length;
        match self {
            Self::Stream(tokens) => {
                let start = sample as usize * length;
                batch.push(tokens.read(start..start + length + 1, vocab_size).map(|token| Ok((token?, true))))
            }
            Self::Rows(rows) => rows.read(sample as usize, vocab_size, batch),
            Self::Mock(seed) => {
                let key = mix(mix(*seed) ^ sample);
                batch.push((0..=length as u64).map(|at| Ok(((mix(key ^ at) % vocab_size as u64) as u32, true))))
            }
        }
    }

    /// Hashes the size and 256 evenly spaced blocks, so that a terabyte takes no longer than a megabyte.
    fn hash(&self, hash: &mut Xxh3) {
        let bytes = match self {
            Self::Stream(tokens) => tokens.bytes(),
            Self::Rows(rows) => rows.samples.tokens.bytes(),
            Self::Mock(seed) => &seed.to_le_bytes(),
        };
        hash.update(&bytes.len().to_le_bytes());
        bytes.chunks(bytes.len().div_ceil(256).max(1)).for_each(|block| hash.update(&block[..block.len().min(4096)]));
    }
}

/// Some of the samples of parts that follow each other.
#[derive(Clone, Debug)]
pub(super) struct Slice {
    /// Each part, with the number of its first sample.
    pub parts: Arc<[(u64, Part)]>,
    pub samples: Range<u64>,
}

/// Samples in the order in which a run takes them.
#[derive(Clone, Debug)]
pub struct Dataset {
    sources: Vec<Slice>,
    weights: Vec<u64>,
    seq_length: usize,
    vocab_size: usize,
    shuffle: Option<u64>,
}

impl Dataset {
    pub(super) fn new(sources: Vec<(f64, Slice)>, seq_length: usize, vocab_size: usize, shuffle: Option<u64>) -> Self {
        let most = sources.iter().map(|&(weight, _)| weight).fold(0.0, f64::max);
        let whole = |weight: f64| ((weight / most * 1e12).round() as u64).max(1);
        let (weights, sources) = sources.into_iter().map(|(weight, slice)| (whole(weight), slice)).unzip();
        Self { sources, weights, seq_length, vocab_size, shuffle }
    }

    /// The samples in one epoch.
    pub fn samples(&self) -> u64 {
        self.sources.iter().map(|source| source.samples.end - source.samples.start).sum()
    }

    /// Tells this data from other data, wherever its files lie.
    pub fn fingerprint(&self) -> String {
        let mut hash = Xxh3::new();
        for (source, weight) in self.sources.iter().zip(&self.weights) {
            hash.update(bytemuck::bytes_of(&[*weight, source.samples.start, source.samples.end]));
            source.parts.iter().for_each(|(_, part)| part.hash(&mut hash));
        }
        format!("{} samples with hash {:016x}", self.samples(), hash.digest())
    }

    /// The samples at `positions` of the run, one a row.
    pub fn read(&self, positions: Range<u64>) -> Result<MicroBatch> {
        let mut batch = MicroBatch { seq_length: self.seq_length, ..MicroBatch::default() };
        for position in positions {
            let (source, taken) = blend(position, &self.weights);
            let Slice { parts, samples } = &self.sources[source];
            let count = samples.end - samples.start;
            let (epoch, index) = (taken / count, taken % count);
            let key = self.shuffle.map(|seed| mix(mix(mix(seed) ^ source as u64) ^ epoch));
            let sample = samples.start + key.map_or(index, |key| permute(index, count, key));
            let (first, part) = &parts[parts.partition_point(|&(first, _)| first <= sample) - 1];
            part.read(sample - first, self.vocab_size, &mut batch)?;
        }
        Ok(batch)
    }
}
