//! Flags about saving, stopping and resuming.

use std::path::PathBuf;

use super::values::{count, positive};

/// Saving, stopping and resuming.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "Checkpoints")]
pub struct CheckpointSettings {
    /// Save checkpoints here: at the end, at --save-interval, and on Ctrl-C, SIGTERM or SIGUSR1
    #[arg(long, value_name = "DIR")]
    pub save: Option<PathBuf>,

    /// Save every so many steps
    #[arg(long, value_name = "STEPS", value_parser = count, requires = "save")]
    pub save_interval: Option<usize>,

    /// Remove this run's older checkpoints, so that N remain [default: keep all]
    #[arg(long, value_name = "N", value_parser = count, requires = "save")]
    pub keep_last: Option<usize>,

    /// Resume from the newest checkpoint in DIR, or from one step's folder; if DIR is also --save, it may be empty
    #[arg(long, value_name = "DIR")]
    pub load: Option<PathBuf>,

    /// If that checkpoint is damaged, take the newest whole one
    #[arg(long)]
    pub load_fallback: bool,

    /// Take only the weights from --load, and start a new run at step 1
    #[arg(long, requires = "load")]
    pub finetune: bool,

    /// Save and stop at the next multiple of this many steps
    #[arg(long, value_name = "STEPS", value_parser = count)]
    pub exit_interval: Option<usize>,

    /// Save and stop after the step in which this time runs out
    #[arg(long, value_name = "MINUTES", value_parser = positive)]
    pub exit_duration_in_mins: Option<f64>,

    // Megatron's switches for what is always done.
    #[arg(long, hide = true)]
    async_save: bool,
    #[arg(long, hide = true)]
    exit_signal_handler: bool,
}
