//! A folder of `torch.distributed.checkpoint`: ranges of its tensors, and its other values.

use std::cell::RefCell;
use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use serde_json::Value;

use super::archive::Archive;
use super::metadata::{self, Chunk, Item, METADATA, Metadata, Place};
use super::view::View;
use crate::dtype::{DType, read_widened};
use crate::error::{Error, IoContext, Result, damaged, failure};
use crate::open::{MAX_OPEN_FILES, open_plain};

/// Megatron's file that names the newest of a run's checkpoints.
const TRACKER: &str = "latest_checkpointed_iteration.txt";

struct OpenFile {
    path: PathBuf,
    file: File,
    size: u64,
}

pub(crate) struct Dcp {
    folder: PathBuf,
    items: BTreeMap<String, Item>,
    positions: HashMap<String, usize>,
    files: RefCell<HashMap<Rc<str>, Rc<OpenFile>>>,
    /// Of each chunk of the tensors that have been read.
    views: RefCell<HashMap<String, Rc<[View]>>>,
}

impl Dcp {
    /// Opens one checkpoint, or the newest in the folder of a run of Megatron.
    pub fn open(path: &Path) -> Result<Self> {
        let folder = if path.join(TRACKER).exists() { newest_iteration(path)? } else { path.to_owned() };
        // Megatron's own distributed formats describe themselves in this file.
        if folder.join("metadata.json").exists() || !folder.join(METADATA).exists() {
            return Err(no_checkpoint(&folder)?);
        }
        let Metadata { items, positions } = metadata::read(&folder.join(METADATA))?;
        Ok(Self { folder, items, positions, files: RefCell::default(), views: RefCell::default() })
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The names of all items. A nested one's keys are joined with dots.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.items.keys().map(String::as_str)
    }

    /// An item's place in the state dict that was saved, if the writer noted that.
    pub fn position(&self, key: &str) -> Option<usize> {
        self.positions.get(key).copied()
    }

    /// `None` if the item is no tensor.
    pub fn shape(&self, key: &str) -> Option<&[u64]> {
        match self.items.get(key)? {
            Item::Tensor { shape, .. } => Some(shape),
            Item::Bytes(_) => None,
        }
    }

    /// An item's plain data, or the number in a tensor of one element. All else is null.
    pub fn value(&self, key: &str) -> Result<Value> {
        match self.items.get(key) {
            Some(Item::Bytes(place)) => self.with_archive(place, |archive| archive.plain_data()),
            Some(Item::Tensor { shape, chunks }) if shape.iter().all(|&side| side == 1) => self.scalar(key, chunks),
            _ => Ok(Value::Null),
        }
    }

    fn scalar(&self, key: &str, chunks: &[Chunk]) -> Result<Value> {
        let view = &self.views(key, chunks)?[0];
        let open = self.file(&chunks[0].place)?;
        let mut bytes = [0; 8];
        view.read(&open.file, 0, &mut bytes[..view.dtype.size()]).to("read", &open.path)?;
        Ok(match view.dtype {
            DType::I64 | DType::I32 => i64::from_le_bytes(bytes).into(),
            DType::F64 => f64::from_le_bytes(bytes).into(),
            _ => {
                let mut number = [0.0];
                self.read_f32(key, 0, &mut number)?;
                f64::from(number[0]).into()
            }
        })
    }

    /// Fills `out` with a tensor's elements from `start` on, in row-major order. It must have that many.
    pub fn read_f32(&self, key: &str, start: u64, out: &mut [f32]) -> Result<()> {
        let Some(Item::Tensor { shape, chunks }) = self.items.get(key) else {
            return Err(failure(format_args!("{} has no tensor named {key}", self.folder.display())));
        };
        let mut part = Vec::new();
        for (Chunk { region, place }, view) in chunks.iter().zip(self.views(key, chunks)?.iter()) {
            // The chunk's elements in a range of the tensor are a range of the chunk.
            let first = region.count_before(shape, start);
            let end = region.count_before(shape, start + out.len() as u64);
            if first == end {
                continue;
            }
            if !view.dtype.is_float() {
                let dtype = view.dtype;
                return Err(failure(format_args!("{key} is {dtype}; save it in fp32, bf16 or fp16")));
            }
            let open = self.file(place)?;
            part.resize((end - first) as usize, 0.0);
            read_widened(view.dtype, &mut part, |done, bytes| view.read(&open.file, first + done, bytes))
                .to("read", &open.path)?;

            let run = region.run_length(shape);
            let mut next = first;
            while next < end {
                let length = (run - next % run).min(end - next) as usize;
                let at = (region.flat_index(shape, next) - start) as usize;
                out[at..][..length].copy_from_slice(&part[(next - first) as usize..][..length]);
                next += length as u64;
            }
        }
        Ok(())
    }

