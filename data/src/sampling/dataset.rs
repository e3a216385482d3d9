//! An endless, indexable sequence of samples: sources blended by weight, each shuffled anew every epoch.

use std::ops::Range;
use std::sync::Arc;

use flatshard_base::{Error, Result, ensure};

use super::epoch::Epoch;
use super::megatron::MegatronOrder;
use super::order::{Blend, Shuffle, mix};
use super::part::{Content, Origin, Part, ReadOptions};
use super::position::{DataPosition, Track};
use super::ranges::Ranges;
use super::source::Source;
use crate::batch::MicroBatchData;
use crate::formats::fields::RecordKind;
use crate::hashes::digest;

/// Validation data is shuffled, so that its first batches stand for all of it; with one seed, so that runs compare.
const VALIDATION_SEED: u64 = 0;

/// One source's samples.
#[derive(Debug)]
struct Epochs {
    /// What was left of the epoch in which the source last changed, unless that was all of it.
    first: Option<Epoch>,
    whole: Epoch,
}

/// A place among one source's samples.
struct Place<'a> {
    /// Counted from the one in which the source last changed.
    epochs_since: u64,
    epoch: &'a Epoch,
    shuffle: Shuffle,
    index: u64,
}

/// A prompt of a run.
#[derive(Clone, Debug)]
pub struct PromptData {
    /// Its place among the run's samples.
    pub position: u64,
    /// At least one.
    pub tokens: Vec<u32>,
    /// An object of the `prompt` and the whole `record`, as the user's file has them.
    pub json: serde_json::Value,
    /// Where that is.
    pub origin: Origin,
}

/// Samples in the order in which a run takes them.
#[derive(Clone, Debug)]
pub struct Dataset {
    sources: Arc<[Source]>,
    epochs: Arc<[Epochs]>,
    start: Arc<DataPosition>,
    blend: Blend,
    /// What replaces the epochs' and the blend's order.
    megatron: Option<Arc<MegatronOrder>>,
    reading: ReadOptions,
}

impl Dataset {
    /// The training samples that follow `start`.
    pub(crate) fn training(sources: Arc<[Source]>, start: DataPosition, reading: ReadOptions) -> Result<Self> {
        let data = Self::new(sources, start, reading, Track::training);
        for (source, epochs) in data.sources.iter().zip(data.epochs.iter()) {
            let name = source.name.display();
            let has_units = source.parts.iter().any(|part| !part.units().is_empty());
            ensure!(has_units, "{name} has no tokens to train on");
            ensure!(
                epochs.whole.samples() > 0,
                "--split leaves nothing of {name} to train on; use more data or a shorter --seq-length"
            );
        }
        Ok(data)
    }

    pub(crate) fn in_order(self, megatron: Option<MegatronOrder>) -> Self {
        Self { megatron: megatron.map(Arc::new), ..self }
    }

    /// The samples that this data holds out for validation, if there are any.
    pub(crate) fn held_out(&self) -> Option<Self> {
        Some(self.for_evaluation(|track| track.validation.clone())).filter(|data| data.samples() > 0)
    }

    /// Its training samples from their start, in the order of an evaluation.
    pub fn restarted(&self) -> Self {
        self.for_evaluation(Track::training)
    }

    fn for_evaluation(&self, pick: fn(&Track) -> Ranges) -> Self {
        let mut start = DataPosition::clone(&self.start);
        start.sampling.shuffle = Some(VALIDATION_SEED);
        start.blend_start = 0;
        for source in &mut start.sources {
            source.epoch = 0;
            source.taken_at_blend_start = 0;
        }
        for file in &mut start.files {
            file.tokens.done_at_change = Ranges::default();
            file.records.done_at_change = Ranges::default();
        }
        Self::new(self.sources.clone(), start, self.reading, pick)
    }

    fn new(sources: Arc<[Source]>, start: DataPosition, reading: ReadOptions, pick: fn(&Track) -> Ranges) -> Self {
        let mut epochs = Vec::new();
        let mut weights = Vec::new();
        for (number, source) in sources.iter().enumerate() {
            let done = |part: &Part| start.gather(number, part, |track| track.done_at_change.clone());
            let all = |part: &Part| start.gather(number, part, pick);
            let whole = Epoch::new(&source.parts, start.sampling, all);
            let is_begun = source.parts.iter().any(|part| !done(part).is_empty());
            let first =
                is_begun.then(|| Epoch::new(&source.parts, start.sampling, |part| all(part).without(&done(part))));
            weights.push(if whole.samples() > 0 { start.sources[number].weight } else { 0 });
            epochs.push(Epochs { first, whole });
        }
        let is_of_first_release = start.blend_start == 0 && start.sources.iter().all(|source| source.uniform);
        let blend = if is_of_first_release { Blend::in_listed_order(weights) } else { Blend::new(weights) };
        Self { sources, epochs: epochs.into(), start: Arc::new(start), blend, megatron: None, reading }
    }

