//! `flatshard generate`.

use std::io::{IsTerminal, Read, Write};
use std::process::ExitCode;

use flatshard_kernels::{Error, Result, ensure};
use flatshard_trainer::Generation;

const EXAMPLES: &str = "\
Examples:
  flatshard generate --model runs/demo --prompt 'Who are you?'
      Ask the newest checkpoint of a run, through its chat template.
  flatshard generate --model openai-community/gpt2 --prompt 'The sea' --temperature 0.8 --top-p 0.95
      Sample a continuation.";

const MAX_PROMPT_BYTES: u64 = 16 << 20;

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(super) struct Args {
    /// What the user says, or the text to continue [default: all of stdin]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    #[command(flatten)]
    generation: Generation,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let prompt = args.prompt.map_or_else(read_prompt, Ok)?;
    let mut out = std::io::stdout();
    args.generation.run(&prompt, |text| out.write_all(text.as_bytes()).and_then(|()| out.flush()).is_ok())?;
    // A reader that has gone, such as `head`, is no failure.
    let _ = writeln!(out);
    Ok(ExitCode::SUCCESS)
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
