use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use flatshard_base::Result;
use flatshard_data::settings::{DataSettings, ModelSettings};
use flatshard_data::{Data, DataOptions, Dataset};
use tempfile::TempDir;

#[derive(Parser)]
pub struct Settings {
    #[command(flatten)]
    pub model: ModelSettings,
    #[command(flatten)]
    pub data: DataSettings,
    #[arg(long, default_value_t = 1234)]
    seed: u64,
}

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures").join(name)
}

/// A folder for a test's files and its cache.
pub struct Scratch(TempDir);

impl Scratch {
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

    /// Parses flags, in which `./x` is a file here and `@x` a fixture.
    pub fn settings(&self, flags: &str) -> Settings {
        let word = |word: &str| match (word.strip_prefix("./"), word.strip_prefix('@')) {
            (Some(name), _) => self.path(name),
            (_, Some(name)) => fixture(name),
            _ => word.into(),
        };
        Settings::parse_from(format!("train --data-cache-path ./.cache {flags}").split_whitespace().map(word))
    }

    pub fn data(&self, flags: &str) -> Result<Data> {
        let settings = self.settings(flags);
        let model = &settings.model.open()?.files;
        let config = model.json("config.json")?;
        let size = |key: &str| config[key].as_u64().map(|size| size as usize);
        Data::open(DataOptions {
            kind: flatshard_data::RecordKind::Text,
            settings: &settings.data,
            model,
            vocab_size: size("vocab_size").unwrap(),
            max_positions: size("max_position_embeddings").unwrap_or(2048),
            seed: settings.seed,
            planned_samples: None,
            check: || Ok(()),
        })
    }

    /// The error that opening the data ends with.
    pub fn refusal(&self, flags: &str) -> String {
        self.data(flags).unwrap_err().to_string().replace(&format!("{}/", self.0.path().display()), "")
    }
}

/// Each sample of an epoch, as text of the built-in model: `$` is the end token, and what counts lies in brackets.
pub fn shown(data: &Dataset) -> Vec<String> {
    let run = |run: &[(u32, bool)]| {
        let text: String = run.iter().map(|&(id, _)| u8::try_from(id).map_or('$', char::from)).collect();
        if run[0].1 { format!("[{text}]") } else { text }
    };
    let batch = data.read(0..data.samples()).unwrap();
    batch.samples().map(|tokens| tokens.chunk_by(|a, b| a.1 == b.1).map(run).collect()).collect()
}

/// Prints each message as `role: text$`, with its reasoning and its calls.
pub const TEMPLATE: &str = "{% if tools %}{{ tools | tojson }} {% endif %}{% for m in messages %}{{ m.role }}: \
    {% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}\
    {% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}\
    {% if add_generation_prompt %}assistant: {% endif %}";

/// One record under a template, as [`shown`] gives it, or the error.
pub fn rendered(template: &str, record: &serde_json::Value, flags: &str) -> String {
    let scratch = Scratch::new();
    scratch.write("template.jinja", template);
    scratch.write("a.jsonl", record.to_string());
    let flags = format!("--chat-template ./template.jinja --data-path ./a.jsonl --seq-length 400 {flags}");
    scratch.data(&flags).map_or_else(|_| scratch.refusal(&flags), |data| shown(&data.train).remove(0))
}
