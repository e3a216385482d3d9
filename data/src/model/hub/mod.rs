//! Downloads from the Hugging Face hub, into the cache that its Python client uses too.

mod client;
mod settings;

use std::cell::Cell;
use std::fmt;
use std::fs::{self, File, Permissions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Component, Path, PathBuf};

use flatshard_base::{Error, ErrorKind, IoContext, Result, ensure};
use tempfile::NamedTempFile;

use self::client::{Client, Metadata, TRIES};
use crate::claim::{Claim, Outcome};
use crate::files;

const INCOMPLETE: &str = ".flatshard-incomplete";
/// Between a file's name and that ending.
const RANDOM_LETTERS: usize = 6;

thread_local! {
    static TRUSTS_CACHE: Cell<bool> = const { Cell::new(false) };
}

/// Runs `work` without asking the hub about a model that is cached, as when another rank fetches it for the node.
pub fn trusting_the_cache<T>(work: impl FnOnce() -> T) -> T {
    let earlier = TRUSTS_CACHE.replace(true);
    let result = work();
    TRUSTS_CACHE.set(earlier);
    result
}

/// One commit of a model repository.
pub(super) struct Repository {
    name: String,
    cache: PathBuf,
    commit: String,
    /// Or why the hub is not asked.
    client: Result<Client, String>,
}

