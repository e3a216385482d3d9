//! A committed checkpoint, opened for reading.
//!
//! `ranges` finds the pieces that hold a range of a tensor. `shards` reads those, and checks every byte.

mod ranges;
mod shards;

use std::collections::{BTreeSet, HashMap};
use std::io::Read;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use self::shards::OpenShard;
use crate::OPTIMIZER;
use crate::dtype::DType;
use crate::error::{Error, IoContext, Result, damaged};
use crate::folder;
use crate::lineage::Lineage;
use crate::manifest::{Label, MANIFEST, Manifest, TensorEntry, crc32};
use crate::open::open_sized;

/// One tensor of a checkpoint.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Tensor<'a> {
    /// Its name, such as `weights/model.norm.weight`.
    pub name: &'a str,
    /// The type that it is stored in.
    pub dtype: DType,
    /// Its sides, outermost first.
    pub shape: &'a [u64],
}

impl<'a> Tensor<'a> {
    fn new((name, entry): (&'a String, &'a TensorEntry)) -> Self {
        Self { name, dtype: entry.dtype, shape: &entry.shape }
    }

    /// The product of its sides.
    pub fn elements(&self) -> u64 {
        self.shape.iter().product()
    }

    /// The size of its elements together.
    pub fn bytes(&self) -> u64 {
        self.elements() * self.dtype.size() as u64
    }
}

/// A committed checkpoint. Opening reads only the manifest, and threads can share the result.
#[derive(Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
    checksum: String,
    shards: Mutex<HashMap<String, Arc<OpenShard>>>,
    bytes_read: AtomicU64,
    threads: usize,
}

impl Checkpoint {
    /// Opens the newest checkpoint in a run's folder, or the one that `path` names.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        Self::open_step(&folder::find(path)?)
    }

    pub(crate) fn open_step(path: &Path) -> Result<Self> {
        let (manifest, checksum) = Manifest::read(&path.join(MANIFEST))?;
        Ok(Self {
            path: path.to_owned(),
            manifest,
            checksum,
            shards: Mutex::default(),
            bytes_read: 0.into(),
            threads: 1,
        })
    }

    /// Lets each large read use up to this many threads.
    #[must_use]
    pub fn threads(self, threads: usize) -> Self {
        Self { threads, ..self }
    }

    /// Its own folder.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The step that it was saved after.
    pub fn step(&self) -> u64 {
        self.manifest.step
    }

    /// The id that it shares with the other checkpoints of its run.
    pub fn run(&self) -> &str {
        &self.manifest.run
    }

    /// Its place among the run's checkpoints.
    pub fn lineage(&self) -> Lineage {
        self.manifest.lineage()
    }

    /// The step of the checkpoint that its job had last saved or loaded.
    pub fn parent(&self) -> Option<u64> {
        self.manifest.parent
    }

    /// What decides whether it stays.
    pub fn label(&self) -> &Label {
        &self.manifest.label
    }

    /// The program and version that wrote it.
    pub fn writer(&self) -> &str {
        &self.manifest.writer
    }

    /// The manifest's checksum, which depends on every byte of the checkpoint.
    pub fn checksum(&self) -> &str {
        &self.checksum
    }

    /// The names and sizes of its shards.
    pub fn shards(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.shards.iter().map(|(name, shard)| (name.as_str(), shard.bytes))
    }

    /// The names and sizes of its attached files.
    pub fn files(&self) -> impl Iterator<Item = (&str, u64)> {
        self.manifest.files.iter().map(|(name, file)| (name.as_str(), file.bytes))
    }

    /// The size of its shards and attached files together.
    pub fn bytes(&self) -> u64 {
        self.shards().chain(self.files()).fold(0, |sum, (_, bytes)| sum.saturating_add(bytes))
    }

    /// How many bytes of tensors have been read from the disk through this value.
    pub fn bytes_read(&self) -> u64 {
        self.bytes_read.load(Ordering::Relaxed)
    }

    /// All tensors, sorted by name.
    pub fn tensors(&self) -> impl Iterator<Item = Tensor<'_>> {
        self.manifest.tensors.iter().map(Tensor::new)
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<Tensor<'_>> {
        self.manifest.tensors.get_key_value(name).map(Tensor::new)
    }

    /// The names of the optimizer's states, sorted.
    pub fn optimizer_states(&self) -> Vec<&str> {
        let states = self.tensors().filter_map(|tensor| tensor.name.strip_prefix(OPTIMIZER)?.split_once('/'));
        BTreeSet::from_iter(states.map(|(state, _)| state)).into_iter().collect()
    }

    /// Refuses the name of an optimizer state that no parameter has.
    pub fn check_has_state(&self, state: &str) -> Result<()> {
        let known = self.optimizer_states();
        if known.contains(&state) {
            return Ok(());
        }
        let others = if known.is_empty() { "nor any other".to_owned() } else { format!("only {}", known.join(", ")) };
        Err(Error::invalid(format_args!("{} has no optimizer state {state:?}, {others}", self.path.display())))
    }

    /// The bytes of an attached file, if there is one of this name.
    pub fn file(&self, name: &str) -> Result<Option<Vec<u8>>> {
        let Some(entry) = self.manifest.files.get(name) else { return Ok(None) };
        let path = self.path.join(name);
        let mut bytes = Vec::new();
        open_sized(&path, entry.bytes)?.take(entry.bytes).read_to_end(&mut bytes).to("read", &path)?;
        if crc32(&bytes) == entry.crc32 {
            Ok(Some(bytes))
        } else {
            Err(damaged(&path, "it does not match its checksum"))
        }
    }

    /// Checks that all files are there and have the right size, without reading them.
    pub fn check_sizes(&self) -> Result<()> {
        self.shards()
            .chain(self.files())
            .try_for_each(|(name, bytes)| open_sized(&self.path.join(name), bytes).map(drop))
    }
}
