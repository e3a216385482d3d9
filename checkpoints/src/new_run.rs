//! Writing a new run's folder with one checkpoint, whose tensors need not fit in memory.

use std::collections::BTreeMap;
use std::path::Path;

use crate::commit::{Contents, Saved, Writer};
use crate::disk::Disk;
use crate::error::{Result, failure};
use crate::folder;
use crate::ranks::Alone;
use crate::shard::StreamedTensor;

/// Refuses a folder that holds a checkpoint. [`write`] does so too, under the folder's lock, but only after the work
/// that comes before it.
pub(crate) fn check_unused(out: &Path) -> Result<()> {
    if folder::list(out)?.is_empty() {
        return Ok(());
    }
    Err(failure(format_args!("{} holds a run already; name a new folder", out.display())))
}

pub(crate) fn write(
    out: &Path,
    step: u64,
    tensors: &[StreamedTensor<'_>],
    files: &BTreeMap<String, Vec<u8>>,
) -> Result<Saved> {
    let files: Vec<(&str, &[u8])> = files.iter().map(|(name, bytes)| (name.as_str(), bytes.as_slice())).collect();
    let contents = Contents { step, files: &files, ..Contents::default() };
    Writer::open(out, &Alone, Disk::default())?.save_streamed(&contents, tensors)
}
