//! Setting weights. Each rank makes or loads only the elements that it keeps.

use std::ops::Range;

use flatshard_kernels::{DType, Result, Stream, View, Write, ensure, ops};

use super::Fsdp;
use super::perturbation::mix;
use super::source::{Source, Target, check_same_values};
use crate::boxes::{Boxes, Run};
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
        // Random values are as good rounded.
        self.write_weights(&params, false, |part| match part.param.init.0 {
            Fill::Constant(value) => ops::fill(&stream, part.to, value),
            Fill::Normal(deviation) => {
                let key = part.param.name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte)));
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
        // An engine that trains nothing has nothing to save that its source does not hold.
        let trains = self.spec().params.iter().any(|param| !param.frozen);
        self.write_weights(params, trains, fill)
    }

    fn write_weights(
        &mut self,
        params: &[usize],
        keeps_unrounded: bool,
        mut fill: impl FnMut(RangeToSet<'_>) -> Result<()>,
    ) -> Result<()> {
        self.executor.check_between_passes()?;
        self.executor.stale = true;
        let plan = &self.executor.plan;
        let views = self.executor.between_passes(Lane::Update)?;
        let stream = views.stream;
        for &param in params {
            let buffers = &plan.buffers[plan.layout.params[param].bucket];
            let unrounded = self.unrounded.remove(&param).unwrap_or_default();
            let Some(piece) = plan.layout.piece(param, &buffers.main.range()) else { continue };
            let owned = plan.owned_piece(param).map_or(0..0, |owned| owned.local);
            let mut given = Vec::new();
            let main = buffers.main.at(&piece.in_bucket);
            let staged = buffers.main.region.dtype != DType::F32;
            let chunk = if staged { plan.staging.len } else { CHUNK };
            for part in (0..main.len).step_by(chunk).map(|first| first..main.len.min(first + chunk)) {
                let to = if staged { plan.staging.slice(0..part.len()) } else { main.slice(part.clone()) };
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
                let spec = &plan.spec.params[param];
                let boxes = &plan.layout.boxes[param];
                fill(RangeToSet { param: spec, boxes, local: range.clone(), to: views.write(to)?, current: &current })?;
                if staged && keeps_unrounded && !kept.is_empty() {
                    let kept = to.slice(kept.start - range.start..kept.end - range.start);
                    given.extend(stream.read::<f32>(views.read(kept)?)?);
                }
                if staged {
                    ops::convert(stream, views.read(to)?, views.write(main.slice(part))?, Write::Set)?;
                }
            }
            if given.iter().any(|&value| main.dtype.round(value).to_bits() != value.to_bits()) {
                self.unrounded.insert(param, given.into());
            }
            if let Some(rounded) = buffers.rounded(&piece.in_bucket) {
                ops::convert(stream, views.read(main)?, views.write(rounded)?, Write::Set)?;
            }
            for (name, state) in self.state_names.iter().zip(&buffers.states) {
                if self.new_states.contains(name) && self.starts_from_weights(name) && !plan.spec.params[param].frozen {
                    ops::convert(stream, views.read(main)?, views.write(state.at(&piece.in_bucket))?, Write::Set)?;
                }
            }
        }
        stream.synchronize()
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
