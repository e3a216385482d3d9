//! A command line with the files that it names, and how it differs from a saved run.

use std::path::{Path, PathBuf};

use flatshard_checkpoints::hf::{ADAPTER_WEIGHTS, Weights};
use flatshard_collectives::World;
use flatshard_data::Inputs;
use flatshard_data::hashes::{Hasher, digest};
use flatshard_data::model::{ModelFiles, ModelSource, TOKENIZER, is_inline_config};
use flatshard_kernels::{Error, Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::flags::{self, Change};
use super::folders::Folder;
use super::record::Record;
use crate::ranks::fetch_once_a_node;
use crate::settings::{Flags, Settings};
use crate::{Job, model_config};

/// How many ranks a job has, and of which kind.
#[derive(Clone, Copy)]
pub(super) struct Hardware {
    pub ranks: usize,
    pub on_gpu: bool,
}

impl Hardware {
    pub fn job(self, settings: Settings, files: &ModelFiles, fine_tunes: bool) -> Result<Job> {
        ensure!(self.ranks > 0, "there are no ranks: give --nproc-per-node and --nnodes at least 1");
        settings.engine.check_offload()?;
        settings.check_objective_flags()?;
        Ok(Job {
            lora: settings.lora.lora()?,
            settings,
            config: if fine_tunes { model_config::read(files)? } else { model_config::read_for_new_weights(files)? },
            ranks: self.ranks,
            on_gpu: self.on_gpu,
            fine_tunes,
            only_evaluates: false,
            longest_sample: 0,
            longest_prompt: 0,
            grown_from: files.grown_from,
        })
    }
}

/// A `--model` that is on this disk. One on the hub goes by its name, so that a resume needs no network.
struct LocalModel {
    files: ModelFiles,
    weights: Option<String>,
}

pub(super) struct Command<'a> {
    pub settings: &'a Settings,
    pub hardware: Hardware,
    /// Of the data flags that are given.
    pub inputs: Inputs,
    local_model: Option<LocalModel>,
    /// The hash of the weights of `--adapter`.
    pub adapter: Option<String>,
}

impl<'a> Command<'a> {
    /// Hashes the data, and if the command `may_resume` also the model. Collective.
    pub fn new(settings: &'a Settings, hardware: Hardware, may_resume: bool, hasher: &mut Hasher) -> Result<Self> {
        let inputs = Inputs::find(&settings.data, hasher)?;
        let mut local_model = None;
        let mut weight_files = Vec::new();
        let is_local = |name: &str| is_inline_config(name) || Path::new(name).exists();
        if let Some(name) = settings.model.model.as_ref().filter(|name| may_resume && is_local(name)) {
            let source = ModelSource::open(name, &settings.model.revision)?;
            // A folder may hold only a config and a tokenizer for the weights of a checkpoint.
            if let Some(folder) = source.weights_folder()?
                && settings.checkpoint.pretrained().is_none()
            {
                weight_files = list_weights(&folder).unwrap_or_default();
            }
            local_model = Some(LocalModel { files: source.files, weights: None });
        }
        let weights = hash_weights(&weight_files, hasher)?;
        let local_model = local_model.map(|model| LocalModel { weights, ..model });
        let mut adapter = None;
        if let Some(folder) = &settings.lora.adapter {
            settings.lora.open_adapter()?;
            adapter = hash_weights(&[folder.join(ADAPTER_WEIGHTS)], hasher)?;
        }
        Ok(Self { settings, hardware, inputs, local_model, adapter })
    }

    /// The settings of a resume from `record`.
    pub fn settings_over(&self, record: &Record) -> Result<Settings> {
        settings_over(self.settings, record)
    }

    /// The config and tokenizer of a resume from `checkpoint`.
    pub fn model_files(&self, checkpoint: &RunCheckpoint) -> Result<ModelFiles> {
        let model = &checkpoint.record()?.model;
        let has_replacements =
            model.replaces_tokenizer || model.replaces_template || checkpoint.has_inherited_files()?;
        let files = match &self.local_model {
            // A bare config has no tokenizer of its own to put in the place of the saved one.
            Some(local) if !has_replacements && local.files.text(TOKENIZER).is_some() => local.files.clone(),
            _ => checkpoint.model_files()?,
        };
        let mut files = self.settings.model.tokenizer.apply(ModelSource::from_files(files))?.files;
        files.keep_rules_of(&checkpoint.model_files()?)?;
        Ok(files)
    }

