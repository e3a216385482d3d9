//! `flatshard checkpoint inspect | verify | export`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use flatshard_checkpoints::hf::{AdapterConfig, Export, Model, WithBase};
use flatshard_checkpoints::{Checkpoint, DType, ENGINE_FILE, OPTIMIZER, Result, STATE_FILE, abandoned, find, list};
use flatshard_kernels::{Error, ErrorKind, ensure};
use flatshard_models::{architecture_of, expert_names_of};
use flatshard_trainer::BaseModel;
use indicatif::{HumanBytes, HumanCount, ProgressBar, ProgressStyle};
use serde_json::{Value, json};

use super::convert;
use super::output::{bracketed, note, say};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Show what a checkpoint holds
    Inspect {
        /// A run's folder, for its newest checkpoint, or one step's folder
        dir: PathBuf,
        /// List every tensor
        #[arg(long)]
        tensors: bool,
        /// Print everything as JSON, the saved state included
        #[arg(long)]
        json: bool,
    },
    /// Read every byte and compare it with its checksum
    Verify {
        /// A run's folder, for all checkpoints of its live line, or one step's folder
        dir: PathBuf,
    },
    /// Write the weights as a Hugging Face model folder, or adapters as a PEFT folder
    #[command(after_help = "Example:\n  flatshard checkpoint export runs/demo my-model --dtype bf16")]
    Export {
        /// A run's folder, for its newest checkpoint, or one step's folder
        dir: PathBuf,
        /// The folder to write
        out: PathBuf,
        /// The type of the weights; 16 bits halve the size, and can round a short fine-tune away
        #[arg(long, value_enum, default_value = "fp32")]
        dtype: ExportType,
        /// Write this optimizer state, such as an average of the weights, in their place; frozen parameters keep theirs
        #[arg(long, value_name = "NAME")]
        state: Option<String>,
        /// Add a LoRA run's adapters into the model that it began with, and write that whole model
        #[arg(long)]
        merge: bool,
        /// That model's folder or hub name, if it is no longer where the run found it
        #[arg(long, value_name = "BASE")]
        model: Option<String>,
        /// Split the weights into files of at most this size
        #[arg(long, value_name = "SIZE", default_value = "5GB", value_parser = flatshard_trainer::settings::size::parse)]
        max_shard_size: u64,
        /// Replace the weights, config, tokenizer and chat template that are in OUT already; other files stay
        #[arg(long)]
        overwrite: bool,
    },
    #[command(flatten)]
    Convert(convert::Command),
}

#[derive(Clone, Copy, clap::ValueEnum)]
pub(super) enum ExportType {
    #[value(alias = "float32", alias = "f32")]
    Fp32,
    #[value(alias = "bfloat16")]
    Bf16,
    #[value(alias = "float16", alias = "f16")]
    Fp16,
}

pub(super) fn run(command: Command) -> flatshard_kernels::Result<ExitCode> {
    let outcome = match command {
        Command::Inspect { dir, tensors, json } => inspect(&dir, tensors, json),
        Command::Convert(command) => convert::run(command).map(|()| ExitCode::SUCCESS),
        Command::Verify { dir } => verify(&dir),
        Command::Export { dir, out, dtype, state, merge, model, max_shard_size, overwrite } => {
            let dtype = match dtype {
                ExportType::Fp32 => DType::F32,
                ExportType::Bf16 => DType::BF16,
                ExportType::Fp16 => DType::F16,
            };
            let options = Export {
                dtype,
                max_file_bytes: max_shard_size,
                overwrite,
                architecture_of,
                expert_names_of,
                ..Export::default()
            };
            export(&dir, &out, state.as_deref(), Adapters { merge, base_model: model }, &options)
        }
    };
    outcome.map_err(|error| Error::new(ErrorKind::Checkpoint, error))
}

/// A bar on stderr, if that is a terminal.
fn progress_bar(action: String, bytes: u64) -> ProgressBar {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left");
    let bar = ProgressBar::new(bytes).with_message(action).with_finish(indicatif::ProgressFinish::AndClear);
    bar.with_style(style.unwrap_or_else(|_| ProgressStyle::default_bar()))
}

fn inspect(dir: &Path, each_tensor: bool, as_json: bool) -> Result<ExitCode> {
    let all = list(dir)?;
    let checkpoint = Checkpoint::open(dir)?;
    checkpoint.check_sizes()?;
    let aside = abandoned(dir)?;
    say(if as_json {
        format!("{:#}", describe(&checkpoint, &all, &aside)?)
    } else {
        summarise(&checkpoint, &all, &aside, each_tensor)
    });
    Ok(ExitCode::SUCCESS)
}