    /// Checks a tensor's chunks when it is first read.
    fn views(&self, key: &str, chunks: &[Chunk]) -> Result<Rc<[View]>> {
        if let Some(views) = self.views.borrow().get(key) {
            return Ok(views.clone());
        }
        let wrong = |why| damaged(&self.folder.join(METADATA), format_args!("the chunks of {key:?} {why}"));
        let mut views = Vec::new();
        for (index, chunk) in chunks.iter().enumerate() {
            if chunks[..index].iter().any(|earlier| earlier.region.overlaps(&chunk.region)) {
                return Err(wrong("overlap"));
            }
            let view = self.with_archive(&chunk.place, |archive| archive.checked_tensor())?;
            if view.shape != chunk.region.shape {
                return Err(wrong("are stored in other shapes than it says"));
            }
            views.push(view);
        }
        let views: Rc<[View]> = views.into();
        self.views.borrow_mut().insert(key.to_owned(), views.clone());
        Ok(views)
    }

    fn with_archive<T>(&self, place: &Place, read: impl FnOnce(&Archive<'_>) -> Result<T>) -> Result<T> {
        let open = self.file(place)?;
        if place.bytes.end > open.size {
            let why = format_args!("it has {} bytes, and {METADATA} names bytes {:?}", open.size, place.bytes);
            return Err(damaged(&open.path, why));
        }
        read(&Archive::open(&open.file, &open.path, place.bytes.clone())?)
    }

    fn file(&self, place: &Place) -> Result<Rc<OpenFile>> {
        let mut files = self.files.borrow_mut();
        if let Some(open) = files.get(&place.file) {
            return Ok(open.clone());
        }
        if files.len() == MAX_OPEN_FILES {
            files.clear();
        }
        let path = self.folder.join(&*place.file);
        let (file, size) = open_plain(&path)?;
        let open = Rc::new(OpenFile { path, file, size });
        files.insert(place.file.clone(), open.clone());
        Ok(open)
    }
}

/// Whether a folder is a distributed checkpoint of PyTorch's, or that of a run of Megatron.
pub fn is_torch_folder(folder: &Path) -> bool {
    folder.join(METADATA).exists() || folder.join(TRACKER).exists()
}

fn newest_iteration(run: &Path) -> Result<PathBuf> {
    const MAX_TRACKER_BYTES: u64 = 64;
    let path = run.join(TRACKER);
    let (_, size) = open_plain(&path)?;
    let text = if size <= MAX_TRACKER_BYTES { fs::read(&path).to("read", &path)? } else { Vec::new() };
    match crate::json::text(&text).trim() {
        "release" => Ok(run.join("release")),
        text => match text.parse::<u64>() {
            Ok(iteration) => Ok(run.join(format!("iter_{iteration:07}"))),
            Err(_) => Err(damaged(&path, "it names no iteration; give the folder of one, such as iter_0001000")),
        },
    }
}

/// Explains a folder that cannot be imported by what it holds instead.
fn no_checkpoint(folder: &Path) -> Result<Error> {
    let names = crate::disk::names(folder)?;
    let has = |part: &str| names.iter().any(|name| name.to_string_lossy().contains(part));
    let inner = names.iter().rfind(|name| folder.join(name).join(METADATA).exists());
    let why = if has("metadata.json") || has("mp_rank_") {
        "it has Megatron's torch_dist or torch format; convert it to fsdp_dtensor, or to a Hugging Face folder".into()
    } else if has(".distcp") {
        format!("it has no {METADATA}, so its save did not finish, or a copy left that hidden file out")
    } else if let Some(inner) = inner {
        format!("name the folder of one checkpoint, such as {}", folder.join(inner).display())
    } else if has("config.json") {
        "it is a model folder, which --model takes as it is".into()
    } else {
        format!("it has neither {METADATA} nor {TRACKER}; name a folder that torch.distributed.checkpoint wrote")
    };
    Ok(failure(format_args!("{} cannot be imported: {why}", folder.display())))
}
