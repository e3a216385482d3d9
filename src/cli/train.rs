//! `flatshard train`.

use std::ffi::OsString;
use std::process::ExitCode;
use std::time::Duration;

use flatshard_collectives::{SECRET_FOLDER, World, set_variable_before_threads};
use flatshard_kernels::Result;
use flatshard_trainer::settings::{Settings, heading};

use super::config_file::ConfigFile;
use super::launch::{Nodes, seconds, this_program};
use super::log;

pub(super) const EXAMPLES: &str = "\
Examples:
  flatshard train
      Train the built-in model on the built-in text.
  flatshard train --model HuggingFaceTB/SmolLM2-135M-Instruct --data-path chats.jsonl --epochs 3
      Fine-tune a model from the hub on chats. It saves under runs/, and the same command goes on after a stop.
  flatshard train --load run/step-00000500 --save run --iterations-to-skip 512-520
      Go back to before a loss spike, and pass over the steps that caused it.
  flatshard train --model config.json --data-path 0.7 web.npy 0.3 code.npy --nproc-per-node 8 \\
      --seq-length 2048 --micro-batch-size 4 --global-batch-size 256 --train-iters 10000 --split 99,1
      Train from scratch on a blend, on eight GPUs.";

/// All that `-h` shows, so that it fits on a screen.
pub(super) const COMMON_FLAGS: &str = "\
Common flags:
  --model <MODEL>                A Hugging Face folder or hub name, or a config.json
  --lora-rank <RANK>             Train adapters of this rank on the frozen model
  --data-path <PATH>...          Files or folders of text, chats or tokens
  --split <SHARES>               Shares of training and validation, such as 98,2
  --seq-length <TOKENS>          The most tokens in a sample
  --global-batch-size <SAMPLES>  Samples in a step, on all ranks together
  --epochs <EPOCHS>              Passes over the data
  --train-iters <STEPS>          Steps of the whole run, instead of --epochs
  --lr <LR>                      The highest learning rate
  --precision <PRECISION>        fp32, bf16, fp16 or fp8
  --nproc-per-node <N>           Ranks to start on this node, one for each GPU
  --save <DIR>                   Where checkpoints go; the same command goes on from them
  --load <DIR>                   Resume from the newest checkpoint there
  --metrics <FILE>               Write one line of JSON for each step
  --config <FILE>                Read flags from a TOML file

Example:
  flatshard train --model HuggingFaceTB/SmolLM2-135M-Instruct --data-path chats.jsonl --epochs 3

`flatshard train --help` has all flags, with their defaults.";

#[derive(clap::Args)]
pub(super) struct Args {
    #[command(flatten)]
    config: ConfigFile,
    #[command(flatten)]
    pub settings: Settings,
    /// Ranks to start on this node; under a launcher that starts more than one there, leave it out [default: 1; 2 for the built-in model on a CPU]
    #[arg(long, help_heading = heading::RANKS, value_name = "N", alias = "nproc_per_node")]
    nproc_per_node: Option<usize>,
    /// How long to wait for a rank or a node [default: 300]
    #[arg(long, help_heading = heading::RANKS, value_name = "SECONDS", value_parser = seconds)]
    timeout: Option<Duration>,
    #[command(flatten)]
    pub nodes: Nodes,
}

impl Args {
    /// The ranks of all nodes, or the pretended ones.
    pub fn ranks(&self, on_gpu: bool) -> usize {
        self.settings.engine.pretend_world.unwrap_or(self.ranks_per_node(on_gpu).saturating_mul(self.nodes.count()))
    }

    pub fn ranks_per_node(&self, on_gpu: bool) -> usize {
        let Settings { checkpoint, model, engine, .. } = &self.settings;
        let has_model =
            model.model.is_some() || checkpoint.load.is_some() || checkpoint.pretrained_checkpoint.is_some();
        let is_demonstration = !on_gpu && !has_model && engine.pretend_world.is_none();
        self.nproc_per_node.unwrap_or(if is_demonstration { 2 } else { 1 })
    }
}

/// `arguments` are those that `args` were parsed from, for the ranks.
pub(super) fn run(args: &Args, arguments: &[OsString]) -> Result<ExitCode> {
    on_each_rank(args, arguments, |world| flatshard_trainer::train(&args.settings, world))
}

/// Starts the ranks that `args` ask for, or runs `work` if this process is one.
pub(super) fn on_each_rank(
    args: &Args,
    arguments: &[OsString],
    work: impl FnOnce(&World) -> Result<()>,
) -> Result<ExitCode> {
    let settings = &args.settings;
    if let Some(folder) = settings.checkpoint.save.as_ref()
        && std::env::var_os(SECRET_FOLDER).is_none()
    {
        set_variable_before_threads(SECRET_FOLDER, folder);
    }
    let launcher = args.nodes.launcher_above()?;
    if args.nodes.is_node(launcher.as_ref(), args.nproc_per_node) {
        let gpus = settings.engine.device.gpus()?;
        let ranks = args.ranks_per_node(gpus > 0);
        if args.nproc_per_node.is_none() && gpus > 1 && settings.engine.pretend_world.is_none() {
            tracing::info!("using 1 of {gpus} GPUs; --nproc-per-node {gpus} uses all");
        }
        if launcher.is_none() && !args.nodes.need_launcher() {
            settings.engine.check_ranks(args.ranks(gpus > 0))?;
        }
        if ranks != 1 || args.nodes.need_launcher() {
            return args.nodes.launch(this_program(arguments)?, ranks, args.timeout);
        }
    }
    flatshard_trainer::catch_signals();
    Ok(World::run(args.timeout, |world| {
        log::set_rank(world.rank());
        if let Some(launcher) = &launcher {
            args.nodes.check_started(launcher, args.nproc_per_node, world)?;
        }
        work(world)
    }))
}
