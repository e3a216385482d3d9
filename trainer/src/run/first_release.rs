//! Converts the `state.json` of version 0.1.0.

use std::collections::BTreeMap;

use flatshard_data::CountedPosition;
use serde::Deserialize;

use super::record::{ModelRecord, Record, SavedBy};
use crate::schedule::{Position, SchedulerState};
use crate::settings::Flags;

#[derive(Deserialize)]
struct State {
    position: Position,
    model: Option<String>,
    fine_tunes: bool,
    global_batch_size: usize,
    /// Each with its default filled in, as one text.
    settings: BTreeMap<String, String>,
}

pub(super) fn convert(json: &[u8]) -> Option<Record> {
    let State { position, model, fine_tunes, global_batch_size, mut settings } = serde_json::from_slice(json).ok()?;
    let fingerprint = settings.remove("--data-path")?;
    let no_shuffle = settings.remove("--no-shuffle")? == "true";
    let frozen = settings.remove("--freeze")?;
    let number = |flag: &str| settings.get(flag)?.parse::<u64>().ok();
    let seq_length = number("--seq-length")? as usize;
    let seed = number("--seed")?;
    let train_iters = number("--train-iters")?;
    if number("--lr-decay-iters")? == train_iters {
        settings.remove("--lr-decay-iters");
    }

    let mut flags: Flags = settings.into_iter().map(|(flag, value)| (flag, vec![value])).collect();
    // Its documents saw each other, and a run does not change halfway unasked.
    for flag in ["--reset-attention-mask", "--reset-position-ids"] {
        flags.insert(flag.into(), vec!["false".into()]);
    }
    // Nor did it have dropout, whatever its config said.
    for flag in ["--hidden-dropout", "--attention-dropout"] {
        flags.insert(flag.into(), vec!["0".into()]);
    }
    if no_shuffle {
        flags.insert("--no-shuffle".into(), Vec::new());
    }
    if !frozen.is_empty() {
        flags.insert("--freeze".into(), frozen.split(' ').map(str::to_owned).collect());
    }
    let epoch_samples = fingerprint.split(' ').next()?.parse().ok()?;
    let had_one_batch_size = position.samples == position.step * global_batch_size as u64;
    Some(Record {
        position,
        finished: position.step >= train_iters,
        // Whether the tokenizer was the model's own is not known, so the saved one is kept.
        model: ModelRecord {
            name: model,
            fine_tunes,
            replaces_tokenizer: true,
            replaces_template: true,
            ..ModelRecord::default()
        },
        flags,
        defaulted: Vec::new(),
        folder: String::new(),
        data: fingerprint.clone(),
        validation_data: None,
        scheduler_state: SchedulerState {
            samples_per_step: global_batch_size as f64,
            epoch_samples,
            seq_length,
            ..SchedulerState::default()
        },
        phases: vec![if had_one_batch_size { Position::default() } else { position }],
        milestones: Vec::new(),
        loaded: None,
        chose_folder: false,
        deterministic_ranks: None,
        saved_by: SavedBy::FirstRelease(CountedPosition {
            seq_length,
            shuffle: (!no_shuffle).then_some(seed),
            fingerprint,
        }),
    })
}
