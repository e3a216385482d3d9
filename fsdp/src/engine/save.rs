//! Saving: a snapshot now, and the writing in the background.

use std::path::Path;
use std::thread;
use std::time::Instant;

use flatshard_checkpoints::{Contents, Lineage, Writer, all_or_error, reduce_results};
use flatshard_collectives::internal::WorldInternals;
use flatshard_kernels::{Result, ensure, explain_limit};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::checkpoint::{Peers, SaveOptions, SaveResources, SavedCheckpoint, Snapshot, log_warnings, retention};
use crate::{Fsdp, Lane, Precision, adapter_config};

/// Where an engine stands among its run's checkpoints. Only rank 0's ids are the ones that are saved.
pub fn lineage(fsdp: &Fsdp) -> Lineage {
    fsdp.saver.lineage.at(fsdp.steps)
}

impl Fsdp {
    /// Saves weights, optimizer state, step count, learning rate, loss scale and the caller's `state` as a checkpoint
    /// in `folder`, named after the step. Collective.
    ///
    /// It queues a snapshot into host memory and returns, and a thread does the writing. Later steps cannot change what
    /// is saved. A failure of the writing is returned, on every rank, by [`wait_for_save`](Self::wait_for_save) or by
    /// the next `save` or `load`; training can go on after it. Dropping the engine waits for the writing too. A failure
    /// then becomes the rank's error under [`World::run`](flatshard_collectives::World::run) and
    /// [`World::run_threads`](flatshard_collectives::World::run_threads), and elsewhere a panic.
    ///
    /// What is [offloaded](crate::Offload) is written from where it lies, so the next update waits for the writing.
    ///
    /// Trained weights that are not finite fail the save. After a [`load`](Self::load) of an earlier step, the folder's
    /// later checkpoints move into a subfolder `abandoned-N`. A run may save to several folders.
    ///
    /// `state` is saved as JSON, from rank 0. Leave out of it what depends on the number of ranks, and give
    /// [`SaveOptions::rank_state`] what differs between them.
    ///
    /// ```
    /// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
    /// # let mut spec = ModelSpec::new();
    /// # let device = Device::cpu();
    /// # let layer = spec.unit("layer");
    /// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
    /// # let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(&World::alone(), &device)?;
    /// # let scratch = tempfile::tempdir().unwrap();
    /// # let folder = scratch.path();
    /// let samples_seen = 800_u64;
    /// fsdp.save(folder, &samples_seen)?; // returns at once, and training can go on
    /// fsdp.wait_for_save()?;
    ///
    /// // In a later run, on any number of ranks:
    /// let samples_seen: u64 = if Checkpoint::list(folder)?.is_empty() { 0 } else { fsdp.load(folder)? };
    /// assert_eq!(samples_seen, 800);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn save<S: Serialize + DeserializeOwned>(&mut self, folder: impl AsRef<Path>, state: &S) -> Result<()> {
        self.save_with(folder, state, &SaveOptions::new())
    }

    /// As [`save`](Self::save), with attached files or the removal of old checkpoints.
    pub fn save_with<S: Serialize + DeserializeOwned>(
        &mut self,
        folder: impl AsRef<Path>,
        state: &S,
        options: &SaveOptions,
    ) -> Result<()> {
        self.check_ranks_are_real()?;
        // In the world's own sequence, so that a rank that saves alone gets an error now, and not at the timeout.
        self.own_world().barrier("the start of a save")?;
        self.wait_for_save()?;
        self.executor.check()?;
        let start = Instant::now();
        let step = self.steps;
        let peers = Peers::new(&self.saver.channel);
        let options = all_or_error(&peers, "a save", options.with_state(&self.state_to_save(), state))?;
        let options = options.with_rank_states(&peers)?.with_base_weights(&self.base_weights()?)?;
        let options = options.with_adapters(adapter_config(self));
        self.agree_on_unrounded(&peers)?;
        let mut resources = self.take_resources(&peers, folder.as_ref())?;
        let views = self.executor.between_passes(Lane::Update);
        let queued =
            views.and_then(|views| resources.snapshot.take(views.stream, |region| views.read(region), &self.unrounded));
        // Weights whose gradient is not finite may have diverged, and must not cost the checkpoints from before that.
        let is_suspect = self.loss_scale.skipped_in_a_row > 0 && self.plan().options.precision != Precision::Fp16;
        let contents = Contents {
            step,
            parent: self.saver.parent,
            label: options.label.clone(),
            retention: (!is_suspect).then(|| retention(&options)),
            ..Contents::default()
        };
        self.saver.reads_offloaded = resources.snapshot.reads_offloaded();
        let (failure, awaited) = self.own_world().begin_background_work();
        self.saver.awaited = Some(awaited);
        let write = move || {
            let files: Vec<_> = options.files.iter().map(|(name, bytes)| (name.as_str(), &bytes[..])).collect();
            let outcome = resources.write(&peers, contents, &files, queued);
            let outcome = outcome.map_err(|error| error.context(format_args!("step {step} was not saved")));
            if let Err(error) = &outcome {
                // Nobody listens once the engine is gone.
                let _ = failure.send(error.clone());
            }
            (resources, outcome.map(|saved| SavedCheckpoint { saved, step, duration: start.elapsed() }))
        };
        let thread = thread::Builder::new().name("flatshard-save".into()).spawn(write);
        self.saver.pending = Some(thread.map_err(|cause| self.saver.abort(explain_limit(&cause)))?);
        Ok(())
    }

    /// Does now what the first save to `folder` would, so that its errors come before the training: creates and locks
    /// the folder, checks that all ranks see it and that it holds no other run's checkpoints, and allocates the
    /// snapshot. To go on with the run in `folder`, [`load`](Self::load) from it first. Collective.
    pub fn prepare_save(&mut self, folder: impl AsRef<Path>) -> Result<()> {
        self.check_ranks_are_real()?;
        self.own_world().barrier("preparing a save")?;
        self.wait_for_save()?;
        let peers = Peers::new(&self.saver.channel);
        self.saver.resources = Some(self.take_resources(&peers, folder.as_ref())?);
        Ok(())
    }

    fn check_ranks_are_real(&self) -> Result<()> {
        let reason = "the other ranks' shards do not exist";
        ensure!(!self.world().is_pretended(), "a pretended world cannot save a checkpoint: {reason}");
        Ok(())
    }

    /// Waits until the last save is committed or has failed. Each save's result is returned once, and then `None`.
    pub fn wait_for_save(&mut self) -> Result<Option<SavedCheckpoint>> {
        self.saver.wait()
    }

    /// Whether a save is being written, so that [`wait_for_save`](Self::wait_for_save) would have to wait.
    pub fn is_saving(&self) -> bool {
        self.saver.pending.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// The writer of `folder` and the snapshot, made where there are none yet.
    fn take_resources(&mut self, peers: &Peers, folder: &Path) -> Result<SaveResources> {
        let mut writer = None;
        let mut snapshot = None;
        if let Some(old) = self.saver.resources.take() {
            snapshot = Some(old.snapshot);
            // Someone may have removed the folder to make room.
            if old.folder == folder && folder.is_dir() {
                writer = Some(old.writer);
            }
        }
        let all_open =
            reduce_results(peers, "the checkpoint folder", Ok(writer.is_some()), |all| !all.contains(&false))?;
        let mut writer = match writer.filter(|_| all_open) {
            Some(writer) => writer,
            None => {
                self.saver.claimed = false;
                Writer::open(folder, peers, self.saver.disk.clone())?
            }
        };
        log_warnings(&mut writer);
        if !self.saver.claimed {
            writer.claim(peers, &self.saver.lineage)?;
            self.saver.claimed = true;
        }
        let snapshot = snapshot.map_or_else(
            || Snapshot::new(self.plan(), self.device(), &self.executor.memory.host, &self.state_names),
            Ok,
        );
        Ok(SaveResources {
            folder: folder.to_owned(),
            writer,
            snapshot: all_or_error(peers, "the snapshot's memory", snapshot)?,
        })
    }
}
