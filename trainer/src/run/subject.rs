//! Which weights and which data the flags of `eval` stand for. Nothing is saved or locked.

use std::path::PathBuf;

use flatshard_collectives::World;
use flatshard_data::hashes::Hasher;
use flatshard_data::{Data, DataOptions, Start};
use flatshard_kernels::{Result, ensure};

use super::choice::Place;
use super::command::{Command, Hardware, fetch_weights};
use super::setup::{Draft, Weights};
use super::start::{decide, read_on_all};
use super::stored::Stored;
use crate::ranks::while_busy;
use crate::settings::{DataSettings, Settings};
use crate::validation::Validation;
use crate::{Job, model_config, ranks};

/// Where the weights lie.
pub(crate) enum SubjectWeights {
    Checkpoint(PathBuf),
    Folder(PathBuf),
    Random,
}

/// What an evaluation is of.
pub(crate) struct Subject {
    pub job: Job,
    pub weights: SubjectWeights,
    /// The steps that the weights have behind them in their run.
    pub step: u64,
    pub validation: Validation,
}

impl Subject {
    /// The weights are those that `train` would start from with these flags, except that `--load` always counts. Collective.
    pub fn new(settings: &Settings, world: &World) -> Result<Self> {
        let hardware =
            Hardware { ranks: settings.engine.world(world)?.size(), on_gpu: settings.engine.device.gpus()? > 0 };
        let hasher = &mut ranks::hasher(world, settings.data.cache_folder());
        let flags = &settings.checkpoint;
        let (command, path, is_pretrained) = match flags.resumed() {
            Some(load) if flags.save.is_none() => {
                (Command::new(settings, hardware, true, hasher)?, Some(load.clone()), false)
            }
            _ => {
                let (command, choice, _) = decide(settings, hardware, world, hasher)?;
                (command, choice.checkpoints(flags).into_iter().next(), choice.from == Some(Place::Pretrained))
            }
        };
        let stored = path.map(|path| read_on_all(&path, world)).transpose()?;
        let draft = match &stored {
            None => Draft::fresh(&command, world)?,
            Some(stored) if is_pretrained || stored.record().is_err() => {
                Draft::pretrained(&command, stored, None, world)?
            }
            Some(stored) => Draft::resumed(&command, stored, world)?,
        };
        let (data, samples) = open_data(&draft, &command, world, hasher)?;
        let job = Job { only_evaluates: true, longest_sample: data.longest, ..draft.job.clone() };
        for line in &data.summary {
            tracing::info!("read {line}");
        }

        let is_limited =
            settings.is_given("--eval-iters") || samples == Samples::OfTheRun || job.settings.data.mock_data;
        let batches = if is_limited { job.settings.watch.eval_iters.into() } else { u64::MAX };
        ensure!(batches > 0, "--eval-iters is 0, so nothing would be evaluated; give it a number of batches");
        if samples == Samples::OfTheRun && data.validation.is_none() {
            tracing::info!("the run has no validation data, so this is its loss on what it trains on");
        }
        let evaluated = data.validation.unwrap_or_else(|| data.train.restarted());
        let validation = Validation::new(&evaluated, batches, job.global_batch_size() as u64);

        let weights = match &draft.weights {
            Weights::Pretrained(stored) | Weights::Resumed(stored) => SubjectWeights::Checkpoint(stored.path().into()),
            Weights::Model(source) => match fetch_weights(source, world, hasher)? {
                Some((folder, _)) => SubjectWeights::Folder(folder),
                None => SubjectWeights::Random,
            },
        };
        Ok(Self { job, weights, step: stored.as_ref().map_or(0, |stored| stored.lineage.step()), validation })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Samples {
    /// What a saved run evaluates itself on.
    OfTheRun,
    Named,
}

/// Data that the command names, and that is not the saved run's own, has nothing to do with that run's position.
fn open_data(draft: &Draft, command: &Command, world: &World, hasher: &mut Hasher) -> Result<(Data, Samples)> {
    let given = &command.settings.data;
    let run: Option<&Stored> = if let Weights::Resumed(stored) = draft.weights { Some(stored) } else { None };
    let record = run.map(Stored::record).transpose()?;
    let is_of_run = record.is_some_and(|record| {
        // Version 0.1.0 saved no paths, so its runs are given their data and split again.
        let is_given_again = record.counted.is_some() && given.split.is_some();
        let has_same_data = !given.is_given() || is_given_again || command.inputs.train_id() == record.data;
        has_same_data && (given.valid_data_path.is_empty() || command.inputs.validation_id() == record.validation_data)
    });
    if is_of_run {
        draft.check_has_data()?;
        return Ok((draft.open(command, world, hasher)?.data, Samples::OfTheRun));
    }

    let settings = &draft.job.settings;
    let mut named = DataSettings {
        data_path: given.data_path.clone(),
        mock_data: given.mock_data,
        split: given.split,
        valid_data_path: given.valid_data_path.clone(),
        ..settings.data.clone()
    };
    let mut inputs = command.inputs.clone();
    if inputs.keep_only_validation() {
        named.split = None;
        named.mock_data = false;
    } else {
        draft.check_has_data()?;
    }
    let options = DataOptions { settings: &named, ..model_config::data_options(settings, &draft.files)? };
    let open = || Data::open_at(Start::Fresh, &inputs, options);
    Ok((while_busy(world, "tokenising the data", open)?, Samples::Named))
}
