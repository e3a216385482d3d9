//! A job and the origin of its weights, before its data is opened.

use std::path::{Path, PathBuf};

use flatshard_collectives::World;
use flatshard_data::hashes::Hasher;
use flatshard_data::model::{ModelFiles, ModelSource, is_inline_config};
use flatshard_kernels::{Error, Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::command::{Command, Hardware, fetch_weights, hash_of_model};
use super::flags;
use super::record::{ModelRecord, Reference};
use crate::Job;
use crate::ranks::fetch_once_a_node;
use crate::settings::Settings;
use crate::weights::{BaseModel, WeightSources};

/// Where a job's initial weights come from.
pub(super) enum Weights<'a> {
    /// `--model`'s, or random ones.
    Model(ModelSource),
    Pretrained(&'a RunCheckpoint),
    Resumed(&'a RunCheckpoint),
}

/// A job whose data is not open yet, which can take long.
pub(super) struct PendingSetup<'a> {
    pub job: Job,
    pub files: ModelFiles,
    pub weights: Weights<'a>,
    /// What its adapters lie on, and what its objective compares with.
    pub base_model: BaseModel,
    pub model: ModelRecord,
}

impl<'a> PendingSetup<'a> {
    /// A new run of `--model`.
    pub fn fresh(command: &Command, world: &World) -> Result<Self> {
        let settings = command.settings;
        let source = fetch_once_a_node(world, "fetching the model", || settings.open_model())?;
        let model = model_record(command, settings, source.has_weights());
        let name = settings.model.model.as_ref().filter(|_| source.has_weights());
        if let (None, Some(adapter)) = (name, settings.lora.open_adapter()?) {
            let base = adapter.base_model().unwrap_or("MODEL");
            return Err(Error::invalid(format_args!(
                "--adapter needs the model that it was trained on: give --model {base}"
            )));
        }
        let base_model = name.map(|name| BaseModel::named(name, &settings.model.revision)).unwrap_or_default();
        let job = command.hardware.job(settings.clone(), &source.files, model.fine_tunes)?;
        Ok(Self { job, files: source.files.clone(), weights: Weights::Model(source), base_model, model })
    }

    /// A new run from the weights of `checkpoint`, which `reference` names.
    pub fn pretrained(
        command: &Command,
        checkpoint: &'a RunCheckpoint,
        reference: Option<Reference>,
        world: &World,
    ) -> Result<Self> {
        let job = || Self::pretrained_job(command.settings, command.hardware, checkpoint);
        let (job, files) = fetch_once_a_node(world, "fetching the model", job)?;
        let model = ModelRecord { pretrained: reference, ..model_record(command, &job.settings, true) };
        let base_model = base_model_of(checkpoint, command.settings)?;
        Ok(Self { job, files, weights: Weights::Pretrained(checkpoint), base_model, model })
    }

    /// Such a run has the checkpoint's config and tokenizer, unless `--model` gives others. Under adapters, a model's
    /// folder or hub name only says where their base model now is.
    pub fn pretrained_job(
        settings: &Settings,
        hardware: Hardware,
        checkpoint: &RunCheckpoint,
    ) -> Result<(Job, ModelFiles)> {
        let saved_lora = checkpoint.adapter_config()?.map(|config| flags::of_lora(&config.lora));
        let mut settings = saved_lora.as_ref().map_or(Ok(settings.clone()), |saved| settings.with_defaults(saved))?;
        let is_config = |name: &str| is_inline_config(name) || Path::new(name).is_file();
        let source = match &settings.model.model {
            Some(name) if saved_lora.is_some() && checkpoint.has_config() && !is_config(name) => {
                settings.tokenizer().apply(ModelSource::from_files(checkpoint.model_files()?))?
            }
            Some(_) => settings.open_model()?,
            None => {
                let files = checkpoint.model_files()?;
                settings.model.model =
                    checkpoint.record().map_or(Some(files.origin.clone()), |record| record.model.name.clone());
                settings.tokenizer().apply(ModelSource::from_files(files))?
            }
        };
        let job = hardware.job(settings, &source.files, true)?;
        ensure!(
            saved_lora.is_none()
                || (saved_lora == job.lora.as_ref().map(flags::of_lora) && job.settings.lora.adapter.is_none()),
            "{} holds adapters, with their own settings; leave out --adapter and the --lora flags, or begin with the model \
             that `flatshard checkpoint export --merge` makes of it",
            checkpoint.path().display()
        );
        Ok((job, source.files))
    }

    /// The run of `checkpoint`, with the command's changes.
    pub fn resumed(command: &Command, checkpoint: &'a RunCheckpoint, world: &World) -> Result<Self> {
        let record = checkpoint.record()?;
        let files = fetch_once_a_node(world, "fetching the tokenizer", || command.model_files(checkpoint))?;
        let job = command.hardware.job(command.settings_over(record)?, &files, record.model.fine_tunes)?;
        ensure!(
            !job.settings.checkpoint.no_load_optim,
            "--no-load-optim would reset the optimizer of {}; leave it out to go on with the run, or start a new one from \
             its weights with --pretrained-checkpoint",
            checkpoint.path().display()
        );
        check_is_same_model(command, checkpoint, &job, &files)?;
        let given = &job.settings.model.tokenizer;
        let mut model = record.model.clone();
        model.replaces_tokenizer |= given.tokenizer_model.is_some();
        model.replaces_template |= given.chat_template.is_some();
        let mut base_model = base_model_of(checkpoint, command.settings)?;
        if let Some(reference) = model.reference.as_ref().filter(|_| job.lora.is_none()) {
            let given = &command.settings.model;
            base_model = reference.weights.clone().or_given(given.model.as_deref(), &given.revision);
        }
        Ok(Self { job, files, weights: Weights::Resumed(checkpoint), base_model, model })
    }

    /// The checkpoint that the run goes on from, unless it is new.
    pub fn resumed_from(&self) -> Option<&'a RunCheckpoint> {
        match self.weights {
            Weights::Resumed(checkpoint) => Some(checkpoint),
            _ => None,
        }
    }

    /// Where its weights lie, after downloading them if need be, and the hash of those of `--model`. Collective.
    pub fn fetch_weights(&self, world: &World, hasher: &mut Hasher) -> Result<(WeightSources, Option<String>)> {
        let mut sources = WeightSources::default();
        let mut hash = None;
        match &self.weights {
            Weights::Model(source) => (sources.model, hash) = fetch_weights(source, world, hasher)?.unzip(),
            Weights::Pretrained(checkpoint) | Weights::Resumed(checkpoint) => {
                if checkpoint.adapter_config()?.is_some() {
                    sources.model = fetch_once_a_node(world, "downloading weights", || self.base_model.folder())?;
                }
                sources.checkpoint = Some(checkpoint.path().into());
            }
        }
        if self.resumed_from().is_none() {
            sources.adapter = self.job.settings.lora.open_adapter()?;
        }
        if self.job.has_reference_engine() {
            sources.reference = match self.weights {
                Weights::Model(_) => sources.model.clone(),
                _ => self.fetch_reference(world, hasher).map_err(|error| error.context("the run's reference model"))?,
            };
        }
        Ok((sources, hash))
    }

    /// Where the weights lie that the run began with. Collective.
    fn fetch_reference(&self, world: &World, hasher: &mut Hasher) -> Result<Option<PathBuf>> {
        let found = fetch_once_a_node(world, "downloading weights", || self.base_model.find())?;
        let Some(path) = found.as_ref().filter(|_| self.model.reference.is_some() && self.job.lora.is_none()) else {
            return Ok(found);
        };
        let is_same = match &self.model.pretrained {
            Some(began) => began.is_named_by("", true, Some(&RunCheckpoint::open(path)?.lineage)),
            None => self.model.weights.is_none() || hash_of_model(path, hasher)? == self.model.weights,
        };
        ensure!(
            is_same,
            "{} has other weights than the run began with; put those back, or name them with --model",
            path.display()
        );
        Ok(found)
    }

    /// That of the reference's weights, if those are random.
    pub fn reference_seed(&self) -> u64 {
        self.model.reference.as_ref().map_or(self.job.settings.run.seed, |reference| reference.seed)
    }
}

