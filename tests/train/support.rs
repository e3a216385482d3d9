use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/models").join(name)
}

/// The value of `key` in each line of a metrics file.
pub fn column(path: &Path, key: &str) -> Vec<f64> {
    let value = |line: &str| line.parse::<Value>().unwrap()[key].as_f64().unwrap();
    fs::read_to_string(path).unwrap().lines().map(value).collect()
}

/// A folder in which commands run. They see no GPU, no hub, and no cache but their own.
pub struct Folder(TempDir);

impl Folder {
    pub fn new() -> Self {
        Self(tempfile::tempdir().unwrap())
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    /// `flatshard` with these words, in which `@x` is a fixture.
    pub fn command(&self, words: &str) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_flatshard"));
        command.args(words.split_whitespace().map(|word| word.strip_prefix('@').map_or(word.into(), fixture)));
        command.current_dir(&self.0).env_clear().env("HOME", self.0.path());
        command.env("CUDA_VISIBLE_DEVICES", "").env("HF_HUB_OFFLINE", "1");
        command
    }
}

/// The stdout and stderr of a command that must succeed.
pub fn succeed(command: &mut Command) -> (String, String) {
    let output = command.output().unwrap();
    let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
    assert!(output.status.success(), "{command:?}: {stderr}");
    (stdout, stderr)
}

/// The one error of a command that must fail.
pub fn fail(command: &mut Command) -> String {
    let output = command.output().unwrap();
    let stderr = String::from_utf8(output.stderr).unwrap();
    let errors: Vec<_> = stderr.lines().filter(|line| line.starts_with("error")).collect();
    assert!(matches!(output.status.code(), Some(1 | 2)) && errors.len() == 1, "{command:?}: {stderr}");
    errors[0].to_owned()
}

/// Checks the metrics in `got` against those that PyTorch gave for a fixture.
pub fn assert_matches_pytorch(got: &Path, model: &str, tolerance: f64) {
    for key in ["step", "lr", "loss", "grad_norm"] {
        let (got, want) = (column(got, key), column(&fixture(model).join("pytorch.jsonl"), key));
        let close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= tolerance * want);
        assert!(close && got.len() == 10, "{model}, {key}: {got:?} is not {want:?}");
    }
}

/// The flags with which the fixtures were trained, but for the model.
pub fn fixture_flags() -> String {
    format!("--data-path @tokens.npy --metrics metrics.jsonl {}", fs::read_to_string(fixture("flags.txt")).unwrap())
}
