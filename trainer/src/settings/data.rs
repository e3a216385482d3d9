//! Flags about data.

use std::path::PathBuf;

use flatshard_models::Config;

use super::values::{count, split, switch};
use crate::files;

/// What to train on.
#[derive(Clone, Debug, Default, clap::Args)]
#[command(next_help_heading = "Data", mut_args(with_switches))]
pub struct DataSettings {
    /// Files or folders: text, JSONL, Parquet, .npy or Megatron's .bin/.idx. With a weight before each, a blend
    #[arg(long, alias = "train-data-path", value_name = "PATH", num_args = 1..)]
    pub data_path: Vec<PathBuf>,

    /// Train on random tokens
    #[arg(long, conflicts_with = "data_path")]
    pub mock_data: bool,

    /// Tokens in a sample [default: 1024, or the model's limit if less]
    #[arg(long, value_name = "TOKENS", value_parser = count)]
    pub seq_length: Option<usize>,

    /// The field of JSON or Parquet records that holds the text or the messages [default: found by its name]
    #[arg(long, alias = "json-keys", value_name = "FIELD")]
    pub json_key: Option<String>,

    /// Put several chats in a row, without attention between them, instead of padding each
    #[arg(long)]
    pub pack: bool,

    /// Take samples in their order, in every epoch
    #[arg(long)]
    pub no_shuffle: bool,

    /// Shares of training and validation, such as 98,2; a resume cannot change them
    #[arg(long, value_name = "SHARES", value_parser = split)]
    pub split: Option<[f64; 3]>,

    /// Validation data, in any form that --data-path takes
    #[arg(long, value_name = "PATH", num_args = 1.., conflicts_with = "split")]
    pub valid_data_path: Vec<PathBuf>,

    /// Resume although a data file was edited or is gone; an edited file is read from its start
    #[arg(long)]
    pub allow_changed_data: bool,

    /// Where tokenised data is kept [default: ~/.cache/flatshard/data]
    #[arg(long, value_name = "DIR")]
    pub data_cache_path: Option<PathBuf>,
}

impl DataSettings {
    /// Whether there is any data but the built-in text.
    pub(crate) fn is_given(&self) -> bool {
        self.mock_data || !self.data_path.is_empty()
    }

    /// The shares of training and validation, as parts of 1.
    pub(crate) fn shares(&self) -> Option<[f64; 2]> {
        self.split
            .map(|[train, validation, unused]| [train, validation].map(|part| part / (train + validation + unused)))
    }

    pub(crate) fn cache_folder(&self) -> PathBuf {
        self.data_cache_path.clone().unwrap_or_else(|| files::user_cache().join("flatshard/data"))
    }

    /// The tokens in a sample for this model.
    pub fn seq_length(&self, config: &Config) -> usize {
        self.seq_length.unwrap_or(config.max_positions().min(1024))
    }
}

fn with_switches(arg: clap::Arg) -> clap::Arg {
    if ["pack", "no_shuffle"].contains(&arg.get_id().as_str()) { switch(arg) } else { arg }
}
