//! The subcommands, one module each.

mod checkpoint;
mod config_file;
mod convert;
mod data;
mod doctor;
mod eval;
mod generate;
mod launch;
mod log;
mod megatron;
pub(crate) mod output;
mod plan;
mod stress;
mod train;

use std::ffi::OsString;
use std::io::Write;
use std::process::ExitCode;

use clap::error::{ContextKind, ContextValue, ErrorKind};
use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use flatshard_collectives::{Launcher, set_variable_before_threads, signals};
use flatshard_kernels::{Result, cuda, printable};
use tracing::level_filters::LevelFilter;

/// Fully sharded data-parallel training, on CUDA GPUs and CPUs.
#[derive(Parser)]
#[command(name = "flatshard", version, max_term_width = 120, args_override_self = true)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// How much to say on stderr: off, error, warn, info, debug or trace; from debug on, every rank speaks
    #[arg(long, global = true, value_name = "LEVEL", default_value = "info", help_heading = "Logging")]
    log_level: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Train or fine-tune a language model
    #[command(mut_args(|arg| arg.hide_short_help(true)))]
    #[command(after_help = train::COMMON_FLAGS, after_long_help = train::EXAMPLES)]
    Train(Box<train::Args>),
    /// Measure the loss of a model or a checkpoint on some data, and change nothing
    #[command(mut_args(eval::hide_unless_used))]
    Eval(Box<eval::Args>),
    /// Show the memory and traffic of a run under every strategy, without a GPU, weights or data
    Plan(Box<plan::Args>),
    /// Sample text from a checkpoint or a model folder
    Generate(Box<generate::Args>),
    /// Look at data as a run would see it, or tokenise it ahead
    #[command(subcommand)]
    Data(data::Command),
    /// Start the ranks of any program, on one node or many
    Launch(launch::Args),
    /// List GPUs, libraries and the launcher, and check that they compute the right answers
    Doctor(doctor::Args),
    /// Test overlap and fusion on this machine: random models under random delays, against an unsharded reference
    Stress(stress::Args),
    /// Inspect, export, import, average or compare checkpoints, without a GPU
    #[command(subcommand)]
    Checkpoint(checkpoint::Command),
    /// Print a script that completes commands and flags in a shell
    #[command(after_help = "Example:\n  source <(flatshard completions bash)")]
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

/// Only a built command knows its global flags and their conflicts in each subcommand.
fn built_command() -> clap::Command {
    let mut root = Cli::command();
    root.build();
    root
}

pub(crate) fn run() -> Result<ExitCode> {
    let mut root = built_command();
    let arguments = config_file::expand(&root, std::env::args_os().collect())?;
    let megatron::Translation { arguments, notes } = megatron::translate(&root, arguments)?;
    let cli = match root.try_get_matches_from_mut(&arguments).and_then(|matches| Cli::from_arg_matches(&matches)) {
        Ok(cli) => cli,
        // clap repeats a bad argument as it is, and a shell pattern can make one of any file's name.
        Err(error) if arguments.iter().any(|word| printable(word.display()) != word.to_string_lossy()) => {
            output::note(error.render().to_string().trim_end());
            return Ok(ExitCode::from(2));
        }
        Err(error) => with_tip_on_switches(error, &arguments).exit(),
    };
    log::start(cli.log_level);
    // Under another launcher, each rank has read the same flags.
    if Launcher::detect().ok().flatten().is_none_or(|launcher| launcher.rank() == 0) {
        for note in notes {
            tracing::info!("{note}");
        }
    }
    prepare_process();
    match cli.command {
        Command::Train(args) => train::run(&args, &arguments[1..]),
        Command::Eval(args) => eval::run(&args, &arguments[1..]),
        Command::Plan(args) => plan::run(*args),
        Command::Generate(args) => generate::run(&args, &arguments[1..]),
        Command::Data(command) => data::run(command),
        Command::Launch(args) => launch::run(args),
        Command::Doctor(args) => doctor::run(args),
        Command::Stress(args) => stress::run(args),
        Command::Checkpoint(command) => checkpoint::run(command),
        Command::Completions { shell } => {
            // Through memory, because the generator panics when a reader such as `head` has gone.
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "flatshard", &mut script);
            let _ = std::io::stdout().write_all(&script);
            Ok(ExitCode::SUCCESS)
        }
    }
}

/// Scripts for Transformers write `--flag True`, which clap takes for a switch and a stray word.
fn with_tip_on_switches(mut error: clap::Error, arguments: &[OsString]) -> clap::Error {
    let word = error.get(ContextKind::InvalidArg).map(ToString::to_string).unwrap_or_default();
    let value = word.to_lowercase();
    let flag = arguments.windows(2).find(|pair| pair[1] == *word).map(|pair| pair[0].display());
    if let (ErrorKind::UnknownArgument, "true" | "false", Some(flag)) = (error.kind(), value.as_str(), flag) {
        let tip = if value == "true" {
            format!("write {flag} alone")
        } else {
            format!("leave {flag} out, or write {flag}=false where `--help` shows that it takes a value")
        };
        error.insert(ContextKind::Suggested, ContextValue::StyledStrs(vec![tip.into()]));
    }
    error
}

/// Undoes what scripts and containers pass on, and would do harm here. It must come before any thread starts.
fn prepare_process() {
    if cuda::has_one_work_queue() && set_variable_before_threads(cuda::WORK_QUEUES, "8") {
        tracing::debug!("{} is now CUDA's default of 8, since 1 keeps collectives from overlapping", cuda::WORK_QUEUES);
    }
    signals::report_children_and_file_limits();
    if std::process::id() == 1 {
        signals::exit_on_stop_signals();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    /// The lines of a page's code blocks that start with `flatshard`, as words. Those with gaps to fill are left out.
    fn commands(page: &str) -> Vec<Vec<String>> {
        let code = Vec::from_iter(page.split("```").skip(1).step_by(2)).join("\n").replace("\\\n", " ");
        let lines = code.lines().map(|line| line.trim_start_matches("$ "));
        let commands = lines
            .filter(|line| line.strip_prefix("flatshard ").is_some_and(|rest| rest.starts_with(char::is_lowercase)));
        let whole = commands.filter(|line| !line.contains("...") && !line.contains("[@]"));
        let words = |line| shlex::Shlex::new(line).take_while(|word| !["|", ">", "&"].contains(&word.as_str()));
        whole.map(|line| words(line).collect()).collect()
    }

    #[test]
    fn a_truth_value_after_a_switch_gets_a_tip() {
        for (value, tip) in [("True", "write --recompute alone"), ("false", "write --recompute=false")] {
            let words = ["flatshard", "train", "--recompute", value].map(OsString::from);
            let error = with_tip_on_switches(Cli::try_parse_from(&words).err().unwrap(), &words).to_string();
            assert!(error.contains(tip), "{error}");
        }
    }

    #[test]
    fn every_command_in_the_manual_is_accepted() {
        let root = Path::new(env!("CARGO_MANIFEST_DIR"));
        let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
        let pages = pages.filter(|path| path.is_file()).chain([root.join("README.md")]);
        let commands: Vec<_> = pages.flat_map(|path| commands(&fs::read_to_string(path).unwrap())).collect();
        assert!(commands.len() > 30);
        let command = built_command();
        for words in commands {
            let words = megatron::translate(&command, words.iter().map(Into::into).collect()).unwrap().arguments;
            assert_eq!(Cli::try_parse_from(&words).err().map(|error| error.to_string()), None, "{words:?}");
        }
    }
}
