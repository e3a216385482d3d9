//! All that a job needs but its engine: the settings, the model's files, the data and the schedule.

use std::path::PathBuf;

use flatshard_collectives::World;
use flatshard_data::hashes::{Hasher, digest};
use flatshard_data::model::{ModelFiles, ModelSource, is_inline_config};
use flatshard_data::{Data, Inputs, Start, files, would_find};
use flatshard_kernels::{Error, Result, ensure};

use super::checkpoint::RunCheckpoint;
use super::command::{Command, Hardware, fetch_weights, hash_of_model};
use super::flags::{self, HARDWARE_DEFAULTS};
use super::record::{FrozenModel, ModelRecord, Record, Reference};
use crate::job::Length;
use crate::ranks::{fetch_once_a_node, while_busy};
use crate::settings::{ObjectiveKind, Settings};
use crate::validation::Validation;
use crate::weights::{BaseModel, WeightSources};
use crate::{Job, Position, TrainSchedule, model_config, ranks};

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
    base_model: BaseModel,
    model: ModelRecord,
}

pub(crate) struct Setup {
    pub job: Job,
    pub files: ModelFiles,
    pub data: Data,
    pub validation: Validation,
    pub schedule: TrainSchedule,
    pub(super) base_model: BaseModel,
    /// Where the job starts.
    pub position: Position,
    /// What its checkpoints will say.
    pub(super) record: Record,
    /// How it differs from the run so far, a line each.
    pub(super) changes: Vec<String>,
}

