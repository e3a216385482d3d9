//! The command's data, a step at a time, for a loop of one's own.

use std::fmt;
use std::path::Path;

use flatshard_base::{Error, Result, ensure};
use flatshard_collectives::World;
use flatshard_collectives::internal::{WorldAgreement, WorldExchange};
use flatshard_data::hashes::digest;
use flatshard_data::{Data, DataOptions, GPU_TILE_ROWS, Inputs, MAX_STEP_TOKENS, Share, Start, room};
use flatshard_kernels::Device;
use flatshard_models::ModelOptions;
use serde::{Deserialize, Serialize};

use crate::builder::Length;
use crate::ranks::while_busy;
use crate::steps::{Batching, Steps};
use crate::terms::{in_library_terms, translate};
use crate::{DataLoaderBuilder, Pretrained, StepData, ValidationSteps, hasher};

const OPENING: &str = "opening the data";

/// How far a [`DataLoader`] has come. It is the same on all ranks, and belongs in the state that `Fsdp::save` takes.
/// Later releases read what this one saves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct DataPosition {
    samples: u64,
    epochs_done: f64,
    /// How many of those were lost to files that were edited. They still count, so that the end does not move.
    epochs_repeated: f64,
    data: flatshard_data::DataPosition,
}

impl DataPosition {
    /// How many samples the run has taken.
    pub fn samples(&self) -> u64 {
        self.samples
    }

    /// How many epochs that is.
    pub fn epochs(&self) -> f64 {
        self.epochs_done
    }
}

/// Gives this rank its micro-batches of each step. With the same settings, they are those of `flatshard train`.
pub struct DataLoader {
    files: DataFiles,
    data: Data,
    batching: Batching,
    steps: Steps,
    epochs_repeated: f64,
}

/// The hashed files and the settings, from which the data opens at any position.
struct DataFiles {
    builder: DataLoaderBuilder,
    inputs: Inputs,
    vocab_size: usize,
    max_positions: usize,
}

impl DataLoaderBuilder {
    /// Opens the data at its start, and tokenises what is not yet in the cache. `device` decides only the padding: on a GPU,
    /// micro-batches of uneven samples are rounded up to a multiple of 128 tokens. Collective.
    pub fn build(self, world: &World, device: &Device) -> Result<DataLoader> {
        let (vocab_size, max_positions) = world.all_or_error(OPENING, self.check_on(world))?;
        let inputs = Inputs::find(&self.settings, &mut hasher(world, self.settings.cache_folder()));
        let inputs = world.all_or_error(OPENING, inputs.map_err(in_library_terms))?;
        let files = DataFiles { builder: self, inputs, vocab_size, max_positions };
        let data = files.open_at(Start::Fresh, world)?;

        let builder = &files.builder;
        let seq_length = builder.settings.seq_length(max_positions);
        let micro_batch_size = builder.micro_batch_size.min(builder.global_batch_size);
        let (rows, row_length) = room(micro_batch_size, seq_length, data.longest);
        let share = Share {
            seq_length,
            micro_batch_size,
            capacity: rows * row_length,
            alignment: if device.is_cuda() { GPU_TILE_ROWS } else { 1 },
            deterministic: builder.deterministic,
            rank: world.rank() / builder.model_parallel_size,
            ranks: world.size() / builder.model_parallel_size,
        };
        let batching = Batching { share, global_batch_size: builder.global_batch_size as u64, row_length };
        let steps = files.steps_from(&data, batching, 0, 0.0);
        Ok(DataLoader { files, data, batching, steps, epochs_repeated: 0.0 })
    }

    /// Returns the model's vocabulary and context length.
    fn check_on(&self, world: &World) -> Result<(usize, usize)> {
        self.check()?;
        let (vocab_size, max_positions) = self.vocab_size_and_max_positions()?;
        ensure!(
            world.size().is_multiple_of(self.model_parallel_size),
            "the data loader's `mesh` is that of another world"
        );
        let samples = self.global_batch_size.div_ceil(world.size() / self.model_parallel_size);
        let tokens = samples.saturating_mul(self.settings.seq_length(max_positions));
        ensure!(
            tokens <= MAX_STEP_TOKENS,
            "a step has {tokens} tokens for each rank, and the most is {MAX_STEP_TOKENS}; lower `global_batch_size`"
        );
        Ok((vocab_size, max_positions))
    }
}

impl DataFiles {
    /// Collective.
    fn open_at(&self, start: Start, world: &World) -> Result<Data> {
        let Self { builder, inputs, vocab_size, max_positions } = self;
        let options = DataOptions {
            kind: flatshard_data::RecordKind::Text,
            settings: &builder.settings,
            model: &builder.model,
            vocab_size: *vocab_size,
            max_positions: *max_positions,
            seed: builder.seed,
            planned_samples: match builder.length {
                Length::Samples(samples) => Some(samples),
                Length::Epochs(_) => None,
            },
            check: || Ok(()),
        };
        let data = while_busy(world, "tokenising the data", || Data::open_at(start, inputs, options));
        let data = world.all_or_error(OPENING, data.map_err(in_library_terms))?;
        world.agree("the settings of the data loader", &self.shared(&data, start))?;
        Ok(data)
    }

