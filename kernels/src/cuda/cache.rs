//! Compiled kernels on disk. The cache only saves time: whatever is wrong with it, the kernel is compiled again.

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::{env, fs, io};

use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Program, nvrtc};
use crate::Result;

/// Where compiled kernels are kept, if the environment names any place for them.
pub fn cache_folder() -> Option<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || Some(path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")))?.join("flatshard"));
    Some(path("FLATSHARD_CACHE").or_else(user)?.join("kernels"))
}

pub(super) fn cubin(program: &Program, architecture: u32) -> Result<Vec<u8>> {
    let (major, minor) = nvrtc::version()?;
    let (text, options) = nvrtc::inputs(program, architecture);
    // NVRTC takes C strings, so no part holds a zero byte.
    let inputs = format!("{major}.{minor}\0{text}\0{}", options.join("\0"));
    cached(cache_folder().as_deref(), program.name, &inputs, || nvrtc::compile(program, architecture))
}

fn cached(
    folder: Option<&Path>,
    name: &str,
    inputs: &str,
    compile: impl FnOnce() -> Result<Vec<u8>>,
) -> Result<Vec<u8>> {
    let Some(folder) = folder else { return compile() };
    let key = xxh3_128(inputs.as_bytes());
    let file = folder.join(format!("{name}-{key:032x}.cubin"));
    // A file is the CUBIN and then its checksum, which covers the key: a whole file under another's name fails too.
    let checksum = |cubin: &[u8]| xxh3_128_with_seed(cubin, key as u64).to_le_bytes();
    let stored = fs::read(&file).unwrap_or_default();
    if let Some((cubin, _)) = stored.split_last_chunk().filter(|(cubin, sum)| checksum(cubin) == **sum) {
        return Ok(cubin.to_vec());
    }
    let cubin = compile()?;
    if let Err(cause) = write(&file, &[&cubin[..], &checksum(&cubin)].concat()) {
        tracing::debug!("cannot cache {}: {cause}", file.display());
    }
    Ok(cubin)
}

fn write(file: &Path, bytes: &[u8]) -> io::Result<()> {
    static WRITES: AtomicU64 = AtomicU64::new(0);
    fs::create_dir_all(file.parent().unwrap_or(file))?;
    let number = WRITES.fetch_add(1, Ordering::Relaxed);
    // Renamed into place, so that other ranks see all of it or nothing.
    let partial = file.with_extension(format!("{}-{number}.partial", std::process::id()));
    let written = fs::write(&partial, bytes);
    written.and_then(|()| fs::rename(&partial, file)).inspect_err(|_| drop(fs::remove_file(&partial)))
}

#[cfg(test)]
mod tests {
    use std::cell::Cell;
    use std::path::{Path, PathBuf};
    use std::{fs, thread};

    use super::cached;

    /// Checks the answer, and returns whether it had to be compiled.
    fn compiles(folder: &Path, source: &str) -> bool {
        let cubin = source.repeat(10_000).into_bytes();
        let compiled = Cell::new(false);
        let compile = || {
            compiled.set(true);
            Ok(cubin.clone())
        };
        assert!(cached(Some(folder), "kernel", source, compile).unwrap() == cubin);
        compiled.get()
    }

    fn files(folder: &Path) -> Vec<PathBuf> {
        fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
    }

    #[test]
    fn a_damaged_or_misnamed_file_is_compiled_again_and_mended() {
        let folder = tempfile::tempdir().unwrap();
        let other = tempfile::tempdir().unwrap();
        assert!(compiles(folder.path(), "a") && !compiles(folder.path(), "a") && compiles(other.path(), "b"));
        let file = files(folder.path()).remove(0);
        let whole = fs::read(&file).unwrap();
        let foreign = fs::read(&files(other.path())[0]).unwrap();
        let mut flipped = whole.clone();
        flipped[77] ^= 1;
        for damage in [Vec::new(), whole[..whole.len() - 1].to_vec(), flipped, vec![0; whole.len()], foreign] {
            fs::write(&file, damage).unwrap();
            assert!(compiles(folder.path(), "a") && !compiles(folder.path(), "a"));
        }
    }

    #[test]
    fn ranks_that_start_together_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        thread::scope(|scope| (0..8).for_each(|_| drop(scope.spawn(|| compiles(folder.path(), "a")))));
        assert_eq!((files(folder.path()).len(), compiles(folder.path(), "a")), (1, false));
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        // Unlike a folder's permissions, this stops root too.
        let read_only = Path::new("/proc/flatshard");
        assert!(compiles(read_only, "a") && compiles(read_only, "a"));
    }
}