    /// Tells its samples and their order from any others, wherever its files lie.
    pub fn order_id(&self) -> String {
        let mut start = DataPosition::clone(&self.start);
        for file in &mut start.files {
            file.path.clear();
        }
        digest(&(start, self.reading))
    }

    /// The samples in one epoch.
    pub fn samples(&self) -> u64 {
        self.blend.sources().map(|source| self.epochs[source].whole.samples()).sum()
    }

    /// How far the sources are at this position of the run, in samples of the current length.
    pub fn progress(&self, position: u64) -> u64 {
        let of_source = |(source, taken): (usize, u64)| {
            let Epochs { first, whole } = &self.epochs[source];
            let done_at_change = first.as_ref().map_or(0, |first| whole.samples().saturating_sub(first.samples()));
            self.start.sources[source].epoch * whole.samples() + done_at_change + taken
        };
        self.taken(position).enumerate().map(of_source).sum()
    }

    /// The same in epochs.
    pub fn epochs_done(&self, position: u64) -> f64 {
        self.progress(position) as f64 / self.samples() as f64
    }

    /// How many of the epochs that a run had done are read again, because files were edited.
    pub fn epochs_lost(&self, position: u64, epochs_done_before: f64) -> f64 {
        (epochs_done_before - self.epochs_done(position)).max(0.0)
    }

    /// The samples in so many epochs.
    pub fn samples_in(&self, epochs: f64) -> f64 {
        round_up(epochs * self.samples() as f64)
    }

    /// The samples that count as done towards a number of epochs. `epochs_repeated` were lost to files that were edited.
    pub fn samples_done(&self, position: u64, epochs_repeated: f64) -> u64 {
        self.progress(position) + (epochs_repeated * self.samples() as f64).round() as u64
    }

    /// Whether the samples from here on are other ones than they would have been without the last resume's changes.
    pub fn changes_at(&self, position: u64) -> bool {
        self.start.blend_start == position
    }

    /// The samples at these positions of the run.
    pub fn read(&self, positions: impl IntoIterator<Item = u64>) -> Result<MicroBatchData> {
        let mut batch = MicroBatchData::default();
        for position in positions {
            let first = batch.tokens.len();
            if let Some((_, part, stretches)) = self.megatron_sample(position) {
                part.read_joined(stretches, &self.reading, &mut batch)?;
            } else {
                let (_, part, mut ranges) = self.sample(position);
                ranges.try_for_each(|units| part.read(units, self.start.sampling, &self.reading, &mut batch))?;
            }
            batch.number_spans(first, position);
        }
        Ok(batch)
    }

    /// The prompts at these positions of the run, or `None` if its records are of another kind.
    pub fn prompts(&self, positions: Range<u64>) -> Result<Option<Vec<PromptData>>> {
        if self.reading.kind != RecordKind::Prompts {
            return Ok(None);
        }
        positions.map(|position| self.prompt(position)).collect::<Result<_>>().map(Some)
    }

