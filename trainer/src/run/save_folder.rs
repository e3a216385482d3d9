//! Taking the folder that a run saves to. This is the first thing that changes it.

use std::path::{Path, PathBuf};
use std::{fs, io};

use flatshard_base::IoContext;
use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{Lineage, abandon_others};
use flatshard_fsdp::lineage;
use flatshard_kernels::{Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::folders::{Folder, RUNS};
use super::space::cannot_save;
use crate::Trainer;
use crate::ranks::on_rank_zero;

pub(super) struct SaveFolder {
    /// `None` for a new one under `runs/`.
    pub folder: Option<PathBuf>,
    /// Its newest checkpoint when the job chose where to start.
    pub newest_saved: Option<Lineage>,
}

impl SaveFolder {
    /// Creates and locks the folder, makes the trainer's line its live one, and returns its path. Collective.
    pub fn take(&self, trainer: &mut Trainer) -> Result<PathBuf> {
        let world = trainer.world.clone();
        let folder = match &self.folder {
            Some(folder) => folder.clone(),
            None => on_rank_zero(&world, "making the run's folder", || {
                new_folder(trainer.setup.record.model.name.as_deref()).map_err(cannot_save)
            })?,
        };
        trainer
            .fsdp
            .prepare_save(&folder)
            .map_err(|error| world.check().err().unwrap_or_else(|| cannot_save(error)))?;
        on_rank_zero(&world, "checking the run's folder", || self.make_live(&folder, &lineage(&trainer.fsdp)))?;
        Ok(folder)
    }

    fn make_live(&self, folder: &Path, line: &Lineage) -> Result<()> {
        let found = Folder::read(folder)?;
        let path = folder.display();
        ensure!(
            found.lineage() == self.newest_saved.as_ref(),
            "another job has saved to {path} while this one was starting; run the command again, or save elsewhere"
        );
        let is_start = |path: &PathBuf| {
            RunCheckpoint::open(path)
                .is_ok_and(|checkpoint| line.includes(&checkpoint.lineage) && checkpoint.lineage.step() == line.step())
        };
        if found.checkpoints.iter().rev().any(is_start) {
            if let Some(aside) = abandon_others(&Disk::default(), folder, line)? {
                tracing::info!(
                    "going back to step {}: the later checkpoints are now in {}",
                    line.step(),
                    aside.display()
                );
            }
        } else if found.lineage().is_some_and(|newest| !line.includes(newest)) {
            // Until then the folder would have no checkpoint that this line could go on from.
            tracing::info!("the checkpoints in {path} that are not on this line are set aside at the first save");
        }
        Ok(())
    }
}

/// `runs/MODEL-N`, with a number above all that are there, so that the name of a run that was deleted stays free.
fn new_folder(model: Option<&str>) -> Result<PathBuf> {
    let runs = Path::new(RUNS);
    fs::create_dir_all(runs).to("create the folder", runs)?;
    let prefix = format!("{}-", short_name(model.unwrap_or("built-in")));
    let names = fs::read_dir(runs).to("list", runs)?.flatten().map(|entry| entry.file_name());
    let numbers = names.filter_map(|name| name.to_str()?.strip_prefix(&prefix)?.parse::<u32>().ok());
    let mut number = u64::from(numbers.max().unwrap_or(0));
    loop {
        number += 1;
        let folder = runs.join(format!("{prefix}{number}"));
        match fs::create_dir(&folder) {
            // Another job was quicker.
            Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => {}
            created => return created.to("create the folder", &folder).map(|()| folder),
        }
    }
}

/// `SmolLM2-135M` for `HuggingFaceTB/SmolLM2-135M`, and `llama` for `llama/config.json` or `llama.json`.
fn short_name(model: &str) -> String {
    if flatshard_data::model::is_inline_config(model) {
        return "model".to_owned();
    }
    let parts = model.split('/').map(|part| part.trim_end_matches(".json").trim_start_matches('.'));
    let name = parts.rev().find(|part| !part.is_empty() && *part != "config").unwrap_or("model");
    let plain =
        |character: char| if character.is_ascii_alphanumeric() || "._-".contains(character) { character } else { '_' };
    name.chars().map(plain).take(100).collect()
}
