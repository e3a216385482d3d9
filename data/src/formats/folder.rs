//! Which files of a folder are data, and of which split.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::{IoContext, Result, ensure};
use flatshard_checkpoints::is_run_folder;

use super::data_file::{DataFile, Format};

/// How deep folders are searched, which also ends a loop of links.
const MAX_DEPTH: usize = 32;

/// At the top of a folder, files of these names are about the data, and no part of it.
const DESCRIPTIONS: [&str; 9] =
    ["readme", "license", "licence", "copying", "notice", "dataset_info", "dataset_infos", "dataset_dict", "metadata"];

/// What the names end with of the files in which Megatron caches a dataset's order.
const MEGATRON_CACHE: [&str; 9] = [
    "-document_index.npy",
    "-sample_index.npy",
    "-shuffle_index.npy",
    "-dataset_index.npy",
    "-dataset_sample_index.npy",
    "-description.txt",
    "_doc_idx.npy",
    "_sample_idx.npy",
    "_shuffle_idx.npy",
];

#[derive(Clone, Copy, PartialEq)]
enum Split {
    Train,
    Validation,
    Test,
}

/// A folder's files, by name.
#[derive(Default)]
pub(crate) struct Contents {
    /// All data, unless the folder has splits.
    pub train: Vec<DataFile>,
    pub validation: Vec<DataFile>,
    pub test: Vec<DataFile>,
    /// What is no data.
    pub passed_over: Vec<PathBuf>,
}

/// A folder has splits if the path of any file below it says `train`, as on the hub, or says `validation`.
pub(crate) fn contents(folder: &Path) -> Result<Contents> {
    let mut contents = Contents::default();
    search(folder, 0, &mut contents)?;
    let split = |file: &DataFile| split_of(file.path.strip_prefix(folder).unwrap_or(&file.path));
    // Any project may have a folder named `dev` or `test`.
    let is_sure = |(split, word): (Split, String)| split == Split::Train || word.starts_with("valid");
    if contents.train.iter().filter_map(split).any(is_sure) {
        for file in std::mem::take(&mut contents.train) {
            match split(&file) {
                None | Some((Split::Train, _)) => contents.train.push(file),
                Some((Split::Validation, _)) => contents.validation.push(file),
                Some((Split::Test, _)) => contents.test.push(file),
            }
        }
    }
    // Who names a folder that has no other data means this split.
    if contents.train.is_empty() {
        contents.train = std::mem::take(&mut contents.validation);
    }
    Ok(contents)
}

/// The first word of the path that names a split decides. Prose may have any word in its title, so there it must
/// stand between dots or slashes, as in `wiki.valid.txt`.
fn split_of(path: &Path) -> Option<(Split, String)> {
    let name = |word: &str| match word {
        "train" | "training" => Some(Split::Train),
        "validation" | "valid" | "val" | "dev" => Some(Split::Validation),
        "test" | "testing" | "eval" | "evaluation" => Some(Split::Test),
        _ => None,
    };
    let is_prose = Format::of(path) == Some(Format::Text);
    let is_boundary = |character: char| if is_prose { "./".contains(character) } else { !character.is_alphabetic() };
    path.to_string_lossy().to_lowercase().split(is_boundary).find_map(|word| Some((name(word)?, word.to_owned())))
}

fn search(folder: &Path, depth: usize, contents: &mut Contents) -> Result<()> {
    ensure!(depth <= MAX_DEPTH, "{} is over {MAX_DEPTH} folders deep; is a link looping?", folder.display());
    let entries = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.path())).collect());
    let mut paths: Vec<PathBuf> = entries.to("open", folder)?;
    paths.sort();
    for path in paths {
        let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
        let is_described_bin = name.ends_with(".bin") && path.with_extension("idx").is_file();
        let is_description = depth == 0 && DESCRIPTIONS.contains(&name.split('.').next().unwrap_or_default());
        let is_cache = MEGATRON_CACHE.iter().any(|ending| name.ends_with(ending));
        match Format::of(&path) {
            _ if name.starts_with('.') || is_described_bin => {}
            // A run that trains on the current folder also saves below it.
            _ if path.is_dir() && is_run_folder(&path) => {}
            _ if path.is_dir() => search(&path, depth + 1, contents)?,
            Some(format) if !is_description && !is_cache => contents.train.push(DataFile { path, format }),
            _ => contents.passed_over.push(path),
        }
    }
    Ok(())
}