/// Refuses a resume with other parameters, another model or another optimizer than `checkpoint` holds.
fn check_is_same_model(command: &Command, checkpoint: &RunCheckpoint, job: &Job, files: &ModelFiles) -> Result<()> {
    let record = checkpoint.record()?;
    let changes = flags::changes(&record.flags, &flags::of(job));
    let other_optimizer = changes.iter().find(|change| change.flag == "--optimizer");
    let refusal = match command.other_model(checkpoint, files)? {
        Some(why) => Some(format!("another model: {why}")),
        None => other_optimizer.map(|change| format!("another optimizer: {change}")),
    };
    if let Some(refusal) = refusal {
        let is_described = command.settings.model.model.as_deref().is_some_and(is_inline_config);
        let remedy = if is_described { "Give the flags that it had" } else { "Leave that flag out" };
        return Err(Error::invalid(format_args!(
            "{} holds {refusal}. {remedy} to go on with the run, or start a new one from its weights \
                 with --pretrained-checkpoint",
            checkpoint.path().display()
        )));
    }
    let other_adapters = changes.iter().find(|change| flags::LORA.contains(&change.flag.as_str()));
    if let Some(change) = other_adapters {
        let other_way = match record.flags.contains_key("--lora-rank") {
            true => "start a new one from the model that `flatshard checkpoint export --merge` makes of it",
            false => "start a new one from its weights with --pretrained-checkpoint",
        };
        return Err(Error::invalid(format_args!(
            "{} holds other parameters: {change}. Leave that flag out to go on with the run, or {other_way}",
            checkpoint.path().display()
        )));
    }
    Ok(())
}

/// That of the checkpoint's adapters, or else the checkpoint itself.
fn base_model_of(checkpoint: &RunCheckpoint, given: &Settings) -> Result<BaseModel> {
    let Some(config) = checkpoint.adapter_config()? else { return Ok(BaseModel::on_disk(checkpoint.path())) };
    // A program's own loop may name no base model, where a run of the command means random weights by that.
    let is_unknown = config.base_model.is_none() && checkpoint.record().is_err();
    Ok(match given.model.model.as_deref() {
        Some(name) if is_unknown => BaseModel::named(name, &given.model.revision),
        name => BaseModel::of(&config).or_given(name, &given.model.revision),
    })
}

fn model_record(command: &Command, settings: &Settings, fine_tunes: bool) -> ModelRecord {
    let flags = &settings.model;
    ModelRecord {
        name: flags.model.clone(),
        revision: Some(flags.revision.clone()),
        fine_tunes,
        reference: None,
        weights: None,
        pretrained: None,
        adapter: command.adapter.clone(),
        replaces_tokenizer: settings.tokenizer().tokenizer_model.is_some(),
        replaces_template: flags.tokenizer.chat_template.is_some(),
    }
}
