//! Setting a job up: from its command line to a trainer with weights, and a folder to save to.

use std::path::Path;
use std::time::Instant;

use flatshard_checkpoints::Lineage;
use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldInternals};
use flatshard_data::hashes::Hasher;
use flatshard_fsdp::Peers;
use flatshard_kernels::{Error, ErrorKind, Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::checkpointer::Checkpointer;
use super::command::{Command, Hardware};
use super::folders::{Folder, RUNS, RunFolders, Search};
use super::pending::{PendingSetup, Weights};
use super::record::Record;
use super::save_folder::SaveFolder;
use super::start_point::{FolderFlag, StartPoint, choose};
use super::{changes, space};
use crate::rank_device::RankDevice;
use crate::ranks::{on_rank_zero, while_busy};
use crate::settings::Settings;
use crate::weights::WeightSources;
use crate::{Trainer, ranks};

/// A trainer at the step where its run goes on, and its saving if it saves. Nothing in the run's folder changes
/// before every check has passed, and that is for the caller to say, with [`Checkpointer::begin`].
pub(crate) fn start(settings: &Settings, world: &World) -> Result<(Trainer, Option<Checkpointer>)> {
    let flags = &settings.checkpoint;
    ensure!(
        !flags.finetune || flags.pretrained().is_some(),
        "--finetune needs weights: give --load, or --pretrained-checkpoint"
    );
    world.agree("the flags of the run", &shared_flags(settings))?;
    let hardware = Hardware { ranks: settings.engine.world(world)?.size(), on_gpu: settings.engine.device.gpus()? > 0 };
    let mut hasher = ranks::hasher(world, settings.data.cache_folder());
    let (command, start_point, newest_saved) = decide(settings, Search::AlsoRuns, hardware, world, &mut hasher)?;
    let mut start = Start { command, start_point, newest_saved, world, hasher };

    let checkpoints = start.start_point.checkpoints(flags);
    for (index, path) in checkpoints.iter().enumerate() {
        let started = read_on_all(path, world).and_then(|checkpoint| start.from(Some(&checkpoint)));
        match (started, checkpoints.get(index + 1)) {
            (Err(error), Some(older)) if error.kind() == ErrorKind::DamagedCheckpoint => {
                if !flags.load_fallback {
                    let remedy = format!("--load-fallback goes back to {}", older.display());
                    return Err(Error::new(error.kind(), format_args!("{error}; {remedy}")));
                }
                tracing::info!("{error}; falling back to {}", older.display());
            }
            (started, _) => return started,
        }
    }
    start.from(None)
}

/// Where the command starts, and the newest checkpoint in the folder that it saves to. Collective.
pub(super) fn decide<'a>(
    settings: &'a Settings,
    search: Search,
    hardware: Hardware,
    world: &World,
    hasher: &mut Hasher,
) -> Result<(Command<'a>, StartPoint, Option<Lineage>)> {
    let mut folders = RunFolders::default();
    let may_resume = on_rank_zero(world, "looking for checkpoints", || {
        folders = RunFolders::new(settings, search)?;
        for checkpoint in folders.candidates() {
            hasher.learn(&checkpoint.hashes());
        }
        Ok(folders.candidates().next().is_some())
    })?;
    let command = Command::new(settings, hardware, may_resume, hasher)?;
    let (start_point, newest_saved) = on_rank_zero(world, "choosing a checkpoint", || {
        let start_point = choose(&command, &folders)?;
        let save_to = start_point.save_to.as_ref().map(|place| place.path(&settings.checkpoint));
        let mut writable = folders.save.iter().chain(&folders.home).chain(&folders.unfinished);
        let folder = writable.find(|folder| save_to.as_ref().is_some_and(|path| folder.is(path)));
        Ok((start_point, folder.and_then(Folder::lineage).cloned()))
    })?;
    Ok((command, start_point, newest_saved))
}

/// Flags that decide which collective calls the ranks make. Folders go by whether they are given, since each node may
/// have its own path to them.
fn shared_flags(settings: &Settings) -> Vec<(String, String)> {
    let Settings { checkpoint, data, model, lora, logging, .. } = settings;
    let given = [
        ("--model", model.model.is_some()),
        ("--adapter", lora.adapter.is_some()),
        ("--data-path", !data.data_path.is_empty()),
        ("--valid-data-path", !data.valid_data_path.is_empty()),
        ("--mock-data", data.mock_data),
        ("--save", checkpoint.save.is_some()),
        ("--no-save", checkpoint.no_save),
        ("--load", checkpoint.load.is_some()),
        ("--load-fallback", checkpoint.load_fallback),
        ("--pretrained-checkpoint", checkpoint.pretrained().is_some()),
        ("--trace", logging.trace.is_some()),
    ];
    let given = given.map(|(flag, is_given)| (flag, if is_given { "given" } else { "not given" }.to_owned()));
    let exit_interval = checkpoint.exit_interval.map_or("not given".to_owned(), |steps| steps.to_string());
    let flags = given.into_iter().chain([("--exit-interval", exit_interval)]);
    flags.map(|(flag, value)| (flag.to_owned(), value)).collect()
}