fn describe(checkpoint: &Checkpoint, all: &[PathBuf], aside: &[PathBuf]) -> Result<Value> {
    let state = |name| Ok(checkpoint.file(name)?.and_then(|text| serde_json::from_slice::<Value>(&text).ok()));
    let tensors =
        checkpoint.tensors().map(|tensor| (tensor.name, json!({ "dtype": tensor.dtype, "shape": tensor.shape })));
    Ok(json!({
        "path": checkpoint.path().to_string_lossy(),
        "step": checkpoint.step(),
        "run": checkpoint.run(),
        "parent": checkpoint.parent(),
        "starts": checkpoint.lineage().starts().collect::<Vec<_>>(),
        "label": checkpoint.label(),
        "writer": checkpoint.writer(),
        "bytes": checkpoint.bytes(),
        "shards": checkpoint.shards().collect::<BTreeMap<_, _>>(),
        "files": checkpoint.files().collect::<BTreeMap<_, _>>(),
        "tensors": tensors.collect::<BTreeMap<_, _>>(),
        "engine": state(ENGINE_FILE)?,
        "state": state(STATE_FILE)?,
        "checkpoints": all.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
        "abandoned": aside.iter().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
    }))
}

/// The checkpoint with the lowest validation loss, on the data of the latest evaluation.
fn best(all: &[PathBuf]) -> Option<(&PathBuf, f64)> {
    let evaluated =
        all.iter().filter_map(|path| Some((path, Checkpoint::open(path).ok()?.label().validation.clone()?)));
    let evaluated: Vec<_> = evaluated.collect();
    let (_, latest) = evaluated.last()?;
    let comparable = evaluated.iter().filter(|(_, validation)| validation.data == latest.data);
    comparable.map(|(path, validation)| (*path, validation.loss)).min_by(|a, b| a.1.total_cmp(&b.1))
}

fn summarise(checkpoint: &Checkpoint, all: &[PathBuf], aside: &[PathBuf], each_tensor: bool) -> String {
    let mut groups: BTreeMap<&str, [u64; 3]> = BTreeMap::new();
    for tensor in checkpoint.tensors() {
        let slashes = if tensor.name.starts_with(OPTIMIZER) { 2 } else { 1 };
        let group = tensor.name.match_indices('/').nth(slashes - 1).map_or("other", |(at, _)| &tensor.name[..at]);
        let [count, elements, bytes] = groups.entry(group).or_default();
        *count += 1;
        *elements += tensor.elements();
        *bytes += tensor.bytes();
    }
    let mut rows = vec![
        ("step", checkpoint.step().to_string()),
        ("written by", checkpoint.writer().escape_debug().to_string()),
        ("size", format!("{} in {} shard file(s)", HumanBytes(checkpoint.bytes()), checkpoint.shards().count())),
    ];
    if let Some(step) = checkpoint.parent() {
        rows.push(("parent", format!("step {step}")));
    }
    if let Some(validation) = &checkpoint.label().validation {
        rows.push(("validation loss", format!("{:.4}", validation.loss)));
    }
    if checkpoint.label().temporary {
        rows.push(("temporary", "later saves remove it".to_owned()));
    }
    for (group, [count, elements, bytes]) in groups.into_iter().rev() {
        rows.push((group, format!("{count} tensors, {} elements, {}", HumanCount(elements), HumanBytes(bytes))));
    }
    if let Ok(Some(AdapterConfig { lora, base_model, .. })) = checkpoint.adapter_config() {
        let base = base_model.unwrap_or("a model that it does not name".to_owned());
        rows.push(("adapters", format!("rank {}, alpha {}, on {}", lora.rank, lora.alpha, base.escape_debug())));
    }
    rows.push(("files", checkpoint.files().map(|(name, _)| name).collect::<Vec<_>>().join(", ")));
    let older = all.iter().rev().skip(1).filter_map(|path| path.file_name()?.to_str());
    if all.len() > 1 {
        rows.push(("older", older.collect::<Vec<_>>().join(", ")));
    }
    if let Some((path, loss)) = best(all) {
        rows.push(("best", format!("{}, with validation loss {loss:.4}", path.display())));
    }
    for folder in aside {
        let steps = list(folder).unwrap_or_default();
        let names: Vec<_> = steps.iter().rev().filter_map(|path| path.file_name()?.to_str()).collect();
        rows.push(("set aside", format!("{}: {}", folder.display(), names.join(", "))));
    }

    let mut text = checkpoint.path().display().to_string();
    for (label, value) in rows {
        let _ = write!(text, "\n  {:<22}{value}", label.escape_debug().to_string());
    }
    if !each_tensor {
        return text;
    }
    for tensor in checkpoint.tensors() {
        let spelt_as_in_files = json!(tensor.dtype);
        let dtype = spelt_as_in_files.as_str().unwrap_or_default();
        let _ = write!(text, "\n{}  {dtype} {}", tensor.name.escape_debug(), bracketed(tensor.shape));
    }
    text
}

