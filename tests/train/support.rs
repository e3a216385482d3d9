use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use flatshard_checkpoints::{Checkpoint, list};
use serde_json::Value;
use tempfile::TempDir;

/// The small models among the fixtures.
pub const MODELS: [&str; 14] = [
    "llama",
    "llama3",
    "mistral",
    "qwen2",
    "qwen3",
    "gpt2",
    "gemma3",
    "phi3",
    "phi4",
    "olmo2",
    "smollm3",
    "qwen3_moe",
    "mixtral",
    "olmoe",
];

/// Those of them that have experts.
pub const MIXTURES: [&str; 3] = ["qwen3_moe", "mixtral", "olmoe"];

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

    /// Copies a file or a folder to `name`.
    pub fn copy(&self, from: &Path, name: &str) {
        assert!(Command::new("cp").arg("-RL").arg(from).arg(self.path(name)).status().unwrap().success());
    }

    /// Every file under `name`, with its bytes.
    pub fn contents(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let Ok(entries) = fs::read_dir(self.path(name)) else {
            return fs::read(self.path(name)).map(|bytes| (name.to_owned(), bytes)).into_iter().collect();
        };
        entries.flat_map(|entry| self.contents(&format!("{name}/{}", entry.unwrap().file_name().display()))).collect()
    }

    /// The steps of the live checkpoints in `name`.
    pub fn steps(&self, name: &str) -> Vec<u64> {
        list(self.path(name)).unwrap().iter().map(|path| Checkpoint::open(path).unwrap().step()).collect()
    }

    /// Every byte of every tensor of the checkpoint that `name` stands for.
    pub fn tensors(&self, name: &str) -> BTreeMap<String, Vec<u8>> {
        let checkpoint = Checkpoint::open(self.path(name)).unwrap();
        let read = checkpoint.tensors().map(|tensor| {
            let mut bytes = vec![0; tensor.bytes() as usize];
            checkpoint.read(tensor.name, 0, &mut bytes).unwrap();
            (tensor.name.to_owned(), bytes)
        });
        read.collect()
    }

    /// The stderr of a command that must succeed.
    pub fn run(&self, words: &str) -> String {
        succeed(&mut self.command(words)).1
    }

    /// What `eval --json` prints with these flags.
    pub fn eval(&self, flags: &str) -> Value {
        succeed(&mut self.command(&format!("eval --json {flags}"))).0.parse().unwrap()
    }

    /// The error of a command that must fail, and change nothing but the cache.
    pub fn refusal(&self, words: &str) -> String {
        let contents = || Vec::from_iter(self.contents(".").into_iter().filter(|(name, _)| !name.contains(".cache")));
        let before = contents();
        let error = fail(&mut self.command(words));
        assert!(contents() == before, "{words} changed the folder: {error}");
        error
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

/// A run that has printed its first step, and the rest of its stdout.
pub fn running(command: &mut Command) -> (Child, impl Read + use<>) {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let mut out = BufReader::new(child.stdout.take().unwrap());
    let mut line = String::new();
    out.read_line(&mut line).unwrap();
    assert!(line.starts_with("step"), "{:?}", child.wait_with_output());
    (child, out)
}

pub fn signal(child: &Child, signal: i32) {
    // SAFETY: it takes no pointer, and the process is one that this test started.
    assert_eq!(unsafe { libc::kill(child.id() as i32, signal) }, 0);
}

/// The status and the stderr of a command, once it has ended.
pub fn outcome(child: Child) -> (Option<i32>, String) {
    let output = child.wait_with_output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

/// The limit only keeps a broken test from hanging.
pub fn wait_until(mut condition: impl FnMut() -> bool) {
    let begun = Instant::now();
    while !condition() {
        assert!(begun.elapsed() < Duration::from_secs(120));
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A `.npy` file.
pub fn token_file(tokens: impl IntoIterator<Item = u16>) -> Vec<u8> {
    let data: Vec<u8> = tokens.into_iter().flat_map(u16::to_le_bytes).collect();
    let header = format!("{{'descr': '<u2', 'fortran_order': False, 'shape': ({},), }}", data.len() / 2);
    [b"\x93NUMPY\x01\x00\x76\x00", format!("{header:117}\n").as_bytes(), &data].concat()
}

/// Checks the metrics in `got` against those that PyTorch gave for a fixture.
pub fn assert_matches_pytorch(got: &Path, model: &str, tolerance: f64) {
    for key in ["step", "lr", "loss", "grad_norm"] {
        let got = column(got, key);
        let want = column(&fixture(model).join("pytorch.jsonl"), key);
        let close = got.iter().zip(&want).all(|(got, want)| (got - want).abs() <= tolerance * want);
        assert!(close && got.len() == 10, "{model}, {key}: {got:?} is not {want:?}");
    }
}

/// The flags with which the fixtures were trained, but for the model.
pub fn fixture_flags() -> String {
    format!("--data-path @tokens.npy --metrics metrics.jsonl {}", fs::read_to_string(fixture("flags.txt")).unwrap())
}

/// How many times more cases than usual the property tests take.
pub fn test_scale() -> u64 {
    std::env::var("FLATSHARD_TEST_SCALE").map_or(1, |scale| scale.parse().unwrap())
}
