//! A run's place in its data, as a checkpoint holds it: for each file, what is held out and what is done.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::config::SamplingConfig;
use super::megatron::MegatronPosition;
use super::part::{Extent, Part};
use super::ranges::Ranges;
use crate::hashes::digest;

/// `data.json`. Every later release reads it, so a new field needs a default.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataPosition {
    pub(crate) sampling: SamplingConfig,
    /// The shares of training and validation, which never change in a run.
    pub(crate) split: [f64; 2],
    /// How many samples the run had taken when its blend last changed.
    pub(crate) blend_start: u64,
    pub(crate) sources: Vec<SourcePosition>,
    /// All that the run ever had, so that one which comes back goes on where it was.
    pub(crate) files: Vec<FilePosition>,
    /// If the order is Megatron's, in which the count of samples says what is done.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub(crate) megatron: Option<MegatronPosition>,
}

/// A source as it was when its files or its sampling last changed, and how many samples it has given since.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct SourcePosition {
    pub weight: u64,
    /// Among the position's files.
    pub files: Vec<usize>,
    pub encoding: String,
    /// Gives it another order than the other sources have.
    pub stream: u64,
    /// Whether it is shuffled sample by sample, and not in lanes.
    pub uniform: bool,
    /// The epoch that it was in, from 0.
    pub epoch: u64,
    pub taken_at_blend_start: u64,
    pub taken: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct FilePosition {
    /// Absolute. It serves messages, and to tell an edited file from a new one.
    pub path: String,
    /// Tells its content from any other.
    pub content: String,
    /// The epoch that it is in, from 0.
    pub epoch: u64,
    /// Its documents, or all of a token file.
    #[serde(default, skip_serializing_if = "Track::is_empty")]
    pub tokens: Track,
    /// Its chats and completions.
    #[serde(default, skip_serializing_if = "Track::is_empty")]
    pub records: Track,
}

/// One file's units of one kind, counted from its start.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Track {
    pub len: u64,
    #[serde(skip_serializing_if = "Ranges::is_empty")]
    pub validation: Ranges,
    /// Neither trained on nor evaluated.
    #[serde(skip_serializing_if = "Ranges::is_empty")]
    pub unused: Ranges,
    /// What its epoch had taken when its source last changed. The source's order goes on from that.
    #[serde(skip_serializing_if = "Ranges::is_empty")]
    pub done_at_change: Ranges,
    /// What its epoch has taken. The next change goes on from that.
    #[serde(skip_serializing_if = "Ranges::is_empty")]
    pub done: Ranges,
}

impl Track {
    fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// What each epoch trains on.
    pub fn training(&self) -> Ranges {
        Ranges::from(0..self.len).without(&self.validation).without(&self.unused)
    }
}

impl FilePosition {
    pub fn track(&self, part: &Part) -> &Track {
        if part.stream().is_some() { &self.tokens } else { &self.records }
    }

    pub fn track_mut(&mut self, part: &Part) -> &mut Track {
        if part.stream().is_some() { &mut self.tokens } else { &mut self.records }
    }
}

impl DataPosition {
    /// Tells what its sources hold out for validation from any other data.
    pub(crate) fn held_out_id(&self) -> String {
        let files = self.sources.iter().flat_map(|source| &source.files).map(|&file| &self.files[file]);
        digest(&Vec::from_iter(files.map(|file| (&file.content, &file.tokens.validation, &file.records.validation))))
    }

    /// The units of a source's part that `pick` chooses from each file's track.
    pub(crate) fn gather(&self, source: usize, part: &Part, pick: impl Fn(&Track) -> Ranges) -> Ranges {
        let of_file = |Extent { file, units }: &Extent| {
            let track = self.files[self.sources[source].files[*file]].track(part);
            let shift = |range: Range<u64>| units.start + range.start..units.start + range.end;
            pick(track).within(0..track.len).map(shift).collect::<Vec<_>>()
        };
        part.extents.iter().flat_map(of_file).collect()
    }

    /// Gives each file of a source's part its share of `units`, in the field of its track that `field` names.
    pub(crate) fn scatter(&mut self, source: usize, part: &Part, units: &Ranges, field: fn(&mut Track) -> &mut Ranges) {
        for extent in &part.extents {
            let track = self.files[self.sources[source].files[extent.file]].track_mut(part);
            *field(track) = units.relative_to(extent.units.clone());
        }
    }
}
