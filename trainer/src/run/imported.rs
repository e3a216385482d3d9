//! `flatshard checkpoint import`, and its `state.json` as that of a run which has seen no data yet.

use std::path::Path;

use flatshard_checkpoints::{self as format, ImportModel};
use flatshard_data::model::CONFIG;
use flatshard_data::settings::SampleOrder;
use flatshard_kernels::{Error, Result, ensure};
use serde::Deserialize;

use super::command::Hardware;
use super::record::{ModelRecord, Record, SavedBy};
use crate::Job;
use crate::batch_sizes::BatchSizes;
use crate::schedule::Position;
use crate::settings::{Flags, Settings};

/// Makes the run's folder `out` from a checkpoint of PyTorch's, of the model that `settings` name or describe.
pub fn import(settings: &Settings, source: &Path, out: &Path) -> Result<format::Imported> {
    let name = settings.model.model.clone();
    let name =
        name.ok_or_else(|| Error::invalid("an import needs its model: give --model, or Megatron's model flags"))?;
    let files = settings.model.open()?.files;
    // Its parameters are the same on any mesh.
    let job = Hardware { ranks: 1, on_gpu: false }.job(settings.only(&["model"])?, &files, true)?;
    let spec = job.declare()?.0;
    let model = ImportModel {
        name,
        config: files.text(CONFIG).unwrap_or_default().to_owned(),
        files: files.contents().map(|(name, bytes)| (name.to_owned(), bytes.to_vec())).collect(),
        parameters: spec.params().map(|param| (param.name().to_owned(), param.shape().to_vec())).collect(),
    };
    format::import(source, out, &model)
}

/// Refuses a folder of Megatron's or PyTorch's, which a run would else take for an empty one and start from nothing.
pub(super) fn check_is_not_foreign(folder: &Path) -> Result<()> {
    ensure!(
        !format::is_torch_folder(folder),
        "{0} holds a checkpoint of PyTorch's; `flatshard checkpoint import {0} NEW` with the same model flags converts it, \
         and --load NEW --save NEW goes on from there",
        folder.display()
    );
    Ok(())
}

#[derive(Deserialize)]
struct State {
    imported: Imported,
}

/// What the source said of its run.
#[derive(Clone, Debug, Deserialize)]
pub(crate) struct Imported {
    model: String,
    step: u64,
    samples: Option<u64>,
    /// Whether Megatron's training script wrote it.
    megatron: bool,
    has_optimizer: bool,
    flags: Flags,
}

/// `None` for any other state, and for weights alone.
pub(super) fn convert(json: &[u8]) -> Option<Record> {
    let State { imported } = serde_json::from_slice(json).ok()?;
    let mut flags = imported.flags.clone();
    flags.insert("--optimizer".into(), vec!["adam".into()]);
    imported.has_optimizer.then(|| Record {
        position: Position { step: imported.step, samples: imported.samples.unwrap_or(0) },
        model: ModelRecord { name: Some(imported.model.clone()), fine_tunes: true, ..ModelRecord::default() },
        flags,
        saved_by: SavedBy::Import(imported),
        ..Record::default()
    })
}

impl Imported {
    /// Where `job` goes on.
    pub fn position(&self, job: &Job, batch_sizes: &BatchSizes) -> Result<Position> {
        ensure!(
            self.samples.is_some() || job.settings.given_batch_size().is_some(),
            "the imported run did not count its samples; give its --global-batch-size"
        );
        let samples = self.samples.unwrap_or_else(|| batch_sizes.samples_after(Position::default(), self.step));
        Ok(Position { step: self.step, samples })
    }

    /// What the user must know of the samples to come.
    pub fn describe_order(&self, job: &Job, position: Position) -> String {
        let done = position.samples;
        match (job.settings.data.sample_order, self.megatron) {
            (SampleOrder::Megatron, _) => format!("it has taken {done} samples, and goes on in Megatron's order"),
            (_, is_megatron) => format!(
                "the order of samples is now flatshard's own, from sample {done} on, so some may come again, and \
                 --split holds out others{}",
                if is_megatron { "; on .bin and .idx files, --sample-order megatron keeps both" } else { "" }
            ),
        }
    }
}
