//! The commit protocol: ranks write into a temporary folder, and one rename makes it a checkpoint.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use crate::claim::Claim;
use crate::disk::{Disk, exists};
use crate::error::{IoContext, Result, damaged, failure};
use crate::folder::{self, PARTIAL, REPLACED, step_name};
use crate::lineage::{Lineage, random_id};
use crate::lock::Lock;
use crate::manifest::{Attachment, Label, MANIFEST, Manifest, check_file_name, crc32};
use crate::open::open_sized;
use crate::ranks::{Alone, Ranks, all_or_error, on_rank_zero, reduce_results};
use crate::retention::Retention;
use crate::shard::{self, Piece, RankManifest, StreamedTensor, is_shard_name, shard_name};
use crate::{abandon, cleanup};

const CHUNK_BYTES: usize = 1 << 20;
/// How long a network file system may take to show one node what another has created.
const VISIBILITY: Duration = Duration::from_secs(3);

/// What one rank puts into a checkpoint.
#[derive(Clone, Debug, Default)]
pub struct Contents<'a> {
    /// The step, which names the checkpoint.
    pub step: u64,
    /// This rank's pieces. Those of all ranks must cover each tensor exactly once.
    pub pieces: &'a [Piece<'a>],
    /// Whole files to attach, by name. Only rank 0's are saved.
    pub files: &'a [(&'a str, &'a [u8])],
    /// The step of the checkpoint that the job last saved or loaded.
    pub parent: Option<u64>,
    /// What decides whether this checkpoint stays.
    pub label: Label,
    /// Which of the line's checkpoints remain afterwards; all, if `None`.
    pub retention: Option<Retention>,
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
    claim: Option<Claim>,
    warnings: Vec<String>,
    /// Rank 0 holds it for all.
    _lock: Option<Lock>,
}

impl Writer {
    /// Creates and locks `folder`, clears what a crash left in it, and checks that all ranks can write to it, and that a
    /// checkpoint could be committed there.
    pub fn open(folder: impl AsRef<Path>, ranks: &dyn Ranks, disk: Disk) -> Result<Self> {
        let folder = folder.as_ref().to_owned();
        let mut lock = None;
        let mut warnings = Vec::new();
        on_rank_zero(ranks, "the locking of the checkpoint folder", || {
            if folder.as_os_str().is_empty() {
                return Err(failure("the name of the checkpoint folder is empty"));
            }
            disk.ensure_folder(&folder)?;
            if exists(&folder.join(MANIFEST)) && folder::has_shards(&folder)? {
                let folder = folder.display();
                return Err(failure(format_args!("{folder} is one step's checkpoint; save to its run's folder")));
            }
            lock = Some(Lock::take(&folder, &mut warnings)?);
            cleanup::recover(&disk, &folder, &mut warnings)
        })?;
        let mut writer = Self { folder, disk, chunk_bytes: CHUNK_BYTES, claim: None, warnings, _lock: lock };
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

    /// Says that the saves to come go on with rank 0's `line`. A folder that holds another run is refused.
    pub fn claim(&mut self, ranks: &dyn Ranks, line: &Lineage) -> Result<()> {
        self.claim = None;
        let claim = on_rank_zero(ranks, "the check of the checkpoint folder", || Claim::new(&self.folder, line))?;
        self.claim = Some(claim);
        Ok(())
    }

    /// Writes and commits a checkpoint, of a new run if there was no [`claim`](Self::claim). Those of other lines are
    /// then set aside. A failure leaves the earlier ones as they were, that of the same step too.
    pub fn save(&mut self, ranks: &dyn Ranks, contents: &Contents<'_>) -> Result<Saved> {
        self.save_shard(ranks, contents, &|writer, partial| {
            shard::write(&writer.disk, partial, ranks.rank(), contents.step, writer.chunk_bytes, contents.pieces)
        })
    }

    /// As [`save`](Self::save) for one rank, with `tensors` in place of the pieces.
    pub(crate) fn save_streamed(&mut self, contents: &Contents<'_>, tensors: &[StreamedTensor<'_>]) -> Result<Saved> {
        self.save_shard(&Alone, contents, &|writer, partial| {
            shard::write_streamed(&writer.disk, partial, contents.step, writer.chunk_bytes, tensors)
        })
    }

