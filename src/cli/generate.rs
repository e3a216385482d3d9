//! `flatshard generate`.

use std::ffi::OsString;
use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;

use flatshard_collectives::World;
use flatshard_kernels::{Error, Result, ensure, printable};
use flatshard_trainer::Generation;

use super::launch::{Nodes, this_program};
use super::log;

const EXAMPLES: &str = "\
Examples:
  flatshard generate --model runs/demo --prompt 'Who are you?'
      Ask the newest checkpoint of a run, through its chat template.
  flatshard generate --model openai-community/gpt2 --prompt 'The sea' --temperature 0.8 --top-p 0.95
      Sample a continuation.
  flatshard generate --model runs/demo --prompts questions.jsonl --samples 4 --precision bf16 --nproc-per-node 8
      Write four answers to each record's prompt, as lines of JSON.";

const MAX_PROMPT_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// What the user says, or the text to continue [default: all of stdin]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    generation: Generation,
    /// Ranks to start on this node
    #[arg(long, value_name = "N", default_value_t = 1, alias = "nproc_per_node")]
    nproc_per_node: usize,
    #[command(flatten)]
    nodes: Nodes,
}

/// `arguments` are those that `args` were parsed from, for the ranks.
pub(super) fn run(args: &Args, arguments: &[OsString]) -> Result<ExitCode> {
    let uses_stdin = args.prompt.is_none() && args.generation.prompts.is_none();
    let one_stdin = "only a single rank can read stdin; give --prompt or --prompts";
    let launcher = args.nodes.launcher_above()?;
    let asked = Some(args.nproc_per_node).filter(|&ranks| ranks != 1);
    if args.nodes.is_node(launcher.as_ref(), asked) && (args.nproc_per_node != 1 || args.nodes.need_launcher()) {
        ensure!(!uses_stdin, "{one_stdin}");
        return args.nodes.launch(this_program(arguments)?, args.nproc_per_node, None);
    }
    Ok(World::run(None, |world| {
        log::set_rank(world.rank());
        if let Some(launcher) = &launcher {
            args.nodes.check_started(launcher, asked, world)?;
        }
        ensure!(!uses_stdin || world.size() == 1, "{one_stdin}");
        let prompt = if uses_stdin { Some(read_prompt()?) } else { args.prompt.clone() };
        let mut out = std::io::stdout();
        let is_terminal = out.is_terminal();
        // A reader that has gone, such as `head`, is no failure.
        args.generation.run(prompt.as_deref(), world, &mut |text| {
            let text = if is_terminal { printable(text) } else { text.to_owned() };
            out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok()
        })
    }))
}

fn read_prompt() -> Result<String> {
    ensure!(!std::io::stdin().is_terminal(), "there is no prompt; give --prompt, or pipe one in");
    let mut bytes = Vec::new();
    std::io::stdin()
        .take(MAX_PROMPT_BYTES + 1)
        .read_to_end(&mut bytes)
        .map_err(|cause| Error::invalid(cause).context("stdin"))?;
    ensure!(bytes.len() as u64 <= MAX_PROMPT_BYTES, "the prompt on stdin is over the limit of 16 MiB");
    let text = flatshard_data::text::decode(&bytes).map_err(|error| error.context("stdin"))?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}