    /// Ranks that differ in any of this would take some samples twice and others never, with no sign of it.
    fn shared(&self, data: &Data, start: Start) -> Vec<(String, String)> {
        let builder = &self.builder;
        let samples = start.samples();
        let values = [
            ("global_batch_size", builder.global_batch_size.to_string()),
            ("micro_batch_size", builder.micro_batch_size.to_string()),
            ("deterministic", builder.deterministic.to_string()),
            ("mesh", builder.model_parallel_size.to_string()),
            ("seed", builder.seed.to_string()),
            ("epochs or train_samples", digest(&builder.length)),
            ("the samples taken", samples.to_string()),
            ("the files", self.inputs.train_id()),
            ("the tokens and their order", data.train.order_id()),
            ("the validation data", data.validation_id.clone()),
        ];
        values.into_iter().map(|(name, value)| (name.to_owned(), value)).collect()
    }

    fn steps_from(&self, data: &Data, batching: Batching, start: u64, epochs_repeated: f64) -> Steps {
        let train = &data.train;
        let left = match self.builder.length {
            Length::Samples(samples) => samples.saturating_sub(start),
            Length::Epochs(epochs) => {
                (train.samples_in(epochs) as u64).saturating_sub(train.samples_done(start, epochs_repeated))
            }
        };
        Steps::new(train.clone(), batching, start..start.saturating_add(left))
    }
}

impl DataLoader {
    /// Starts to set up a loader of these files and folders, in any format that the command reads. Each step has
    /// `global_batch_size` samples on all ranks together.
    pub fn builder(paths: impl IntoIterator<Item = impl AsRef<Path>>, global_batch_size: usize) -> DataLoaderBuilder {
        DataLoaderBuilder::new(paths.into_iter().map(|path| path.as_ref().to_owned()).collect(), global_batch_size)
    }

    /// This rank's part of the next step, or on every rank `None` after the last one, which may be short. A thread reads
    /// ahead, and no rank waits for another.
    pub fn next_step(&mut self) -> Result<Option<StepData>> {
        self.steps.next()
    }

    /// How many steps are still to come. With `Fsdp::steps`, that gives the length of a schedule.
    pub fn steps_left(&self) -> u64 {
        self.steps.left()
    }

    /// The training samples in one epoch.
    pub fn samples_per_epoch(&self) -> u64 {
        self.data.train.samples()
    }

    /// The place after the last step that [`next_step`](Self::next_step) gave.
    pub fn position(&self) -> DataPosition {
        let samples = self.steps.samples.start;
        let train = &self.data.train;
        DataPosition {
            samples,
            epochs_done: train.epochs_done(samples) + self.epochs_repeated,
            epochs_repeated: self.epochs_repeated,
            data: train.position(samples),
        }
    }

    /// Goes on from a saved position, on any number of ranks. The batch sizes, length, seed and blend may be new, and files
    /// may have been added: within an epoch nothing comes twice or is lost. An error changes nothing. Collective.
    pub fn resume(&mut self, position: &DataPosition, world: &World) -> Result<()> {
        let share = self.batching.share;
        let together = self.files.builder.model_parallel_size;
        ensure!(
            share.rank == world.rank() / together && share.ranks * together == world.size(),
            "the data loader was built for another world; build one for this world, and resume that"
        );
        let data = self.files.open_at(Start::Saved(&position.data, position.samples), world)?;
        self.epochs_repeated = match data.has_edits {
            true => data.train.epochs_lost(position.samples, position.epochs_done),
            false => position.epochs_repeated,
        };
        self.steps = self.files.steps_from(&data, self.batching, position.samples, self.epochs_repeated);
        self.data = data;
        Ok(())
    }

    /// Whether there is validation data: from `split`, from `validation_paths`, or a folder's own.
    pub fn has_validation(&self) -> bool {
        self.data.validation.is_some()
    }

    /// This rank's part of the validation data. All ranks get equally many steps.
    pub fn validation(&self) -> Result<ValidationSteps> {
        let data = self.data.validation.as_ref();
        let data =
            data.ok_or_else(|| Error::invalid("there is no validation data; give `split` or `validation_paths`"))?;
        Ok(ValidationSteps::new(data, self.batching))
    }

    /// The most tokens that attend to each other: `seq_length`, or the longest chat that is kept whole.
    pub fn max_sample_length(&self) -> usize {
        self.batching.row_length
    }

    /// The most tokens in a micro-batch, which is a multiple of that.
    pub fn max_micro_batch_tokens(&self) -> usize {
        self.batching.share.capacity
    }

    /// Options that give a stock model room for every micro-batch, and for the tokenizer's new tokens.
    pub fn model_options(&self) -> ModelOptions {
        let length = self.max_sample_length();
        let has_new_tokens = self.files.builder.model.grown_from.is_some();
        let tokens = self.max_micro_batch_tokens();
        // Each document of a text is a sample to the model, and may be one token long.
        ModelOptions::new(tokens / length, length).samples(tokens).allow_new_tokens(has_new_tokens)
    }

    /// Makes the configs of a model that is to be exported true to this data, as the command does: generation stops at the
    /// tokens that end its replies, and the context is at least as long as its samples.
    pub fn update_configs(&self, pretrained: &mut Pretrained) -> Result<()> {
        let files = &mut pretrained.source.files;
        files.add_stop_tokens(&self.data.new_stop_tokens).map_err(in_library_terms)?;
        if self.data.longest > self.files.max_positions {
            files.raise_positions(self.data.longest)?;
        }
        Ok(())
    }

    /// Lines for a log: what each source holds, and how the files differ from those of the position that was resumed.
    pub fn summary(&self) -> Vec<String> {
        self.data.summary.iter().chain(&self.data.changes).map(|line| translate(line)).collect()
    }
}

impl fmt::Debug for DataLoader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let paths = &self.files.builder.settings.data_path;
        f.debug_struct("DataLoader").field("paths", paths).field("samples", &self.steps.samples).finish_non_exhaustive()
    }
}