    /// Why the model that is given is not the one of `checkpoint`, if it is not.
    pub fn other_model(&self, checkpoint: &RunCheckpoint, files: &ModelFiles) -> Result<Option<String>> {
        let model = &checkpoint.record()?.model;
        let saved = checkpoint.model_files()?;
        if let Some(name) = &self.settings.model.model {
            let revision = &self.settings.model.revision;
            let has_same_name = model.name.as_deref().is_some_and(|saved| is_same_place(saved, name));
            let saved_name = model.name.as_deref().unwrap_or("the built-in one");
            let has_own_tokenizer = model.replaces_tokenizer || checkpoint.has_inherited_files()?;
            if let Some(local) = &self.local_model
                && let Some(keys) = model_config::conflicting_keys(&local.files, &saved, has_own_tokenizer)?
            {
                if is_inline_config(name) {
                    return model_config::describe_differences(&local.files, &saved).map(Some);
                }
                let keys = if keys.is_empty() { String::new() } else { format!(", in {}", keys.join(", ")) };
                return Ok(Some(format!("--model {name} has another config than the run's model, {saved_name}{keys}")));
            }
            let what = match &self.local_model {
                Some(LocalModel { weights: None, .. }) => None,
                Some(_) if model.pretrained.is_some() => None,
                Some(LocalModel { weights, .. }) if model.weights.is_some() => {
                    (*weights != model.weights).then_some("other weights")
                }
                Some(_) => (!has_same_name || !model.fine_tunes).then_some("other weights"),
                None if !has_same_name => Some("another name"),
                None if self.settings.is_given("--revision") => {
                    model.revision.as_ref().filter(|saved| *saved != revision).map(|_| "another revision")
                }
                None => None,
            };
            if let Some(what) = what {
                return Ok(Some(format!("--model {name} has {what} than the run's model, {saved_name}")));
            }
        }
        if self.adapter.is_some() && self.adapter != model.adapter {
            return Ok(Some("the run did not begin with the weights of --adapter".to_owned()));
        }
        let is_replaced = saved.text(TOKENIZER).is_some() && !files.extends_tokenizer(&saved);
        Ok(is_replaced.then(|| "the tokenizer is another than the run's".to_owned()))
    }

    /// How the run that this command starts from nothing differs from the run of `checkpoint`.
    pub fn differences_as_new(&self, checkpoint: &RunCheckpoint, pretrained: Option<&Folder>) -> Result<Vec<String>> {
        let record = checkpoint.record()?;
        let model = &record.model;
        let mut differences = Vec::new();
        let flags = &self.settings.model;
        let has_same_start = match pretrained {
            Some(pretrained) => pretrained.matches(model.pretrained.as_ref()),
            None => {
                let fine_tunes =
                    self.local_model.as_ref().map_or(flags.model.is_some(), |local| local.weights.is_some());
                model.pretrained.is_none()
                    && model.fine_tunes == fine_tunes
                    && model.name.is_some() == flags.model.is_some()
            }
        };
        if !has_same_start
            || self.adapter != model.adapter
            || model.revision.as_ref().is_some_and(|saved| *saved != flags.revision)
        {
            differences.push("it began with other weights".to_owned());
        }
        if model.replaces_tokenizer != self.settings.tokenizer().tokenizer_model.is_some()
            || model.replaces_template != flags.tokenizer.chat_template.is_some()
        {
            differences.push("it had another --tokenizer-model or --chat-template".to_owned());
        }

        let is_defaulted = |flag: &String| record.defaulted.contains(flag);
        let defaults: Flags = record.flags.clone().into_iter().filter(|(flag, _)| is_defaulted(flag)).collect();
        let mut settings = self.settings.with_defaults(&defaults)?;
        if pretrained.is_some() {
            settings.model.model.clone_from(&model.name);
        }
        differences.extend(self.differences(
            settings,
            self.inputs.train_id(),
            self.inputs.validation_id(),
            checkpoint,
        )?);
        Ok(differences)
    }

