//! The file of `--metrics`: one line of JSON a step.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Write};
use std::path::{Path, PathBuf};

use flatshard_kernels::Result;
use serde_json::Value;

use crate::files::{self, IoContext};

/// How every line starts.
const START: &[u8] = b"{\"step\":";

pub(super) struct MetricsFile {
    file: File,
    path: PathBuf,
}

impl MetricsFile {
    /// Opens the file for the steps after `done`. Lines of later steps, from a run that died after its last checkpoint,
    /// are dropped, so that no step comes twice.
    pub fn open(path: &Path, done: u64) -> Result<Self> {
        files::create_parent(path)?;
        let file = File::options().create(true).append(true).open(path).to("write", path)?;
        if path.is_file() {
            files::check_replaceable(path, "metrics", START)?;
            length_up_to(path, done).and_then(|length| file.set_len(length)).to("write", path)?;
        }
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn append(&mut self, step: &Value) -> Result<()> {
        self.file.write_all(format!("{step}\n").as_bytes()).to("write", &self.path)
    }
}

/// The bytes of the whole lines, at the start of the file, that tell of steps up to `done`.
fn length_up_to(path: &Path, done: u64) -> io::Result<u64> {
    let (mut reader, mut line, mut length) = (BufReader::new(File::open(path)?), Vec::new(), 0);
    loop {
        line.clear();
        reader.read_until(b'\n', &mut line)?;
        let step = serde_json::from_slice::<Value>(&line).ok().and_then(|json| json["step"].as_u64());
        if !line.ends_with(b"\n") || step.is_none_or(|step| step > done) {
            return Ok(length);
        }
        length += line.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resumed_run_repeats_no_step_and_keeps_no_torn_line() {
        let folder = tempfile::tempdir().unwrap();
        let (path, line) = (folder.path().join("metrics"), |step| format!("{{\"step\":{step}}}\n"));
        for (done, kept) in [(0, 0), (1, 1), (3, 2)] {
            std::fs::write(&path, line(1) + &line(2) + "{\"step\":3}").unwrap();
            MetricsFile::open(&path, done).unwrap().append(&serde_json::json!({ "step": 9 })).unwrap();
            assert_eq!(std::fs::read_to_string(&path).unwrap(), (1..=kept).chain([9]).map(line).collect::<String>());
        }
    }
}
