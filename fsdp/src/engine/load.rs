//! Loading: each rank reads the ranges that it keeps, whoever wrote them.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use flatshard_checkpoints::{
    self as format, ENGINE_FILE, GrownMatrix, Ranks, STATE_FILE, all_or_error, on_rank_zero, reduce_results,
};
use flatshard_kernels::internal::{StreamInternals, ViewInternals};
use flatshard_kernels::{Error, ErrorKind, Result, Stream, View, Write, ops};
use serde::de::DeserializeOwned;

use super::weights::write_in_fp32;
use crate::boxes::Run;
use crate::checkpoint::{EngineState, Peers, rank_states, read_json, state_name, weights_name};
use crate::{Fsdp, Lane, ParamSpec};

const MAX_THREADS: usize = 8;

impl Fsdp {
    /// Restores all that [`save`](Self::save) saved, and returns the caller's state. `path` is a run's folder, for its
    /// newest checkpoint, or one step's folder. Collective.
    ///
    /// Ranks, strategy, replicas, units, precision, offload and device may all differ from the saved run's. The parameters' names
    /// and shapes, and the kind of optimizer, may not. A parameter that was frozen starts with a new optimizer state. The
    /// optimizer may gain [optional states](crate::Optimizer::optional_states), and lose
    /// [ignored ones](crate::Builder::ignore_saved_state).
    ///
    /// Every rank gets the same error. One that is found before the first tensor is read leaves the engine unchanged.
    /// After any other, the engine refuses to work until a load succeeds.
    pub fn load<S: DeserializeOwned>(&mut self, path: impl AsRef<Path>) -> Result<S> {
        self.load_from(path.as_ref(), |checkpoint| {
            Ok((Some(read_json(checkpoint, ENGINE_FILE)?), read_json(checkpoint, STATE_FILE)?))
        })
    }

    /// As [`load`](Self::load), and also gives every rank the [own state](crate::SaveOptions::rank_state) of each rank
    /// that saved, in the order of ranks. Collective.
    ///
    /// On as many ranks as before, each takes the one at its number. On another count, the caller deals out their work
    /// anew. The list is empty if none were saved.
    pub fn load_with_rank_states<S: DeserializeOwned, R: DeserializeOwned>(
        &mut self,
        path: impl AsRef<Path>,
    ) -> Result<(S, Vec<R>)> {
        self.load_from(path.as_ref(), |checkpoint| {
            let engine = read_json(checkpoint, ENGINE_FILE)?;
            let state = read_json(checkpoint, STATE_FILE)?;
            Ok((Some(engine), (state, rank_states::read(checkpoint)?)))
        })
    }

    /// Starts a new run from a checkpoint's weights: the step count, optimizer state and loss scale become those of a
    /// new engine. In all else it is like [`load`](Self::load). Collective.
    pub fn load_checkpoint_weights(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.load_from(path.as_ref(), |_| Ok((None, ())))
    }

    fn load_from<S>(
        &mut self,
        path: &Path,
        read_states: impl FnOnce(&format::Checkpoint) -> Result<(Option<EngineState>, S)>,
    ) -> Result<S> {
        self.own_world().barrier("the start of a load")?;
        self.wait_for_save()?;
        let peers = Peers::new(&self.saver.channel);
        let threads = std::thread::available_parallelism().map_or(1, usize::from) / self.world().local_size();
        let checkpoint = open_on_all(&peers, path)?.threads(threads.min(MAX_THREADS));
        let own_base = self.base_weights()?;
        let mut states = self.check_base(&checkpoint, &own_base).and_then(|()| read_states(&checkpoint));
        if let Ok((Some(engine), _)) = &mut states {
            engine.optimizer_states.retain(|name| !self.ignored_states.contains(name));
        }
        let states = states.and_then(|states| self.check_fit(&checkpoint, states.0.as_ref()).map(|()| states));
        let (engine, state) = all_or_error(&peers, "a checkpoint's state", states)?;
        let resumes = engine.is_some();
        let engine = engine.unwrap_or_default();

        self.executor.half_loaded = None;
        peers.all_or_error("a checkpoint's tensors", self.read_tensors(&checkpoint, &engine)).inspect_err(|cause| {
            let message = format!("a load failed half-way, so the engine needs another before it can go on: {cause}");
            self.executor.half_loaded = Some(Error::new(ErrorKind::Checkpoint, message));
        })?;
        self.restore(&engine);
        if self.base_weight_in(&checkpoint).is_some() {
            self.set_base_model(checkpoint.path());
        }
        self.steps = if resumes { checkpoint.step() } else { 0 };
        self.saver.start_from(resumes.then_some(&checkpoint));
        Ok(state)
    }

    fn read_tensors(&mut self, checkpoint: &format::Checkpoint, engine: &EngineState) -> Result<()> {
        self.executor.synchronize()?;
        self.read_saved_weights(checkpoint)?;
        self.read_saved_states(checkpoint, engine)?;
        tracing::debug!("read {} bytes of {}", checkpoint.bytes_read(), checkpoint.path().display());
        Ok(())
    }

