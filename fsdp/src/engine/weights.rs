//! Setting weights. Each rank makes or loads only the elements that it keeps.

use std::ops::Range;

use flatshard_checkpoints::Fingerprint;
use flatshard_kernels::{DType, Result, Stream, View, Write, ensure, ops};

use super::Fsdp;
use super::memory::Views;
use super::source::{Source, Target, check_same_values};
use crate::boxes::{Boxes, Run};
use crate::layout::Piece;
use crate::plan::{Plan, Region};
use crate::spec::{Fill, ParamSpec};
use crate::{Lane, ParamId};

/// The most elements that pass through the host at once.
pub(super) const CHUNK: usize = 1 << 22;

/// Some of the elements that this rank keeps of a parameter's weights, or of one of its states.
pub(super) struct RangeToSet<'a> {
    pub(super) param: &'a ParamSpec,
    pub(super) boxes: &'a Boxes,
    pub(super) local: Range<usize>,
    /// In fp32, to be written on [`Lane::Update`].
    pub(super) to: View<'a>,
    /// Reads the values that they have until then.
    pub(super) current: &'a dyn Fn() -> Result<Vec<f32>>,
}

impl RangeToSet<'_> {
    pub(super) fn runs(&self) -> impl Iterator<Item = Run> {
        self.boxes.runs(self.local.clone())
    }

    /// Sets them from the values of the `whole` tensor.
    pub(super) fn pick_from(&self, stream: &Stream, whole: &[f32]) -> Result<()> {
        stream.write(self.to, &self.boxes.pick(whole, self.local.clone()))
    }
}

/// Where weights come from.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    Seed,
    Caller,
}

