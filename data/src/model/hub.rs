//! Downloads from the Hugging Face hub, into the cache that its Python client uses too.

use std::fs::{self, File};
use std::io::{self, Seek};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use flatshard_base::{Error, ErrorKind, IoContext, Result, ensure};
use ureq::config::RedirectAuthHeaders;
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body, RequestBuilder, http};

use crate::files::{self, variable};
use crate::progress;

/// How many tries in a row may bring no new bytes.
const TRIES: usize = 3;

/// One commit of a model repository.
#[derive(Debug)]
pub(super) struct Repository {
    name: String,
    cache: PathBuf,
    commit: String,
    /// Absent when offline.
    client: Option<Client>,
}

#[derive(Debug)]
struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// Whether `name` has the form `model` or `owner/model`.
pub(super) fn is_name(name: &str) -> bool {
    let valid = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric())
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    name.split('/').count() <= 2 && name.split('/').all(valid) && !name.ends_with(".json")
}

fn stays_inside(path: &str) -> bool {
    !path.is_empty() && Path::new(path).components().all(|part| matches!(part, Component::Normal(_)))
}

fn home() -> PathBuf {
    variable("HF_HOME").map_or_else(|| files::user_cache().join("huggingface"), PathBuf::from)
}

impl Repository {
    /// Finds the commit that `revision` names, by asking the hub for `probe`, a file that must exist.
    pub fn open(name: &str, revision: &str, probe: &str) -> Result<Self> {
        ensure!(stays_inside(revision), "--revision {revision:?} is not a branch, tag or commit");
        let root = variable("HF_HUB_CACHE").map_or_else(|| home().join("hub"), PathBuf::from);
        let cache = root.join(format!("models--{}", name.replace('/', "--")));
        let reference = cache.join("refs").join(revision);
        let known = fs::read_to_string(&reference).map_or(revision.to_owned(), |commit| commit.trim().to_owned());
        let cached = cache.join("snapshots").join(&known).is_dir();
        let repository = |commit, client| Self { name: name.to_owned(), cache: cache.clone(), commit, client };

        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        if variable("HF_HUB_OFFLINE").or_else(|| variable("TRANSFORMERS_OFFLINE")).is_some_and(is_on) {
            let root = root.display();
            ensure!(cached, "{name} is no file or folder, is not cached in {root}, and HF_HUB_OFFLINE is set");
            return Ok(repository(known, None));
        }
        let client = Client::from_env();
        match client.commit(name, revision, probe) {
            Ok(commit) => {
                if commit != known {
                    files::create_parent(&reference)?;
                    fs::write(&reference, &commit).to("write", &reference)?;
                }
                Ok(repository(commit, Some(client)))
            }
            Err(error) if cached && error.kind() == ErrorKind::Io => {
                tracing::warn!("{error}; using the cached copy");
                Ok(repository(known, None))
            }
            Err(error) => Err(error),
        }
    }

    /// The folder in which fetched files lie.
    pub fn folder(&self) -> PathBuf {
        self.cache.join("snapshots").join(&self.commit)
    }

    /// Brings `file` into the folder, and returns whether the repository has it.
    pub fn fetch(&self, file: &str) -> Result<bool> {
        ensure!(stays_inside(file), "{} names the file {file:?}, which lies outside it", self.name);
        let (path, absent) = (self.folder().join(file), self.cache.join(".no_exist").join(&self.commit).join(file));
        let settled = || path.exists() || absent.exists();
        if let Some(client) = self.client.as_ref().filter(|_| !settled()) {
            let _lock = files::lock(&self.cache.join("flatshard.lock"), format_args!("downloading {}", self.name))?;
            if !settled() {
                let partial = self.cache.join(format!("{}-{}.incomplete", self.commit, file.replace('/', "--")));
                if client.download(&client.url(&self.name, &self.commit, file), &partial, file)? {
                    files::create_parent(&path)?;
                    fs::rename(&partial, &path).to("create", &path)?;
                } else {
                    fs::remove_file(&partial).to("remove", &partial)?;
                    files::create(&absent)?;
                }
            }
        }
        Ok(path.exists())
    }
}

