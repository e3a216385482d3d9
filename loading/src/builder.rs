//! The settings of a data loader.

use std::path::{Path, PathBuf};

use flatshard_base::{Error, Result, ensure};
use flatshard_data::model::{CONFIG, ModelFiles};
use flatshard_data::settings::{self, DataSettings, MAX_COUNT, SampleOrder};
use flatshard_fsdp::DeviceMesh;
use flatshard_models::Config;
use serde::Serialize;

use crate::Pretrained;
use crate::chat::to_json;

/// How a file without a header stores a token, in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum TokenType {
    Uint16,
    Uint32,
    Int32,
}

/// Sets up a [`DataLoader`](crate::DataLoader). Each setting does what the command's flag of that name does, and has its
/// default.
#[derive(Clone, Debug)]
#[must_use]
pub struct DataLoaderBuilder {
    pub(crate) settings: DataSettings,
    pub(crate) model: ModelFiles,
    pub(crate) global_batch_size: usize,
    pub(crate) micro_batch_size: usize,
    pub(crate) seed: u64,
    pub(crate) deterministic: bool,
    /// The ranks that work on each micro-batch together.
    pub(crate) model_parallel_size: usize,
    pub(crate) length: Length,
    vocab_size: Option<usize>,
    max_positions: Option<usize>,
    /// The first setting that was wrong, which `build` reports.
    mistake: Option<Error>,
}

/// What the end of the data is counted in.
#[derive(Clone, Copy, Debug, Serialize)]
pub(crate) enum Length {
    Epochs(f64),
    Samples(u64),
}

impl DataLoaderBuilder {
    pub(crate) fn new(data_path: Vec<PathBuf>, global_batch_size: usize) -> Self {
        Self {
            settings: DataSettings { data_path, ..DataSettings::default() },
            model: ModelFiles { origin: "a loader without `pretrained`".to_owned(), ..ModelFiles::default() },
            global_batch_size,
            micro_batch_size: 1,
            seed: 1234,
            deterministic: false,
            model_parallel_size: 1,
            length: Length::Epochs(1.0),
            vocab_size: None,
            max_positions: None,
            mistake: None,
        }
    }

    /// The model whose tokenizer, chat template, vocabulary and context length the data is for.
    pub fn pretrained(self, pretrained: &Pretrained) -> Self {
        Self { model: pretrained.source.files.clone(), ..self }
    }

    /// The vocabulary and the context length of a model of one's own. Token files then need no `pretrained`.
    pub fn model_size(self, vocab_size: usize, max_positions: usize) -> Self {
        Self { vocab_size: Some(vocab_size), max_positions: Some(max_positions), ..self }
    }

    /// Gives each path a weight, and blends them. Without weights they are shuffled as one.
    pub fn blend_weights(mut self, weights: impl IntoIterator<Item = f64>) -> Self {
        let weights = Vec::from_iter(weights);
        let paths = &self.settings.data_path;
        if weights.len() != paths.len() {
            let message = format!("`blend_weights` has {} weights for {} paths", weights.len(), paths.len());
            return self.refuse(Error::invalid(message));
        }
        // Megatron's spelling. The sign keeps a weight from being taken for a file of that name.
        let pair = |(weight, path): (f64, &PathBuf)| [format!("{weight:+}").into(), path.clone()];
        self.settings.data_path = weights.into_iter().zip(paths).flat_map(pair).collect();
        self
    }

    /// A micro-batch has room for this many samples of full length. The default is 1.
    pub fn micro_batch_size(self, micro_batch_size: usize) -> Self {
        Self { micro_batch_size, ..self }
    }

    /// The most tokens in a sample; longer chats lose their end. By default chats stay whole, and other data is split at
    /// 1,024 tokens, or at the model's context length if that is less.
    pub fn seq_length(mut self, tokens: usize) -> Self {
        self.settings.seq_length = Some(tokens);
        self
    }

