//! Setting a run up: fresh, or from the checkpoint that its flags lead to.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Instant;

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{self as format, Lineage, Writer, on_first};
use flatshard_collectives::{Channel, World};
use flatshard_fsdp::{Checkpoint, Peers, checkpoint_error};
use flatshard_kernels::{Error, ErrorKind, Result, ensure};
use serde::{Deserialize, Serialize};

use super::record::{Record, command_hash, model_files};
use crate::Trainer;
use crate::settings::{CheckpointSettings, Settings};
use crate::source::{ModelFiles, ModelSource};

/// Rank 0's decision.
#[derive(Default, Serialize, Deserialize)]
struct Choice {
    /// The checkpoints that may be loaded, newest first. None means a fresh start.
    checkpoints: Vec<OsString>,
    weights_only: bool,
}

/// A trainer with its weights, at the step where it goes on. It holds the folder of `--save`.
pub(crate) fn start(settings: &Settings, world: &World) -> Result<Trainer> {
    let (flags, channel) = (&settings.checkpoint, world.channel("the start of the run")?);
    world.agree("the checkpoint flags", &shared_flags(flags))?;
    // The folder is locked and checked before the model and data are, which can take long.
    let open = |folder| Writer::open(folder, &Peers::new(&channel), Disk::default());
    let mut folder = flags.save.as_ref().map(open).transpose().map_err(checkpoint_error)?;
    let choice = on_first(&Peers::new(&channel), "the choice of a checkpoint", || choose(settings));
    let Choice { checkpoints, weights_only } = choice.map_err(checkpoint_error)?;
    let mut claim = |run: Option<&Lineage>| claim(folder.as_mut(), &channel, flags, run.filter(|_| !weights_only));

    let mut paths = checkpoints.iter().map(Path::new).peekable();
    let mut trainer = loop {
        let Some(path) = paths.next() else {
            claim(None)?;
            let mut trainer = Trainer::new(settings, world)?;
            trainer.load_pretrained_weights()?;
            break trainer;
        };
        let resumed = read_on_all(path, &channel).and_then(|saved| {
            claim(Some(&saved.run))?;
            resume(settings, world, path, saved, weights_only)
        });
        match (resumed, paths.peek()) {
            (Err(error), Some(older)) if error.kind() == ErrorKind::DamagedCheckpoint => {
                if !flags.load_fallback {
                    let remedy = format!("--load-fallback goes back to {}", older.display());
                    return Err(Error::new(error.kind(), format_args!("{error}; {remedy}")));
                }
                warn_once(world, format_args!("{error}; falling back to {}", older.display()));
            }
            (resumed, _) => break resumed?,
        }
    };
    drop(folder);
    if let Some(folder) = &flags.save {
        trainer.fsdp.prepare_save(folder)?;
        warn_of_later_steps(&trainer, folder)?;
    }
    Ok(trainer)
}

fn shared_flags(flags: &CheckpointSettings) -> Vec<(String, String)> {
    // Not the folders' names, which may be mounted elsewhere on each node.
    let flags = [
        ("--save", flags.save.is_some().to_string()),
        ("--save-interval", format!("{:?}", flags.save_interval)),
        ("--load-fallback", flags.load_fallback.to_string()),
        ("--exit-interval", format!("{:?}", flags.exit_interval)),
        ("--exit-duration-in-mins", format!("{:?}", flags.exit_duration_in_mins)),
    ];
    flags.into_iter().map(|(flag, value)| (flag.to_owned(), value)).collect()
}

fn warn_once(world: &World, message: impl std::fmt::Display) {
    if world.rank() == 0 {
        tracing::warn!("{message}");
    }
}

fn choose(settings: &Settings) -> format::Result<Choice> {
    let flags = &settings.checkpoint;
    let newest_first = |paths: Vec<PathBuf>| paths.into_iter().rev().map(Into::into).collect::<Vec<OsString>>();
    if let Some(save) = flags.save.as_ref() {
        // The first attempt may have failed because the folder is another run's, and a restart must not take it over.
        let checkpoints = newest_first(format::list(save)?);
        let record = checkpoints.iter().find_map(|path| Checkpoint::open(path).ok()?.state::<Record>().ok());
        if record.is_some_and(|record| record.command == command_hash(settings)) {
            return Ok(Choice { checkpoints, weights_only: false });
        }
    }
    let Some(load) = &flags.load else { return Ok(Choice::default()) };
    let is_save = flags.save.as_ref().is_some_and(|save| save.canonicalize().ok() == load.canonicalize().ok());
    let checkpoints = newest_first(format::list(load)?);
    if checkpoints.is_empty() {
        if !is_save {
            format::find(load).map_err(|error| format::Error::new(error.kind(), format_args!("--load: {error}")))?;
        }
        tracing::info!("{} has no checkpoint yet, so the run starts fresh", load.display());
    }
    Ok(Choice { checkpoints, weights_only: flags.finetune })
}