    fn save_shard(
        &mut self,
        ranks: &dyn Ranks,
        contents: &Contents<'_>,
        write_shard: &dyn Fn(&Self, &Path) -> Result<RankManifest>,
    ) -> Result<Saved> {
        let Some(claim) = self.claim.clone() else {
            self.claim(ranks, &Lineage::new_run())?;
            return self.save_shard(ranks, contents, write_shard);
        };
        let step = contents.step;
        let line = claim.line.at(step);
        let bytes = self.in_temporary_folder(ranks, |writer, partial| {
            let written =
                write_shard(writer, partial).and_then(|share| writer.write_share(ranks.rank(), partial, step, &share));
            let mut shares = Vec::new();
            reduce_results(ranks, &format!("the writing of step {step}"), written, |all| shares = all)?;
            on_rank_zero(ranks, &format!("the commit of step {step}"), || {
                let bytes = writer.write_manifest(partial, &line, contents, &shares)?;
                claim.check_sole_writer(&writer.folder)?;
                writer.commit(partial, &line).map(|()| bytes)
            })
        })?;
        if ranks.rank() == 0
            && let Some(retention) = &contents.retention
        {
            let removed = retention.apply(&self.disk, &self.folder, &line);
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
        let name = on_rank_zero(ranks, "the start of a save", || {
            let name = format!("{PARTIAL}{}", random_id());
            self.disk.create_folder(&self.folder.join(&name)).map(|()| name)
        })?;
        let path = self.folder.join(name);
        let outcome = all_or_error(ranks, "the start of a save", self.wait_for(&path)).and_then(|()| act(self, &path));
        if ranks.rank() == 0 && exists(&path) {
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
                return Err(failure(format_args!(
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
        let written = self.disk.write_file(&probe.join(shard_name(ranks.rank())), b"probe");
        let count = reduce_results(ranks, what, written, |all| all.len())?;
        on_rank_zero(ranks, what, || {
            (0..count).try_for_each(|rank| self.wait_for(&probe.join(shard_name(rank))))?;
            cleanup::check_renames(&self.disk, probe)
        })
    }

    /// Writes this rank's part of the manifest as a file for rank 0: sent to all ranks, those parts
    /// would grow with the square of their number. Returns the step and that file's checksum.
    fn write_share(&self, rank: usize, partial: &Path, step: u64, share: &RankManifest) -> Result<(u64, String)> {
        let text = serde_json::to_vec(share).map_err(failure)?;
        self.disk.write_file(&rank_manifest_path(partial, rank), &text)?;
        Ok((step, crc32(&text)))
    }

    /// Moves what [`write_share`](Self::write_share) wrote into the manifest.
    fn add_share(&self, rank: usize, partial: &Path, checksum: &str, manifest: &mut Manifest) -> Result<()> {
        let path = rank_manifest_path(partial, rank);
        self.wait_for(&path)?;
        let text = std::fs::read(&path).to("read", &path)?;
        let is_intact = crc32(&text) == checksum;
        let share = if is_intact { serde_json::from_slice::<RankManifest>(&text).ok() } else { None };
        let share = share.ok_or_else(|| damaged(&path, "rank 0 reads other bytes than were written"))?;
        if let Some((name, shard)) = &share.shard {
            open_sized(&partial.join(name), shard.bytes)?;
        }
        share.add_to(manifest)?;
        self.disk.remove_file(&path)
    }

    /// Completes the temporary folder, and returns the size of its files.
    fn write_manifest(
        &self,
        partial: &Path,
        line: &Lineage,
        own: &Contents<'_>,
        shares: &[(u64, String)],
    ) -> Result<u64> {
        let mut manifest = Manifest {
            step: own.step,
            run: line.run().into(),
            starts: line.starts().cloned().collect(),
            parent: own.parent,
            label: own.label.clone(),
            writer: concat!("flatshard ", env!("CARGO_PKG_VERSION")).into(),
            chunk_bytes: self.chunk_bytes as u64,
            files: BTreeMap::new(),
            shards: BTreeMap::new(),
            tensors: BTreeMap::new(),
        };
        for (rank, (step, checksum)) in shares.iter().enumerate() {
            if *step != own.step {
                return Err(failure(format_args!("rank 0 saves step {}, and rank {rank} step {step}", own.step)));
            }
            self.add_share(rank, partial, checksum, &mut manifest)?;
        }
        for &(name, bytes) in own.files {
            check_file_name(name)?;
            let attachment = Attachment { bytes: bytes.len() as u64, crc32: crc32(bytes) };
            if is_shard_name(name) || manifest.files.insert(name.into(), attachment).is_some() {
                return Err(failure(format_args!("the name {name} is taken in a checkpoint; use another")));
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
    fn commit(&mut self, partial: &Path, line: &Lineage) -> Result<()> {
        let path = self.folder.join(step_name(line.step()));
        let replaced = self.folder.join(format!("{REPLACED}{}", step_name(line.step())));
        if exists(&replaced) && exists(&path) {
            // Left by an earlier save of this step, which could not sync or tidy up.
            self.disk.sync_folder(&self.folder)?;
            cleanup::clear_replaced(&self.disk, &self.folder, &replaced, &path)?;
        }
        if exists(&path) {
            if path.is_dir() && !path.is_symlink() {
                self.disk.rename(&path, &replaced)?;
            } else {
                let spare = cleanup::spare_name(&path);
                self.disk.rename(&path, &spare)?;
                self.warnings.push(format!("{} was in the way, and is now {}", path.display(), spare.display()));
            }
            self.disk.sync_folder(&self.folder)?;
        }
        self.disk.rename(partial, &path)?;
        self.disk.sync_folder(&self.folder)?;
        let cleared = self.clear_other_lines(line, &replaced, &path);
        self.warn(cleared);
        Ok(())
    }

    fn clear_other_lines(&self, line: &Lineage, replaced: &Path, committed: &Path) -> Result<()> {
        let mut others = abandon::others(&self.folder, line)?;
        if exists(replaced) && cleanup::is_abandoned(replaced, committed) {
            others.push(replaced.to_owned());
        } else if exists(replaced) {
            cleanup::clear_replaced(&self.disk, &self.folder, replaced, committed)?;
        }
        abandon::set_aside(&self.disk, &self.folder, &others).map(drop)
    }
}

fn rank_manifest_path(partial: &Path, rank: usize) -> PathBuf {
    partial.join(format!(".share-{rank:05}"))
}