    /// Ends after this many epochs, and with `f64::INFINITY` never. The default is 1.
    pub fn epochs(self, epochs: f64) -> Self {
        Self { length: Length::Epochs(epochs), ..self }
    }

    /// Ends after this many samples of the run instead.
    pub fn train_samples(self, samples: u64) -> Self {
        Self { length: Length::Samples(samples), ..self }
    }

    /// Decides the order. The default is 1234.
    pub fn seed(self, seed: u64) -> Self {
        Self { seed, ..self }
    }

    /// Whether each epoch has a new random order, as it has by default.
    pub fn shuffle(mut self, shuffle: bool) -> Self {
        self.settings.no_shuffle = !shuffle;
        self
    }

    /// Takes Megatron's split, blend and shuffling of `.bin` and `.idx` files. They depend on the run's samples, so give
    /// [`train_samples`](Self::train_samples) too.
    pub fn megatron_order(mut self, is_megatrons: bool) -> Self {
        self.settings.sample_order = if is_megatrons { SampleOrder::Megatron } else { SampleOrder::Flatshard };
        self
    }

    /// Counts rows of `seq_length` tokens as samples, each filled with whole chats.
    pub fn pack(mut self, pack: bool) -> Self {
        self.settings.pack = pack;
        self
    }

    /// Makes the same micro-batches on any number of ranks, which the engine's deterministic mode needs to keep its bits.
    /// The samples of a step are the same either way.
    pub fn deterministic(self, deterministic: bool) -> Self {
        Self { deterministic, ..self }
    }

    /// Gives the same micro-batches to the ranks that work on them together, under tensor or context parallelism.
    pub fn mesh(self, mesh: DeviceMesh) -> Self {
        Self { model_parallel_size: mesh.model_parallel_size(), ..self }
    }

    /// The shares of training and validation, such as 98 and 2. A resume cannot change them.
    pub fn split(mut self, train: f64, validation: f64) -> Self {
        self.settings.split = Some([train, validation, 0.0]);
        self
    }

    /// Names the validation data, in place of a `split`.
    pub fn validation_paths(mut self, paths: impl IntoIterator<Item = impl AsRef<Path>>) -> Self {
        self.settings.valid_data_path = paths.into_iter().map(|path| path.as_ref().to_owned()).collect();
        self
    }

    /// The field or column that holds the text or the messages.
    pub fn json_key(mut self, field: &str) -> Self {
        self.settings.json_key = Some(field.to_owned());
        self
    }

    /// Reads a record's `name`, such as `prompt`, from your files' `field`.
    pub fn column(mut self, name: &str, field: &str) -> Self {
        match settings::column(&format!("{name}={field}")) {
            Ok(column) => self.settings.data_columns.push(column),
            Err(why) => return self.refuse(Error::invalid(why).context(format_args!("`column` {name}={field}"))),
        }
        self
    }

    /// The type of the tokens in files that have no header.
    pub fn token_type(mut self, token_type: TokenType) -> Self {
        self.settings.token_dtype = Some(match token_type {
            TokenType::Uint16 => settings::TokenType::Uint16,
            TokenType::Uint32 => settings::TokenType::Uint32,
            TokenType::Int32 => settings::TokenType::Int32,
        });
        self
    }

    /// The encoding of text that has no byte-order mark, such as `windows-1252`. The default is UTF-8.
    pub fn encoding(mut self, name: &str) -> Self {
        match settings::encoding(name) {
            Ok(encoding) => self.settings.data_encoding = Some(encoding),
            Err(why) => return self.refuse(Error::invalid(why).context(format_args!("`encoding` {name:?}"))),
        }
        self
    }

    /// Sets a variable of the chat template, such as `enable_thinking`. A record's own replace it.
    pub fn template_argument(mut self, name: &str, value: impl Serialize) -> Self {
        let value = match to_json(name, &value) {
            Ok(value) => value,
            Err(error) => return self.refuse(error),
        };
        self.settings.chat_template_kwargs.get_or_insert_default().insert(name.to_owned(), value);
        self
    }

