use std::fs;
use std::path::{Path, PathBuf};

use clap::Parser;
use flatshard_trainer::settings::Settings;
use tempfile::TempDir;

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: Settings,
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

    /// Parses flags, in which `./x` is a file here and `@x` a fixture of the data crate.
    pub fn settings(&self, flags: &str) -> Settings {
        let word = |word: &str| match (word.strip_prefix("./"), word.strip_prefix('@')) {
            (Some(name), _) => self.path(name),
            (_, Some(name)) => fixture("../../../data/tests/fixtures").join(name),
            _ => word.into(),
        };
        Flags::parse_from(format!("train --device cpu --data-cache-path ./.cache {flags}").split_whitespace().map(word))
            .settings
    }
}
