//! Ranged reads from the weights of a model folder, in safetensors or in PyTorch's format.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::{self, File};
use std::path::{Component, Path, PathBuf};

use serde::Deserialize;

use super::experts::{ExpertNames, StoredPart};
use super::names::{ADAPTER_CONFIG, INDEX, SINGLE, TORCH_INDEX, TORCH_SINGLE};
use crate::dtype::{DType, read_widened};
use crate::error::{Error, IoContext, Result, damaged, failure};
use crate::folder::is_run_folder;
use crate::header::Header;
use crate::json;
use crate::manifest::MANIFEST;
use crate::open::open_plain;
use crate::torch::{Archive, View, is_torch_folder};

/// One tensor of a model folder.
#[derive(Clone, Debug)]
pub struct TensorInfo {
    /// Its name in the file.
    pub name: String,
    /// Its sides, outermost first.
    pub shape: Vec<usize>,
    /// The type that it is stored in.
    pub dtype: DType,
    file: usize,
    view: View,
}

impl TensorInfo {
    /// The product of its sides.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

/// The weights in a Hugging Face folder. Opening reads only the headers, and threads can share the result.
#[derive(Debug)]
pub struct Weights {
    folder: PathBuf,
    files: Vec<(PathBuf, File)>,
    /// Sorted by name.
    tensors: Vec<TensorInfo>,
}

#[derive(Deserialize)]
struct Index {
    weight_map: BTreeMap<String, String>,
}

impl Weights {
    /// Opens `model.safetensors` in `folder`, or else the files that `model.safetensors.index.json` names. Without
    /// those it takes `pytorch_model.bin` or its index, whose pickles are read as data and never run.
    pub fn open(folder: impl AsRef<Path>) -> Result<Self> {
        let folder = folder.as_ref();
        let mut weights = Self { folder: folder.to_owned(), files: Vec::new(), tensors: Vec::new() };
        if folder.join(SINGLE).exists() {
            weights.add_file(SINGLE)?;
        } else if folder.join(INDEX).exists() {
            weights.add_indexed_files(&folder.join(INDEX), Self::add_file)?;
        } else if folder.join(TORCH_SINGLE).exists() {
            weights.add_torch_file(TORCH_SINGLE)?;
        } else if folder.join(TORCH_INDEX).exists() {
            weights.add_indexed_files(&folder.join(TORCH_INDEX), Self::add_torch_file)?;
        } else {
            return Err(no_weights(folder)?);
        }
        // Of two tensors with one name, Transformers keeps that of the later file.
        weights.tensors.sort_by(|a, b| a.name.cmp(&b.name).then(b.file.cmp(&a.file)));
        weights.tensors.dedup_by(|a, b| a.name == b.name);
        Ok(weights)
    }

    /// Opens one file of another name.
    pub(super) fn of_file(folder: &Path, name: &str) -> Result<Self> {
        let mut weights = Self { folder: folder.to_owned(), files: Vec::new(), tensors: Vec::new() };
        weights.add_file(name)?;
        weights.tensors.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(weights)
    }

