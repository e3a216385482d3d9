//! The file of `--completions`. No failure to write it ends a run.

use std::fs::File;
use std::path::{Path, PathBuf};

use flatshard_base::IoContext;
use flatshard_data::files;
use flatshard_kernels::{Result, printable};
use serde_json::Value;

use crate::logs;

/// Its first key tells it from a file of metrics.
const START: &[u8] = br#"{"prompt":"#;

pub(super) struct CompletionsFile {
    path: PathBuf,
    is_failing: bool,
}

impl CompletionsFile {
    /// Refuses a file that holds anything else, and changes nothing.
    pub fn new(path: &Path) -> Result<Self> {
        logs::check_replaceable(path, "completions", START)?;
        Ok(Self { path: path.to_owned(), is_failing: false })
    }

    /// Each of the `lines` is an object that starts with its `prompt`.
    pub fn append(&mut self, lines: impl Iterator<Item = Value>) {
        let path = &self.path;
        let text = String::from_iter(lines.map(|line| printable(line) + "\n"));
        let written = files::create_parent(path).and_then(|()| {
            let mut file = File::options().create(true).append(true).open(path).to("write", path)?;
            logs::append_whole(&mut file, text.as_bytes()).to("write", path)
        });
        if let Err(error) = &written
            && !self.is_failing
        {
            tracing::warn!("{error}; the run goes on, and its samples are missing there until that is mended");
        }
        self.is_failing = written.is_err();
    }
}
