//! `flatshard checkpoint import | average | strip | diff`.

use std::path::PathBuf;

use clap::Arg;
use flatshard_checkpoints::{Saved, average, diff, weights_only};
use flatshard_kernels::{Error, Result};
use indicatif::HumanBytes;

use super::output::{note, say};
use super::train;

const IMPORT_EXAMPLES: &str = "\
It takes every flag of `flatshard train`, and so Megatron's model flags in place of --model.

Example:
  flatshard checkpoint import outputs/checkpoint/step-500 run --model meta-llama/Llama-3.1-8B";

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Make a run's folder from a checkpoint of FSDP2, torchtitan or Megatron-FSDP
    #[command(after_help = IMPORT_EXAMPLES, mut_args(hide_unless_about_the_model))]
    Import {
        /// A folder of torch.distributed.checkpoint, or Megatron's --save for its newest
        source: PathBuf,
        /// The run's folder to write
        out: PathBuf,
        #[command(flatten)]
        train: Box<train::Args>,
    },
    /// Write a checkpoint with the mean of some checkpoints' weights
    Average {
        /// The run's folder to write
        out: PathBuf,
        /// Steps' folders, or runs' folders for their newest checkpoints
        #[arg(required = true)]
        dirs: Vec<PathBuf>,
    },
    /// Write a copy of a checkpoint that has only its weights
    Strip {
        /// A run's folder, for its newest checkpoint, or one step's folder
        dir: PathBuf,
        /// The run's folder to write
        out: PathBuf,
    },
    /// Show how far each tensor and setting differs between two checkpoints
    Diff {
        /// A run's folder, for its newest checkpoint, or one step's folder
        a: PathBuf,
        /// The same
        b: PathBuf,
        /// Print JSON, with the tensors that are equal too
        #[arg(long)]
        json: bool,
    },
}

fn hide_unless_about_the_model(arg: Arg) -> Arg {
    if arg.is_positional() || arg.get_help_heading() == Some("Model") { arg } else { arg.hide(true) }
}

pub(super) fn run(command: Command) -> Result<()> {
    let wrote = |saved: Saved| say(format_args!("wrote {} ({})", saved.path.display(), HumanBytes(saved.bytes)));
    match command {
        Command::Import { source, out, train } => {
            let imported = flatshard_trainer::import(&train.settings, &source, &out)?;
            for line in &imported.notes {
                note(line);
            }
            let (what, flag) = match imported.has_optimizer {
                true => ("weights and AdamW's moments", "--load"),
                false => ("weights, and no optimizer", "--pretrained-checkpoint"),
            };
            let size = HumanBytes(imported.bytes);
            say(format_args!("wrote {} ({size}): {what}, from {}'s names", imported.path.display(), imported.layout));
            note(format_args!(
                "`flatshard train {flag} {}` goes on from it, with the run's other flags",
                out.display()
            ));
        }
        Command::Average { out, dirs } => wrote(average(&out, &dirs)?),
        Command::Strip { dir, out } => wrote(weights_only(&dir, &out)?),
        Command::Diff { a, b, json } => {
            let diff = diff(&a, &b)?;
            say(if json { serde_json::to_string_pretty(&diff).map_err(Error::invalid)? } else { diff.to_string() });
        }
    }
    Ok(())
}
