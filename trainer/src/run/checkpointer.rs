//! A run's checkpoints while it trains: when one is due, what goes into it, and which stay.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use flatshard_checkpoints as format;
use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::hf::ADAPTER_CONFIG;
use flatshard_data::hashes::Hashed;
use flatshard_fsdp::{SaveOptions, lineage, retention};
use flatshard_kernels::{Error, Result};
use indicatif::{HumanBytes, HumanDuration};
use serde::{Deserialize, Serialize};

use super::hook::PostSaveHook;
use super::record::{DATA_FILE, HASHES_FILE, Record};
use super::save_folder::SaveFolder;
use super::space;
use crate::Trainer;
use crate::ranks::while_busy;
use crate::settings::CheckpointSettings;

const DEFAULT_TIMER: Duration = Duration::from_secs(600);
/// Someone may free the disk, so a save that failed is tried again this soon.
const RETRY_AFTER: Duration = Duration::from_secs(60);
/// After so many failures in a row, more training would only be lost too.
const MAX_FAILURES: usize = 3;

/// Why a step is saved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum SaveKind {
    /// The user asked for this step, or the run ends with it.
    Persistent,
    /// The timer ran out, or the step may be among the best.
    Temporary,
}

/// What one rank knows after a step. Clocks and disks differ, so the ranks act only on what they have told each other.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(crate) struct SaveStatus {
    pub is_writing: bool,
    pub timer_is_due: bool,
}

pub(crate) struct Checkpointer {
    save_folder: SaveFolder,
    folder: PathBuf,
    flags: CheckpointSettings,
    record: Record,
    /// With the files that every checkpoint has.
    options: SaveOptions,
    checkpoint_bytes: u64,
    hook: Option<PostSaveHook>,
    /// When the last save ended.
    timer: Instant,
    /// The step that is being written.
    writing: Option<u64>,
    /// The newest step that needs no save.
    safe_step: u64,
    newest: Option<PathBuf>,
    /// Whether this job has saved a step that `--keep-best` can keep.
    keeps_a_best: bool,
    /// How many saves in a row have failed, and why the last one did.
    failures: usize,
    failure: Option<Error>,
}

impl Checkpointer {
    pub(super) fn new(trainer: &Trainer, save_folder: SaveFolder, hashes: &[Hashed]) -> Result<Self> {
        let setup = &trainer.setup;
        let flags = setup.job.settings.checkpoint.clone();
        let mut options = SaveOptions::new().keep_best(flags.keep_best.unwrap_or(0));
        if let Some(steps) = flags.save_retain_interval {
            options = options.keep_every(steps as u64);
        }
        if let Some(count) = flags.last_to_keep() {
            options = options.keep_last(count);
        }
        options = setup.record.milestones.iter().copied().fold(options, SaveOptions::keep_step);
        let mut hook = None;
        if trainer.world.rank() == 0 {
            options = setup.files.contents().fold(options, |options, (name, bytes)| options.file(name, bytes));
            options = options.file(HASHES_FILE, serde_json::to_vec(hashes).map_err(Error::invalid)?);
            if let Some(lora) = &setup.job.lora {
                options =
                    options.file(ADAPTER_CONFIG, format!("{:#}\n", setup.base_model.adapter_config(lora).to_json()));
            }
            hook = flags.post_save_command.clone().map(PostSaveHook::start).transpose()?;
        }
        Ok(Self {
            save_folder,
            folder: PathBuf::new(),
            flags,
            record: setup.record.clone(),
            options,
            checkpoint_bytes: space::checkpoint_bytes(&setup.job, &setup.files)?,
            hook,
            timer: Instant::now(),
            writing: None,
            safe_step: trainer.position.step,
            newest: None,
            keeps_a_best: false,
            failures: 0,
            failure: None,
        })
    }

