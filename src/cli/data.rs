//! `flatshard data`.

use std::io::{self, IsTerminal, Write};
use std::process::ExitCode;

use clap::{Arg, Args};
use flatshard_data::progress::counted;
use flatshard_data::{Data, IGNORED, MicroBatchData, Origin, Tokenizer};
use flatshard_kernels::{Result, printable};
use flatshard_trainer::{Preview, data_options};

use super::output::{bracketed, say};
use super::train;

/// So many of a sample's origins are printed as text.
const SHOWN_ORIGINS: usize = 20;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print samples of a run, with the tokens that count in the loss marked
    #[command(after_help = SHOW_EXAMPLES, mut_args(hide_unless_about_data))]
    Show(Box<Show>),
    /// Tokenise data into the cache, so that a later run starts at once
    #[command(after_help = "It takes every flag of `flatshard train`.", mut_args(hide_unless_about_data))]
    Prepare(Box<train::Args>),
}

const SHOW_EXAMPLES: &str = "\
It takes every flag of `flatshard train`.

Examples:
  flatshard data show --model HuggingFaceTB/SmolLM2-135M-Instruct --data-path chats.jsonl
      The first samples of a new run.
  flatshard data show --load runs/demo --step 512
      What step 512 of that run read, or will read.";

fn hide_unless_about_data(arg: Arg) -> Arg {
    let is_about_data = ["Model", "Data", "Samples to show"].contains(&arg.get_help_heading().unwrap_or_default())
        || ["config_file", "split", "valid_data_path", "seed", "global_batch_size", "load"]
            .contains(&arg.get_id().as_str());
    if is_about_data { arg } else { arg.hide(true) }
}

#[derive(Args)]
#[group(id = "show")]
#[command(next_help_heading = "Samples to show")]
pub(super) struct Show {
    /// Print the samples of this step, each with its file and record; with --load, as that run took or will take them
    #[arg(long, value_parser = clap::value_parser!(u64).range(1..1 << 32))]
    step: Option<u64>,
    /// How many samples to print, at most one epoch [default: 3, or all of --step]
    #[arg(long)]
    samples: Option<usize>,
    /// Print each sample's tokens, targets and positions as a line of JSON, with --step also its origins; a target that does not count is null
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    train: train::Args,
}

pub(super) fn run(command: Command) -> Result<ExitCode> {
    match command {
        Command::Show(args) => show(&args),
        Command::Prepare(args) => prepare(&args),
    }
    .map(|()| ExitCode::SUCCESS)
}

fn prepare(args: &train::Args) -> Result<()> {
    let settings = &args.settings;
    let files = settings.open_model()?.files;
    let data = Data::open(data_options(settings, &files)?)?;
    for line in &data.summary {
        tracing::info!("read {line}");
    }
    say(format_args!("{} of up to {} tokens", counted(data.train.samples(), "sample"), data.longest));
    Ok(())
}

fn show(args: &Show) -> Result<()> {
    // The device decides no sample, and need not be there.
    let on_gpu = args.train.settings.engine.device.gpus().is_ok_and(|gpus| gpus > 0);
    let Preview { files, data, samples } =
        Preview::new(&args.train.settings, args.train.ranks(on_gpu), on_gpu, args.step)?;
    let tokenizer = files.texts.contains_key("tokenizer.json").then(|| Tokenizer::new(&files)).transpose()?;
    let count = args.samples.unwrap_or(if args.step.is_some() { usize::MAX } else { 3 });
    for sample in samples.take(count) {
        let origins = if args.step.is_some() { data.origins(sample) } else { Vec::new() };
        let batch = data.read(sample..sample + 1)?;
        let text = match args.json {
            true => printable(as_json(&batch, sample, &origins)),
            false => as_text(&batch, sample, &origins, tokenizer.as_ref())?,
        };
        if writeln!(io::stdout(), "{text}").is_err() {
            break;
        }
    }
    Ok(())
}

fn as_json(batch: &MicroBatchData, sample: u64, origins: &[Origin]) -> serde_json::Value {
    let targets: Vec<_> = batch.targets.iter().map(|&target| (target != IGNORED).then_some(target)).collect();
    let mut json = serde_json::json!({
        "tokens": batch.tokens,
        "targets": targets,
        "positions": batch.positions,
        "sample": sample + 1,
    });
    if batch.context != batch.positions {
        json["context"] = serde_json::json!(batch.context);
    }
    if !origins.is_empty() {
        json["origins"] = serde_json::json!(origins);
    }
    json
}

fn describe(Origin { file, record, line, tokens }: &Origin) -> String {
    let record = record.zip(*line).map(|(record, line)| format!(", record {record} (line {line})"));
    let tokens = tokens.as_ref().map(|tokens| format!(", tokens {} to {}", tokens.start, tokens.end - 1));
    printable(format_args!("{file}{}{}", record.unwrap_or_default(), tokens.unwrap_or_default()))
}

fn as_text(batch: &MicroBatchData, sample: u64, origins: &[Origin], tokenizer: Option<&Tokenizer>) -> Result<String> {
    let (open, close) = if io::stdout().is_terminal() { ("\x1b[32m⟦", "⟧\x1b[0m") } else { ("⟦", "⟧") };
    let mut text = format!(
        "--- sample {}: {} of {} tokens count, shown {open}so{close}",
        sample + 1,
        batch.counted(),
        batch.tokens.len()
    );
    for origin in origins.iter().take(SHOWN_ORIGINS) {
        text += &format!("\n--- from {}", describe(origin));
    }
    if origins.len() > SHOWN_ORIGINS {
        text += &format!("\n--- and {} more records, which --json lists", origins.len() - SHOWN_ORIGINS);
    }
    // No token of a prompt counts.
    let prompt = (batch.counted() == 0).then(|| Vec::from_iter(batch.tokens.iter().map(|&token| (token, false))));
    for tokens in prompt.map_or_else(|| batch.samples().collect(), |prompt| vec![prompt]) {
        text.push('\n');
        for run in tokens.chunk_by(|a, b| a.1 == b.1) {
            let ids: Vec<u32> = run.iter().map(|&(id, _)| id).collect();
            let piece = tokenizer.map_or_else(|| Ok(bracketed(&ids)), |tokenizer| tokenizer.decode(&ids))?;
            let piece = printable(piece);
            text += &if run[0].1 { format!("{open}{piece}{close}") } else { piece };
        }
    }
    Ok(text)
}