/// Checks that the folder of `--save` is free, or that of `run`.
fn claim(
    writer: Option<&mut Writer>,
    channel: &Channel,
    flags: &CheckpointSettings,
    run: Option<&Lineage>,
) -> Result<()> {
    let (Some(writer), Some(folder)) = (writer, &flags.save) else { return Ok(()) };
    let claimed = writer.claim(&Peers::new(channel), &run.cloned().unwrap_or_else(Lineage::new_run));
    claimed.map_err(|error| match error.kind() {
        format::ErrorKind::Occupied => {
            let (folder, without) = (folder.display(), if flags.finetune { " and no --finetune" } else { "" });
            let remedy = format!("go on with that run with --load {folder}{without}, or give --save another folder");
            Error::new(ErrorKind::Checkpoint, format_args!("{folder} holds checkpoints of another run; {remedy}"))
        }
        _ => checkpoint_error(error),
    })
}

/// What must be known of a checkpoint before the engine is built.
struct Saved {
    run: Lineage,
    /// `None` if another program saved it.
    record: Option<Record>,
    files: ModelFiles,
}

fn read_on_all(path: &Path, channel: &Channel) -> Result<Saved> {
    let read = || {
        let checkpoint = Checkpoint::open(path)?;
        let record = serde_json::from_value(checkpoint.state()?).ok();
        Ok(Saved {
            run: format::Checkpoint::open(path).map_err(checkpoint_error)?.lineage(),
            record,
            files: model_files(&checkpoint)?,
        })
    };
    let peers = Peers::new(channel);
    peers.together("the reading of a checkpoint", read())
}

fn resume(settings: &Settings, world: &World, path: &Path, saved: Saved, weights_only: bool) -> Result<Trainer> {
    let (mut settings, Saved { record, files, .. }) = (settings.clone(), saved);
    let source = match &settings.model.model {
        Some(_) => crate::trainer::open_model(&settings, world)?,
        None => {
            settings.model.model = record.as_ref().map_or(Some(files.origin.clone()), |record| record.model.clone());
            let remedy = "give the run's --data-path or --mock-data, and its other flags";
            ensure!(
                settings.data.is_given() || settings.model.model.is_none(),
                "{} holds no data: {remedy}",
                path.display()
            );
            settings.model.tokenizer.apply(ModelSource::from_files(files.clone()))?
        }
    };
    if weights_only {
        let mut trainer = Trainer::with_source(&settings, world, source, true)?;
        trainer.fsdp.load_checkpoint_weights(path)?;
        tracing::info!("starting a new run from the weights of {}", path.display());
        return Ok(trainer);
    }
    let record = record.ok_or_else(|| {
        let message = format!("{} was not saved by `flatshard train`; --finetune takes its weights", path.display());
        Error::new(ErrorKind::Checkpoint, message)
    })?;
    // Its default depends on the number of ranks, which must not change the run.
    settings.run.global_batch_size.get_or_insert(record.global_batch_size);
    let mut trainer = Trainer::with_source(&settings, world, source, record.fine_tunes)?;
    let begun = Instant::now();
    trainer.position = trainer.fsdp.load::<Record>(path)?.position;
    let seconds = begun.elapsed().as_secs_f64();

    let mut changes = record.changes(&trainer);
    changes.extend(trainer.source.files.differences(&files).map(|name| format!("the model's {name} has changed")));
    for change in changes {
        warn_once(world, format_args!("the run goes on differently: {change}"));
    }
    let (step, last, path) = (trainer.position.step, trainer.course.train_iters, path.display());
    match step < last {
        true => tracing::info!("resuming after step {step}, from {path} (read in {seconds:.2} s)"),
        false => {
            tracing::info!("{path} is at step {step} of {last}, so nothing is left to do; raise --train-iters for more")
        }
    }
    Ok(trainer)
}

/// After a step's folder was loaded, or a fallback taken, later checkpoints are still there.
fn warn_of_later_steps(trainer: &Trainer, folder: &Path) -> Result<()> {
    let newest = if trainer.world.rank() == 0 { Checkpoint::list(folder)?.pop() } else { None };
    let step = |path: &Path| path.file_name()?.to_str()?.strip_prefix("step-")?.parse::<u64>().ok();
    if let Some(newest) = newest.filter(|path| step(path).is_some_and(|step| step > trainer.position.step)) {
        let (newest, folder) = (newest.display(), folder.display());
        tracing::warn!("{newest} is still what --load {folder} takes, until this run replaces or passes it");
    }
    Ok(())
}
