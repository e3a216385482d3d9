//! Users' files.
//!
//! | job | files |
//! |---|---|
//! | find them | `paths`, `folder`, `data_file` |
//! | open token files | `npy`, `megatron`, `raw`, `tokens` |
//! | stream the others' records | `reader`, `json`, `table`, `quotes`, `parquet` |
//! | tell what a record is | `fields`, `record`, `tokenised`, `preference`, `prompt` |

pub(crate) mod data_file;
pub(crate) mod fields;
pub(crate) mod folder;
pub(crate) mod json;
pub(crate) mod megatron;
pub(crate) mod npy;
pub(crate) mod parquet;
pub(crate) mod paths;
mod preference;
pub(crate) mod prompt;
mod quotes;
pub(crate) mod raw;
pub(crate) mod reader;
pub(crate) mod record;
pub(crate) mod table;
pub(crate) mod tokenised;
pub(crate) mod tokens;
