//! Flags about data.

use std::path::PathBuf;

use encoding_rs::Encoding;
use serde_json::{Map, Value};

#[cfg(feature = "flags")]
use super::values::{count, json_object, split, switch};
use crate::chat::ChatOptions;
use crate::files;
use crate::formats::fields::column;

/// How a file without a header stores a token, in little-endian order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(feature = "flags", derive(clap::ValueEnum))]
#[allow(missing_docs)]
pub enum TokenType {
    Uint16,
    Uint32,
    Int32,
}

/// Whose order the samples come in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[cfg_attr(feature = "flags", derive(clap::ValueEnum))]
pub enum SampleOrder {
    /// One that survives changes of the data
    #[default]
    Flatshard,
    /// Megatron's split, blend and shuffling, of .bin and .idx files
    Megatron,
}

/// What to train on.
#[derive(Clone, Debug, Default)]
#[cfg_attr(feature = "flags", derive(clap::Args))]
#[cfg_attr(feature = "flags", command(next_help_heading = "Data", mut_args(with_switches)))]
pub struct DataSettings {
    /// Files or folders: text, JSONL, CSV, Parquet, or tokens in .npy or .bin files. With a weight before each, a blend
    #[cfg_attr(feature = "flags", arg(long, alias = "train-data-path", value_name = "PATH", num_args = 1..))]
    pub data_path: Vec<PathBuf>,

    /// Train on random tokens
    #[cfg_attr(feature = "flags", arg(long, conflicts_with = "data_path"))]
    pub mock_data: bool,

    /// The most tokens in a sample; longer chats lose their end [default: chats stay whole, and other data is split at 1024]
    #[cfg_attr(feature = "flags", arg(long, value_name = "TOKENS", value_parser = count))]
    pub seq_length: Option<usize>,

    /// The field or column that holds the text or the messages [default: found by its name]
    #[cfg_attr(feature = "flags", arg(long, alias = "json-keys", value_name = "FIELD"))]
    pub json_key: Option<String>,

    /// Your files' names for the fields of a record, such as instruction=question output=answer
    #[cfg_attr(feature = "flags", arg(long, value_name = "NAME=FIELD", num_args = 1.., value_delimiter = ',', value_parser = column))]
    pub data_columns: Vec<(String, String)>,

    /// The type of the tokens in files that have no header
    #[cfg_attr(feature = "flags", arg(long, value_name = "TYPE"))]
    pub token_dtype: Option<TokenType>,

    /// The encoding of text, JSON and tables that have no byte-order mark, such as windows-1252 or gbk [default: utf-8]
    #[cfg_attr(feature = "flags", arg(long, value_name = "NAME", value_parser = encoding))]
    pub data_encoding: Option<&'static Encoding>,

    /// Variables of the chat template, as a JSON object such as '{"enable_thinking": false}'; a record's own replace them
    #[cfg_attr(feature = "flags", arg(long, value_name = "JSON", value_parser = json_object))]
    pub chat_template_kwargs: Option<Map<String, Value>>,

    /// Train only on the replies after a chat's last message from the user
    #[cfg_attr(feature = "flags", arg(long))]
    pub last_turn_only: bool,

    /// Accept a chat template that leaves out some of a reply's text, tool calls or reasoning
    #[cfg_attr(feature = "flags", arg(long))]
    pub allow_dropped_text: bool,

    /// Count rows of --seq-length tokens as samples, each filled with whole chats
    #[cfg_attr(feature = "flags", arg(long))]
    pub pack: bool,

    /// No document attends to the one before it [default: on for text, off for token files]
    #[cfg_attr(feature = "flags", arg(long))]
    pub reset_attention_mask: Option<bool>,

    /// Positions start again in each document [default: on for text, off for token files]
    #[cfg_attr(feature = "flags", arg(long))]
    pub reset_position_ids: Option<bool>,

    /// The token after a document's end does not count in the loss
    #[cfg_attr(feature = "flags", arg(long))]
    pub eod_mask_loss: bool,

    /// Take samples in their order, in every epoch
    #[cfg_attr(feature = "flags", arg(long))]
    pub no_shuffle: bool,

    /// Whose order the samples come in [default: flatshard; megatron for .bin files under Megatron's model flags]
    #[cfg_attr(
        feature = "flags",
        arg(long, value_name = "ORDER", default_value = "flatshard", hide_default_value = true)
    )]
    pub sample_order: SampleOrder,

    /// Shares of training and validation, such as 98,2; a resume cannot change them
    #[cfg_attr(feature = "flags", arg(long, value_name = "SHARES", value_parser = split))]
    pub split: Option<[f64; 3]>,

    /// Validation data, in any form that --data-path takes
    #[cfg_attr(feature = "flags", arg(long, value_name = "PATH", num_args = 1.., conflicts_with = "split"))]
    pub valid_data_path: Vec<PathBuf>,

    /// Resume although a data file was edited or is gone; an edited file is read from its start
    #[cfg_attr(feature = "flags", arg(long))]
    pub allow_changed_data: bool,

    /// Where tokenised data is kept [default: ~/.cache/flatshard/data]
    #[cfg_attr(feature = "flags", arg(long, value_name = "DIR"))]
    pub data_cache_path: Option<PathBuf>,
}

impl DataSettings {
    /// Whether there is any data but the built-in text.
    pub fn is_given(&self) -> bool {
        self.mock_data || !self.data_path.is_empty()
    }

    /// The shares of training and validation, as parts of 1.
    pub(crate) fn shares(&self) -> Option<[f64; 2]> {
        self.split
            .map(|[train, validation, unused]| [train, validation].map(|part| part / (train + validation + unused)))
    }

    /// What these flags say of chats.
    pub(crate) fn chat_options(&self) -> ChatOptions {
        ChatOptions {
            arguments: self.chat_template_kwargs.clone().unwrap_or_default(),
            last_turn_only: self.last_turn_only,
            allow_dropped_text: self.allow_dropped_text,
        }
    }

    /// Where tokenised data and hashes are kept.
    pub fn cache_folder(&self) -> PathBuf {
        self.data_cache_path.clone().unwrap_or_else(|| files::user_cache().join("flatshard/data"))
    }

    /// The tokens in a full sample, for a model with so many positions.
    pub fn seq_length(&self, max_positions: usize) -> usize {
        self.seq_length.unwrap_or(max_positions.min(1024))
    }
}

#[cfg(feature = "flags")]
fn with_switches(arg: clap::Arg) -> clap::Arg {
    match arg.get_id().as_str() {
        "pack" | "no_shuffle" | "last_turn_only" | "allow_dropped_text" | "eod_mask_loss" => switch(arg),
        "reset_attention_mask" | "reset_position_ids" => switch(arg).default_value(None),
        _ => arg,
    }
}

/// The encoding of this name, or what a name must be.
pub fn encoding(name: &str) -> Result<&'static Encoding, &'static str> {
    let found = Encoding::for_label_no_replacement(name.as_bytes());
    found.ok_or("it must be a name as in HTML, such as utf-8, utf-16le, windows-1252, latin1, gbk or shift_jis")
}
