//! Requests to the hub. The token and the endpoint's password go to its own scheme, host and port, and nowhere else.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Seek};
use std::sync::Arc;
use std::time::Duration;

use flatshard_base::{Error, ErrorKind, Result};
use ureq::http::{Method, Request, Response, StatusCode, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use super::settings;
use crate::progress;

/// How many tries in a row may bring nothing new.
pub(super) const TRIES: u32 = 5;
const FIRST_PAUSE: Duration = Duration::from_millis(250);
/// The hub counts requests in windows of this length.
const LONGEST_PAUSE: Duration = Duration::from_secs(300);
const MAX_REDIRECTS: usize = 8;

pub(super) struct Client {
    agent: Agent,
    endpoint: String,
    token: Option<String>,
}

/// What the hub says of a file.
pub(super) struct Metadata {
    pub commit: Option<String>,
    /// For a large file, its SHA-256.
    pub etag: Option<String>,
    pub size: Option<u64>,
}

/// Why one try failed.
enum Failure {
    /// Another try may work, after the pause that the hub has asked for, if any.
    Passing(String, Option<Duration>),
    Lasting(Error),
}

impl Client {
    pub fn from_env() -> Self {
        #[allow(deprecated, reason = "the other provider, aws-lc, adds a large C build for post-quantum key exchange")]
        let provider = Arc::new(rustls::crypto::ring::default_provider());
        let tls =
            TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
        let config = Agent::config_builder()
            .tls_config(tls.build())
            .http_status_as_error(false)
            // ureq would keep the token for another port of the same host.
            .max_redirects(0)
            .user_agent(concat!("flatshard/", env!("CARGO_PKG_VERSION")))
            .timeout_connect(Some(Duration::from_secs(15)))
            // This ends a stalled download. One that is only long goes on from where it was.
            .timeout_recv_body(Some(Duration::from_secs(120)));
        Self { agent: config.build().new_agent(), endpoint: settings::endpoint(), token: settings::token() }
    }

    pub fn url(&self, name: &str, revision: &str, file: &str) -> String {
        format!("{}/{name}/resolve/{}/{file}", self.endpoint, revision.replace('/', "%2F"))
    }

    /// `None` if the hub has no such file.
    pub fn metadata(&self, url: &str, tries: u32) -> Result<Option<Metadata>> {
        self.retry(
            url,
            tries,
            || 0,
            || {
                let response = self.send(Method::HEAD, url, 0)?;
                if response.status() == StatusCode::NOT_FOUND {
                    return Ok(None);
                }
                let header = |name| header(&response, name);
                let own_size = if response.status().is_success() { header("content-length") } else { None };
                let etag = header("x-linked-etag").or(header("etag"));
                Ok(Some(Metadata {
                    commit: header("x-repo-commit").map(str::to_owned),
                    etag: etag.map(|etag| etag.trim_start_matches("W/").trim_matches('"').to_owned()),
                    size: header("x-linked-size").or(own_size).and_then(|size| size.parse().ok()),
                }))
            },
        )
    }

    /// Adds to `file` the bytes that it lacks.
    pub fn download(&self, url: &str, mut file: &File, label: &str) -> Result<()> {
        let written = move || file.metadata().map_or(0, |found| found.len());
        self.retry(url, TRIES, written, || {
            let response = self.send(Method::GET, url, written())?;
            let status = response.status();
            if status == StatusCode::NOT_FOUND {
                return Err(Failure::Lasting(self.error(url, format_args!("the hub answered {status}"))));
            }
            let broken = |cause: io::Error| Failure::Passing(cause.to_string(), None);
            if status != StatusCode::PARTIAL_CONTENT {
                file.set_len(0).map_err(broken)?;
            }
            let have = file.seek(io::SeekFrom::End(0)).map_err(broken)?;
            if !status.is_success() {
                return Err(Failure::Passing(format!("the hub answered {status}"), None));
            }
            let bar = progress::bytes(label, have + response.body().content_length().unwrap_or(0)).with_position(have);
            io::copy(&mut bar.wrap_read(response.into_body().into_reader()), &mut file).map_err(broken)?;
            file.sync_all().map_err(broken)
        })
    }

    /// A try after which `progress` is higher than ever does not count.
    fn retry<T>(
        &self,
        url: &str,
        tries: u32,
        progress: impl Fn() -> u64,
        mut attempt: impl FnMut() -> Result<T, Failure>,
    ) -> Result<T> {
        let mut most = progress();
        let mut fruitless = 0;
        loop {
            let (cause, asked) = match attempt() {
                Ok(value) => return Ok(value),
                Err(Failure::Lasting(error)) => return Err(error),
                Err(Failure::Passing(cause, asked)) => (cause, asked),
            };
            fruitless = if progress() > most { 0 } else { fruitless + 1 };
            most = most.max(progress());
            if fruitless == tries {
                return Err(self.error(url, cause));
            }
            let pause = asked.unwrap_or(FIRST_PAUSE * 2u32.pow(fruitless)).min(LONGEST_PAUSE);
            tracing::info!("{}; asking again in {} s", self.error(url, cause), pause.as_secs_f64());
            std::thread::sleep(pause);
        }
    }

    /// Follows redirects, but for a `HEAD` only as far as the answer that names a commit. `from` is the first byte.
    fn send(&self, method: Method, url: &str, from: u64) -> Result<Response<Body>, Failure> {
        let mut place = url.to_owned();
        for _ in 0..MAX_REDIRECTS {
            let response = self.send_once(&method, &place, from)?;
            let status = response.status();
            let is_last = method == Method::HEAD && header(&response, "x-repo-commit").is_some();
            let redirect = if status.is_redirection() && !is_last { header(&response, "location") } else { None };
            match redirect {
                Some(path) if path.starts_with('/') => place = format!("{}{path}", before_path(&place)),
                Some(elsewhere) => place = elsewhere.to_owned(),
                None if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
                    return Err(Failure::Passing(format!("the hub answered {status}"), asked_pause(&response)));
                }
                None if status.is_client_error() && ![404, 416].contains(&status.as_u16()) => {
                    let remedy = "check the name, or set HF_TOKEN for a private or gated model";
                    let error = self.error(url, format_args!("the hub answered {status}; {remedy}"));
                    return Err(Failure::Lasting(Error::invalid(error)));
                }
                None => return Ok(response),
            }
        }
        Err(Failure::Lasting(self.error(url, "too many redirects")))
    }

    fn send_once(&self, method: &Method, url: &str, from: u64) -> Result<Response<Body>, Failure> {
        let mut request = Request::builder().method(method).uri(url);
        let is_hub = origin(url).is_some_and(|own| Some(own) == origin(&self.endpoint));
        if let Some(token) = self.token.as_ref()
            && is_hub
        {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        if from > 0 {
            request = request.header("range", format!("bytes={from}-"));
        }
        let request = request.body(()).map_err(|cause| {
            Failure::Lasting(Error::invalid(format_args!(
                "cannot ask the hub: {cause}; check HF_ENDPOINT and HF_TOKEN"
            )))
        })?;
        let timeout = if method == Method::HEAD { settings::metadata_timeout() } else { settings::download_timeout() };
        let request = self.agent.configure_request(request).timeout_recv_response(Some(timeout)).build();
        self.agent.run(request).map_err(|cause| Failure::Passing(cause.to_string(), None))
    }

    pub fn error(&self, url: &str, cause: impl Display) -> Error {
        let mut message = format!("cannot download {url}: {cause}");
        let address = self.endpoint.split_once("://").map_or(&*self.endpoint, |(_, address)| address);
        if let Some((credentials, _)) = address.rsplit_once('@') {
            message = message.replace(&format!("{credentials}@"), "");
        }
        Error::new(ErrorKind::Io, message)
    }
}

fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// From `Retry-After: 55`, or the hub's `RateLimit: "resolvers";r=0;t=55`.
fn asked_pause(response: &Response<Body>) -> Option<Duration> {
    let of_limit = || header(response, "ratelimit")?.split(';').find_map(|part| part.trim().strip_prefix("t="));
    header(response, "retry-after").or_else(of_limit)?.parse().ok().map(Duration::from_secs)
}

fn origin(url: &str) -> Option<(String, String, u16)> {
    let uri: Uri = url.parse().ok()?;
    let scheme = uri.scheme_str()?;
    let port = uri.port_u16().unwrap_or(if scheme == "https" { 443 } else { 80 });
    Some((scheme.to_owned(), uri.host()?.to_lowercase(), port))
}

fn before_path(url: &str) -> &str {
    url.match_indices('/').nth(2).map_or(url, |(slash, _)| &url[..slash])
}
