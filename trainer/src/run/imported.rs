//! Reads the `state.json` of `flatshard checkpoint import` as that of a run which has seen no data yet.

use flatshard_data::settings::SampleOrder;
use flatshard_kernels::{Result, ensure};
use serde::Deserialize;

use super::record::{ModelRecord, Record};
use crate::batch_sizes::BatchSizes;
use crate::settings::Flags;
use crate::{Job, Position};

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
        imported: Some(imported),
        ..Record::default()
    })
}

impl Imported {
    /// Where `job` goes on.
    pub fn position(&self, job: &Job) -> Result<Position> {
        let batch_size = job.settings.given_batch_size();
        ensure!(
            self.samples.is_some() || batch_size.is_some(),
            "the imported run did not count its samples; give its --global-batch-size"
        );
        let in_steps =
            || Ok::<_, flatshard_kernels::Error>(BatchSizes::of(job)?.samples_after(Position::default(), self.step));
        Ok(Position { step: self.step, samples: self.samples.map_or_else(in_steps, Ok)? })
    }

    /// What the user must know of the samples to come.
    pub fn describe_order(&self, job: &Job, position: Position) -> String {
        let done = position.samples;
        match (job.settings.data.sample_order, self.megatron) {
            (SampleOrder::Megatron, _) => format!("it has taken {done} samples, and goes on in Megatron's order"),
            (_, is_megatron) => format!(
                "the order of samples is now flatshard's own, from sample {done} on, so some may come again, and \
                 --split holds out others{}",
                if is_megatron { "; --sample-order megatron keeps both" } else { "" }
            ),
        }
    }
}
