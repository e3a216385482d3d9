//! What an engine keeps from save to save, and the work of the background thread.

use std::path::{Path, PathBuf};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{self as format, Contents, Lineage, Writer, all_or_error};
use flatshard_collectives::internal::{Awaited, WorldInternals};
use flatshard_collectives::{Channel, World};
use flatshard_kernels::{Error, ErrorKind, Result, panic_message};

use super::peers::Peers;
use super::snapshot::Snapshot;

/// A checkpoint that all ranks have written, and that now survives a crash.
#[derive(Clone, Debug)]
pub struct SavedCheckpoint {
    pub(crate) saved: format::Saved,
    pub(crate) step: u64,
    pub(crate) duration: Duration,
}

impl SavedCheckpoint {
    /// Its own folder.
    pub fn path(&self) -> &Path {
        &self.saved.path
    }

    /// How many steps had been taken.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// The size of all ranks' files.
    pub fn bytes(&self) -> u64 {
        self.saved.bytes
    }

    /// The time from the call of `save` to the commit.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

/// What a background save takes along, and hands back.
pub(crate) struct SaveResources {
    pub(crate) folder: PathBuf,
    pub(crate) writer: Writer,
    pub(crate) snapshot: Snapshot,
}

/// An engine's part in checkpoints.
pub(crate) struct Saver {
    world: World,
    /// Not NCCL or the world's own sequence, whose order a background thread would break.
    pub(crate) channel: Channel,
    pub(crate) disk: Disk,
    /// Where this engine began. It may save to any folder of that run. Only rank 0's ids count.
    pub(crate) lineage: Lineage,
    /// The step of the checkpoint that it last loaded or saved.
    pub(crate) parent: Option<u64>,
    /// Whether the writer's claim to its folder still holds.
    pub(crate) claimed: bool,
    pub(crate) resources: Option<SaveResources>,
    pub(crate) pending: Option<JoinHandle<(SaveResources, Result<SavedCheckpoint>)>>,
    /// Until that save's outcome is asked for.
    pub(crate) awaited: Option<Awaited>,
    /// Whether that save reads the engine's own memory.
    pub(crate) reads_offloaded: bool,
    /// The outcome of one that has ended, until it is asked for.
    unreported: Option<Result<SavedCheckpoint>>,
}

impl Saver {
    pub(crate) fn new(world: &World) -> Result<Self> {
        let channel = world.channel("checkpoints")?;
        Ok(Self {
            world: world.clone(),
            channel,
            disk: Disk::default(),
            lineage: Lineage::new_run(),
            parent: None,
            claimed: false,
            resources: None,
            pending: None,
            awaited: None,
            reads_offloaded: false,
            unreported: None,
        })
    }

    /// Notes that the engine now goes on from this checkpoint, or with `None` starts a new run.
    pub(crate) fn start_from(&mut self, checkpoint: Option<&format::Checkpoint>) {
        self.claimed = false;
        self.lineage = checkpoint.map_or_else(Lineage::new_run, |checkpoint| checkpoint.lineage().resumed());
        self.parent = checkpoint.map(format::Checkpoint::step);
    }

    pub(crate) fn wait(&mut self) -> Result<Option<SavedCheckpoint>> {
        self.join();
        self.awaited = None;
        self.unreported.take().transpose()
    }

    /// Before anything changes what is offloaded.
    pub(crate) fn wait_for_offloaded(&mut self) {
        if self.reads_offloaded {
            let _busy = self.pending.as_ref().map(|_| self.world.busy("writing a checkpoint"));
            self.join();
        }
    }

    fn join(&mut self) {
        let Some(pending) = self.pending.take() else { return };
        let outcome = match pending.join() {
            Ok((resources, outcome)) => {
                self.resources = Some(resources);
                outcome
            }
            Err(panic) => Err(self.abort(panic_message(&*panic))),
        };
        if let Ok(saved) = &outcome {
            self.parent = Some(saved.step);
        }
        self.unreported = Some(outcome);
    }

    /// For a failure that the other ranks cannot learn of through the protocol.
    pub(crate) fn abort(&self, cause: impl std::fmt::Display) -> Error {
        let error = Error::new(ErrorKind::Checkpoint, format_args!("the thread that saves failed: {cause}"));
        self.channel.abort(&error);
        error
    }
}

impl Drop for Saver {
    fn drop(&mut self) {
        // There is no caller to return it to, and a lost checkpoint must not pass for success.
        let Err(error) = self.wait() else { return };
        let error = Error::new(error.kind(), format_args!("{error} (`Fsdp::wait_for_save` returns such an error)"));
        if !self.world.abort_unless_explained(&error) && !thread::panicking() {
            panic!("{error}");
        }
    }
}

pub(crate) fn log_warnings(writer: &mut Writer) {
    for warning in writer.take_warnings() {
        tracing::warn!("{warning}");
    }
}

impl SaveResources {
    pub(crate) fn write(
        &mut self,
        peers: &Peers,
        contents: Contents<'_>,
        files: &[(&str, &[u8])],
        queued: Result<()>,
    ) -> Result<format::Saved> {
        let pieces = all_or_error(peers, "the snapshot", queued.and_then(|()| self.snapshot.pieces()))?;

        let saved = self.writer.save(peers, &Contents { pieces: &pieces, files, ..contents });
        log_warnings(&mut self.writer);
        saved
    }
}
