//! From the words after `--data-path` to lists of files.

use std::fs;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, IoContext, Result, ensure};

use super::data_file::{DataFile, Format};
use super::folder::{self, Contents};

/// Files that are shuffled as one, and their share of a blend.
#[derive(Clone, Debug)]
pub(crate) struct SourceFiles {
    pub name: PathBuf,
    pub weight: f64,
    pub files: Vec<DataFile>,
    /// The validation splits of its folders, unless they are among its `files`.
    pub validation: Vec<DataFile>,
}

/// What the paths are named for, which decides what a folder with splits gives.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Training,
    Validation,
}

/// Reads `PATH...` as one source, and Megatron's `WEIGHT PATH WEIGHT PATH ...` as one for each pair.
pub(crate) fn sources(words: &[PathBuf], purpose: Purpose) -> Result<Vec<SourceFiles>> {
    match weights(words) {
        Some(weights) => {
            if let Some(word) = words.iter().step_by(2).find(|word| word.exists()) {
                let word = word.display();
                return Err(Error::invalid(format_args!(
                    "{word} may be a weight or a path; write +{word} or ./{word}"
                )));
            }
            let weighted = |(weight, path): (f64, &PathBuf)| {
                ensure!(
                    weight > 0.0 && weight.is_finite(),
                    "the weight of {} must be positive, not {weight}",
                    path.display()
                );
                source(weight, std::slice::from_ref(path), purpose)
            };
            weights.into_iter().zip(words.iter().skip(1).step_by(2)).map(weighted).collect()
        }
        None => {
            let stray = words.iter().any(|word| number(word).is_some() && !word.exists());
            ensure!(!stray, "either every data path has a weight before it, as in `0.7 a.txt 0.3 b.txt`, or none has");
            Ok(vec![source(1.0, words, purpose)?])
        }
    }
}

/// The weights, if the words are a blend.
pub fn weights(words: &[PathBuf]) -> Option<Vec<f64>> {
    let weights: Option<Vec<f64>> = words.iter().step_by(2).map(|word| number(word)).collect();
    // Such as a folder for each year.
    let are_all_paths = !words.is_empty() && words.iter().all(|word| number(word).is_some() && word.exists());
    if words.len().is_multiple_of(2) && !are_all_paths { weights } else { None }
}

fn number(word: &Path) -> Option<f64> {
    word.to_str()?.parse().ok()
}

fn source(weight: f64, paths: &[PathBuf], purpose: Purpose) -> Result<SourceFiles> {
    let mut files = Vec::new();
    let mut validation = Vec::new();
    for path in paths {
        // Megatron caches a dataset's order in a folder that has the name of its prefix.
        if !path.is_dir() || index_of_prefix(path).is_file() {
            let file = named_file(path)?;
            // A shell pattern names both halves of a Megatron dataset.
            if file.format != Format::Megatron || !files.contains(&file) {
                files.push(file);
            }
            continue;
        }
        let contents = named_folder(path)?;
        if purpose == Purpose::Validation && !contents.validation.is_empty() {
            files.extend(contents.validation);
        } else {
            files.extend(contents.train);
            validation.extend(contents.validation);
        }
    }
    for file in files.iter().chain(&validation) {
        file.check_compression()?;
    }
    let mut name = paths[0].clone();
    if paths.len() > 1 {
        name.as_mut_os_string().push(format!(" and {} more", paths.len() - 1));
    }
    Ok(SourceFiles { name, weight, files, validation })
}

/// Its contents, after saying which of them are passed over.
fn named_folder(path: &Path) -> Result<Contents> {
    let contents = folder::contents(path)?;
    for file in &contents.passed_over {
        // A folder of `save_to_disk`, whose JSON files only describe the data.
        if file.with_file_name("state.json").exists() {
            check_is_readable(file)?;
        }
    }
    let endings = ".txt, .md, .rst, .jsonl, .json, .csv, .tsv, .parquet, .npy, .bin or .ds";
    ensure!(!contents.train.is_empty(), "{} holds no {endings} file; name other text files one by one", path.display());
    let test: Vec<PathBuf> = contents.test.iter().map(|file| file.path.clone()).collect();
    report_passed_over(&test, "as the test split");
    report_passed_over(&contents.passed_over, "as no data");
    Ok(contents)
}

fn report_passed_over(paths: &[PathBuf], why: &str) {
    match paths {
        [] => {}
        [only] => tracing::info!("passed over {} {why}", only.display()),
        [first, rest @ ..] => tracing::info!("passed over {} and {} more {why}", first.display(), rest.len()),
    }
}

/// Whether a search of the folders among `words` would take `file` for data, once it exists.
pub fn would_find(words: &[PathBuf], file: &Path) -> bool {
    let file = PathBuf::from(crate::files::absolute(file));
    let is_below = |folder: &PathBuf| {
        let below = file.strip_prefix(crate::files::absolute(folder));
        below.is_ok_and(|below| !below.iter().any(|name| name.as_encoded_bytes().starts_with(b".")))
    };
    Format::of(&file).is_some() && words.iter().filter(|word| word.is_dir()).any(is_below)
}

fn index_of_prefix(prefix: &Path) -> PathBuf {
    [prefix.as_os_str(), ".idx".as_ref()].join("".as_ref()).into()
}

fn named_file(path: &Path) -> Result<DataFile> {
    let is_bin = path.extension().is_some_and(|ending| ending == "bin");
    let index = if is_bin { path.with_extension("idx") } else { index_of_prefix(path) };
    if (is_bin || !path.is_file()) && index.is_file() {
        return Ok(DataFile { path: index, format: Format::Megatron });
    }
    let lacks_index = !path.exists() && index.with_extension("bin").is_file();
    ensure!(!lacks_index, "{} is missing beside its .bin file", index.display());
    let kind = fs::metadata(path).to("open", path)?;
    ensure!(
        kind.is_file(),
        "{} is a pipe or device, and data is read more than once; save it to a file",
        path.display()
    );
    check_is_readable(path)?;
    Ok(DataFile { path: path.to_owned(), format: Format::of(path).unwrap_or(Format::Unnamed) })
}

/// These would be taken for text in another encoding.
fn check_is_readable(path: &Path) -> Result<()> {
    let is_compressed_tar = Path::new(path.file_stem().unwrap_or_default()).extension() == Some("tar".as_ref());
    let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
    let format = if is_compressed_tar { "tar" } else { &extension };
    let remedy = match format {
        "arrow" => "write the data set with `to_parquet` in place of `save_to_disk`",
        "xlsx" | "xls" | "ods" => "save the sheet as CSV",
        "xz" | "bz2" | "lz4" => "decompress it, or compress it with gzip or zstd",
        "zip" | "tar" | "tgz" | "7z" => "unpack it, and name the folder",
        "doc" | "docx" | "odt" | "pdf" | "epub" => "save it as plain text",
        _ => return Ok(()),
    };
    Err(Error::invalid(format_args!("{} is in a format that flatshard does not read; {remedy}", path.display())))
}
