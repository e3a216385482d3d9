//! Setting a job up: from its command line to a trainer with weights, and a folder to save to.

use std::path::Path;
use std::time::Instant;

use flatshard_checkpoints::Lineage;
use flatshard_collectives::World;
use flatshard_data::hashes::Hasher;
use flatshard_fsdp::Peers;
use flatshard_kernels::{Error, ErrorKind, Result, ensure};

use super::choice::{Choice, Place, choose};
use super::claim::Claim;
use super::command::{Command, Hardware};
use super::saving::Saving;
use super::setup::{Draft, Weights};
use super::space;
use super::stored::Stored;
use super::survey::{Folder, RUNS, Survey};
use crate::ranks::{on_first, while_busy};
use crate::settings::Settings;
use crate::trainer::Machine;
use crate::{Trainer, ranks};

/// A trainer at the step where its run goes on, and its saving if it saves. Nothing in the run's folder changes
/// before every check has passed, and that is for the caller to say, with [`Saving::begin`].
pub(crate) fn start(settings: &Settings, world: &World) -> Result<(Trainer, Option<Saving>)> {
    let flags = &settings.checkpoint;
    ensure!(
        !flags.finetune || flags.pretrained().is_some(),
        "--finetune needs weights: give --load, or --pretrained-checkpoint"
    );
    world.agree("the flags of the run", &shared_flags(settings))?;
    let hardware = Hardware { ranks: settings.engine.world(world)?.size(), on_gpu: settings.engine.device.gpus()? > 0 };
    let mut hasher = ranks::hasher(world, settings.data.cache_folder());
    let (command, choice, newest_saved) = decide(settings, hardware, world, &mut hasher)?;
    let mut start = Start { command, choice, newest_saved, world, hasher };

    let checkpoints = start.choice.checkpoints(flags);
    for (index, path) in checkpoints.iter().enumerate() {
        let started = read_on_all(path, world).and_then(|stored| start.from(Some(&stored)));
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

/// The command's choice, and the newest checkpoint in the folder that it saves to. Collective.
pub(super) fn decide<'a>(
    settings: &'a Settings,
    hardware: Hardware,
    world: &World,
    hasher: &mut Hasher,
) -> Result<(Command<'a>, Choice, Option<Lineage>)> {
    let mut survey = Survey::default();
    let may_resume = on_first(world, "looking for checkpoints", || {
        survey = Survey::new(settings)?;
        for stored in survey.candidates() {
            hasher.learn(&stored.hashes());
        }
        Ok(survey.candidates().next().is_some())
    })?;
    let command = Command::new(settings, hardware, may_resume, hasher)?;
    let (choice, newest_saved) = on_first(world, "choosing a checkpoint", || {
        let choice = choose(&command, &survey)?;
        let save_to = choice.save_to.as_ref().map(|place| place.path(&settings.checkpoint));
        let mut folders = survey.save.iter().chain(&survey.home).chain(&survey.unfinished);
        let folder = folders.find(|folder| save_to.as_ref().is_some_and(|path| folder.is(path)));
        Ok((choice, folder.and_then(Folder::lineage).cloned()))
    })?;
    Ok((command, choice, newest_saved))
}

/// Flags that decide which collective calls the ranks make. Folders go by whether they are given, since each node may
/// have its own path to them.
fn shared_flags(settings: &Settings) -> Vec<(String, String)> {
    let Settings { checkpoint, data, model, watch, .. } = settings;
    let given = [
        ("--model", model.model.is_some()),
        ("--data-path", !data.data_path.is_empty()),
        ("--valid-data-path", !data.valid_data_path.is_empty()),
        ("--mock-data", data.mock_data),
        ("--save", checkpoint.save.is_some()),
        ("--no-save", checkpoint.no_save),
        ("--load", checkpoint.load.is_some()),
        ("--load-fallback", checkpoint.load_fallback),
        ("--pretrained-checkpoint", checkpoint.pretrained().is_some()),
        ("--trace", watch.trace.is_some()),
    ];
    let given = given.map(|(flag, is_given)| (flag, if is_given { "given" } else { "not given" }.to_owned()));
    let exit_interval = checkpoint.exit_interval.map_or("not given".to_owned(), |steps| steps.to_string());
    let flags = given.into_iter().chain([("--exit-interval", exit_interval)]);
    flags.map(|(flag, value)| (flag.to_owned(), value)).collect()
}

/// All ranks get the same error, so that they fall back together.
pub(super) fn read_on_all(path: &Path, world: &World) -> Result<Stored> {
    let read = || {
        let stored = Stored::open(path)?;
        stored.model_files()?;
        if stored.record().is_ok_and(|record| record.counted.is_none()) {
            stored.data_position()?;
        }
        Ok(stored)
    };
    let peers = Peers::new(&world.channel("the start of the run")?);
    let stored = peers.together("the reading of a checkpoint", read())?;
    drop(peers);
    world.agree("the checkpoint to load", &[("its checksum".to_owned(), stored.checksum().to_owned())])?;
    Ok(stored)
}

struct Start<'a> {
    command: Command<'a>,
    choice: Choice,
    newest_saved: Option<Lineage>,
    world: &'a World,
    hasher: Hasher,
}

