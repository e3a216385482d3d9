//! Every operation that changes the disk, in one place, so that tests can watch or fail each in turn.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use rustix::fs::{Advice, fadvise};

use crate::error::{IoContext, Result};

/// A large file is flushed while it is written, after each this many bytes, so the disk never idles.
const FLUSH_BYTES: u64 = 32 << 20;

/// One change to the disk.
#[derive(Clone, Copy, Debug)]
pub enum Operation<'a> {
    /// A new, empty folder.
    CreateFolder(&'a Path),
    /// A new, empty file.
    CreateFile(&'a Path),
    /// Bytes added to the end of a file.
    Append(&'a Path, &'a [u8]),
    /// A file's bytes, or a folder's names, made to survive a power cut.
    Sync(&'a Path),
    /// A file or folder moved from the first path to the second.
    Rename(&'a Path, &'a Path),
    /// A file or an empty folder removed.
    Remove(&'a Path),
}

type Watcher = dyn Fn(Operation<'_>) -> io::Result<()> + Send + Sync;

/// The real file system.
#[derive(Clone, Default)]
pub struct Disk {
    watcher: Option<Arc<Watcher>>,
}

impl Disk {
    /// Calls `watcher` before each operation. An error from it takes the operation's place.
    pub fn watched(watcher: impl Fn(Operation<'_>) -> io::Result<()> + Send + Sync + 'static) -> Self {
        Self { watcher: Some(Arc::new(watcher)) }
    }

    fn run<T>(&self, operation: Operation<'_>, act: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
        self.watcher.as_ref().map_or(Ok(()), |watcher| watcher(operation))?;
        act()
    }

    pub(crate) fn create_folder(&self, path: &Path) -> Result<()> {
        self.run(Operation::CreateFolder(path), || fs::create_dir(path)).to("create the folder", path)
    }

    /// Creates a folder and its missing parents so that they survive a power cut.
    pub(crate) fn ensure_folder(&self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        parent.map_or(Ok(()), |parent| self.ensure_folder(parent))?;
        // Another run may be creating the same parent.
        self.create_folder(path).or_else(|error| if path.is_dir() { Ok(()) } else { Err(error) })?;
        self.sync_folder(parent.unwrap_or(Path::new(".")))
    }

    pub(crate) fn sync_folder(&self, path: &Path) -> Result<()> {
        match self.run(Operation::Sync(path), || File::open(path)?.sync_all()) {
            // Some network file systems have nothing to sync in a folder, and say so with EINVAL.
            Err(cause) if matches!(cause.kind(), io::ErrorKind::InvalidInput | io::ErrorKind::Unsupported) => Ok(()),
            other => other.to("sync", path),
        }
    }

    pub(crate) fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        self.run(Operation::Rename(from, to), || fs::rename(from, to)).to("rename", from)
    }

    /// Removes a file, unless it is gone already.
    pub(crate) fn remove_file(&self, path: &Path) -> Result<()> {
        match self.run(Operation::Remove(path), || fs::remove_file(path)) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => Ok(()),
            other => other.to("remove", path),
        }
    }

    pub(crate) fn remove_empty_folder(&self, path: &Path) -> Result<()> {
        self.run(Operation::Remove(path), || fs::remove_dir(path)).to("remove", path)
    }

    /// Removes one of flatshard's own temporary folders, with the files in it.
    pub(crate) fn remove_temporary(&self, folder: &Path) -> Result<()> {
        for name in names(folder)? {
            self.remove_file(&folder.join(name))?;
        }
        self.remove_empty_folder(folder)
    }

    /// Creates a file that holds `bytes`, and syncs it.
    pub(crate) fn write_file(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        self.write_stream(path, |append| append(bytes))
    }

    /// Creates a file of all that `fill` appends, and syncs it.
    pub(crate) fn write_stream(
        &self,
        path: &Path,
        fill: impl FnOnce(&mut dyn FnMut(&[u8]) -> Result<()>) -> Result<()>,
    ) -> Result<()> {
        let file = &self.run(Operation::CreateFile(path), || File::create_new(path)).to("create", path)?;
        let sync = || self.run(Operation::Sync(path), || file.sync_data()).to("write", path);
        thread::scope(|scope| {
            let (wake, woken) = mpsc::sync_channel(1);
            // The kernel reports a failed write-back only once, so this thread's error counts too.
            let flush = move || woken.iter().try_for_each(|()| sync().map(|()| drop_from_cache(file)));
            let flusher = thread::Builder::new().spawn_scoped(scope, flush);
            let flusher = flusher.to("start a thread to write", path)?;
            let mut unflushed = 0;
            let filled = fill(&mut |bytes| {
                self.run(Operation::Append(path, bytes), || { file }.write_all(bytes)).to("write", path)?;
                unflushed += bytes.len() as u64;
                if unflushed >= FLUSH_BYTES && wake.try_send(()).is_ok() {
                    unflushed = 0;
                }
                Ok(())
            });
            drop(wake);
            let synced = filled.and_then(|()| sync());
            synced.and(flusher.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)))
        })
    }
}

/// Frees the memory that holds what is flushed, for the next bytes to use. A save would else push the training data out of
/// the page cache, and spend most of its time on getting pages.
fn drop_from_cache(file: &File) {
    // It is only advice.
    let _ = fadvise(file, 0, None, Advice::DontNeed);
}

/// The names in a folder, sorted.
pub(crate) fn names(folder: &Path) -> Result<Vec<PathBuf>> {
    let names = fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name().into())).collect());
    let mut names: Vec<PathBuf> = names.to("list", folder)?;
    names.sort();
    Ok(names)
}

/// Whether anything has this name, be it a broken link.
pub(crate) fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}
