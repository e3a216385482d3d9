//! What a command would do, for `plan` and `data show`. Nothing is saved or locked.

use std::ops::Range;
use std::path::PathBuf;

use flatshard_collectives::World;
use flatshard_data::Dataset;
use flatshard_data::hashes::Hasher;
use flatshard_data::model::ModelFiles;
use flatshard_kernels::{Error, Result};

use super::checkpoint::RunCheckpoint;
use super::command::{Command, Hardware, settings_over};
use super::folders::{Folder, Search};
use super::pending::PendingSetup;
use super::setup::Setup;
use super::start::decide;
use super::start_point::FolderFlag;
use crate::settings::Settings;
use crate::{Job, ranks};

/// The job of `settings` on this hardware, with the defaults of the checkpoint that they load. No data is read.
pub fn planned_job(settings: &Settings, ranks: usize, on_gpu: bool) -> Result<Job> {
    let hardware = Hardware { ranks, on_gpu };
    let newest = |folder: Option<&PathBuf>| {
        Ok::<_, Error>(folder.map(|path| Folder::read(path)).transpose()?.and_then(|folder| folder.newest))
    };
    if let Some(checkpoint) = newest(settings.checkpoint.resumed())? {
        let record = checkpoint.record()?;
        return hardware.job(settings_over(settings, record)?, &checkpoint.model_files()?, record.model.fine_tunes);
    }
    if let Some(checkpoint) = newest(settings.checkpoint.pretrained())? {
        return Ok(PendingSetup::pretrained_job(settings, hardware, &checkpoint)?.0);
    }
    let source = settings.open_model()?;
    hardware.job(settings.clone(), &source.files, source.has_weights())
}

/// Some of a run's samples.
pub struct Preview {
    /// The model's tokenizer.
    pub files: ModelFiles,
    /// The run's data, as it was at those samples.
    pub data: Dataset,
    /// Their positions in the run.
    pub samples: Range<u64>,
}

impl Preview {
    /// The samples of `step` in the run of `settings`, be it past or to come. Without a step, an epoch from where
    /// `--load` goes on, or else from the start.
    pub fn new(settings: &Settings, ranks: usize, on_gpu: bool, step: Option<u64>) -> Result<Self> {
        let world = &World::alone();
        let hardware = Hardware { ranks, on_gpu };
        let hasher = &mut ranks::hasher(world, settings.data.cache_folder());
        let (command, checkpoints, is_pretrained) = if step.is_some()
            || settings.checkpoint.load.is_some()
            || settings.checkpoint.pretrained().is_some()
        {
            let (command, start_point, _) = decide(settings, Search::AlsoRuns, hardware, world, hasher)?;
            (command, start_point.checkpoints(&settings.checkpoint), start_point.from == Some(FolderFlag::Pretrained))
        } else {
            (Command::new(settings, hardware, false, hasher)?, Vec::new(), false)
        };
        let newest = checkpoints.first().map(|path| RunCheckpoint::open(path)).transpose()?;
        let pending = match (&newest, step) {
            (None, _) => PendingSetup::fresh(&command, world)?,
            (Some(newest), _) if is_pretrained => PendingSetup::pretrained(&command, newest, None, world)?,
            (Some(newest), Some(step)) if step <= newest.lineage.step() => {
                return Self::of_past_step(&command, &checkpoints, newest, step, hasher);
            }
            (Some(newest), _) => PendingSetup::resumed(&command, newest, world)?,
        };
        let setup = pending.open(&command, world, hasher)?;
        let first = setup.position.samples;
        let samples = step.map_or(first..first + setup.data.train.samples(), |step| setup.schedule.samples(step));
        Ok(Self::of(setup, samples))
    }

    /// Any checkpoint that was saved between the same two changes knows the step, if it is opened without changes.
    fn of_past_step(
        command: &Command,
        checkpoints: &[PathBuf],
        newest: &RunCheckpoint,
        step: u64,
        hasher: &mut Hasher,
    ) -> Result<Self> {
        let record = newest.record()?;
        let unknown = || {
            Error::invalid(format_args!(
                "the run's data or batch size has changed since step {step}, and no checkpoint from before that is left \
                 in this folder; give the flags that the run had then, without --load and --save"
            ))
        };
        let index = record.phases.iter().rposition(|phase| phase.step < step).ok_or_else(unknown)?;
        let phase = record.phases[index];
        let end = record.phases.get(index + 1).unwrap_or(&record.position).samples;
        let is_of_phase =
            |checkpoint: &RunCheckpoint| checkpoint.record().is_ok_and(|record| record.phases.last() == Some(&phase));
        let checkpoint = checkpoints
            .iter()
            .filter_map(|path| RunCheckpoint::open(path).ok())
            .find(is_of_phase)
            .ok_or_else(unknown)?;

        // The given data flags say where the files lie now, if they are the same files.
        let saved = checkpoint.record()?;
        let kept: &[&str] = if saved.is_of_first_release() {
            &["data_cache_path", "data_path", "mock_data", "split", "pack", "json_key"]
        } else if command.inputs.train_id() == saved.data {
            &["data_cache_path", "data_path"]
        } else {
            &["data_cache_path"]
        };
        let settings = command.settings.only(kept)?;
        let world = &World::alone();
        let command = Command::new(&settings, command.hardware, false, hasher)?;
        let setup = PendingSetup::resumed(&command, &checkpoint, world)?.open(&command, world, hasher)?;
        let [first, next] = [step - 1, step].map(|step| setup.schedule.batch_sizes.samples_after(phase, step));
        Ok(Self::of(setup, first..end.min(next)))
    }

    fn of(setup: Setup, samples: Range<u64>) -> Self {
        Self { files: setup.files, data: setup.data.train, samples }
    }
}
