//! Writes files into the hub's cache, which other processes may be writing too: under a private name, and then with one
//! rename.

use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use flatshard_base::{Error, IoContext, Result};
use tempfile::NamedTempFile;

use super::client::Client;
use crate::files;

const INCOMPLETE: &str = ".flatshard-incomplete";
/// Between a file's name and that ending.
const RANDOM_LETTERS: usize = 6;

pub(super) fn download_blob(
    client: &Client,
    url: &str,
    blob: &Path,
    size: Option<u64>,
    sha256: Option<&str>,
    label: &str,
) -> Result<()> {
    let mut partial = private_file(blob).map_err(unwritable)?;
    if sha256.is_some() {
        take_over_earlier_part(blob, &mut partial);
        // For the next start to go on from.
        partial.disable_cleanup(true);
    }
    client.download(url, partial.as_file(), label)?;
    partial.disable_cleanup(false);
    if let Some(difference) = difference(partial.path(), size, sha256).to("read", partial.path())? {
        return Err(client.error(url, format_args!("{difference}; try again, and check any proxy or mirror")));
    }
    // Another process may have been faster, and be reading its copy by now.
    if let Err(refused) = partial.persist_noclobber(blob)
        && !is_whole(blob, size)
    {
        refused.file.persist(blob).map_err(io::Error::from).to("create", blob)?;
    }
    Ok(())
}

pub(super) fn is_whole(blob: &Path, size: Option<u64>) -> bool {
    files::has_appeared(blob) && fs::metadata(blob).is_ok_and(|found| size.is_none_or(|size| size == found.len()))
}

pub(super) fn unwritable(error: Error) -> Error {
    let remedy = "name another cache in HF_HUB_CACHE, or set HF_HUB_OFFLINE=1 to use only what this one holds";
    Error::new(error.kind(), format_args!("{error}; {remedy}"))
}

/// A file beside `path` that no other process writes to.
fn private_file(path: &Path) -> Result<NamedTempFile> {
    files::create_parent(path)?;
    let mut builder = tempfile::Builder::new();
    builder.prefix(path.file_name().unwrap_or_default()).suffix(INCOMPLETE).permissions(Permissions::from_mode(0o666));
    builder.rand_bytes(RANDOM_LETTERS).tempfile_in(path.parent().unwrap_or(path)).to("create", path)
}

pub(super) fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = private_file(path)?;
    file.write_all(bytes).and_then(|()| Ok(file.persist(path).map(drop)?)).to("write", path)
}

/// The private files for `blob`, of live processes and dead ones.
pub(super) fn parts_of(blob: &Path) -> impl Iterator<Item = PathBuf> {
    let blob_name = blob.file_name().unwrap_or_default().to_string_lossy();
    let is_part = move |name: &str| {
        let letters = name.strip_prefix(&*blob_name).and_then(|rest| rest.strip_suffix(INCOMPLETE));
        letters.is_some_and(|letters| letters.len() == RANDOM_LETTERS)
    };
    let entries = fs::read_dir(blob.parent().unwrap_or(blob)).into_iter().flatten().flatten();
    entries.filter(move |entry| is_part(&entry.file_name().to_string_lossy())).map(|entry| entry.path())
}

/// By a copy, since its writer may be alive after all. Whatever goes wrong here, the hash will show.
fn take_over_earlier_part(blob: &Path, partial: &mut NamedTempFile) {
    let Some(earlier) = parts_of(blob).find(|path| path != partial.path()) else { return };
    let _ = File::open(&earlier).and_then(|mut part| io::copy(&mut part, partial.as_file_mut()));
    let age = || fs::metadata(&earlier).ok()?.modified().ok()?.elapsed().ok();
    if age().is_some_and(|age| age.as_secs() >= 5) {
        let _ = fs::remove_file(&earlier);
    }
}

/// How a download differs from what the hub has promised.
fn difference(path: &Path, size: Option<u64>, sha256: Option<&str>) -> io::Result<Option<String>> {
    let mut file = File::open(path)?;
    let length = file.metadata()?.len();
    if let Some(size) = size.filter(|&size| size != length) {
        return Ok(Some(format!("{length} bytes came, not {size}")));
    }
    let Some(expected) = sha256 else { return Ok(None) };
    let mut hash = ring::digest::Context::new(&ring::digest::SHA256);
    let mut buffer = vec![0; 1 << 20];
    loop {
        match file.read(&mut buffer)? {
            0 => break,
            read => hash.update(&buffer[..read]),
        }
    }
    let found: String = hash.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
    Ok((!found.eq_ignore_ascii_case(expected))
        .then(|| "the bytes that came have another SHA-256 than the hub's".into()))
}