    fn prompt(&self, position: u64) -> Result<PromptData> {
        let (_, part, mut ranges) = self.sample(position);
        let json = match (&part.content, ranges.next()) {
            (Content::Samples(samples), Some(units)) => samples.json(units.start),
            _ => None,
        };
        // Random tokens have no record.
        let json = serde_json::from_slice(json.unwrap_or(br#"{"prompt": "", "record": {}}"#));
        let json = json.map_err(|cause| Error::invalid(cause).context("a prompt in the data's cache"))?;
        Ok(PromptData {
            position,
            tokens: self.read([position])?.tokens,
            json,
            origin: self.origins(position).remove(0),
        })
    }

    /// Hands the [`PromptData::json`] of each prompt in its files to `check`, whose error gets the prompt's place.
    pub fn check_prompts(&self, check: impl Fn(&serde_json::Value) -> Result<()>) -> Result<()> {
        self.sources.iter().try_for_each(|source| source.check_prompts(&check))
    }

    /// How many tokens the sample at this position has.
    pub(crate) fn length(&self, position: u64) -> usize {
        if self.megatron.is_some() {
            return self.start.sampling.seq_length;
        }
        let (_, part, ranges) = self.sample(position);
        ranges.map(|units| part.length(units, self.start.sampling)).sum::<u64>() as usize
    }

    /// Each source that has samples, on its own, with its name and its weight in the blend.
    pub fn by_source(&self) -> Vec<(String, u64, Self)> {
        let alone = |number: usize| {
            let blend = Blend::new((0..self.sources.len()).map(|source| u64::from(source == number)).collect());
            (
                self.sources[number].name.display().to_string(),
                self.start.sources[number].weight,
                Self { blend, ..self.clone() },
            )
        };
        (0..self.sources.len()).map(alone).filter(|(.., data)| data.samples() > 0).collect()
    }

    /// Where the sample at this position of the run comes from.
    pub fn origins(&self, position: u64) -> Vec<Origin> {
        if let Some((source, part, stretches)) = self.megatron_sample(position) {
            return stretches.into_iter().flat_map(|tokens| part.origins(tokens, &source.paths)).collect();
        }
        let (source, part, ranges) = self.sample(position);
        ranges.flat_map(|units| part.origins(units, &source.paths)).collect()
    }

    /// What a checkpoint holds of the data, after this many samples of the run.
    pub fn position(&self, samples: u64) -> DataPosition {
        let mut position = DataPosition::clone(&self.start);
        if self.megatron.is_some() {
            return position;
        }
        for (source, taken) in self.taken(samples).enumerate() {
            // An epoch's end counts as its own, so that a file which is added now is still part of it.
            let place = match taken.checked_sub(1).map(|last| self.place(source, last)) {
                Some(last) => Place { index: last.index + 1, ..last },
                None => self.place_in(source, 0, 0),
            };
            let samples_done = place.shuffle.before(place.index);
            for (number, part) in self.sources[source].parts.iter().enumerate() {
                let mut done = place.epoch.units_of(number, &samples_done);
                if place.epochs_since == 0 {
                    done = done.union(&self.start.gather(source, part, |track| track.done_at_change.clone()));
                }
                position.scatter(source, part, &done, |track| &mut track.done);
            }
            position.sources[source].taken = taken;
            for &file in &self.start.sources[source].files {
                position.files[file].epoch = self.start.sources[source].epoch + place.epochs_since;
            }
        }
        position
    }

    /// How many samples each source has given since it last changed.
    fn taken(&self, position: u64) -> impl Iterator<Item = u64> {
        let in_blend = self.blend.supplied(position - self.start.blend_start).into_iter();
        in_blend.zip(&self.start.sources).map(|(samples, source)| source.taken_at_blend_start + samples)
    }

    fn megatron_sample(&self, position: u64) -> Option<(&Source, &Part, Vec<Range<u64>>)> {
        let (source, part, stretches) = self.megatron.as_ref()?.sample(position);
        Some((&self.sources[source], &self.sources[source].parts[part], stretches))
    }

    fn sample(&self, position: u64) -> (&Source, &Part, impl Iterator<Item = Range<u64>>) {
        let (source, before) = self.blend.source_of(position - self.start.blend_start);
        let place = self.place(source, self.start.sources[source].taken_at_blend_start + before);
        let (part, ranges) = place.epoch.sample(place.shuffle.sample(place.index));
        (&self.sources[source], &self.sources[source].parts[part], ranges)
    }

    /// The place of the sample that a source gives after `taken` others.
    fn place(&self, source: usize, taken: u64) -> Place<'_> {
        let Epochs { first, whole } = &self.epochs[source];
        match taken.checked_sub(first.as_ref().unwrap_or(whole).samples()) {
            None => self.place_in(source, 0, taken),
            Some(later) => self.place_in(source, 1 + later / whole.samples(), later % whole.samples()),
        }
    }

    fn place_in(&self, source: usize, epochs_since: u64, index: u64) -> Place<'_> {
        let Epochs { first, whole } = &self.epochs[source];
        let epoch = match first {
            Some(first) if epochs_since == 0 => first,
            _ => whole,
        };
        let start = &self.start.sources[source];
        let key =
            self.start.sampling.shuffle.map(|seed| mix(mix(mix(seed) ^ start.stream) ^ (start.epoch + epochs_since)));
        let shuffle = if start.uniform { Shuffle::uniform } else { Shuffle::new };
        Place { epochs_since, epoch, shuffle: shuffle(epoch.samples(), key), index }
    }
}

/// At least 1, and not one more for the error of a product such as 0.1 × 30.
pub fn round_up(value: f64) -> f64 {
    (value * (1.0 - 4.0 * f64::EPSILON)).ceil().max(1.0)
}