    /// How the run that this command resumes from `base` differs from the run of `checkpoint`.
    pub fn differences_as_resume(&self, base: &Record, checkpoint: &RunCheckpoint) -> Result<Vec<String>> {
        let settings = self.settings_over(base)?;
        let record = checkpoint.record()?;
        // Files that came or changed under the same paths do not make it another command: going on from `checkpoint` takes
        // the new ones in, and refuses edits. Only a command that accepts edits means to try again with them.
        let saved = settings_over(&self.settings.only(&[])?, record)?.data;
        let data = &settings.data;
        let has_same_paths = data.data_path == saved.data_path && data.valid_data_path == saved.valid_data_path;
        if has_same_paths && !data.data_path.is_empty() && !data.allow_changed_data {
            return self.differences(settings, record.data.clone(), record.validation_data.clone(), checkpoint);
        }
        let mut hasher = Hasher::alone(data.cache_folder());
        hasher.learn(&checkpoint.hashes());
        let inputs = Inputs::find(data, &mut hasher).map_err(|error| error.context("the run's data"))?;
        self.differences(settings, inputs.train_id(), inputs.validation_id(), checkpoint)
    }

    fn differences(
        &self,
        settings: Settings,
        data: String,
        validation: Option<String>,
        checkpoint: &RunCheckpoint,
    ) -> Result<Vec<String>> {
        let record = checkpoint.record()?;
        let saved = checkpoint.model_files()?;
        let job = self.hardware.job(settings, &saved, record.model.fine_tunes)?;
        let changes = flags::changes(&record.flags, &flags::of(&job));
        let mut differences: Vec<String> =
            changes.iter().filter(|change| change.changes_learning()).map(Change::to_string).collect();
        if data != record.data {
            differences.push("the data of --data-path differs".to_owned());
        }
        if validation != record.validation_data {
            differences.push("the data of --valid-data-path differs".to_owned());
        }
        // Last, since a tokenizer may have to be fetched.
        if differences.is_empty() {
            let files = self.model_files(checkpoint)?;
            differences.extend(self.other_model(checkpoint, &files)?);
            if files.chat_templates()? != saved.chat_templates()? {
                differences.push("the chat template differs".to_owned());
            }
        }
        Ok(differences)
    }
}

/// `settings` with those of `record` as their defaults.
pub(super) fn settings_over(settings: &Settings, record: &Record) -> Result<Settings> {
    let mut settings = settings.with_defaults(&flags::seen_from_here(&record.flags, &record.folder))?;
    settings.model.model.clone_from(&record.model.name);
    Ok(settings)
}

/// The folder and the hash of a model's weights, after downloading them if need be. Collective.
pub(super) fn fetch_weights(
    source: &ModelSource,
    world: &World,
    hasher: &mut Hasher,
) -> Result<Option<(PathBuf, String)>> {
    let folder = fetch_once_a_node(world, "downloading weights", || source.weights_folder())?;
    let hash = folder.as_deref().map(|folder| hash_of_model(folder, hasher)).transpose()?.flatten();
    Ok(folder.zip(hash))
}

/// Of the weights in a model's folder. Collective.
pub(super) fn hash_of_model(folder: &Path, hasher: &mut Hasher) -> Result<Option<String>> {
    hash_weights(&list_weights(folder)?, hasher)
}

fn list_weights(folder: &Path) -> Result<Vec<PathBuf>> {
    Ok(Weights::open(folder).map_err(Error::invalid)?.files().map(Path::to_owned).collect())
}

fn hash_weights(files: &[PathBuf], hasher: &mut Hasher) -> Result<Option<String>> {
    let hashes: Vec<String> = hasher.hash(files)?.into_iter().map(|file| file.hash).collect();
    Ok((!hashes.is_empty()).then(|| digest(&hashes)))
}

fn is_same_place(a: &str, b: &str) -> bool {
    a == b || Path::new(a).canonicalize().is_ok_and(|a| Path::new(b).canonicalize().is_ok_and(|b| a == b))
}
