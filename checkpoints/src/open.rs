//! Opening a checkpoint's files, which anyone may have replaced.

use std::fs::{self, File};
use std::path::Path;

use crate::error::{Error, ErrorKind, IoContext, Result, damaged};

/// How many a reader keeps open: well under the usual limit of 1,024.
pub(crate) const MAX_OPEN_FILES: usize = 256;

/// Opens a file for reading, but no pipe or device, where a read might never end. Returns its size too.
pub(crate) fn open_plain(path: &Path) -> Result<(File, u64)> {
    let metadata = match fs::metadata(path) {
        Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => {
            return Err(Error::new(ErrorKind::DamagedCheckpoint, format_args!("{} is missing", path.display())));
        }
        metadata => metadata.to("open", path)?,
    };
    if !metadata.is_file() {
        return Err(damaged(path, "it is no plain file"));
    }
    Ok((File::open(path).to("open", path)?, metadata.len()))
}

/// Opens a file that must have this size.
pub(crate) fn open_sized(path: &Path, bytes: u64) -> Result<File> {
    match open_plain(path)? {
        (file, size) if size == bytes => Ok(file),
        (_, size) => Err(damaged(path, format_args!("it has {size} bytes, and {bytes} were written"))),
    }
}

/// Explains a file with these first bytes, if a clone without Git LFS has left it in place of the weights.
pub(crate) fn check_is_no_lfs_pointer(path: &Path, first: &[u8; 8]) -> Result<()> {
    if first == b"version " {
        return Err(damaged(path, "it is a Git LFS pointer and holds no weights; run `git lfs pull`"));
    }
    Ok(())
}
