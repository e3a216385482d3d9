//! Which weights and which data the flags of `eval` stand for. Nothing is saved or locked.

use flatshard_collectives::World;
use flatshard_data::hashes::Hasher;
use flatshard_data::model::ModelFiles;
use flatshard_data::{Data, DataOptions, Start};
use flatshard_kernels::{Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::command::{Command, Hardware};
use super::folders::Search;
use super::pending::PendingSetup;
use super::start::{decide, read_on_all};
use super::start_point::FolderFlag;
use crate::ranks::while_busy;
use crate::settings::{DataSettings, Settings};
use crate::validation::Validation;
use crate::weights::WeightSources;
use crate::{Job, model_config, ranks};

/// What an evaluation is of.
pub(crate) struct EvalSetup {
    pub job: Job,
    pub files: ModelFiles,
    pub weights: WeightSources,
    pub reference_seed: u64,
    /// The steps that the weights have behind them in their run.
    pub step: u64,
    pub validation: Validation,
}

impl EvalSetup {
    /// The weights are those that `train` would start from with these flags, except that `--load` always counts, and only a
    /// folder that is named. Collective.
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
                // An unfinished run under `runs/` would be scored in place of the model that it began with.
                let (command, start_point, _) = decide(settings, Search::NamedFolders, hardware, world, hasher)?;
                (
                    command,
                    start_point.checkpoints(flags).into_iter().next(),
                    start_point.from == Some(FolderFlag::Pretrained),
                )
            }
        };
        let checkpoint = path.map(|path| read_on_all(&path, world)).transpose()?;
        let pending = match &checkpoint {
            None => PendingSetup::fresh(&command, world)?,
            Some(checkpoint) if is_pretrained || checkpoint.record().is_err() => {
                PendingSetup::pretrained(&command, checkpoint, None, world)?
            }
            Some(checkpoint) => PendingSetup::resumed(&command, checkpoint, world)?,
        };
        pending.job.check_has_rewards()?;
        let (data, samples) = open_data(&pending, &command, world, hasher)?;
        let mut job = Job { only_evaluates: true, ..pending.job.with_lengths_of(&data) };
        // Only training needs the mesh that a deterministic run has saved.
        job.settings.engine.take_mesh_of(&settings.engine);
        for line in &data.summary {
            tracing::info!("read {line}");
        }

        let is_limited =
            settings.is_given("--eval-iters") || samples == Samples::OfTheRun || job.settings.data.mock_data;
        let batches = if is_limited { job.settings.logging.eval_iters.into() } else { u64::MAX };
        ensure!(batches > 0, "--eval-iters is 0, so nothing would be evaluated; give it a number of batches");
        if samples == Samples::OfTheRun && data.validation.is_none() {
            tracing::info!("the run has no validation data, so this is its loss on what it trains on");
        }
        let evaluated = data.validation.unwrap_or_else(|| data.train.restarted());
        let validation = Validation::new(&evaluated, batches, &job);

        let (weights, _) = pending.fetch_weights(world, hasher)?;
        Ok(Self {
            job,
            files: pending.files.clone(),
            weights,
            reference_seed: pending.reference_seed(),
            step: checkpoint.as_ref().map_or(0, |checkpoint| checkpoint.lineage.step()),
            validation,
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Samples {
    /// What a saved run evaluates itself on.
    OfTheRun,
    Named,
}

/// Data that the command names, and that is not the saved run's own, has nothing to do with that run's position.
fn open_data(pending: &PendingSetup, command: &Command, world: &World, hasher: &mut Hasher) -> Result<(Data, Samples)> {
    let given = &command.settings.data;
    let record = pending.resumed_from().map(RunCheckpoint::record).transpose()?;
    let is_of_run = record.is_some_and(|record| {
        // Version 0.1.0 saved no paths, so its runs are given their data and split again.
        let is_given_again = record.is_of_first_release() && given.split.is_some();
        let has_same_data = !given.is_given() || is_given_again || command.inputs.train_id() == record.data;
        has_same_data && (given.valid_data_path.is_empty() || command.inputs.validation_id() == record.validation_data)
    });
    if is_of_run {
        pending.check_has_data()?;
        return Ok((pending.open(command, world, hasher)?.data, Samples::OfTheRun));
    }

    let settings = &pending.job.settings;
    let mut named = DataSettings {
        data_path: given.data_path.clone(),
        mock_data: given.mock_data,
        split: given.split,
        sample_order: if given.split.is_some() { given.sample_order } else { Default::default() },
        valid_data_path: given.valid_data_path.clone(),
        ..settings.data.clone()
    };
    let mut inputs = command.inputs.clone();
    if inputs.keep_only_validation() {
        named.split = None;
        named.mock_data = false;
    } else {
        pending.check_has_data()?;
    }
    let options = DataOptions { settings: &named, ..model_config::data_options(settings, &pending.files)? };
    let open = || Data::open_at(Start::Fresh, &inputs, options);
    Ok((while_busy(world, "tokenising the data", open)?, Samples::Named))
}
