//! The variables of `huggingface_hub`, read as it reads them.

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use crate::files::{self, variable};

pub(super) fn cache() -> PathBuf {
    path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).unwrap_or_else(|| home().join("hub"))
}

pub(super) fn is_offline() -> bool {
    is_on("HF_HUB_OFFLINE") || is_on("TRANSFORMERS_OFFLINE")
}

pub(super) fn endpoint() -> String {
    variable("HF_ENDPOINT").unwrap_or("https://huggingface.co".into()).trim().trim_end_matches('/').into()
}

pub(super) fn token() -> Option<String> {
    let of_login = || fs::read_to_string(path("HF_TOKEN_PATH").unwrap_or_else(|| home().join("token"))).ok();
    let token = variable("HF_TOKEN").or_else(|| variable("HUGGING_FACE_HUB_TOKEN")).or_else(of_login)?;
    Some(token.trim().to_owned()).filter(|token| !token.is_empty() && !is_on("HF_HUB_DISABLE_IMPLICIT_TOKEN"))
}

/// For an answer about a file.
pub(super) fn metadata_timeout() -> Duration {
    seconds("HF_HUB_ETAG_TIMEOUT").unwrap_or(Duration::from_secs(30))
}

/// For the start of a file's bytes.
pub(super) fn download_timeout() -> Duration {
    seconds("HF_HUB_DOWNLOAD_TIMEOUT").unwrap_or(Duration::from_secs(120))
}

fn home() -> PathBuf {
    path("HF_HOME").unwrap_or_else(|| files::user_cache().join("huggingface"))
}

/// A file of settings, unlike a shell, leaves `~` and `$NAME` in the value.
fn path(name: &str) -> Option<PathBuf> {
    let value = variable(name)?;
    Some(shellexpand::full_with_context_no_errors(&value, || variable("HOME"), variable).into_owned().into())
}

fn is_on(name: &str) -> bool {
    variable(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str()))
}

fn seconds(name: &str) -> Option<Duration> {
    variable(name)?.parse().ok().map(Duration::from_secs)
}
