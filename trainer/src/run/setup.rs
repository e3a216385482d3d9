//! All that a job needs but its engine: the settings, the model's files, the data and the schedule.

use flatshard_collectives::World;
use flatshard_data::hashes::{Hasher, digest};
use flatshard_data::model::ModelFiles;
use flatshard_data::{Data, Inputs, Start, files};
use flatshard_kernels::Result;

use super::checkpoint::RunCheckpoint;
use super::command::{Command, Hardware};
use super::flags::{self, HARDWARE_DEFAULTS};
use super::pending::{PendingSetup, Weights};
use super::record::{FrozenModel, ModelRecord, Record, SavedBy};
use crate::batch_sizes::BatchSizes;
use crate::ranks::while_busy;
use crate::schedule::{Position, TrainSchedule};
use crate::settings::{ObjectiveKind, Settings};
use crate::validation::Validation;
use crate::weights::BaseModel;
use crate::{Job, model_config, ranks};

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
}

impl PendingSetup<'_> {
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
        let batch_sizes = BatchSizes::of(job)?;
        let earlier = self.resumed_from().map(RunCheckpoint::record).transpose()?;
        let (position, scheduler_state) = match earlier {
            None => (Position::default(), None),
            Some(Record { saved_by: SavedBy::Import(imported), .. }) => (imported.position(job, &batch_sizes)?, None),
            Some(record) => (record.position, Some(record.scheduler_state)),
        };
        let data = self.open_data(inputs, position.samples, world)?;
        let schedule = TrainSchedule::new(job, batch_sizes, &data, position, scheduler_state)?;

        let engine = &settings.engine;
        let reference = FrozenModel { weights: self.base_model.clone(), seed: self.reference_seed() };
        let reference = (job.objective() != ObjectiveKind::Sft).then_some(reference);
        let record = Record {
            position,
            finished: false,
            model: ModelRecord { reference, ..self.model.clone() },
            flags: flags::of(job),
            defaulted: defaulted_flags(job, earlier),
            folder: files::absolute(".".as_ref()),
            data: inputs.train_id(),
            validation_data: inputs.validation_id(),
            scheduler_state: schedule.scheduler_state,
            phases: phases(earlier, position, &schedule.batch_sizes, &data),
            milestones: earlier.map_or(Vec::new(), |record| milestones(record, settings)),
            loaded: earlier.and_then(|record| record.loaded.clone()),
            chose_folder: settings.checkpoint.save.is_none(),
            deterministic_ranks: (engine.deterministic_mode && engine.expert_model_parallel_size > 1)
                .then_some(job.ranks),
            saved_by: SavedBy::Train,
        };
        let validation = |data| Validation::new(data, settings.logging.eval_iters.into(), job);
        Ok(Setup {
            validation: data.validation.as_ref().map(validation).unwrap_or_default(),
            job: job.with_lengths_of(&data),
            files: self.files_to_save(&data)?,
            data,
            schedule,
            base_model: self.base_model.clone(),
            position,
            record,
        })
    }

    /// After so many `samples` of the run.
    fn open_data(&self, inputs: &Inputs, samples: u64, world: &World) -> Result<Data> {
        let start = match self.resumed_from() {
            None => Start::Fresh,
            Some(checkpoint) => match &checkpoint.record()?.saved_by {
                SavedBy::Train => Start::Saved(&checkpoint.data_position()?, samples),
                SavedBy::FirstRelease(counted) => Start::Counted(counted, samples),
                SavedBy::Import(_) => Start::Imported(samples),
            },
        };
        let open = || Data::open_at(start, inputs, model_config::data_options(&self.job.settings, &self.files)?);
        while_busy(world, "tokenising the data", open)
    }

    /// The model's files, with the stop tokens and the length that training on `data` gives it.
    fn files_to_save(&self, data: &Data) -> Result<ModelFiles> {
        let mut files = self.files.clone();
        files.add_stop_tokens(&data.new_stop_tokens)?;
        let mut positions = data.longest;
        if let Weights::Resumed(checkpoint) | Weights::Pretrained(checkpoint) = self.weights
            && let Ok(saved) = model_config::read(&checkpoint.model_files()?)
        {
            positions = positions.max(saved.max_positions());
            files.grown_from = files.grown_from.map(|_| saved.vocab_size());
        }
        if positions > self.job.config.max_positions() {
            files.raise_positions(positions)?;
        }
        Ok(files)
    }
}

/// See [`Record::defaulted`].
fn defaulted_flags(job: &Job, earlier: Option<&Record>) -> Vec<String> {
    let mut flags = HARDWARE_DEFAULTS.to_vec();
    if job.lora.is_some() && !job.settings.is_given("--lora-rank") {
        flags.extend(flags::LORA);
    }
    let was_defaulted = |flag: &str| earlier.is_none_or(|record| record.defaulted.iter().any(|saved| saved == flag));
    flags.retain(|flag| was_defaulted(flag) && !job.settings.is_given(flag));
    flags.into_iter().map(str::to_owned).collect()
}

/// See [`Record::phases`].
fn phases(earlier: Option<&Record>, position: Position, batch_sizes: &BatchSizes, data: &Data) -> Vec<Position> {
    let mut phases = earlier.map_or(Vec::new(), |record| record.phases.clone());
    let has_same_batches =
        phases.last().is_some_and(|&phase| batch_sizes.samples_after(phase, position.step) == position.samples);
    let has_other_samples = data.train.changes_at(position.samples) && phases.last() != Some(&position);
    if !has_same_batches || has_other_samples {
        phases.push(position);
    }
    phases
}

/// See [`Record::milestones`].
fn milestones(earlier: &Record, settings: &Settings) -> Vec<u64> {
    let mut steps = earlier.milestones.clone();
    let saved = earlier.flags.get("--save-retain-interval").and_then(|values| values.first()?.parse::<usize>().ok());
    if let Some(interval) = saved.filter(|&interval| interval > 0 && saved != settings.checkpoint.save_retain_interval)
    {
        steps.extend((0..=earlier.position.step).step_by(interval));
    }
    steps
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
