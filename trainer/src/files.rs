//! Small helpers for files: errors that name the path, cache folders and locks.

use std::env;
use std::fmt::Display;
use std::fs::{self, File, TryLockError};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::thread::sleep;
use std::time::{Duration, Instant};

use flatshard_kernels::{Error, ErrorKind, Result, ensure};

/// Says which file an I/O error is about, as the operating system does not.
pub(crate) trait IoContext<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T>;
}

impl<T> IoContext<T> for io::Result<T> {
    fn to(self, verb: &str, path: &Path) -> Result<T> {
        self.map_err(|cause| Error::new(ErrorKind::Io, format_args!("cannot {verb} {}: {cause}", path.display())))
    }
}

/// An environment variable, unless it is unset or empty.
pub(crate) fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The folder that holds the caches of this user's programs.
pub(crate) fn user_cache() -> PathBuf {
    let home = || env::home_dir().unwrap_or_else(env::temp_dir).join(".cache");
    variable("XDG_CACHE_HOME").map_or_else(home, PathBuf::from)
}

/// A path from the root, as it is saved and compared. Links are not followed, so it is what the user named.
pub(crate) fn absolute(path: &Path) -> String {
    let absolute = std::path::absolute(path).unwrap_or_else(|_| path.to_owned());
    absolute.components().collect::<PathBuf>().to_string_lossy().into_owned()
}

/// Creates a file, and the folders above it.
pub(crate) fn create(path: &Path) -> Result<File> {
    create_parent(path)?;
    File::create(path).to("create", path)
}

pub(crate) fn create_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).to("create the folder", folder))
}

/// Waits until no other process holds the lock at `path`, and holds it until the result is dropped. `doing`
/// says what the holder does.
pub(crate) fn lock(path: &Path, doing: impl Display) -> Result<File> {
    let file = create(path)?;
    let begun = Instant::now();
    loop {
        match file.try_lock() {
            Ok(()) => return Ok(file),
            Err(TryLockError::Error(cause)) => return Err(cause).to("lock", path),
            // A job's own ranks often wait for each other for a moment, which is no news.
            Err(TryLockError::WouldBlock) if begun.elapsed().as_secs() < 1 => sleep(Duration::from_millis(5)),
            Err(TryLockError::WouldBlock) => break,
        }
    }
    tracing::info!("waiting for another rank or job that is {doing}, and holds the lock {}", path.display());
    file.lock().to("lock", path)?;
    Ok(file)
}

/// Refuses a path that `--{flag}` could neither write nor create. It changes nothing.
pub(crate) fn check_writable(path: &Path, flag: &str) -> Result<()> {
    let name = path.display();
    let existing = path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."));
    ensure!(existing == path || existing.is_dir(), "{name} lies below a file; give --{flag} another name");
    let allowed = rustix::fs::access(existing, rustix::fs::Access::WRITE_OK);
    allowed.map_err(|cause| Error::invalid(format_args!("cannot write {name}: {cause}; give --{flag} another name")))
}

/// Refuses a path that the flag `--{kind}` cannot write, and a file that it did not write, as told by how such files
/// start. It changes nothing.
pub(crate) fn check_replaceable(path: &Path, kind: &str, expected: &[u8]) -> Result<()> {
    let name = path.display();
    ensure!(!path.is_dir(), "{name} is a folder; give --{kind} the name of a file");
    check_writable(path, kind)?;
    let mut start = Vec::new();
    if let Some(old) = filled_file(path) {
        File::open(old).and_then(|file| file.take(expected.len() as u64).read_to_end(&mut start)).to("read", path)?;
    }
    ensure!(expected.starts_with(&start), "{name} holds something else than {kind} output; give --{kind} another name");
    Ok(())
}

/// A free name beside `path` for what must make way there: `log.old-1.jsonl` for `log.jsonl`.
pub(crate) fn spare_name(path: &Path) -> PathBuf {
    let ending = path.extension().map(|ending| format!(".{}", ending.display())).unwrap_or_default();
    let mut number = 1;
    loop {
        match path.with_extension(format!("old-{number}{ending}")) {
            spare if spare.symlink_metadata().is_ok() => number += 1,
            spare => return spare,
        }
    }
}

/// The file behind `path` if it holds anything, and is no stream such as `/dev/stdout`.
pub(crate) fn filled_file(path: &Path) -> Option<PathBuf> {
    let is_stream = ["/dev/std", "/dev/fd/", "/proc/"].iter().any(|start| absolute(path).starts_with(start));
    let is_filled = fs::metadata(path).is_ok_and(|file| file.is_file() && file.len() > 0);
    path.canonicalize().ok().filter(|_| is_filled && !is_stream)
}

/// Adds all of `bytes` to a log or, if its disk is full, none: a torn record would spoil all that follow it.
pub(crate) fn append_whole(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| {
        let _ = file.set_len(length).and_then(|()| file.seek(SeekFrom::End(0)));
    })
}