    fn read_saved_weights(&mut self, checkpoint: &format::Checkpoint) -> Result<()> {
        let stream = self.executor.stream(Lane::Update).clone();
        let mut staged = Vec::new();
        let mut grown = BTreeMap::new();
        let mut saved_params = self.all_params();
        saved_params.retain(|&param| checkpoint.tensor(&weights_name(&self.spec().params[param])).is_some());
        self.set_weights(&saved_params, |part| {
            let param = part.param;
            let name = weights_name(param);
            let saved = saved_elements(checkpoint, param);
            fill(&stream, part.to, &mut staged, |out| match param.shape[..] {
                [_, cols] if saved < param.elements() => {
                    let matrix = grown.entry(param.index).or_insert_with(|| GrownMatrix::new(saved / cols, cols));
                    let read_old = |start: usize, out: &mut [f32]| checkpoint.read_f32(&name, start as u64, out);
                    part.runs().try_for_each(|run| matrix.read(run.in_tensor.start, &mut out[run.offsets], read_old))
                }
                _ => read_runs(checkpoint, &name, part.runs(), out),
            })
        })
    }

    /// What the checkpoint lacks of them starts anew.
    fn read_saved_states(&mut self, checkpoint: &format::Checkpoint, engine: &EngineState) -> Result<()> {
        let plan = self.plan();
        let views = self.executor.between_passes(Lane::Update)?;
        let stream = views.stream;
        let mut staged = Vec::new();
        for param in plan.spec.params.iter().filter(|param| !param.frozen) {
            let buffers = &plan.buffers[plan.layout.params[param.index].bucket];
            for (state, slice) in self.state_names.iter().zip(&buffers.states) {
                let Some(piece) = plan.layout.piece(param.index, &buffers.main.range()) else { continue };
                let Some(region) = slice.at(&piece) else { continue };
                let name = state_name(state, param);
                let is_saved = engine.has_state(param) && engine.optimizer_states.contains(state);
                let saved = if is_saved { saved_elements(checkpoint, param) } else { 0 };
                let boxes = &plan.layout.boxes[param.index];
                let start = piece.local.start;
                let old = boxes.count_before(saved).saturating_sub(start).min(region.len);
                write_in_fp32(plan, views, region.slice(0..old), |part, to| {
                    fill(stream, to, &mut staged, |out| {
                        read_runs(checkpoint, &name, boxes.runs(start + part.start..start + part.end), out)
                    })
                })?;
                if old == region.len {
                    continue;
                }
                let new = views.write(region.slice(old..region.len))?;
                if self.starts_from_weights(state) {
                    let weights = buffers.main.at(&piece.in_bucket).slice(old..region.len);
                    ops::convert(stream, views.read(weights)?, new, Write::Set)?;
                } else {
                    ops::fill(stream, new, 0.0)?;
                }
            }
        }
        stream.synchronize()
    }
}

/// Fewer than the parameter has, if it has new rows.
fn saved_elements(checkpoint: &format::Checkpoint, param: &ParamSpec) -> usize {
    checkpoint.tensor(&weights_name(param)).map_or(0, |saved| saved.shape.iter().product::<u64>() as usize)
}

fn read_runs(
    checkpoint: &format::Checkpoint,
    name: &str,
    runs: impl Iterator<Item = Run>,
    out: &mut [f32],
) -> Result<()> {
    let ranges = Vec::from_iter(runs.map(|run| run.in_tensor.start as u64..run.in_tensor.end as u64));
    checkpoint.read_f32_ranges(name, &ranges, out)
}

/// Rank 0 picks the checkpoint, since a live run may commit a newer one while the ranks look.
fn open_on_all(peers: &Peers, path: &Path) -> Result<format::Checkpoint> {
    let name: Option<OsString> = on_rank_zero(peers, "the choice of a checkpoint", || {
        format::find(path).map(|found| found.file_name().filter(|_| found != path).map(Into::into))
    })?;
    let opened = format::Checkpoint::open(name.map_or(path.to_owned(), |name| path.join(name)));
    let opened =
        opened.and_then(|found| if peers.rank() == 0 { found.check_sizes().map(|()| found) } else { Ok(found) });
    let checksum = opened.as_ref().map(|checkpoint| checkpoint.checksum().to_owned()).map_err(Clone::clone);
    let first_to_differ = |all: Vec<String>| all.iter().position(|checksum| *checksum != all[0]);
    match reduce_results(peers, "the opening of a checkpoint", checksum, first_to_differ)? {
        Some(rank) => Err(format::failure(format_args!(
            "ranks 0 and {rank} see different checkpoints at {}; load from a file system that all nodes share",
            path.display()
        ))),
        None => opened,
    }
}

/// Has `read` fill a contiguous fp32 view: on a CPU in place, and on a GPU through `staged`.
fn fill(
    stream: &Stream,
    to: View<'_>,
    staged: &mut Vec<f32>,
    read: impl FnOnce(&mut [f32]) -> Result<()>,
) -> Result<()> {
    if stream.cuda().is_some() {
        staged.resize(to.len(), 0.0);
        return read(staged).and_then(|()| stream.write(to, staged));
    }
    stream.synchronize()?;
    let to = to.host();
    // SAFETY: the engine is borrowed mutably, all its streams were idle when the load began, and the only one that has
    // been used since is idle again. So nothing else touches the view.
    read(unsafe { to.slice_mut() })
}
