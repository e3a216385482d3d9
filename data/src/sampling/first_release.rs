//! Converts the position in a checkpoint of version 0.1.0, which is one count of samples.
//!
//! That release cut each part into whole samples and dropped the rest, held out each source's last samples, and
//! shuffled sample by sample. A position can say all of that, so such a run goes on in its own order.

use std::sync::Arc;

use flatshard_base::Result;
use xxhash_rust::xxh3::Xxh3;

use super::config::SamplingConfig;
use super::dataset::Dataset;
use super::epoch::Epoch;
use super::part::{Content, Part, ReadOptions};
use super::position::DataPosition;
use super::ranges::Ranges;
use super::resume::Request;
use super::source::Source;

/// What such a checkpoint says of its data.
#[derive(Clone, Debug)]
pub struct CountedPosition {
    /// `--seq-length`.
    pub seq_length: usize,
    /// The seed, unless samples kept their order.
    pub shuffle: Option<u64>,
    /// The number of training samples, and a hash of the weights and of blocks spread over the tokens.
    pub fingerprint: String,
}

impl CountedPosition {
    /// The position after `request.samples`, unless the request is for other data than the run had. The release did
    /// not save `--pack` and `--split`, but the fingerprint depends on them.
    pub(crate) fn convert(&self, sources: &Arc<[Source]>, request: &Request) -> Result<Option<DataPosition>> {
        let sampling = SamplingConfig {
            seq_length: self.seq_length,
            keeps_whole: false,
            shuffle: self.shuffle,
            ..request.sampling
        };
        let mut position = DataPosition::without_split(sources, sampling)?;
        position.split = request.split.unwrap_or(position.split);

        let mut hash = Xxh3::new();
        let mut training_samples = 0;
        for (number, source) in sources.iter().enumerate() {
            let epoch = Epoch::new(&source.parts, sampling, |part| whole_samples(part, self.seq_length));
            let [kept, held_out] = split(epoch.samples(), position.split);
            if kept == 0 {
                return Ok(None);
            }
            training_samples += kept;
            hash.update(bytemuck::bytes_of(&[position.sources[number].weight, 0, kept]));
            position.sources[number].uniform = true;
            for (index, part) in source.parts.iter().enumerate() {
                let in_samples = whole_samples(part, self.seq_length);
                if !in_samples.is_empty() {
                    hash_blocks(part, &mut hash)?;
                }
                let validation = epoch.units_of(index, &(kept..kept + held_out).into());
                let third_share = epoch.units_of(index, &(kept + held_out..epoch.samples()).into());
                let unused = Ranges::from(part.units()).without(&in_samples).union(&third_share);
                position.scatter(number, part, &validation, |track| &mut track.validation);
                position.scatter(number, part, &unused, |track| &mut track.unused);
            }
        }
        // That release gave some chats other masks and stop tokens, so only their number can be compared.
        let has_chats = sources.iter().any(|source| source.has_chats);
        let count = format!("{training_samples} samples with hash ");
        let is_same = |saved: &str| has_chats || saved == format!("{:016x}", hash.digest());
        if !self.fingerprint.strip_prefix(&count).is_some_and(is_same) {
            return Ok(None);
        }
        Ok(Some(Dataset::training(sources.clone(), position, ReadOptions::default())?.position(request.samples)))
    }
}

fn whole_samples(part: &Part, seq_length: usize) -> Ranges {
    let units = part.units();
    let rest = if part.stream().is_some() { (units.end - units.start) % seq_length as u64 } else { 0 };
    (units.start..units.end - rest).into()
}

/// How many samples were trained on, and how many after those were held out.
fn split(samples: u64, [train, validation]: [f64; 2]) -> [u64; 2] {
    let share = |share: f64| (samples as f64 * share).round() as u64;
    let held_out = if validation > 0.0 { share(validation).max(1) } else { 0 };
    [share(train).min(samples.saturating_sub(held_out)), held_out]
}

/// The size, and 4 KiB at each of 256 evenly spaced places.
fn hash_blocks(part: &Part, hash: &mut Xxh3) -> Result<()> {
    let tokens = match &part.content {
        Content::Tokens(tokens) | Content::Text(tokens, _) => tokens,
        Content::Samples(samples) => &samples.tokens,
        Content::Mock(seed, _) => {
            hash.update(bytemuck::bytes_of(&[8, *seed]));
            return Ok(());
        }
    };
    let bytes = tokens.byte_len();
    let spacing = bytes.div_ceil(256).max(1);
    hash.update(&bytes.to_le_bytes());
    for start in (0..bytes).step_by(spacing as usize) {
        hash.update(&tokens.bytes(start..bytes.min(start + spacing.min(4096)))?);
    }
    Ok(())
}
