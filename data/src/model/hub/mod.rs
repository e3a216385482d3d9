//! Downloads from the Hugging Face hub, into the cache that its Python client uses too.

mod cache;
mod client;
mod settings;

use std::cell::Cell;
use std::fmt;
use std::fs;
use std::io;
use std::os::unix::fs::symlink;
use std::path::{Component, Path, PathBuf};

use flatshard_base::{Error, ErrorKind, IoContext, Result, ensure};

use self::cache::{download_blob, is_whole, parts_of, unwritable, write_whole};
use self::client::{Client, Metadata, TRIES};
use crate::claim::{Claim, Outcome};
use crate::files;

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
        let known =
            || if files::has_appeared(&path) { Some(true) } else { files::has_appeared(&absent).then_some(false) };
        if let Some(is_there) = known() {
            return Ok(is_there);
        }
        let Ok(client) = &self.client else { return Ok(false) };
        let claim = self.cache.join(format!("{}.claim", file.replace('/', "--")));
        let _ = files::create_parent(&claim);
        let _claim = match Claim::take(&claim, format_args!("downloading {}", self.name), known) {
            Outcome::Done(is_there) => return Ok(is_there),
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
