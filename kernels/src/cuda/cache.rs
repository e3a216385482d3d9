//! Compiled kernels on disk. The cache only saves time: whatever is wrong with it, the kernel is compiled again.

use std::collections::HashMap;
use std::fs::{File, TryLockError};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, LazyLock, OnceLock};
use std::time::{Duration, Instant};
use std::{env, fs, io, thread};

use parking_lot::Mutex;
use rayon::prelude::*;
use xxhash_rust::xxh3::{xxh3_128, xxh3_128_with_seed};

use super::{Program, nvrtc};
use crate::{Error, ErrorKind, Result};

/// How long to wait for another process that compiles the same kernel. It may have been stopped.
const PATIENCE: Duration = Duration::from_secs(20);

/// Where compiled kernels are kept, if the environment names any place for them.
pub fn cache_folder() -> Option<PathBuf> {
    let path = |name| env::var_os(name).filter(|value| !value.is_empty()).map(PathBuf::from);
    let user = || Some(path("XDG_CACHE_HOME").or_else(|| Some(path("HOME")?.join(".cache")))?.join("flatshard"));
    Some(path("FLATSHARD_CACHE").or_else(user)?.join("kernels"))
}

/// A thread that asks for a program which another is compiling waits for that one.
pub(super) fn cubin(program: &Program, architecture: u32) -> Result<Vec<u8>> {
    type Compiled = Arc<OnceLock<Result<Vec<u8>>>>;
    static IN_MEMORY: LazyLock<Mutex<HashMap<(Program, u32), Compiled>>> = LazyLock::new(Mutex::default);
    let compiled = IN_MEMORY.lock().entry((program.clone(), architecture)).or_default().clone();
    compiled.get_or_init(|| read_or_compile(program, architecture)).clone()
}

/// On a thread for each core.
pub(super) fn compile_all(mut programs: Vec<Program>, architecture: u32) -> Result<()> {
    // Hopper's take the longest.
    programs.sort_by_key(|program| !program.hopper_only);
    let cores = thread::available_parallelism().map_or(1, usize::from);
    let threads = rayon::ThreadPoolBuilder::new().num_threads(cores.min(programs.len()).max(1)).build();
    let threads =
        threads.map_err(|cause| Error::new(ErrorKind::Device, format_args!("cannot start threads: {cause}")))?;
    threads.install(|| programs.iter().par_bridge().try_for_each(|program| cubin(program, architecture).map(drop)))
}

fn read_or_compile(program: &Program, architecture: u32) -> Result<Vec<u8>> {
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
    let read = || {
        let stored = fs::read(&file).ok()?;
        let (cubin, sum) = stored.split_last_chunk()?;
        (checksum(cubin) == *sum).then(|| cubin.to_vec())
    };
    if let Some(cubin) = read() {
        return Ok(cubin);
    }
    let _lock = CompileLock::take(file.with_extension("lock"));
    if let Some(cubin) = read() {
        return Ok(cubin);
    }
    let cubin = compile()?;
    if let Err(cause) = write(&file, &[&cubin[..], &checksum(&cubin)].concat()) {
        tracing::debug!("cannot cache {}: {cause}", file.display());
    }
    Ok(cubin)
}

/// Lets one of the ranks that start together compile a kernel, while the others wait for its file.
struct CompileLock {
    path: PathBuf,
    _lock: File,
}

impl CompileLock {
    /// Where locks do not work, every rank gets it at once.
    fn take(path: PathBuf) -> Option<Self> {
        fs::create_dir_all(path.parent()?).ok()?;
        let lock = File::create(&path).ok()?;
        let begun = Instant::now();
        while matches!(lock.try_lock(), Err(TryLockError::WouldBlock)) && begun.elapsed() < PATIENCE {
            thread::sleep(Duration::from_millis(10));
        }
        Some(Self { path, _lock: lock })
    }
}

impl Drop for CompileLock {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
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
            // Long enough for other ranks to arrive.
            thread::sleep(super::Duration::from_millis(20));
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
    fn ranks_that_start_together_compile_once_and_leave_one_whole_file() {
        let folder = tempfile::tempdir().unwrap();
        let compilers = thread::scope(|scope| {
            let ranks = Vec::from_iter((0..8).map(|_| scope.spawn(|| compiles(folder.path(), "a"))));
            ranks.into_iter().filter_map(|rank| rank.join().unwrap().then_some(())).count()
        });
        assert_eq!((compilers, files(folder.path()).len(), compiles(folder.path(), "a")), (1, 1, false));
    }

    #[test]
    fn a_folder_that_cannot_be_written_only_costs_time() {
        // Unlike a folder's permissions, this stops root too.
        let read_only = Path::new("/proc/flatshard");
        assert!(compiles(read_only, "a") && compiles(read_only, "a"));
    }
}
