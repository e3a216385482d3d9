//! `flatshard eval`.

use std::ffi::OsString;
use std::process::ExitCode;

use clap::Arg;
use flatshard_kernels::Result;

use super::train;

const EXAMPLES: &str = "\
It takes every flag of `flatshard train`.

Examples:
  flatshard eval --model HuggingFaceTB/SmolLM2-135M --data-path test.jsonl
      The loss of a model on all of a file.
  flatshard eval --load runs/demo
      The loss of a run's newest checkpoint on its own validation data.
  flatshard eval --load runs/demo --data-path 1 web.jsonl 1 code.jsonl --json
      Its loss on each of two other sources.";

#[derive(clap::Args)]
#[group(id = "eval")]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// Print a line of JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    train: train::Args,
}

pub(super) fn hide_unless_used(arg: Arg) -> Arg {
    const USED: &[&str] = &[
        "objective",
        "reward_command",
        "reward_field",
        "grpo_group_size",
        "max_new_tokens",
        "temperature",
        "completions",
        "json",
        "config_file",
        "nproc_per_node",
        "adapter",
        "offload",
        "gpu_memory",
        "load",
        "pretrained_checkpoint",
        "micro_batch_size",
        "global_batch_size",
        "device",
        "precision",
        "split",
        "valid_data_path",
        "eval_iters",
        "metrics",
    ];
    let is_used = ["Model", "Data"].contains(&arg.get_help_heading().unwrap_or_default())
        || USED.contains(&arg.get_id().as_str());
    if is_used { arg } else { arg.hide(true) }
}

/// `arguments` are those that `args` were parsed from, for the ranks.
pub(super) fn run(args: &Args, arguments: &[OsString]) -> Result<ExitCode> {
    train::on_each_rank(&args.train, arguments, |world| {
        flatshard_trainer::evaluate(&args.train.settings, args.json, world)
    })
}
