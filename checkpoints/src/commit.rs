//! The commit protocol: ranks write into a temporary folder, and one rename makes it a checkpoint.

use std::collections::BTreeMap;
use std::hash::{BuildHasher, RandomState};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use crate::disk::{Disk, taken};
use crate::error::{Error, ErrorKind, IoContext, Result};
use crate::folder::{self, PARTIAL, REPLACED, step_name};
use crate::lock::Lock;
use crate::manifest::{Attachment, MANIFEST, Manifest, check_file_name, crc32};
use crate::ranks::{Ranks, on_first, settle};
use crate::read::{Checkpoint, open_sized};
use crate::shard::{self, Piece, Share, is_shard_name, shard_name};
use crate::tidy;

const CHUNK_BYTES: usize = 1 << 20;
/// How long a network file system may take to show one node what another has created.
const VISIBILITY: Duration = Duration::from_secs(3);

/// What one rank puts into a checkpoint.
#[derive(Clone, Copy, Debug, Default)]
pub struct Contents<'a> {
    /// The step, which names the checkpoint.
    pub step: u64,
    /// This rank's pieces. Those of all ranks must cover each tensor exactly once.
    pub pieces: &'a [Piece<'a>],
    /// Whole files to attach, by name. Only rank 0's are saved.
    pub files: &'a [(&'a str, &'a [u8])],
    /// How many of the run's checkpoints up to this one remain afterwards; all, if `None`.
    pub keep_last: Option<NonZeroUsize>,
}

/// A committed checkpoint.
#[derive(Clone, Debug)]
pub struct Saved {
    /// Its folder.
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
}

/// One rank's hold on a run's folder. All ranks call the methods that take `ranks`, in the same order, and get
/// the same result.
pub struct Writer {
    folder: PathBuf,
    disk: Disk,
    chunk_bytes: usize,
    run: Option<String>,
    warnings: Vec<String>,
    /// Rank 0 holds it for all.
    _lock: Option<Lock>,
}