/// Has `fill` write each part of a region, given as a range of its elements, in fp32.
pub(super) fn write_in_fp32(
    plan: &Plan,
    views: Views<'_>,
    region: Region,
    mut fill: impl FnMut(Range<usize>, View<'_>) -> Result<()>,
) -> Result<()> {
    let is_staged = region.dtype != DType::F32;
    let chunk = if is_staged { plan.staging.len } else { CHUNK };
    for part in (0..region.len).step_by(chunk).map(|first| first..region.len.min(first + chunk)) {
        let to = views.write(region.slice(part.clone()))?;
        if is_staged {
            let wide = views.write(plan.staging.slice(0..part.len()))?;
            fill(part, wide)?;
            ops::convert(views.stream, wide, to, Write::Set)?;
        } else {
            fill(part, to)?;
        }
    }
    Ok(())
}

impl Fsdp {
    /// Replaces weights. `source` gets a parameter's name and a range of its elements, counted row by row, and fills the
    /// slice with them. Elements that it leaves alone keep their values, so it may pass over a parameter that it lacks.
    /// A value that is not finite is an error.
    ///
    /// Each rank is asked only for what it keeps. Ranks that keep the same elements must get the same values. Collective.
    pub fn load_weights(&mut self, source: impl FnMut(&str, Range<usize>, &mut [f32]) -> Result<()>) -> Result<()> {
        self.guarded(|fsdp| {
            let stream = fsdp.executor.stream(Lane::Update).clone();
            let mut source = Source::start(fsdp.own_world(), Target::Weights, source)?;
            fsdp.set_weights(&fsdp.all_params(), |part| source.set(&stream, part))?;
            source.finish()
        })
    }

    /// Replaces one parameter, with the same values on every rank. Collective.
    pub fn write_param(&mut self, param: ParamId, values: &[f32]) -> Result<()> {
        let (members, starts) = self.members_and_starts(param)?;
        let name = &self.spec().params[members[0]].name;
        let elements = starts[members.len()];
        ensure!(values.len() == elements, "{name} has {elements} elements, not {}", values.len());
        self.executor.check()?;
        check_same_values(self.own_world(), name, values)?;
        let stream = self.executor.stream(Lane::Update).clone();
        self.guarded(|fsdp| {
            members.iter().zip(starts).try_for_each(|(&member, start)| {
                fsdp.set_weights(&[member], |part| part.pick_from(&stream, &values[start..]))
            })
        })
    }

    pub(super) fn initialise(&mut self) -> Result<()> {
        let stream = self.executor.stream(Lane::Update).clone();
        let seed = self.plan().options.seed;
        let mut params = self.all_params();
        params.retain(|&param| self.spec().params[param].init.0 != Fill::Constant(0.0));
        self.fingerprint_first_values();
        self.write_weights(&params, Origin::Seed, |part| match part.param.init.0 {
            Fill::Constant(value) => ops::fill(&stream, part.to, value),
            Fill::Normal(deviation) => {
                let key = part.param.key(seed);
                part.runs().try_for_each(|run| {
                    ops::fill_normal(&stream, part.to.slice(run.offsets)?, key, run.in_tensor.start as u64, deviation)
                })
            }
        })
    }

    pub(super) fn all_params(&self) -> Vec<usize> {
        (0..self.spec().params.len()).collect()
    }

    /// Has `fill` write each range that this rank keeps of these parameters.
    /// The compute weights follow: this rank's part at once, and the other ranks' copies before the next pass.
    pub(super) fn set_weights(
        &mut self,
        params: &[usize],
        fill: impl FnMut(RangeToSet<'_>) -> Result<()>,
    ) -> Result<()> {
        self.write_weights(params, Origin::Caller, fill)
    }

    fn write_weights(
        &mut self,
        params: &[usize],
        origin: Origin,
        mut fill: impl FnMut(RangeToSet<'_>) -> Result<()>,
    ) -> Result<()> {
        self.executor.check_between_passes()?;
        self.saver.wait_for_offloaded();
        self.executor.stale = true;
        let plan = &self.executor.plan;
        // Random values are as good rounded. An engine that trains nothing has nothing to save that its source lacks.
        let keeps_unrounded = origin == Origin::Caller && plan.spec.params.iter().any(|param| !param.frozen);
        let views = self.executor.between_passes(Lane::Update)?;
        let stream = views.stream;
        for &param in params {
            let buffers = &plan.buffers[plan.layout.params[param].bucket];
            let unrounded = self.unrounded.remove(&param).unwrap_or_default();
            let spec = &plan.spec.params[param];
            let boxes = &plan.layout.boxes[param];
            let mut fingerprint = self.fingerprints.get_mut(&param).filter(|_| origin == Origin::Caller);
            if let Some(fingerprint) = &mut fingerprint {
                **fingerprint = Fingerprint::default();
                self.base_is_loaded = true;
            }
            let Some(piece) = plan.layout.piece(param, &buffers.main.range()) else { continue };
            let owned = plan.owned_piece(param).map_or(0..0, |owned| owned.local);
            let mut given = Vec::new();
            let main = buffers.main.at(&piece.in_bucket);
            write_in_fp32(plan, views, main, |part, to| {
                let range = piece.local.start + part.start..piece.local.start + part.end;
                let kept = range.start.max(owned.start)..range.end.min(owned.end);
                let current = || {
                    let mut values = views.read_floats(main.slice(part.clone()))?;
                    if !unrounded.is_empty() {
                        for index in kept.clone() {
                            values[index - range.start] = unrounded[index - owned.start];
                        }
                    }
                    Ok(values)
                };
                fill(RangeToSet { param: spec, boxes, local: range.clone(), to, current: &current })?;
                let is_rounded = keeps_unrounded && main.dtype != DType::F32;
                if kept.is_empty() || (fingerprint.is_none() && !is_rounded) {
                    return Ok(());
                }
                let values = stream.read::<f32>(to.slice(kept.start - range.start..kept.end - range.start)?)?;
                match &mut fingerprint {
                    Some(sum) => {
                        for run in boxes.runs(kept) {
                            sum.add(run.in_tensor.start, &values[run.offsets]);
                        }
                    }
                    None => given.extend(values),
                }
                Ok(())
            })?;
            if given.iter().any(|&value| main.dtype.round(value).to_bits() != value.to_bits()) {
                self.unrounded.insert(param, given.into());
            }
            self.copy_main_weights(&piece, views)?;
        }
        stream.synchronize()
    }

    /// To the compute weights, and to each state that starts as a copy of them and has had no update yet.
    fn copy_main_weights(&self, piece: &Piece, views: Views<'_>) -> Result<()> {
        let buffers = &self.plan().buffers[piece.bucket];
        let main = views.read(buffers.main.at(&piece.in_bucket))?;
        if let Some(rounded) = buffers.rounded(&piece.in_bucket) {
            ops::convert(views.stream, main, views.write(rounded)?, Write::Set)?;
        }
        let is_trained = !self.spec().params[piece.param].frozen;
        for (name, state) in self.state_names.iter().zip(&buffers.states) {
            let follows = is_trained && self.new_states.contains(name) && self.starts_from_weights(name);
            if follows && let Some(state) = state.at(piece) {
                ops::convert(views.stream, main, views.write(state)?, Write::Set)?;
            }
        }
        Ok(())
    }

    /// The parameters behind an id, and where each starts when they are joined; last, their total.
    pub(super) fn members_and_starts(&self, param: ParamId) -> Result<(Vec<usize>, Vec<usize>)> {
        let members = self.spec().members(param)?;
        let mut starts = vec![0];
        for &member in members {
            starts.push(starts[starts.len() - 1] + self.spec().params[member].elements());
        }
        Ok((members.to_vec(), starts))
    }
}
