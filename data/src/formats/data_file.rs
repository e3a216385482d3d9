//! A file of data, and the format that its name tells.

use std::path::{Path, PathBuf};

use flatshard_base::{Result, ensure};

const COMPRESSED_ENDINGS: [&str; 3] = [".gz", ".zst", ".zstd"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub(crate) enum Format {
    Text,
    Json,
    /// CSV or TSV.
    Table,
    Parquet,
    /// Its name does not say: JSON if it starts like that, and else text.
    Unnamed,
    Npy,
    /// Tokens without a header.
    Raw,
    Megatron,
}

impl Format {
    /// The format that a file's name tells.
    pub fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let inner = COMPRESSED_ENDINGS.iter().find_map(|ending| name.strip_suffix(ending));
        match inner.unwrap_or(&name).rsplit_once('.')?.1 {
            "txt" | "text" | "md" | "rst" => Some(Self::Text),
            "jsonl" | "ndjson" | "json" => Some(Self::Json),
            "csv" | "tsv" => Some(Self::Table),
            "bin" | "ds" => Some(Self::Raw),
            "parquet" => Some(Self::Parquet),
            "npy" => Some(Self::Npy),
            "idx" => Some(Self::Megatron),
            _ => None,
        }
    }

    /// Whether such a file is read as it is, and not tokenised into the cache.
    pub fn holds_tokens(self) -> bool {
        matches!(self, Self::Npy | Self::Raw | Self::Megatron)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

impl DataFile {
    /// The file that holds its content. A Megatron index only describes that.
    pub fn content_path(&self) -> PathBuf {
        if self.format == Format::Megatron { self.path.with_extension("bin") } else { self.path.clone() }
    }

    /// Its Megatron index, if it has one.
    pub fn index_path(&self) -> Option<PathBuf> {
        (self.format == Format::Megatron).then(|| self.path.clone())
    }

    /// Refuses compressed tokens, whose bytes could pass for ids of 16 bits.
    pub fn check_compression(&self) -> Result<()> {
        let name = self.path.to_string_lossy().to_lowercase();
        let is_compressed = COMPRESSED_ENDINGS.iter().any(|ending| name.ends_with(ending));
        ensure!(
            !(is_compressed && self.format.holds_tokens()),
            "{} is compressed, and token files are read in place; decompress it",
            self.path.display()
        );
        Ok(())
    }
}