    /// Takes the folder, and says what will be saved there. Collective.
    pub fn begin(&mut self, trainer: &mut Trainer) -> Result<()> {
        self.folder = self.save_folder.take(trainer)?;
        self.timer = Instant::now();
        if trainer.world.rank() == 0 {
            self.announce(trainer.position.step..trainer.setup.schedule.train_iters);
        }
        Ok(())
    }

    fn announce(&self, steps: Range<u64>) {
        let room = space::room(&self.folder, self.checkpoint_bytes);
        let timer = match room.without_temporary {
            0 | 1 => "the disk has room for only one, so the timer waits for more".to_owned(),
            _ => format!("every {}", HumanDuration(self.timer_interval())),
        };
        let bytes = HumanBytes(self.checkpoint_bytes);
        tracing::info!("saving: to {}, {bytes} each; at the end, and {timer}", self.folder.display());

        let saves = |interval: Option<usize>| {
            interval.map_or(0, |interval| steps.end / interval as u64 - steps.start / interval as u64)
        };
        let milestones = saves(self.flags.save_retain_interval);
        // An older checkpoint goes only once a newer one is whole.
        let present = format::list(&self.folder).map_or(0, |paths| paths.len());
        let most = self.flags.last_to_keep().map_or(u64::MAX, |count| (count + 1).saturating_sub(present) as u64);
        let needed = milestones + saves(self.flags.save_interval).min(most);
        if needed > room.now {
            tracing::info!(
                "the run will need room for {needed} more checkpoints, and the disk has it for {}; free some, or keep \
                 fewer with --keep-last",
                room.now
            );
        }
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The last checkpoint that this job committed.
    pub fn newest(&self) -> Option<&Path> {
        self.newest.as_deref()
    }

    /// Whether the last step's evaluation must come before its save.
    pub fn needs_validation_loss(&self) -> bool {
        self.flags.keep_best.is_some()
    }

    pub fn status(&mut self, trainer: &Trainer) -> SaveStatus {
        let wait = if self.failures > 0 { self.timer_interval().min(RETRY_AFTER) } else { self.timer_interval() };
        let mut timer_is_due = trainer.world.rank() == 0 && self.writing.is_none() && self.timer.elapsed() >= wait;
        if timer_is_due && !self.has_room_for_temporary() {
            self.timer = Instant::now();
            timer_is_due = false;
        }
        SaveStatus { is_writing: trainer.fsdp.is_saving(), timer_is_due }
    }

    /// Why the step that was just taken should be saved, if it should. `status` is that of all ranks. Collective.
    pub fn save_kind(
        &mut self,
        trainer: &mut Trainer,
        status: SaveStatus,
        was_evaluated: bool,
    ) -> Result<Option<SaveKind>> {
        if !status.is_writing {
            self.wait_for_save(trainer)?;
        }
        let step = trainer.position.step;
        let intervals = [self.flags.save_interval, self.flags.save_retain_interval];
        if intervals.into_iter().flatten().any(|interval| step.is_multiple_of(interval as u64)) {
            return Ok(Some(SaveKind::Persistent));
        }
        let may_be_best = was_evaluated && self.needs_validation_loss();
        Ok((status.timer_is_due || may_be_best).then_some(SaveKind::Temporary))
    }

    /// Starts to save the step that was just taken, unless it is saved already. Collective.
    pub fn save(&mut self, trainer: &mut Trainer, save_kind: SaveKind, valid_loss: Option<f64>) -> Result<()> {
        let position = trainer.position;
        if position.step == self.safe_step || self.writing == Some(position.step) {
            return Ok(());
        }
        self.wait_for_save(trainer)?;
        let mut options = self.options.clone().temporary(save_kind == SaveKind::Temporary);
        if let Some(loss) = valid_loss {
            options = options.validation_loss(loss, trainer.setup.validation_id());
            self.keeps_a_best = self.flags.keep_best.is_some();
        }
        if trainer.world.rank() == 0 {
            let data = &trainer.setup.data.train;
            let json = while_busy(&trainer.world, "noting the place in the data", || {
                serde_json::to_vec(&data.position(position.samples))
            });
            options = self.with_retention(options).file(DATA_FILE, json.map_err(Error::invalid)?);
        }
        self.record.position = position;
        self.record.scheduler_state = self.record.scheduler_state.after(&trainer.setup.data.train, position.samples);
        self.record.finished = position.step >= trainer.setup.schedule.train_iters;
        self.writing = Some(position.step);
        match trainer.fsdp.save_with(&self.folder, &self.record, &options) {
            Ok(()) => Ok(()),
            Err(error) => self.note_failure(trainer, error),
        }
    }

    /// Waits until the last save is on the disk, and the user's command has seen it. Collective.
    pub fn finish(&mut self, trainer: &mut Trainer) -> Result<()> {
        let collected = self.wait_for_save(trainer).and_then(|()| self.failure.clone().map_or(Ok(()), Err));
        if let Some(hook) = self.hook.take() {
            let _busy = trainer.world.busy("running --post-save-command");
            hook.finish();
            // The command may have held some checkpoints back.
            if self.newest.is_some() && self.failures == 0 {
                let rules = retention(&self.with_retention(self.options.clone()));
                if let Err(error) = rules.apply(&Disk::default(), &self.folder, &lineage(&trainer.fsdp)) {
                    tracing::warn!("{error}");
                }
            }
        }
        collected
    }

    /// Whether the step that was just taken is on the disk or on its way there.
    pub fn covers(&self, trainer: &Trainer) -> bool {
        self.writing.unwrap_or(self.safe_step) == trainer.position.step
    }

    /// Waits for the save that is being written, if there is one.
    fn wait_for_save(&mut self, trainer: &mut Trainer) -> Result<()> {
        let saved = match trainer.fsdp.wait_for_save() {
            Ok(Some(saved)) => saved,
            Ok(None) => return Ok(()),
            Err(error) => return self.note_failure(trainer, error),
        };
        let bytes = HumanBytes(saved.bytes());
        let seconds = saved.duration().as_secs_f64();
        tracing::info!("saved step {} to {} ({bytes} in {seconds:.2} s)", saved.step(), saved.path().display());
        if let Some(hook) = &self.hook {
            hook.add(saved.step(), saved.path());
        }
        self.timer = Instant::now();
        self.writing = None;
        self.safe_step = saved.step();
        self.newest = Some(saved.path().to_owned());
        self.checkpoint_bytes = saved.bytes();
        self.failures = 0;
        self.failure = None;
        Ok(())
    }

    fn note_failure(&mut self, trainer: &Trainer, error: Error) -> Result<()> {
        self.timer = Instant::now();
        self.writing = None;
        self.failures += 1;
        if self.failures >= MAX_FAILURES || trainer.world.check().is_err() {
            return Err(error);
        }
        if trainer.world.rank() == 0 {
            tracing::warn!("{error}");
        }
        self.failure = Some(error);
        Ok(())
    }

    fn timer_interval(&self) -> Duration {
        let given = |minutes: f64| Duration::try_from_secs_f64(60.0 * minutes).unwrap_or(Duration::MAX);
        self.flags.save_interval_in_mins.map_or(DEFAULT_TIMER, given)
    }

    /// A save that nobody asked for must leave room for the last one.
    fn has_room_for_temporary(&self) -> bool {
        let room = space::room(&self.folder, self.checkpoint_bytes);
        room.now >= 1 && room.without_temporary >= 2
    }

    fn with_retention(&self, options: SaveOptions) -> SaveOptions {
        // The second is a way back from a spike that the newest has already seen, and so is the best.
        let by_default = if self.keeps_a_best { 1 } else { 2 };
        let wanted = self.flags.last_to_keep().unwrap_or(by_default) as u64;
        let fitting = space::room(&self.folder, self.checkpoint_bytes).without_temporary.saturating_sub(1);
        let options = options.keep_temporary(wanted.min(fitting).max(1) as usize);
        self.hook.iter().flat_map(PostSaveHook::pending_steps).fold(options, SaveOptions::keep_step)
    }
}