fn verify(dir: &Path) -> Result<ExitCode> {
    find(dir)?;
    let mut whole = None;
    let mut failed = false;
    for path in list(dir)? {
        let errors = Checkpoint::open(&path).map(|checkpoint| {
            let bar = progress_bar(format!("verifying step {}", checkpoint.step()), checkpoint.bytes());
            (checkpoint.verify(&mut |bytes| bar.inc(bytes)), checkpoint.bytes())
        });
        match errors.unwrap_or_else(|error| (vec![error], 0)) {
            (errors, bytes) if errors.is_empty() => {
                say(format_args!("{}: ok, {}", path.display(), HumanBytes(bytes)));
                whole = Some(path);
            }
            _ if !list(dir)?.contains(&path) && path != dir => {
                say(format_args!("{}: removed meanwhile by a live run", path.display()));
            }
            (errors, _) => {
                for error in &errors {
                    note(format_args!("error: {error}"));
                }
                failed = true;
            }
        }
    }
    if let Some(whole) = whole
        && failed
    {
        note(format_args!("the newest whole checkpoint is {}", whole.display()));
    }
    Ok(if failed { ExitCode::FAILURE } else { ExitCode::SUCCESS })
}

/// What becomes of a checkpoint's adapters.
struct Adapters {
    merge: bool,
    base_model: Option<String>,
}

/// The folder of the weights that a run's adapters were trained on.
fn base_folder(config: &AdapterConfig) -> Result<PathBuf> {
    let folder = BaseModel::of(config).folder()?;
    folder.ok_or_else(|| {
        Error::invalid("the checkpoint names no model to merge its adapters into; give --model, unless the run began with random weights")
    })
}

fn export(dir: &Path, out: &Path, state: Option<&str>, adapters: Adapters, export: &Export) -> Result<ExitCode> {
    let checkpoint = Checkpoint::open(dir)?;
    let step = checkpoint.step();
    let mut model = Model::of(&checkpoint, state)?;
    let path = checkpoint.path().display();
    let mut expected_files = ["config.json", "tokenizer.json"].as_slice();
    let mut merging = None;
    if let Some(mut config) = checkpoint.adapter_config()? {
        if adapters.base_model.is_some() {
            config = AdapterConfig { base_model: adapters.base_model, revision: None, ..config };
        }
        config.check_keeps_base(out)?;
        if adapters.merge {
            let base = base_folder(&config)?;
            model.inherit_files(&base)?;
            let experts = model.model_type().as_deref().and_then(expert_names_of);
            merging = Some((model.merge(&config.lora)?, WithBase::open(&checkpoint, &base, experts)?));
        } else {
            model = model.into_peft(&config)?;
            expected_files = &[];
        }
    } else {
        ensure!(
            checkpoint.base_weights()?.is_empty(),
            "{path} does not say what its adapters' settings are; its program must give them to `ModelSpec::lora`"
        );
        ensure!(
            !adapters.merge && adapters.base_model.is_none(),
            "{path} has no adapters; leave out --merge and --model"
        );
    }
    let bytes = export.bytes(&model);
    let bar = progress_bar(format!("exporting step {step}"), bytes);
    let read = &mut |name: &str, start, values: &mut [f32]| match &mut merging {
        Some((merger, both)) => {
            merger.read(&mut |name, start, values| both.read(name, start, values), name, start, values)
        }
        None => checkpoint.read_f32(name, start, values),
    };
    let exported = export.write(&model, read, out, &mut |bytes| bar.inc(bytes))?;
    drop(bar);
    let parameters = HumanCount(exported.parameters);
    let dtype = export.dtype;
    let bytes = HumanBytes(bytes);
    let what = state.map_or(String::new(), |state| format!("{} of ", state.escape_debug()));
    say(format_args!("exported {what}step {step} to {}: {parameters} parameters in {dtype}, {bytes}", out.display()));
    for name in expected_files.iter().filter(|&name| !exported.files.iter().any(|file| file == name)) {
        note(format_args!("note: the checkpoint has no {name}, so none was exported"));
    }
    Ok(ExitCode::SUCCESS)
}