    /// Counts only the replies after a chat's last message from the user.
    pub fn last_turn_only(mut self, last_turn_only: bool) -> Self {
        self.settings.last_turn_only = last_turn_only;
        self
    }

    /// Accepts a chat template that leaves out some of a reply's text, tool calls or reasoning.
    pub fn allow_dropped_text(mut self, allow_dropped_text: bool) -> Self {
        self.settings.allow_dropped_text = allow_dropped_text;
        self
    }

    /// Whether no document attends to the one before it. The default is yes for text, and no for token files.
    pub fn reset_attention_mask(mut self, reset: bool) -> Self {
        self.settings.reset_attention_mask = Some(reset);
        self
    }

    /// Whether positions start again in each document, with the same default.
    pub fn reset_position_ids(mut self, reset: bool) -> Self {
        self.settings.reset_position_ids = Some(reset);
        self
    }

    /// Keeps the token after a document's end out of the loss.
    pub fn eod_mask_loss(mut self, eod_mask_loss: bool) -> Self {
        self.settings.eod_mask_loss = eod_mask_loss;
        self
    }

    /// Resumes although a file was edited or is gone. An edited file is read from its start.
    pub fn allow_changed_data(mut self, allow_changed_data: bool) -> Self {
        self.settings.allow_changed_data = allow_changed_data;
        self
    }

    /// Where tokenised data is kept. The default is the command's, `~/.cache/flatshard/data`.
    pub fn cache_path(mut self, folder: impl AsRef<Path>) -> Self {
        self.settings.data_cache_path = Some(folder.as_ref().to_owned());
        self
    }

    fn refuse(mut self, mistake: Error) -> Self {
        self.mistake.get_or_insert(mistake);
        self
    }

    /// Refuses what the command's parser would.
    pub(crate) fn check(&self) -> Result<()> {
        if let Some(mistake) = &self.mistake {
            return Err(mistake.clone());
        }
        let settings = &self.settings;
        ensure!(!settings.data_path.is_empty(), "the data loader has no paths; give it a file or a folder");
        let counts = [
            ("global_batch_size", Some(self.global_batch_size)),
            ("micro_batch_size", Some(self.micro_batch_size)),
            ("seq_length", settings.seq_length),
            ("vocab_size", self.vocab_size),
            ("max_positions", self.max_positions),
        ];
        for (name, count) in counts {
            let Some(count) = count else { continue };
            ensure!((1..=MAX_COUNT).contains(&count), "`{name}` is {count}, and must be from 1 to {MAX_COUNT}");
        }
        if let Length::Epochs(epochs) = self.length {
            ensure!(epochs > 0.0, "`epochs` is {epochs}, and must be above 0");
        }
        if let Some([train, validation, _]) = settings.split {
            ensure!(
                train > 0.0 && validation >= 0.0 && (train + validation).is_finite(),
                "`split` is {train} and {validation}, and must be the shares of training and validation, such as 98 and 2"
            );
            ensure!(settings.valid_data_path.is_empty(), "give either `split` or `validation_paths`, not both");
        }
        Ok(())
    }

    /// The model's vocabulary and context length.
    pub(crate) fn vocab_size_and_max_positions(&self) -> Result<(usize, usize)> {
        if let Some(given) = self.vocab_size.zip(self.max_positions) {
            return Ok(given);
        }
        let text = self.model.text(CONFIG).ok_or_else(|| {
            Error::invalid(format_args!(
                "the data loader needs a model: give `pretrained` one with a {CONFIG}, or give `model_size`"
            ))
        })?;
        let config = Config::from_json(text).map_err(|error| {
            let place = self.model.place(CONFIG);
            Error::invalid(format_args!("{place}: {error}; for a model of your own, give `model_size`"))
        })?;
        Ok((config.vocab_size(), config.max_positions()))
    }
}