/// All ranks get the same error, so that they fall back together.
pub(super) fn read_on_all(path: &Path, world: &World) -> Result<RunCheckpoint> {
    let read = || {
        let checkpoint = RunCheckpoint::open(path)?;
        checkpoint.model_files()?;
        if checkpoint.record().is_ok_and(Record::is_complete) {
            checkpoint.data_position()?;
        }
        Ok(checkpoint)
    };
    let peers = Peers::new(&world.channel("the start of the run")?);
    let checkpoint = peers.all_or_error("the reading of a checkpoint", read())?;
    drop(peers);
    world.agree("the checkpoint to load", &[("its checksum".to_owned(), checkpoint.checksum().to_owned())])?;
    Ok(checkpoint)
}

struct Start<'a> {
    command: Command<'a>,
    start_point: StartPoint,
    newest_saved: Option<Lineage>,
    world: &'a World,
    hasher: Hasher,
}

impl Start<'_> {
    fn from(&mut self, checkpoint: Option<&RunCheckpoint>) -> Result<(Trainer, Option<Checkpointer>)> {
        let world = self.world;
        let pending = match checkpoint {
            None => PendingSetup::fresh(&self.command, world)?,
            Some(checkpoint) if self.start_point.from == Some(FolderFlag::Pretrained) => {
                PendingSetup::pretrained(&self.command, checkpoint, self.start_point.named.clone(), world)?
            }
            Some(checkpoint) => PendingSetup::resumed(&self.command, checkpoint, world)?,
        };
        pending.check_can_train()?;

        // The quick checks come before the data is tokenised and the weights are downloaded.
        let settings = &pending.job.settings;
        let rank_device = RankDevice::open(&pending.job, world)?;
        let folder = self.start_point.save_to.as_ref().map(|place| place.path(&settings.checkpoint));
        let mut obstacle = None;
        if settings.saves() {
            let check = || {
                space::check_host_memory(&rank_device)?;
                match world.rank() {
                    0 => space::check_folder(folder.as_deref().unwrap_or(RUNS.as_ref()), &pending.job, &pending.files),
                    _ => Ok(()),
                }
            };
            obstacle = while_busy(world, "checking the folder", check).err();
        }
        // A finished run needs no room, and no rewards.
        let is_finished = checkpoint.is_some_and(|checkpoint| checkpoint.record().is_ok_and(|record| record.finished));
        obstacle = pending.job.check_has_rewards().err().or(obstacle);
        if !is_finished && let Some(error) = obstacle.take() {
            return Err(error);
        }

        let mut setup = pending.open(&self.command, world, &mut self.hasher)?;
        let has_steps_left = setup.position.step < setup.schedule.train_iters;
        if let Some(error) = obstacle
            && has_steps_left
        {
            return Err(error);
        }
        let (sources, hash) = pending.fetch_weights(world, &mut self.hasher)?;
        setup.record.model.weights = hash.or(setup.record.model.weights);
        if let (Some(_), Some(named)) = (pending.resumed_from(), &self.start_point.named) {
            setup.record.loaded = Some(named.clone());
        }
        let mut trainer = Trainer::build(setup, rank_device, world)?;
        trainer.load_reference(&sources.reference)?;
        match pending.weights {
            Weights::Model(_) => trainer.load_weights(&sources)?,
            Weights::Pretrained(checkpoint) => {
                trainer.load_weights(&sources)?;
                tracing::info!("starting a new run from the weights of {}", checkpoint.path().display());
            }
            Weights::Resumed(checkpoint) => {
                trainer.load_weights(&WeightSources { checkpoint: None, ..sources })?;
                self.resume(&mut trainer, checkpoint)?;
            }
        }
        if !settings.saves() || !has_steps_left {
            return Ok((trainer, None));
        }
        let save_folder = SaveFolder { folder, newest_saved: self.newest_saved.clone() };
        let checkpointer = Checkpointer::new(&trainer, save_folder, &self.hasher.results())?;
        Ok((trainer, Some(checkpointer)))
    }

    fn resume(&self, trainer: &mut Trainer, checkpoint: &RunCheckpoint) -> Result<()> {
        let begun = Instant::now();
        trainer.fsdp.load::<serde::de::IgnoredAny>(checkpoint.path())?;
        let seconds = begun.elapsed().as_secs_f64();
        let step = trainer.position.step;
        let path = checkpoint.path().display();
        if step >= trainer.setup.schedule.train_iters {
            tracing::info!(
                "{path} is at the run's end, step {step}, so nothing is left to do; for more, give the run to --load \
                 and raise --train-iters or --epochs"
            );
            return Ok(());
        }
        tracing::info!("resuming after step {step}, from {path} (read in {seconds:.2} s)");
        if let Some(pretrained) = self.command.settings.checkpoint.pretrained() {
            tracing::info!("the run has progress of its own, so it takes no weights from {}", pretrained.display());
        }
        let flags = &trainer.setup.job.settings;
        if let Some(load) = flags.checkpoint.resumed()
            && flags.saves()
            && self.start_point.save_to.is_none()
        {
            tracing::info!("{} gets no new steps, as there is no --save that names it", load.display());
        }
        for change in changes::describe(checkpoint, &trainer.setup)? {
            tracing::info!("the run goes on differently: {change}");
        }
        Ok(())
    }
}