    /// A model that was saved without its head lacks the first part of each name.
    pub fn stored_name<'a>(&self, name: &'a str) -> &'a str {
        let short = name.strip_prefix("model.").or(name.strip_prefix("transformer."));
        short.filter(|short| self.tensor(short).is_some()).unwrap_or(name)
    }

    /// The tensors that hold a parameter, whether the files have it whole or as one for each of its `experts`.
    pub fn parts_of(&self, experts: Option<ExpertNames>, name: &str, shape: &[usize]) -> Vec<StoredPart> {
        let is_whole = self.tensor(self.stored_name(name)).is_some();
        StoredPart::all_of(experts.filter(|_| !is_whole), name, shape)
    }

    /// As [`read_f32`](Self::read_f32), from those.
    pub(super) fn read_param(
        &self,
        experts: Option<ExpertNames>,
        name: &str,
        shape: &[usize],
        start: usize,
        out: &mut [f32],
    ) -> Result<()> {
        StoredPart::read(&self.parts_of(experts, name, shape), start, out, |name, start, out| {
            self.read_f32(self.stored_name(name), start, out)
        })
    }

    /// All tensors, sorted by name.
    pub fn tensors(&self) -> &[TensorInfo] {
        &self.tensors
    }

    /// The files that hold them.
    pub fn files(&self) -> impl Iterator<Item = &Path> {
        self.files.iter().map(|(path, _)| path.as_path())
    }

    /// The tensor of this name.
    pub fn tensor(&self, name: &str) -> Option<&TensorInfo> {
        self.tensors.binary_search_by(|tensor| tensor.name.as_str().cmp(name)).ok().map(|at| &self.tensors[at])
    }

    /// Fills `out` with a tensor's elements from `start` on, in row-major order. It may be F32, BF16 or F16.
    pub fn read_f32(&self, name: &str, start: usize, out: &mut [f32]) -> Result<()> {
        let tensor = self
            .tensor(name)
            .ok_or_else(|| failure(format_args!("{} has no tensor named {name}", self.folder.display())))?;
        let (path, file) = &self.files[tensor.file];
        if !tensor.dtype.is_float() {
            let path = path.display();
            let dtype = tensor.dtype;
            let message = format!("{name} in {path} is {dtype}; use a model with fp32, bf16 or fp16 weights");
            return Err(failure(message));
        }
        if start.checked_add(out.len()).is_none_or(|end| end > tensor.elements()) {
            let count = out.len();
            let shape = &tensor.shape;
            return Err(failure(format_args!("{name} {shape:?} has no {count} elements from {start} on")));
        }
        read_widened(tensor.dtype, out, |first, bytes| {
            tensor.view.read(file, start as u64 + first, bytes).to("read", path)
        })
    }

    fn add_file(&mut self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        let (file, _) = open_plain(&path)?;
        let (header, data_start) = Header::read(&file, &path)?;
        let views = header.entries.into_iter().map(|(name, entry)| {
            (name, View::contiguous(entry.dtype, entry.shape, data_start + entry.data_offsets[0]))
        });
        self.add_tensors(path, file, views)
    }

    fn add_torch_file(&mut self, name: &str) -> Result<()> {
        let path = self.folder.join(name);
        let (file, size) = open_plain(&path)?;
        let views = Archive::open(&file, &path, 0..size)?.state_dict()?;
        self.add_tensors(path, file, views.into_iter())
    }

    fn add_tensors(&mut self, path: PathBuf, file: File, views: impl Iterator<Item = (String, View)>) -> Result<()> {
        for (name, view) in views {
            let shape = view.shape.iter().map(|&side| usize::try_from(side)).collect::<Result<_, _>>();
            let shape = shape.map_err(|_| failure(format_args!("{name} is too large for this processor")))?;
            self.tensors.push(TensorInfo { name, shape, dtype: view.dtype, file: self.files.len(), view });
        }
        self.files.push((path, file));
        Ok(())
    }

    /// As in Transformers, the index only says which files to read.
    fn add_indexed_files(&mut self, path: &Path, add: fn(&mut Self, &str) -> Result<()>) -> Result<()> {
        let weight_map = read_index(path)?;
        for file in weight_map.values().collect::<BTreeSet<_>>() {
            if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir)) {
                return Err(damaged(path, format_args!("it names {file:?}, which lies outside the folder")));
            }
            if !self.folder.join(file).is_file() {
                return Err(damaged(path, format_args!("it names {file:?}, which is missing; download it")));
            }
            add(self, file)?;
        }
        Ok(())
    }
}

/// Whether a folder holds a model's weights or an adapter, and so is no checkpoint.
pub fn has_weights(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).exists();
    // A step of a LoRA run has an adapter's config too.
    [SINGLE, INDEX, TORCH_SINGLE, TORCH_INDEX].into_iter().any(has) || (has(ADAPTER_CONFIG) && !is_run_folder(folder))
}

/// The file of each tensor.
pub(super) fn read_index(path: &Path) -> Result<BTreeMap<String, String>> {
    let text = fs::read(path).to("read", path)?;
    let index: Index = serde_json::from_str(&json::text(&text)).map_err(|cause| damaged(path, cause))?;
    Ok(index.weight_map)
}

/// Explains a folder without weights by what it holds instead.
fn no_weights(folder: &Path) -> Result<Error> {
    let entries = fs::read_dir(folder).to("open the model folder", folder)?;
    let names: Vec<String> = entries.flatten().map(|entry| entry.file_name().to_string_lossy().into_owned()).collect();
    let remedy = if is_torch_folder(folder) {
        "; it looks like a checkpoint of PyTorch, which `flatshard checkpoint import` takes"
    } else if names.iter().any(|name| name == MANIFEST || name.starts_with("step-")) {
        "; it looks like a checkpoint, which --load takes, and `flatshard checkpoint export` turns into a model folder"
    } else if names.iter().any(|name| name == ADAPTER_CONFIG) {
        "; it holds an adapter, which --adapter takes beside its model"
    } else {
        ""
    };
    Ok(failure(format_args!("{} has neither {SINGLE} nor {INDEX}, nor a {TORCH_SINGLE}{remedy}", folder.display())))
}
