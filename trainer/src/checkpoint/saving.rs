//! After each step: whether to save, and whether to stop.

use std::time::Instant;

use flatshard_fsdp::{Fsdp, SaveOptions};
use flatshard_kernels::Result;
use indicatif::HumanBytes;

use super::{Record, signals};
use crate::Trainer;
use crate::settings::{CheckpointSettings, Settings};

/// Why a rank wants to stop, as the ranks tell each other.
const SIGNAL: u8 = 1;
const TIME: u8 = 2;

pub(crate) struct Saving {
    flags: CheckpointSettings,
    record: Record,
    options: SaveOptions,
    begun: Instant,
}

impl Saving {
    /// For a trainer that was started with `command`, at the time `begun`. With `--save`, it catches signals from now on.
    pub fn new(trainer: &Trainer, command: &Settings, begun: Instant) -> Self {
        let flags = command.checkpoint.clone();
        let files = trainer.source.files.contents().filter(|_| trainer.world.rank() == 0);
        let options = files.fold(SaveOptions::new(), |options, (name, bytes)| options.file(name, bytes));
        let options = flags.keep_last.into_iter().fold(options, SaveOptions::keep_last);
        if flags.save.is_some() {
            signals::catch(trainer.world.rank() == 0);
        }
        Self { flags, record: Record::new(trainer, command), options, begun }
    }

    /// Starts a save if one is due. Returns whether the run ends here, in which case all is on the disk.
    pub fn after_step(&mut self, trainer: &mut Trainer) -> Result<bool> {
        let (step, last) = (trainer.position.step, trainer.course.train_iters);
        let is_multiple =
            |interval: Option<usize>| interval.is_some_and(|interval| step.is_multiple_of(interval as u64));
        let reason =
            self.agree_on_stop(trainer)?.or(is_multiple(self.flags.exit_interval).then_some("--exit-interval"));
        let ends = reason.is_some() || step >= last;
        if let Some(folder) = &self.flags.save {
            let is_due = ends || is_multiple(self.flags.save_interval);
            if is_due || !trainer.fsdp.is_saving() {
                finish_save(&mut trainer.fsdp)?;
            }
            if is_due {
                self.record.position = trainer.position;
                trainer.fsdp.save_with(folder, &self.record, &self.options)?;
            }
            if ends {
                finish_save(&mut trainer.fsdp)?;
            }
        }
        if let Some(reason) = reason.filter(|_| step < last) {
            let next = match &self.flags.save {
                Some(folder) => format!("--load {} goes on from here", folder.display()),
                None => "without --save, nothing was saved".to_owned(),
            };
            tracing::info!("stopped after step {step} of {last}, for {reason}; {next}");
        }
        Ok(ends)
    }

    /// A signal may reach one rank only, and clocks differ, so the ranks decide together.
    fn agree_on_stop(&self, trainer: &Trainer) -> Result<Option<&'static str>> {
        let minutes = self.flags.exit_duration_in_mins;
        if self.flags.save.is_none() && minutes.is_none() {
            return Ok(None);
        }
        let is_late = minutes.is_some_and(|minutes| self.begun.elapsed().as_secs_f64() >= 60.0 * minutes);
        let mine = [signals::caught().then_some(SIGNAL), is_late.then_some(TIME)];
        let all = trainer.world.exchange("the end of a step", &Vec::from_iter(mine.into_iter().flatten()))?.concat();
        Ok(all.iter().min().map(|&reason| if reason == SIGNAL { "a signal" } else { "--exit-duration-in-mins" }))
    }
}

fn finish_save(fsdp: &mut Fsdp) -> Result<()> {
    if let Some(saved) = fsdp.wait_for_save()? {
        let (path, bytes, seconds) =
            (saved.path().display(), HumanBytes(saved.bytes()), saved.duration().as_secs_f64());
        tracing::info!("saved step {} to {path} ({bytes} in {seconds:.2} s)", saved.step());
    }
    Ok(())
}