impl<'a> PendingSetup<'a> {
    /// A new run of `--model`.
    pub fn fresh(command: &Command, world: &World) -> Result<Self> {
        let settings = command.settings;
        let source = fetch_once_a_node(world, "fetching the model", || settings.model.open())?;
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

    /// Such a run has the checkpoint's config and tokenizer, unless `--model` gives others.
    pub fn pretrained_job(
        settings: &Settings,
        hardware: Hardware,
        checkpoint: &RunCheckpoint,
    ) -> Result<(Job, ModelFiles)> {
        let saved_lora = checkpoint.adapter_config()?.map(|config| flags::of_lora(&config.lora));
        let mut settings = saved_lora.as_ref().map_or(Ok(settings.clone()), |saved| settings.with_defaults(saved))?;
        let source = match settings.model.model {
            Some(_) => settings.model.open()?,
            None => {
                let files = checkpoint.model_files()?;
                settings.model.model =
                    checkpoint.record().map_or(Some(files.origin.clone()), |record| record.model.name.clone());
                settings.model.tokenizer.apply(ModelSource::from_files(files))?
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
        let changes = flags::changes(&record.flags, &flags::of(&job));
        let other_optimizer = changes.iter().find(|change| change.flag == "--optimizer");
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
        let refusal = match command.other_model(checkpoint, &files)? {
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

    /// Refuses to train a user's model on the built-in text.
    pub fn check_has_data(&self) -> Result<()> {
        let Settings { data, model, .. } = &self.job.settings;
        match &self.weights {
            _ if data.is_given() || model.model.is_none() => Ok(()),
            Weights::Model(_) => Err(Error::invalid("--model needs data: give --data-path, or --mock-data")),
            Weights::Pretrained(checkpoint) | Weights::Resumed(checkpoint) => Err(Error::invalid(format_args!(
                "{} names no data for this run: give --data-path, or --mock-data",
                checkpoint.path().display()
            ))),
        }
    }

    /// Refuses a log that the run's next start would train on. A run's folder is never searched for data.
    pub fn check_logs_are_no_data(&self) -> Result<()> {
        let Settings { checkpoint, data, logging, objective, .. } = &self.job.settings;
        let is_in_save = |log: &PathBuf| checkpoint.save.as_ref().is_some_and(|save| log.starts_with(save));
        for (flag, log) in
            [("--metrics", &logging.metrics), ("--trace", &logging.trace), ("--completions", &objective.completions)]
        {
            let Some(log) = log.as_ref().filter(|log| !is_in_save(log)) else { continue };
            ensure!(
                !would_find(&data.data_path, log) && !would_find(&data.valid_data_path, log),
                "{} lies in a folder of data, and would be read as data; give {flag} a file elsewhere",
                log.display()
            );
        }
        Ok(())
    }

    /// Refuses to go on with a run under another objective, whose samples and reference would be others.
    pub fn check_objective(&self) -> Result<()> {
        if let Weights::Resumed(checkpoint) = self.weights {
            let saved =
                checkpoint.record()?.flags.get("--objective").map_or("sft".to_owned(), |values| values.join(" "));
            ensure!(
                saved == self.job.objective().name(),
                "{} holds a run with --objective {saved}. Leave that flag out to go on with it, or start a new one from its \
                 weights with --pretrained-checkpoint",
                checkpoint.path().display()
            );
        }
        self.job.check_objective_learns()
    }

    /// Refuses a base model or a reference that will vanish.
    pub fn check_base_model_stays(&self) -> Result<()> {
        let need =
            if self.job.lora.is_some() { "adapters need their base model" } else { "the run needs its reference" };
        if let Weights::Pretrained(base) = self.weights
            && (self.job.lora.is_some() || self.job.has_reference())
            && self.job.settings.saves()
            && base.adapter_config()?.is_none()
        {
            let path = base.path().display();
            ensure!(
                !base.is_temporary(),
                "{need} for good, and a later save of its run will remove {path}; give --model \
                 its `flatshard checkpoint export` instead"
            );
            tracing::info!("the run's checkpoints will need {path}, so keep it");
        }
        Ok(())
    }

    /// Refuses to train adapters otherwise than their config says.
    pub fn check_adapter_trains(&self) -> Result<()> {
        let dropout = self.job.settings.lora.open_adapter()?.map_or(0.0, |adapter| adapter.dropout());
        ensure!(
            dropout == 0.0 || self.job.objective() != ObjectiveKind::Sft,
            "--adapter has a lora_dropout of {dropout}, which flatshard does not apply; to train without, set it to 0 in \
             adapter_config.json"
        );
        Ok(())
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
        if !matches!(self.weights, Weights::Resumed(_)) {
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

    /// Opens the data where the job starts in it. Collective.
    pub fn open(&self, command: &Command, world: &World, hasher: &mut Hasher) -> Result<Setup> {
        let job = &self.job;
        let settings = &job.settings;
        let sources = |settings: &Settings| {
            (settings.data.mock_data, settings.data.data_path.clone(), settings.data.valid_data_path.clone())
        };
        let inputs = match sources(settings) == sources(command.settings) {
            true => &command.inputs,
            false => &Inputs::find(&settings.data, hasher).map_err(|error| error.context("the run's data"))?,
        };
        let resumed = match self.weights {
            Weights::Resumed(checkpoint) => Some((checkpoint, checkpoint.record()?)),
            _ => None,
        };
        let earlier = resumed.map(|(_, record)| record);
        let imported = earlier.and_then(|record| record.imported.as_ref());
        let position = match imported {
            Some(imported) => imported.position(job)?,
            None => earlier.map_or(Position::default(), |record| record.position),
        };
        let start = match resumed {
            None => Start::Fresh,
            Some(_) if imported.is_some() => Start::Imported(position.samples),
            Some((_, Record { counted: Some(counted), .. })) => Start::Counted(counted, position.samples),
            Some((checkpoint, _)) => Start::Saved(&checkpoint.data_position()?, position.samples),
        };
        let open = || Data::open_at(start, inputs, model_config::data_options(settings, &self.files)?);
        let data = while_busy(world, "tokenising the data", open)?;
        let scheduler_state = earlier.filter(|_| imported.is_none()).map(|record| record.scheduler_state);
        let schedule = TrainSchedule::new(job, &data, position, scheduler_state)?;

        let was_defaulted =
            |flag: &&str| earlier.is_none_or(|record| record.defaulted.iter().any(|saved| saved == flag));
        let inherits_lora = job.lora.is_some() && !settings.is_given("--lora-rank");
        let defaulted = HARDWARE_DEFAULTS.into_iter().chain(flags::LORA.into_iter().filter(|_| inherits_lora));
        let defaulted = defaulted.filter(was_defaulted).filter(|flag| !settings.is_given(flag));
        let reference = FrozenModel { weights: self.base_model.clone(), seed: self.reference_seed() };
        let mut record = Record {
            position,
            finished: false,
            model: ModelRecord {
                reference: (job.objective() != ObjectiveKind::Sft).then_some(reference),
                ..self.model.clone()
            },
            flags: flags::of(job),
            defaulted: defaulted.map(str::to_owned).collect(),
            folder: files::absolute(".".as_ref()),
            data: inputs.train_id(),
            validation_data: inputs.validation_id(),
            scheduler_state: schedule.scheduler_state,
            phases: earlier.map_or(Vec::new(), |record| record.phases.clone()),
            milestones: earlier.map_or(Vec::new(), |record| milestones(record, settings)),
            loaded: earlier.and_then(|record| record.loaded.clone()),
            chose_folder: settings.checkpoint.save.is_none(),
            counted: None,
            imported: None,
        };
        let goes_on = |phase: &Position| schedule.batch_sizes.samples_after(*phase, position.step) == position.samples;
        if !record.phases.last().is_some_and(goes_on)
            || (data.train.changes_at(position.samples) && record.phases.last() != Some(&position))
        {
            record.phases.push(position);
        }

        let mut changes = Vec::new();
        if let Some((checkpoint, earlier)) = resumed {
            changes = describe_changes(earlier, &record, &schedule);
            changes.extend(imported.map(|imported| imported.describe_order(job, position)));
            changes.extend(data.changes.iter().cloned());
            if !data.changes.is_empty() && matches!(job.length(), Length::Epochs(_)) {
                changes.push(format!("its epochs now end with step {}", schedule.train_iters));
            }
            if self.files.chat_templates()? != checkpoint.model_files()?.chat_templates()? {
                changes.push("the chat template is another".to_owned());
            }
        }
        let mut files = self.files.clone();
        files.add_stop_tokens(&data.new_stop_tokens)?;
        let mut positions = data.longest;
        if let Weights::Resumed(checkpoint) | Weights::Pretrained(checkpoint) = self.weights
            && let Ok(saved) = model_config::read(&checkpoint.model_files()?)
        {
            positions = positions.max(saved.max_positions());
            files.grown_from = files.grown_from.map(|_| saved.vocab_size());
        }
        if positions > job.config.max_positions() {
            files.raise_positions(positions)?;
        }
        let validation = |data| Validation::new(data, settings.logging.eval_iters.into(), job);
        let validation = data.validation.as_ref().map(validation).unwrap_or_default();
        Ok(Setup {
            validation,
            job: job.with_lengths_of(&data),
            files,
            data,
            schedule,
            base_model: self.base_model.clone(),
            position,
            record,
            changes,
        })
    }
}

/// That of the checkpoint's adapters, or else the checkpoint itself.
fn base_model_of(checkpoint: &RunCheckpoint, given: &Settings) -> Result<BaseModel> {
    Ok(match checkpoint.adapter_config()? {
        Some(config) => BaseModel::of(&config).or_given(given.model.model.as_deref(), &given.model.revision),
        None => BaseModel::on_disk(checkpoint.path()),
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
        replaces_tokenizer: flags.tokenizer.tokenizer_model.is_some(),
        replaces_template: flags.tokenizer.chat_template.is_some(),
    }
}

fn milestones(earlier: &Record, settings: &Settings) -> Vec<u64> {
    let mut steps = earlier.milestones.clone();
    let saved = earlier.flags.get("--save-retain-interval").and_then(|values| values.first()?.parse::<usize>().ok());
    if let Some(interval) = saved.filter(|&interval| interval > 0 && saved != settings.checkpoint.save_retain_interval)
    {
        steps.extend((0..=earlier.position.step).step_by(interval));
    }
    steps
}

fn describe_changes(was: &Record, now: &Record, schedule: &TrainSchedule) -> Vec<String> {
    let mut lines = Vec::new();
    // Version 0.1.0 saved fewer, and some under other names.
    let has_few_flags = was.counted.is_some() || was.imported.is_some();
    let mut has_new_validation = was.validation_data != now.validation_data && !has_few_flags;
    let has_own_decay = ["--lr-decay-iters", "--lr-decay-samples"].iter().any(|flag| now.flags.contains_key(*flag));
    let is_constant = now.flags.get("--lr-decay-style").is_some_and(|style| *style == ["constant"]);
    for change in flags::changes(&was.flags, &now.flags) {
        let is_real = match change.flag.as_str() {
            _ if has_few_flags => change.was.is_some() && change.now.is_some(),
            "--valid-data-path" => std::mem::take(&mut has_new_validation),
            _ => !change.is_of_paths() || was.data != now.data,
        };
        let is_length = ["--train-iters", "--train-samples", "--epochs"].contains(&change.flag.as_str());
        if is_real && is_length && change.now.is_some() && !has_own_decay && !is_constant {
            lines.push(format!("{change}, so the rate decays until step {}", schedule.train_iters));
        } else if is_real {
            lines.push(change.to_string());
        }
    }
    if has_new_validation {
        lines.push("the files of --valid-data-path have changed".to_owned());
    }
    let was_skipped =
        |steps: &&String| was.flags.get("--iterations-to-skip").is_some_and(|saved| saved.contains(steps));
    let newly_skipped = now.flags.get("--iterations-to-skip").into_iter().flatten().filter(|steps| !was_skipped(steps));
    let first = newly_skipped.filter_map(|steps| steps.split('-').next()?.parse::<u64>().ok()).min();
    if let Some(step) = first.filter(|&step| step <= now.position.step) {
        lines.push(format!("step {step} was taken already; to skip it, --load a checkpoint from before it"));
    }
    lines
}

impl Setup {
    /// A new run's setup on `world`, which saves nothing and has random weights.
    pub fn without_checkpoints(settings: &Settings, world: &World, on_gpu: bool) -> Result<Self> {
        let hasher = &mut ranks::hasher(world, settings.data.cache_folder());
        let hardware = Hardware { ranks: settings.engine.world(world)?.size(), on_gpu };
        let command = Command::new(settings, hardware, false, hasher)?;
        PendingSetup::fresh(&command, world)?.open(&command, world, hasher)
    }

    /// That of the reference's weights, if those are random.
    pub fn reference_seed(&self) -> u64 {
        self.record.model.reference.as_ref().map_or(0, |reference| reference.seed)
    }

    /// Tells the samples of an evaluation from any others.
    pub(super) fn validation_id(&self) -> String {
        format!("{} samples of {}", self.validation.samples(), self.data.validation_id)
    }

    /// Refuses flags that need validation data where there is none.
    pub fn check_evaluation(&self) -> Result<()> {
        let Settings { data, logging, checkpoint, .. } = &self.job.settings;
        let remedy = match data.split {
            Some(_) => "--split holds out nothing, so raise its second share",
            None => "give --split or --valid-data-path",
        };
        let has_data = self.data.validation.is_some();
        ensure!(
            has_data || logging.eval_interval.is_none() || logging.eval_iters == 0,
            "--eval-interval needs data: {remedy}"
        );
        ensure!(has_data || checkpoint.keep_best.is_none(), "--keep-best needs a validation loss: {remedy}");
        Ok(())
    }

    /// What the ranks of one job have alike. Those of two jobs that met by chance differ in it, or compute the same.
    pub fn shared(&self) -> Vec<(String, String)> {
        let record = &self.record;
        let contents = [
            ("the config of --model", digest(&self.files.json("config.json").ok())),
            ("the weights of --model", record.model.weights.clone().unwrap_or_default()),
            ("the weights of --adapter", record.model.adapter.clone().unwrap_or_default()),
            ("the tokenizer", digest(&(self.files.text("tokenizer.json"), self.files.chat_templates().ok()))),
            ("the data of --data-path", record.data.clone()),
            ("the validation data", self.data.validation_id.clone()),
            ("--micro-batch-size", self.job.micro_batch_size().to_string()),
        ];
        flags::shared(&record.flags).chain(contents.map(|(name, value)| (name.to_owned(), value))).collect()
    }
}
