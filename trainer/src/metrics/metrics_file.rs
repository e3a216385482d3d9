//! The file of `--metrics`: one line of JSON a step.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use flatshard_base::IoContext;
use flatshard_checkpoints::Lineage;
use flatshard_data::files;
use flatshard_kernels::Result;
use serde::Deserialize;
use serde_json::Value;

use crate::logs;

/// How every line starts.
pub(crate) const START: &[u8] = b"{\"step\":";

pub(super) struct MetricsFile {
    file: File,
    path: PathBuf,
}

/// What tells whose step a line is.
#[derive(Deserialize)]
struct Owner {
    step: u64,
    /// Version 0.1.0 wrote none, and its only start goes by the run's id.
    start_id: Option<String>,
}

impl MetricsFile {
    /// Opens the file for the steps after `line`. The lines that do not lead there move to a file of their own: those
    /// of another run, and those of steps that were lost or abandoned. So no step comes twice, and none is destroyed.
    pub fn open(path: &Path, line: &Lineage) -> Result<Self> {
        files::create_parent(path)?;
        if let Some(old) = logs::filled_file(path) {
            set_other_lines_aside(&old, line).to("write", path)?;
        }
        let file = File::options().create(true).append(true).open(path).to("write", path)?;
        Ok(Self { file, path: path.to_owned() })
    }

    pub fn append(&mut self, step: &Value) -> Result<()> {
        logs::append_whole(&mut self.file, format!("{step}\n").as_bytes()).to("write", &self.path)
    }
}

fn set_other_lines_aside(path: &Path, line: &Lineage) -> io::Result<()> {
    let mut reader = BufReader::new(File::open(path)?);
    let own_bytes = own_bytes(&mut reader, line)?;
    if own_bytes == reader.get_ref().metadata()?.len() {
        return Ok(());
    }
    let spare = logs::spare_name(path);
    if own_bytes == 0 {
        fs::rename(path, &spare)?;
    } else {
        reader.seek(SeekFrom::Start(own_bytes))?;
        let mut aside = File::create_new(&spare)?;
        io::copy(&mut reader, &mut aside)?;
        aside.sync_all()?;
        File::options().write(true).open(path)?.set_len(own_bytes)?;
    }
    tracing::info!("the lines of {} that do not lead to this step are now in {}", path.display(), spare.display());
    Ok(())
}

/// The length of the whole lines at the start of the file that are on the way to `line`.
fn own_bytes(reader: &mut impl BufRead, line: &Lineage) -> io::Result<u64> {
    let mut text = Vec::new();
    let mut length = 0;
    loop {
        text.clear();
        reader.read_until(b'\n', &mut text)?;
        let is_own = |owner: Owner| line.includes_step(owner.start_id.as_deref().unwrap_or(line.run()), owner.step);
        if !text.ends_with(b"\n") || !serde_json::from_slice(&text).is_ok_and(is_own) {
            return Ok(length);
        }
        length += text.len() as u64;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_resume_repeats_no_step_and_destroys_no_line() {
        let first = Lineage::new_run();
        let line = |step| format!("{{\"step\":{step},\"start_id\":\"{}\"}}\n", first.latest().id);
        let all = line(1) + &line(2) + line(3).trim_end();
        for (resumed, kept) in [(Lineage::new_run().at(2), 0), (first.at(1).resumed(), 1), (first.at(3).resumed(), 2)] {
            let folder = tempfile::tempdir().unwrap();
            let path = folder.path().join("log.jsonl");
            fs::write(&path, &all).unwrap();
            MetricsFile::open(&path, &resumed).unwrap().append(&serde_json::json!(9)).unwrap();
            let own: String = (1..=kept).map(line).collect();
            assert_eq!(fs::read_to_string(&path).unwrap(), format!("{own}9\n"));
            assert_eq!(own + &fs::read_to_string(folder.path().join("log.old-1.jsonl")).unwrap(), all);
        }
    }
}
