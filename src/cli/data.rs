//! `flatshard data`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use flatshard_kernels::Result;
use flatshard_kernels::ops::IGNORED;
use flatshard_trainer::Tokenizer;
use flatshard_trainer::data::{Data, MicroBatch};
use flatshard_trainer::settings::{DataSettings, ModelSettings};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print the first samples of a run, with the tokens that count in the loss marked
    Show(Box<Show>),
    /// Tokenise data into the cache, so that a later run starts at once
    Prepare(Box<Input>),
}

#[derive(clap::Args)]
pub(super) struct Input {
    #[command(flatten)]
    config: super::config_file::ConfigFile,
    /// Decides the order of the data
    #[arg(long, default_value_t = 1234)]
    seed: u64,
    #[command(flatten)]
    model: ModelSettings,
    #[command(flatten)]
    data: DataSettings,
}

#[derive(clap::Args)]
pub(super) struct Show {
    /// How many samples to print, at most one epoch
    #[arg(long, default_value_t = 3)]
    samples: u64,
    /// Print each sample's tokens, targets and positions as a line of JSON; a target that does not count is null
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    input: Input,
}

pub(super) fn run(command: Command) -> Result<ExitCode> {
    let input = match &command {
        Command::Show(show) => &show.input,
        Command::Prepare(input) => input,
    };
    let files = input.model.open()?.files;
    let seq_length = input.data.seq_length(&files.config()?);
    let data = Data::open(&input.data, &files, seq_length, input.seed)?.train;
    let Command::Show(show) = command else {
        super::output::say(format_args!("{} samples of {seq_length} tokens", data.samples()));
        return Ok(ExitCode::SUCCESS);
    };

    let tokenizer = files.texts.contains_key("tokenizer.json").then(|| Tokenizer::new(&files)).transpose()?;
    for sample in 0..show.samples.min(data.samples()) {
        let batch = data.read(sample..sample + 1)?;
        let text = if show.json { as_json(&batch) } else { as_text(&batch, sample, tokenizer.as_ref())? };
        if writeln!(io::stdout(), "{text}").is_err() {
            break;
        }
    }
    Ok(ExitCode::SUCCESS)
}

fn as_json(batch: &MicroBatch) -> String {
    let targets: Vec<_> = batch.targets.iter().map(|&target| (target != IGNORED).then_some(target)).collect();
    serde_json::json!({ "tokens": batch.tokens, "targets": targets, "positions": batch.positions }).to_string()
}

fn as_text(batch: &MicroBatch, sample: u64, tokenizer: Option<&Tokenizer>) -> Result<String> {
    let (open, close) = if io::stdout().is_terminal() { ("\x1b[32m⟦", "⟧\x1b[0m") } else { ("⟦", "⟧") };
    let mut text = format!(
        "--- sample {}: {} of {} tokens count, shown {open}so{close}",
        sample + 1,
        batch.counted(),
        batch.seq_length
    );
    for tokens in batch.samples() {
        text.push('\n');
        for run in tokens.chunk_by(|a, b| a.1 == b.1) {
            let ids: Vec<u32> = run.iter().map(|&(id, _)| id).collect();
            let piece = tokenizer.map_or_else(|| Ok(format!("{ids:?}")), |tokenizer| tokenizer.decode(&ids))?;
            // Data must not steer the terminal.
            let piece = piece.replace(|c: char| c.is_control() && !"\n\t".contains(c), "\u{fffd}");
            text += &if run[0].1 { format!("{open}{piece}{close}") } else { piece };
        }
    }
    Ok(text)
}