fn stays_inside(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

impl Repository {
    /// Finds the commit that `revision` names, by asking the hub for `probe`, a file that must exist.
    pub fn open(name: &str, revision: &str, probe: &str) -> Result<Self> {
        ensure!(stays_inside(revision), "--revision {revision:?} is not a branch, tag or commit");
        let root = settings::cache();
        let cache = root.join(format!("models--{}", name.replace('/', "--")));
        let reference = cache.join("refs").join(revision);
        let known = fs::read_to_string(&reference).map_or(revision.to_owned(), |commit| commit.trim().to_owned());
        let is_cached = files::has_appeared(&cache.join("snapshots").join(&known).join(probe));
        let repository = |commit, client| Self { name: name.to_owned(), cache: cache.clone(), commit, client };

        if settings::is_offline() {
            let root = root.display();
            ensure!(is_cached, "{name} is no file or folder, is not cached in {root}, and HF_HUB_OFFLINE is set");
            return Ok(repository(known, Err("HF_HUB_OFFLINE is set".into())));
        }
        if is_cached && TRUSTS_CACHE.get() {
            return Ok(repository(known, Err("the node's first rank has not fetched it".into())));
        }
        let client = Client::from_env();
        match latest_commit(&client, name, revision, probe, if is_cached { 1 } else { TRIES }) {
            Ok(commit) => {
                if commit != known {
                    write_whole(&reference, commit.as_bytes()).map_err(unwritable)?;
                }
                Ok(repository(commit, Ok(client)))
            }
            Err(error) if is_cached => {
                tracing::warn!("{error}; using the cached copy");
                Ok(repository(known, Err(error.to_string())))
            }
            Err(error) if error.kind() == ErrorKind::Io => {
                let remedy = format!("try again later, or check the path if {name} should be a file or folder here");
                Err(Error::new(ErrorKind::Io, format_args!("{error}; {remedy}")))
            }
            Err(error) => Err(error.context(format_args!("{name} is no file or folder here"))),
        }
    }

    /// The folder in which fetched files lie.
    pub fn folder(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// The error for a file that is needed, and that [`fetch`](Self::fetch) has not found.
    pub fn lacks(&self, file: &str) -> Error {
        match &self.client {
            Ok(_) => Error::invalid(format_args!("{} has no {file}", self.name)),
            Err(why) => Error::invalid(format_args!("{file} of {} is not cached, and {why}", self.name)),
        }
    }

    /// Brings `file` into the folder, and returns whether the repository has it.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        ensure!(stays_inside(file), "{} names the file {file:?}, which lies outside it", self.name);
        let path = self.folder().join(file);
        let absent = self.cache.join(".no_exist").join(&self.commit).join(file);
        let settled = || [(&path, true), (&absent, false)].into_iter().find(|(mark, _)| files::has_appeared(mark));
        let client = match (settled(), &self.client) {
            (Some((_, is_there)), _) => return Ok(is_there),
            (None, Err(_)) => return Ok(false),
            (None, Ok(client)) => client,
        };
        let claim = self.cache.join(format!("{}.claim", file.replace('/', "--")));
        let _ = files::create_parent(&claim);
        let _claim = match Claim::take(&claim, format_args!("downloading {}", self.name), settled) {
            Outcome::Done((_, is_there)) => return Ok(is_there),
            Outcome::Mine(claim) => claim,
        };
        let url = client.url(&self.name, &self.commit, file);
        let Some(metadata) = client.metadata(&url, TRIES)? else {
            // Only a note, which a read-only cache goes without.
            let _ = files::create(&absent);
            return Ok(false);
        };
        self.download(client, &url, &metadata, file).map(|()| true)
    }

    /// Into `blobs`, where commits share it, and with a link in this commit's folder.
    fn download(&self, client: &Client, url: &str, metadata: &Metadata, file: &str) -> Result<()> {
        let etag = metadata.etag.as_deref().filter(|etag| is_hash(etag, 40) || is_hash(etag, 64));
        let name = etag.map_or_else(|| format!("{}-{}", self.commit, file.replace('/', "--")), str::to_owned);
        let blob = self.cache.join("blobs").join(&name);
        let path = self.folder().join(file);
        if !fs::metadata(&blob).is_ok_and(|found| Some(found.len()) == metadata.size) {
            let sha256 = etag.filter(|etag| is_hash(etag, 64));
            // A faster process removes this one's part, but only once its own copy is in place.
            if let Err(error) = download_blob(client, url, &blob, metadata.size, sha256, file)
                && !is_whole(&blob, metadata.size)
                && !files::has_appeared(&path)
            {
                return Err(error);
            }
        }
        for part in parts_of(&blob) {
            let _ = fs::remove_file(part);
        }

        files::create_parent(&path).map_err(unwritable)?;
        let link = format!("{}blobs/{name}", "../".repeat(Path::new(file).components().count() + 1));
        match symlink(link, &path) {
            Err(cause) if cause.kind() != io::ErrorKind::AlreadyExists => {
                // A file system without links.
                fs::rename(&blob, &path)
                    .or_else(|cause| if path.exists() { Ok(()) } else { Err(cause) })
                    .to("create", &path)
            }
            _ => Ok(()),
        }
    }
}

impl fmt::Debug for Repository {
    /// Without the client, which holds secrets.
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}@{}", self.name, self.commit)
    }
}

fn download_blob(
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

fn is_whole(blob: &Path, size: Option<u64>) -> bool {
    files::has_appeared(blob) && fs::metadata(blob).is_ok_and(|found| size.is_none_or(|size| size == found.len()))
}

fn latest_commit(client: &Client, name: &str, revision: &str, probe: &str, tries: u32) -> Result<String> {
    let url = client.url(name, revision, probe);
    let Some(metadata) = client.metadata(&url, tries)? else {
        return Err(Error::invalid(format_args!(
            "the hub has no {probe} for it at revision {revision}; check the name, or set HF_TOKEN for a private or gated \
             model"
        )));
    };
    metadata
        .commit
        .filter(|commit| stays_inside(commit))
        .ok_or_else(|| client.error(&url, "the answer names no commit"))
}

fn unwritable(error: Error) -> Error {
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

fn write_whole(path: &Path, bytes: &[u8]) -> Result<()> {
    let mut file = private_file(path)?;
    file.write_all(bytes).and_then(|()| Ok(file.persist(path).map(drop)?)).to("write", path)
}

/// The private files for `blob`, of live processes and dead ones.
fn parts_of(blob: &Path) -> impl Iterator<Item = PathBuf> {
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
