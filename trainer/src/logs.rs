//! The files that a run reports to, which never replace a file of another kind.

use std::fs::{self, File};
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};

use flatshard_base::{Error, IoContext, Result, ensure};
use flatshard_data::files::absolute;

/// `path` itself, or the nearest above it that exists.
pub(crate) fn existing_ancestor(path: &Path) -> &Path {
    path.ancestors().find(|path| path.exists()).unwrap_or(Path::new("."))
}

/// Refuses a path that `--{flag}` could neither write nor create. It changes nothing.
pub(crate) fn check_writable(path: &Path, flag: &str) -> Result<()> {
    let name = path.display();
    let existing = existing_ancestor(path);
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
    if is_filled && !is_stream { path.canonicalize().ok() } else { None }
}

/// Adds all of `bytes` to a log or, if its disk is full, none: a torn record would spoil all that follow it.
pub(crate) fn append_whole(file: &mut File, bytes: &[u8]) -> io::Result<()> {
    let length = file.metadata()?.len();
    file.write_all(bytes).inspect_err(|_| {
        let _ = file.set_len(length).and_then(|()| file.seek(SeekFrom::End(0)));
    })
}
