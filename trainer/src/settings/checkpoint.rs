//! Flags about saving, stopping and resuming.

use std::path::PathBuf;

use super::heading;
use super::values::{count, positive};

/// Saving, stopping and resuming.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Saving checkpoints")]
pub struct CheckpointSettings {
    /// Save checkpoints here: on a timer, at the end, and before any stop; the same command goes on from them
    /// [default: a folder under runs/, for a run on your own data]
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,

    /// Keep nothing
    #[arg(long, conflicts_with_all = [
        "save", "save_interval", "save_interval_in_mins", "save_retain_interval", "keep_last", "keep_best", "post_save_command",
    ])]
    pub no_save: bool,

    /// Also save every so many steps
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub save_interval: Option<usize>,

    /// Save when so long has passed since the last save; later saves remove all but the newest of these [default: 10]
    #[arg(long, value_name = "MINUTES", value_parser = positive)]
    pub save_interval_in_mins: Option<f64>,

    /// Remove this run's older checkpoints, so that N remain [default: keep all but those of the timer]
    #[arg(long, value_name = "N", value_parser = count)]
    pub keep_last: Option<usize>,

    /// Save and keep the multiples of this many steps; of the others only --keep-last, or else 1, remain
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub save_retain_interval: Option<usize>,

    /// Save after each evaluation, and keep the N checkpoints with the lowest validation loss
    #[arg(long, value_name = "N", value_parser = count, num_args = 0..=1, default_missing_value = "1")]
    pub keep_best: Option<usize>,

    /// Run this through `sh -c` after each save, beside the training; $1 is the checkpoint's folder
    #[arg(long, value_name = "COMMAND")]
    pub post_save_command: Option<String>,

    /// Save and stop at the next multiple of this many steps
    #[arg(long, help_heading = heading::RESUMING, value_name = "STEPS", value_parser = count)]
    pub exit_interval: Option<usize>,

    /// Save and stop after the step in which this time runs out
    #[arg(long, help_heading = heading::RESUMING, value_name = "MINUTES", value_parser = positive)]
    pub exit_duration_in_mins: Option<f64>,

    /// Resume from the newest checkpoint in DIR, or from one step's folder, with its settings as the defaults; if DIR
    /// is also --save, it may be empty
    #[arg(long, help_heading = heading::RESUMING, value_name = "DIR")]
    pub load: Option<PathBuf>,

    /// If that checkpoint is damaged, take the newest whole one
    #[arg(long, help_heading = heading::RESUMING)]
    pub load_fallback: bool,

    /// Start a new run from this checkpoint's weights alone, unless the run has progress of its own
    #[arg(long, help_heading = heading::RESUMING, value_name = "DIR")]
    pub pretrained_checkpoint: Option<PathBuf>,

    /// Take --load as --pretrained-checkpoint
    #[arg(long, help_heading = heading::RESUMING)]
    pub finetune: bool,

    /// Megatron's, which is harmless as long as nothing is resumed.
    #[arg(long, hide = true)]
    pub(crate) no_load_optim: bool,
}

impl CheckpointSettings {
    /// Whether any flag asks for checkpoints.
    pub(super) fn asks_to_save(&self) -> bool {
        let counts = [self.save_interval, self.keep_last, self.save_retain_interval, self.keep_best];
        self.save.is_some()
            || counts.iter().any(Option::is_some)
            || self.save_interval_in_mins.is_some()
            || self.post_save_command.is_some()
    }

    /// How many of the newest checkpoints stay, if any flag limits that.
    pub(crate) fn last_to_keep(&self) -> Option<usize> {
        self.keep_last.or(self.save_retain_interval.map(|_| 1))
    }

    /// The folder to resume from.
    pub(crate) fn resumed(&self) -> Option<&PathBuf> {
        let load_is_pretrained = self.finetune && self.pretrained_checkpoint.is_none();
        if load_is_pretrained { None } else { self.load.as_ref() }
    }

    /// The folder to take weights from, if there is nothing to resume.
    pub(crate) fn pretrained(&self) -> Option<&PathBuf> {
        match &self.pretrained_checkpoint {
            Some(folder) => Some(folder),
            None if self.finetune => self.load.as_ref(),
            None => None,
        }
    }
}
