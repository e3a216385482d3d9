//! From the words after `--data-path` to lists of files.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard_checkpoints::is_run_folder;
use flatshard_kernels::{Error, Result, ensure};

use crate::files::IoContext;

/// How deep folders are searched, which also ends a loop of links.
const MAX_DEPTH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
pub(super) enum Format {
    Text,
    Json,
    Parquet,
    Npy,
    Megatron,
}

impl Format {
    /// The format that a file's name tells.
    fn of(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_string_lossy().to_lowercase();
        let inner = [".gz", ".zst", ".zstd"].iter().find_map(|ending| name.strip_suffix(ending));
        match inner.unwrap_or(&name).rsplit_once('.')?.1 {
            "txt" | "text" | "md" | "rst" => Some(Self::Text),
            "jsonl" | "ndjson" | "json" => Some(Self::Json),
            "parquet" => Some(Self::Parquet),
            "npy" => Some(Self::Npy),
            "idx" => Some(Self::Megatron),
            _ => None,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct DataFile {
    pub path: PathBuf,
    pub format: Format,
}

impl DataFile {
    /// The file that holds its content. A Megatron index only describes that.
    pub fn content_path(&self) -> PathBuf {
        if self.format == Format::Megatron { self.path.with_extension("bin") } else { self.path.clone() }
    }
}

/// Files that are shuffled as one, and their share of a blend.
#[derive(Debug)]
pub(super) struct Listing {
    pub name: PathBuf,
    pub weight: f64,
    pub files: Vec<DataFile>,
}

/// Reads `PATH...` as one source, and Megatron's `WEIGHT PATH WEIGHT PATH ...` as one for each pair.
pub(super) fn sources(words: &[PathBuf]) -> Result<Vec<Listing>> {
    match weights(words) {
        Some(weights) => {
            let weighted = |(weight, path): (f64, &PathBuf)| {
                ensure!(
                    weight > 0.0 && weight.is_finite(),
                    "the weight of {} must be positive, not {weight}",
                    path.display()
                );
                source(weight, std::slice::from_ref(path))
            };
            weights.into_iter().zip(words.iter().skip(1).step_by(2)).map(weighted).collect()
        }
        None => {
            let stray = words.iter().any(|word| number(word).is_some() && !word.exists());
            ensure!(!stray, "either every data path has a weight before it, as in `0.7 a.txt 0.3 b.txt`, or none has");
            Ok(vec![source(1.0, words)?])
        }
    }
}

/// The weights, if the words are a blend.
pub(crate) fn weights(words: &[PathBuf]) -> Option<Vec<f64>> {
    let weights: Option<Vec<f64>> = words.iter().step_by(2).map(|word| number(word)).collect();
    weights.filter(|_| words.len().is_multiple_of(2))
}

fn number(word: &Path) -> Option<f64> {
    word.to_str()?.parse().ok()
}

fn source(weight: f64, paths: &[PathBuf]) -> Result<Listing> {
    let mut files = Vec::new();
    for path in paths {
        let (before, mut skipped) = (files.len(), Vec::new());
        if !path.is_dir() {
            let file = named_file(path)?;
            // A shell pattern names both halves of a Megatron dataset.
            if file.format != Format::Megatron || !files.contains(&file) {
                files.push(file);
            }
            continue;
        }
        search(path, 0, &mut files, &mut skipped)?;
        let endings = ".txt, .md, .rst, .jsonl, .json, .parquet, .npy or .idx";
        ensure!(files.len() > before, "{} holds no {endings} file; name other text files one by one", path.display());
        if let Some(first) = skipped.first() {
            tracing::info!("skipped {} files that are not data, such as {}", skipped.len(), first.display());
        }
    }
    let mut name = paths[0].clone();
    if paths.len() > 1 {
        name.as_mut_os_string().push(format!(" and {} more", paths.len() - 1));
    }
    Ok(Listing { name, weight, files })
}

/// Whether a search of the folders among `words` would take `file` for data, once it exists.
pub(crate) fn would_find(words: &[PathBuf], file: &Path) -> bool {
    let file = PathBuf::from(crate::files::absolute(file));
    let is_below = |folder: &PathBuf| {
        let below = file.strip_prefix(crate::files::absolute(folder));
        below.is_ok_and(|below| !below.iter().any(|name| name.as_encoded_bytes().starts_with(b".")))
    };
    Format::of(&file).is_some() && words.iter().filter(|word| word.is_dir()).any(is_below)
}

fn named_file(path: &Path) -> Result<DataFile> {
    let is_bin = path.extension().is_some_and(|ending| ending == "bin");
    let index =
        if is_bin { path.with_extension("idx") } else { [path.as_os_str(), ".idx".as_ref()].join("".as_ref()).into() };
    if (is_bin || !path.exists()) && index.is_file() {
        return Ok(DataFile { path: index, format: Format::Megatron });
    }
    let kind = fs::metadata(path).to("open", path)?;
    ensure!(
        kind.is_file(),
        "{} is a pipe or device, and data is read more than once; save it to a file",
        path.display()
    );
    ensure!(
        !is_bin,
        "{} has no {} beside it to describe it; save plain tokens as .npy",
        path.display(),
        index.display()
    );
    Ok(DataFile { path: path.to_owned(), format: Format::of(path).unwrap_or(Format::Text) })
}

fn search(folder: &Path, depth: usize, files: &mut Vec<DataFile>, skipped: &mut Vec<PathBuf>) -> Result<()> {
    if depth > MAX_DEPTH {
        return Err(Error::invalid(format_args!(
            "{} is over {MAX_DEPTH} folders deep; is a link looping?",
            folder.display()
        )));
    }
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.to("open", folder)?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy();
        let is_described_bin = name.ends_with(".bin") && path.with_extension("idx").is_file();
        match Format::of(&path) {
            _ if name.starts_with('.') || is_described_bin => {}
            // A run that trains on the current folder also saves below it.
            _ if path.is_dir() && is_run_folder(&path) => {}
            _ if path.is_dir() => search(&path, depth + 1, files, skipped)?,
            // The card of a downloaded dataset is about the data, and no part of it.
            Some(format) if depth > 0 || name != "README.md" => files.push(DataFile { path, format }),
            _ => skipped.push(path),
        }
    }
    Ok(())
}