impl Writer {
    /// Creates and locks `folder`, clears what a crash left in it, and checks that all ranks can write to it.
    pub fn open(folder: impl AsRef<Path>, ranks: &dyn Ranks, disk: Disk) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let (mut lock, mut warnings) = (None, Vec::new());
        on_first(ranks, "the locking of the checkpoint folder", || {
            if folder.as_os_str().is_empty() {
                return Err(Error::invalid("the name of the checkpoint folder is empty"));
            }
            disk.ensure_folder(&folder)?;
            if taken(&folder.join(MANIFEST)) && folder::has_shards(&folder)? {
                let folder = folder.display();
                return Err(Error::invalid(format_args!(
                    "{folder} is one step's checkpoint; save to its run's folder"
                )));
            }
            lock = Some(Lock::take(&folder, &mut warnings)?);
            tidy::recover(&disk, &folder, &mut warnings)
        })?;
        let mut writer = Self { folder, disk, chunk_bytes: CHUNK_BYTES, run: None, warnings, _lock: lock };
        writer.in_temporary_folder(ranks, |writer, probe| writer.check_shared(ranks, probe))?;
        Ok(writer)
    }

    /// Checksums pieces in chunks of this many bytes, a multiple of 8, in place of 1 MiB. All ranks set the same.
    #[must_use]
    pub fn chunk_bytes(mut self, bytes: NonZeroUsize) -> Self {
        self.chunk_bytes = bytes.get();
        self
    }

    /// What went wrong since the last call without harming a checkpoint, such as an old one that would not go.
    pub fn take_warnings(&mut self) -> Vec<String> {
        std::mem::take(&mut self.warnings)
    }

    /// Decides which run the saves belong to, and returns its id: a new run in a folder without checkpoints, or else
    /// the first of `continues` that has a checkpoint here. Any other folder is refused.
    pub fn claim(&mut self, ranks: &dyn Ranks, continues: &[String]) -> Result<String> {
        self.run = None;
        let run = on_first(ranks, "the check of the checkpoint folder", || {
            let steps = folder::steps(&self.folder)?;
            let Some((newest, _)) = steps.last_key_value() else { return Ok(random_id()) };
            let mut runs = steps.values().rev().filter_map(|path| Some(Checkpoint::open_step(path).ok()?.run().into()));
            runs.find(|run| continues.contains(run)).ok_or_else(|| {
                let folder = self.folder.display();
                let message = format!(
                    "{folder} holds checkpoints of another run, up to step {newest}; load from it to go on with that \
                     run, or save to another folder"
                );
                Error::new(ErrorKind::Occupied, message)
            })
        })?;
        Ok(self.run.insert(run).clone())
    }

    /// Writes and commits a checkpoint. A failure leaves the earlier ones as they were, that of the same step too.
    pub fn save(&mut self, ranks: &dyn Ranks, contents: &Contents<'_>) -> Result<Saved> {
        let run = self.run.clone().map_or_else(|| self.claim(ranks, &[]), Ok)?;
        let step = contents.step;
        let bytes = self.in_temporary_folder(ranks, |writer, partial| {
            let written = writer.write_share(ranks.rank(), partial, contents);
            let shares = settle(ranks, &format!("the writing of step {step}"), written)?;
            on_first(ranks, &format!("the commit of step {step}"), || {
                let bytes = writer.write_manifest(partial, &run, contents, &shares)?;
                writer.commit(partial, &run, step).map(|()| bytes)
            })
        })?;
        if let (0, Some(keep)) = (ranks.rank(), contents.keep_last) {
            let removed = tidy::keep_last(&self.disk, &self.folder, &run, step, keep.get());
            self.warn(removed);
        }
        Ok(Saved { path: self.folder.join(step_name(step)), bytes })
    }

    fn warn(&mut self, outcome: Result<()>) {
        self.warnings.extend(outcome.err().map(|error| error.to_string()));
    }

    /// Runs `act` with a folder whose name is new, so that no straggler of an earlier attempt can write into it.
    fn in_temporary_folder<T>(
        &mut self,
        ranks: &dyn Ranks,
        act: impl FnOnce(&mut Self, &Path) -> Result<T>,
    ) -> Result<T> {
        let name = on_first(ranks, "the start of a save", || {
            let name = format!("{PARTIAL}{}", random_id());
            self.disk.create_folder(&self.folder.join(&name)).map(|()| name)
        })?;
        let path = self.folder.join(name);
        let outcome = settle(ranks, "the start of a save", self.wait_for(&path)).and_then(|_| act(self, &path));
        if ranks.rank() == 0 && taken(&path) {
            let removed = self.disk.remove_temporary(&path);
            self.warn(removed);
        }
        outcome
    }

    /// Waits until something that another rank has created can be seen here.
    fn wait_for(&self, path: &Path) -> Result<()> {
        let start = Instant::now();
        while !path.try_exists().to("open", path)? {
            if start.elapsed() > VISIBILITY {
                return Err(Error::invalid(format_args!(
                    "{} is not the same folder on all ranks; save to a file system that all nodes share",
                    self.folder.display()
                )));
            }
            std::thread::sleep(Duration::from_millis(50));
            // Listing a folder makes an NFS client forget that a name was missing.
            let _ = path.parent().map(crate::disk::names);
        }
        Ok(())
    }

    fn check_shared(&self, ranks: &dyn Ranks, probe: &Path) -> Result<()> {
        let what = "the check of the checkpoint folder";
        let count = settle(ranks, what, self.disk.write_file(&probe.join(shard_name(ranks.rank())), b"probe"))?.len();
        on_first(ranks, what, || (0..count).try_for_each(|rank| self.wait_for(&probe.join(shard_name(rank)))))
    }

    /// Writes this rank's shard, and its part of the manifest as a file for rank 0: sent to all ranks, those parts
    /// would grow with the square of their number. Returns the step and that file's checksum.
    fn write_share(&self, rank: usize, partial: &Path, contents: &Contents<'_>) -> Result<(u64, String)> {
        let share = shard::write(&self.disk, partial, rank, contents.step, self.chunk_bytes, contents.pieces)?;
        let text = serde_json::to_vec(&share).map_err(Error::invalid)?;
        self.disk.write_file(&share_path(partial, rank), &text)?;
        Ok((contents.step, crc32(&text)))
    }

    /// Completes the temporary folder, and returns the size of its files.
    fn write_manifest(&self, partial: &Path, run: &str, own: &Contents<'_>, shares: &[(u64, String)]) -> Result<u64> {
        let mut manifest = Manifest {
            step: own.step,
            run: run.into(),
            writer: concat!("flatshard ", env!("CARGO_PKG_VERSION")).into(),
            chunk_bytes: self.chunk_bytes as u64,
            files: BTreeMap::new(),
            shards: BTreeMap::new(),
            tensors: BTreeMap::new(),
        };
        for (rank, (step, checksum)) in shares.iter().enumerate() {
            if *step != own.step {
                return Err(Error::invalid(format_args!(
                    "rank 0 saves step {}, and rank {rank} step {step}",
                    own.step
                )));
            }
            let path = share_path(partial, rank);
            self.wait_for(&path)?;
            let text = std::fs::read(&path).to("read", &path)?;
            let share = serde_json::from_slice::<Share>(&text).ok().filter(|_| crc32(&text) == *checksum);
            let share = share.ok_or_else(|| Error::damaged(&path, "rank 0 reads other bytes than were written"))?;
            if let Some((name, shard)) = &share.shard {
                open_sized(&partial.join(name), shard.bytes)?;
            }
            share.add_to(&mut manifest)?;
            self.disk.remove_file(&path)?;
        }
        for &(name, bytes) in own.files {
            check_file_name(name)?;
            let attachment = Attachment { bytes: bytes.len() as u64, crc32: crc32(bytes) };
            if is_shard_name(name) || manifest.files.insert(name.into(), attachment).is_some() {
                return Err(Error::invalid(format_args!("the name {name} is taken in a checkpoint; use another")));
            }
            self.disk.write_file(&partial.join(name), bytes)?;
        }
        let text = manifest.encode()?;
        self.disk.write_file(&partial.join(MANIFEST), &text)?;
        self.disk.sync_folder(partial)?;
        let sizes = manifest.shards.values().map(|shard| shard.bytes).chain(manifest.files.values().map(|f| f.bytes));
        Ok(sizes.sum::<u64>() + text.len() as u64)
    }

    /// Gives the complete folder its name. No rename replaces a folder, so one of that name first steps aside.
    fn commit(&mut self, partial: &Path, run: &str, step: u64) -> Result<()> {
        let path = self.folder.join(step_name(step));
        let replaced = self.folder.join(format!("{REPLACED}{}", step_name(step)));
        if taken(&replaced) && taken(&path) {
            // Left by an earlier save of this step, which could not sync or tidy up.
            self.disk.sync_folder(&self.folder)?;
            tidy::remove_replaced(&self.disk, &replaced, &path)?;
        }
        if taken(&path) {
            let ours = || Checkpoint::open_step(&path).is_ok_and(|old| old.run() == run);
            if path.is_dir() && !path.is_symlink() && (!folder::is_checkpoint(&path) || ours()) {
                self.disk.rename(&path, &replaced)?;
            } else {
                let spare = tidy::spare_name(&path);
                self.disk.rename(&path, &spare)?;
                let (path, spare) = (path.display(), spare.display());
                self.warnings.push(format!("{path} was no readable checkpoint of this run, and is now {spare}"));
            }
            self.disk.sync_folder(&self.folder)?;
        }
        self.disk.rename(partial, &path)?;
        self.disk.sync_folder(&self.folder)?;
        if taken(&replaced) {
            let removed = tidy::remove_replaced(&self.disk, &replaced, &path);
            self.warn(removed);
        }
        Ok(())
    }
}

fn share_path(partial: &Path, rank: usize) -> PathBuf {
    partial.join(format!(".share-{rank:05}"))
}

/// 128 bits that no other run has. The standard library seeds its hashers from the operating system.
fn random_id() -> String {
    let half = || RandomState::new().hash_one((SystemTime::now(), std::process::id()));
    format!("{:016x}{:016x}", half(), half())
}
