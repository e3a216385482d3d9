//! What a checkpoint of `flatshard train` says of its run.

use flatshard_checkpoints::Lineage;
use flatshard_data::CountedPosition;
use serde::{Deserialize, Serialize};

use super::imported::Imported;
use crate::schedule::{Position, SchedulerState};
use crate::settings::Flags;
use crate::weights::BaseModel;

/// The attached file with the position in the data.
pub(super) const DATA_FILE: &str = "data.json";
/// The attached file with the hashes of the run's files, which spares a resume from reading them again.
pub(super) const HASHES_FILE: &str = "hashes.json";

/// `state.json`. Every later release reads it, so a new field needs a default.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Record {
    pub position: Position,
    /// Whether that is the run's last step.
    pub finished: bool,
    #[serde(flatten)]
    pub model: ModelRecord,
    pub flags: Flags,
    /// Those of the flags with a default that depends on the hardware which the user never gave.
    pub defaulted: Vec<String>,
    /// The working folder, from which the flags' paths count.
    pub folder: String,
    /// Tells the training data and its blend from any other.
    pub data: String,
    /// The same for `--valid-data-path`.
    pub validation_data: Option<String>,
    #[serde(rename = "pace")]
    pub scheduler_state: SchedulerState,
    /// The start of the run, and each place from which it took other samples than it would have, or took them in
    /// batches of another size.
    pub phases: Vec<Position>,
    /// The steps that an earlier `--save-retain-interval` kept, which stay under a later one.
    pub milestones: Vec<u64>,
    /// What `--load` named when the run came to this folder or went back in it.
    pub loaded: Option<Reference>,
    /// Whether the run was given no `--save`.
    pub chose_folder: bool,
    /// The ranks of a deterministic run with expert groups, whose bits depend on their number.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub deterministic_ranks: Option<usize>,
    #[serde(skip)]
    pub saved_by: SavedBy,
}

/// What wrote a checkpoint, with what it has in place of [`DATA_FILE`].
#[derive(Clone, Debug, Default)]
pub(crate) enum SavedBy {
    #[default]
    Train,
    /// Version 0.1.0, which saved fewer flags, and no paths.
    FirstRelease(CountedPosition),
    Import(Imported),
}

impl Record {
    /// Whether it has every flag, and [`DATA_FILE`] beside it.
    pub fn is_complete(&self) -> bool {
        matches!(self.saved_by, SavedBy::Train)
    }

    pub fn is_of_first_release(&self) -> bool {
        matches!(self.saved_by, SavedBy::FirstRelease(_))
    }
}

/// Where the run's initial weights and its tokenizer came from. The checkpoint holds the config and tokenizer themselves.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct ModelRecord {
    /// `--model`; `None` for the built-in one.
    #[serde(rename = "model")]
    pub name: Option<String>,
    pub revision: Option<String>,
    /// Whether the run began with trained weights.
    pub fine_tunes: bool,
    /// The hash of the files of those weights.
    pub weights: Option<String>,
    /// The checkpoint that they came from instead.
    pub pretrained: Option<Reference>,
    /// The hash of the weights of `--adapter`.
    pub adapter: Option<String>,
    /// The frozen model of DPO and GRPO, in such a run.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub reference: Option<FrozenModel>,
    /// Whether `--tokenizer-model` was given.
    pub replaces_tokenizer: bool,
    /// Whether `--chat-template` was.
    pub replaces_template: bool,
}

/// The weights that a run began with, without any adapters.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct FrozenModel {
    pub weights: BaseModel,
    /// Of those that are random.
    pub seed: u64,
}

/// A checkpoint that a command named. It may since have been removed, or its run may have gone on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Reference {
    /// Absolute, and as named: a run's folder or a step's.
    pub path: String,
    pub run: String,
    pub start: String,
    pub step: u64,
}

impl Reference {
    pub fn new(path: String, lineage: &Lineage) -> Self {
        Self { path, run: lineage.run().to_owned(), start: lineage.latest().id.clone(), step: lineage.step() }
    }

    /// Whether a command that names `path`, where it finds `found`, means the same checkpoint.
    pub fn is_named_by(&self, path: &str, is_step: bool, found: Option<&Lineage>) -> bool {
        let Some(found) = found else { return self.path == path };
        let is_same = found.latest().id == self.start && found.step() == self.step;
        is_same || (!is_step && self.path == path && self.run == found.run())
    }
}