impl Client {
    fn from_env() -> Self {
        #[allow(deprecated, reason = "the other provider, aws-lc, adds a large C build for post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            .redirect_auth_headers(RedirectAuthHeaders::SameHost)
            .user_agent(concat!("flatshard/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            .timeout_recv_response(Some(Duration::from_secs(120)))
            // This ends a stalled download. One that is only long goes on from where it was.
            .timeout_recv_body(Some(Duration::from_secs(120)));
        let token_file = variable("HF_TOKEN_PATH").map_or_else(|| home().join("token"), PathBuf::from);
        let token = variable("HF_TOKEN").or_else(|| fs::read_to_string(token_file).ok());
        Self {
            agent: config.build().new_agent(),
            endpoint: variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim_end_matches('/').into(),
            token: token.map(|token| token.trim().to_owned()).filter(|token| !token.is_empty()),
        }
    }

    fn url(&self, name: &str, revision: &str, file: &str) -> String {
        format!("{}/{name}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"))
    }

    fn authorised<B>(&self, request: RequestBuilder<B>) -> RequestBuilder<B> {
        match &self.token {
            Some(token) => request.header("authorization", format!("Bearer {token}")),
            None => request,
        }
    }

    fn commit(&self, name: &str, revision: &str, probe: &str) -> Result<String> {
        let mut url = self.url(name, revision, probe);
        // A renamed repository redirects within the hub before any answer names a commit.
        for _ in 0..4 {
            let request = self.authorised(self.agent.head(&url)).config().max_redirects(0).build();
            let response = request.call().map_err(|cause| failure(&url, cause))?;
            let status = response.status();
            ensure!(
                ![401, 403, 404].contains(&status.as_u16()),
                "{name} is no file or folder here, and the hub has no {probe} for it at revision {revision} ({status}); \
                 check the name, or set HF_TOKEN for a private or gated model"
            );
            match (header(&response, "x-repo-commit"), header(&response, "location")) {
                (Some(commit), _) if stays_inside(commit) => return Ok(commit.to_owned()),
                (None, Some(place)) if place.starts_with('/') => url = format!("{}{place}", self.endpoint),
                _ => return Err(failure(&url, format_args!("the answer ({status}) names no commit"))),
            }
        }
        Err(failure(&url, "too many redirects"))
    }

    /// Completes the file at `path`, and returns whether the hub has it.
    fn download(&self, url: &str, path: &Path, label: &str) -> Result<bool> {
        let mut file = File::options().create(true).append(true).open(path).to("create", path)?;
        let (mut most, mut fruitless) = (0, 0);
        loop {
            let error = match self.try_download(url, &mut file, label) {
                Ok(found) => return Ok(found),
                Err(error) => error,
            };
            let have = file.metadata().to("read", path)?.len();
            fruitless = if have > most { 0 } else { fruitless + 1 };
            most = most.max(have);
            if fruitless == TRIES {
                return Err(failure(url, error));
            }
            std::thread::sleep(Duration::from_secs(fruitless as u64));
        }
    }

    fn try_download(&self, url: &str, file: &mut File, label: &str) -> io::Result<bool> {
        let mut have = file.seek(io::SeekFrom::End(0))?;
        let request = self.authorised(self.agent.get(url));
        let request = if have > 0 { request.header("range", format!("bytes={have}-")) } else { request };
        let response = request.call().map_err(ureq::Error::into_io)?;
        match response.status().as_u16() {
            206 => {}
            200 => {
                file.set_len(0)?;
                have = 0;
            }
            404 => return Ok(false),
            status => {
                if status == 416 {
                    file.set_len(0)?;
                }
                return Err(io::Error::other(format!("the hub answered {}", response.status())));
            }
        }
        let bar = progress::bytes(label, have + response.body().content_length().unwrap_or(0)).with_position(have);
        io::copy(&mut bar.wrap_read(response.into_body().into_reader()), file)?;
        file.sync_all().map(|()| true)
    }
}

fn header<'a>(response: &'a http::Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

fn failure(url: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Io, format_args!("cannot download {url}: {cause}"))
}