impl Start<'_> {
    fn from(&mut self, stored: Option<&Stored>) -> Result<(Trainer, Option<Saving>)> {
        let world = self.world;
        let draft = match stored {
            None => Draft::fresh(&self.command, world)?,
            Some(stored) if self.choice.from == Some(Place::Pretrained) => {
                Draft::pretrained(&self.command, stored, self.choice.named.clone(), world)?
            }
            Some(stored) => Draft::resumed(&self.command, stored, world)?,
        };
        draft.check_has_data()?;
        draft.check_logs_are_no_data()?;

        // The quick checks come before the data is tokenised and the weights are downloaded.
        let settings = &draft.job.settings;
        let machine = Machine::open(&draft.job, world)?;
        let folder = self.choice.save_to.as_ref().map(|place| place.path(&settings.checkpoint));
        let mut obstacle = None;
        if settings.saves() {
            let check = || {
                space::check_host_memory(&draft.job, machine.host_bytes_left)?;
                match world.rank() {
                    0 => space::check_folder(folder.as_deref().unwrap_or(RUNS.as_ref()), &draft.job),
                    _ => Ok(()),
                }
            };
            obstacle = while_busy(world, "checking the folder", check).err();
        }
        // A finished run needs no room.
        let is_finished = stored.is_some_and(|stored| stored.record().is_ok_and(|record| record.finished));
        if !is_finished && let Some(error) = obstacle.take() {
            return Err(error);
        }

        let mut setup = draft.open(&self.command, world, &mut self.hasher)?;
        let has_steps_left = setup.position.step < setup.course.train_iters;
        if let Some(error) = obstacle
            && has_steps_left
        {
            return Err(error);
        }
        let weights_folder = draft.fetch_weights(&mut setup, world, &mut self.hasher)?;
        if let (Weights::Resumed(_), Some(named)) = (&draft.weights, &self.choice.named) {
            setup.record.loaded = Some(named.clone());
        }
        let mut trainer = Trainer::build(setup, machine, world)?;
        match draft.weights {
            Weights::Model(_) => weights_folder.map_or(Ok(()), |folder| trainer.load_weights(&folder))?,
            Weights::Pretrained(stored) => {
                trainer.fsdp.load_checkpoint_weights(stored.path())?;
                tracing::info!("starting a new run from the weights of {}", stored.path().display());
            }
            Weights::Resumed(stored) => self.resume(&mut trainer, stored)?,
        }
        if !settings.saves() || !has_steps_left {
            return Ok((trainer, None));
        }
        let claim = Claim { folder, newest_saved: self.newest_saved.clone() };
        let saving = Saving::new(&trainer, claim, &self.hasher.results())?;
        Ok((trainer, Some(saving)))
    }

    fn resume(&self, trainer: &mut Trainer, stored: &Stored) -> Result<()> {
        let begun = Instant::now();
        trainer.fsdp.load::<serde::de::IgnoredAny>(stored.path())?;
        let seconds = begun.elapsed().as_secs_f64();
        let step = trainer.position.step;
        let path = stored.path().display();
        if step >= trainer.setup.course.train_iters {
            tracing::info!(
                "{path} is at the run's end, step {step}, so nothing is left to do; raise --train-iters or --epochs for more"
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
            && self.choice.save_to.is_none()
        {
            tracing::info!("{} gets no new steps, as there is no --save that names it", load.display());
        }
        for change in &trainer.setup.changes {
            tracing::info!("the run goes on differently: {change}");
        }
        Ok(())
    }
}
