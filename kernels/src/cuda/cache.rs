//! Compiled kernels on disk. The cache only saves time: whatever is wrong with it, the kernel is compiled again.

use std::path::{Path, PathBuf};
use std::{env, fs, io};

use xxhash_rust::xxh3::xxh3_128;

use super::{Program, nvrtc};
use crate::Result;

pub(super) fn cubin(program: &Program, architecture: u32) -> Result<Vec<u8>> {
    let key = format!("{:?} {:?}", nvrtc::version()?, nvrtc::inputs(program, architecture));
    let file = folder().map(|folder| folder.join(format!("{}-{:032x}.cubin", program.name, xxh3_128(key.as_bytes()))));
    if let Some(cubin) = file.as_deref().and_then(read) {
        return Ok(cubin);
    }
    let cubin = nvrtc::compile(program, architecture)?;
    if let Some((file, Err(cause))) = file.as_deref().map(|file| (file, write(file, &cubin))) {
        tracing::debug!("cannot cache {}: {cause}", file.display());
    }
    Ok(cubin)
}

fn folder() -> Option<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || Some(path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")))?.join("flatshard"));
    Some(path("FLATSHARD_CACHE").or_else(user)?.join("kernels"))
}

/// A file is the CUBIN and then its checksum.
fn read(file: &Path) -> Option<Vec<u8>> {
    let bytes = fs::read(file).ok()?;
    let (cubin, checksum) = bytes.split_last_chunk()?;
    (xxh3_128(cubin) == u128::from_le_bytes(*checksum)).then(|| cubin.to_vec())
}

fn write(file: &Path, cubin: &[u8]) -> io::Result<()> {
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    // Renamed into place, so that other ranks see all of it or nothing.
    let partial = file.with_extension(format!("{}-{:?}.partial", std::process::id(), std::thread::current().id()));
    let written = fs::write(&partial, [cubin, &xxh3_128(cubin).to_le_bytes()].concat());
    written.and_then(|()| fs::rename(&partial, file)).inspect_err(|_| drop(fs::remove_file(&partial)))
}
