//! Whole parameters in and out. Each rank makes or loads only the elements that it keeps.

use std::ops::Range;

use flatshard_kernels::{DType, Error, ErrorKind, Result, View, Write, bf16, ensure, f16, ops};

use super::perturbation::mix;
use super::{Fsdp, owned_piece};
use crate::layout::Piece;
use crate::mesh::Cut;
use crate::plan::Region;
use crate::spec::{Fill, ParamSpec};
use crate::{Lane, ParamId};

/// The most elements that pass through the host at once.
pub(super) const CHUNK: usize = 1 << 22;

impl Fsdp {
    /// Replaces all weights. `source` gets a parameter's name and a range of its elements, counted row by row, and fills
    /// the slice with them. Each rank is asked only for what it keeps. Collective.
    pub fn load_weights(&mut self, mut source: impl FnMut(&str, Range<usize>, &mut [f32]) -> Result<()>) -> Result<()> {
        self.guarded(|fsdp| {
            let (stream, mut values) = (fsdp.executor.stream(Lane::Update).clone(), Vec::new());
            let world = fsdp.world().clone();
            world.exchange("loading weights", &[])?;
            fsdp.set_weights(&fsdp.all_params(), |param, range, to| {
                values.resize(range.len(), 0.0);
                let busy = world.busy("reading weights");
                source(&param.name, range, &mut values)?;
                drop(busy);
                stream.write(to, &values)?;
                // A CPU stream keeps a copy of all that it has not written yet.
                if stream.cuda_handle().is_none() { stream.synchronize() } else { Ok(()) }
            })
        })
    }

    /// Replaces one parameter, with the same values on every rank. Collective.
    pub fn write_param(&mut self, param: ParamId, values: &[f32]) -> Result<()> {
        let (members, starts) = self.members_and_starts(param)?;
        let (name, elements) = (&self.spec().params[members[0]].name, starts[members.len()]);
        ensure!(values.len() == elements, "{name} has {elements} elements, not {}", values.len());
        self.executor.check()?;
        // Each rank keeps only its own part, so values that differ would be mixed in silence.
        let digest = values.iter().fold(0, |digest, value| mix(digest ^ u64::from(value.to_bits())));
        let digests = self.world().exchange(&format!("writing {name}"), &digest.to_le_bytes())?;
        if let Some(rank) = digests.iter().position(|digest| *digest != digests[0]) {
            let message = format!("ranks 0 and {rank} write different values to {name}: give all the whole parameter");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let stream = self.executor.stream(Lane::Update).clone();
        self.guarded(|fsdp| {
            members.iter().zip(starts).try_for_each(|(&member, start)| {
                fsdp.set_weights(&[member], |_, range, to| stream.write(to, &values[start..][range]))
            })
        })
    }

    /// One parameter's main weights, whole, on every rank. Collective.
    pub fn read_param(&self, param: ParamId) -> Result<Vec<f32>> {
        self.gather(param, |piece| Some(self.plan().buffers[piece.bucket].main.at(&piece.in_bucket)))
    }

    /// One parameter's `main_grad` from the last training step, whole, on every rank: the sum over all micro-batches,
    /// not yet divided by the token count or the loss scale. Collective.
    pub fn read_main_grad(&self, param: ParamId) -> Result<Vec<f32>> {
        self.gather(param, |piece| self.plan().buffers[piece.bucket].grad.map(|grad| grad.at(&piece.in_bucket)))
    }

    /// The optimizer's state of this name for one parameter, whole, on every rank. Collective.
    pub fn read_state(&self, param: ParamId, name: &str) -> Result<Vec<f32>> {
        let known = &self.state_names;
        let index = known.iter().position(|known| known == name);
        let index =
            index.ok_or_else(|| Error::invalid(format_args!("the optimizer has no {name:?}, only {known:?}")))?;
        self.gather(param, |piece| Some(self.plan().buffers[piece.bucket].states.get(index)?.at(&piece.in_bucket)))
    }

    pub(super) fn initialise(&mut self) -> Result<()> {
        let (stream, seed) = (self.executor.stream(Lane::Update).clone(), self.plan().options.seed);
        let mut params = self.all_params();
        params.retain(|&param| self.spec().params[param].init.0 != Fill::Constant(0.0));
        // Random values are as good rounded.
        self.write_weights(&params, false, |param, range, to| match param.init.0 {
            Fill::Constant(value) => ops::fill(&stream, to, value),
            Fill::Normal(deviation) => {
                let key = param.name.bytes().fold(mix(seed), |key, byte| mix(key ^ u64::from(byte)));
                ops::fill_normal(&stream, to, key, range.start as u64, deviation)
            }
        })
    }

    pub(crate) fn all_params(&self) -> Vec<usize> {
        (0..self.spec().params.len()).collect()
    }

    /// Has `fill` write, on [`Lane::Update`], an fp32 view of each range that this rank keeps of these parameters.
    /// The compute weights follow: this rank's part at once, and the other ranks' copies before the next pass.
    pub(crate) fn set_weights(
        &mut self,
        params: &[usize],
        fill: impl FnMut(&ParamSpec, Range<usize>, View<'_>) -> Result<()>,
    ) -> Result<()> {
        // An engine that trains nothing has nothing to save that its source does not hold.
        let trains = self.spec().params.iter().any(|param| !param.frozen);
        self.write_weights(params, trains, fill)
    }

    fn write_weights(
        &mut self,
        params: &[usize],
        keeps_unrounded: bool,
        mut fill: impl FnMut(&ParamSpec, Range<usize>, View<'_>) -> Result<()>,
    ) -> Result<()> {
        self.executor.check_between_passes()?;
        self.executor.stale = true;
        let (executor, plan) = (&self.executor, &self.executor.plan);
        let stream = executor.stream(Lane::Update);
        for &param in params {
            let buffers = &plan.buffers[plan.layout.params[param].bucket];
            self.unrounded.remove(&param);
            let Some(piece) = plan.layout.piece(param, &buffers.main.range()) else { continue };
            let owned = owned_piece(plan, param).map_or(0..0, |owned| owned.in_param);
            let mut given = Vec::new();
            let (main, staged) = (buffers.main.at(&piece.in_bucket), buffers.main.region.dtype != DType::F32);
            let chunk = if staged { plan.staging.len } else { CHUNK };
            for part in (0..main.len).step_by(chunk).map(|first| first..main.len.min(first + chunk)) {
                let to = if staged { plan.staging.slice(0..part.len()) } else { main.slice(part.clone()) };
                let range = piece.in_param.start + part.start..piece.in_param.start + part.end;
                fill(&plan.spec.params[param], range.clone(), executor.view(to)?)?;
                let kept = range.start.max(owned.start)..range.end.min(owned.end);
                if staged && keeps_unrounded && !kept.is_empty() {
                    let kept = to.slice(kept.start - range.start..kept.end - range.start);
                    given.extend(stream.read::<f32>(executor.view(kept)?)?);
                }
                if staged {
                    ops::convert(stream, executor.view(to)?, executor.view(main.slice(part))?, Write::Set)?;
                }
            }
            if given.iter().any(|&value| main.dtype.round(value).to_bits() != value.to_bits()) {
                self.unrounded.insert(param, given.into());
            }
            if let Some(rounded) = buffers.rounded(&piece.in_bucket) {
                ops::convert(stream, executor.view(main)?, executor.view(rounded)?, Write::Set)?;
            }
        }
        stream.synchronize()
    }

    /// The parameters behind an id, and where each starts when they are joined; last, their total.
    fn members_and_starts(&self, param: ParamId) -> Result<(Vec<usize>, Vec<usize>)> {
        let (members, mut starts) = (self.spec().members(param)?, vec![0]);
        members
            .iter()
            .for_each(|&member| starts.push(starts[starts.len() - 1] + self.spec().params[member].elements()));
        Ok((members.to_vec(), starts))
    }

    /// Collects the owners' pieces through the host. Where `locate` finds none, the result is zero.
    fn gather(&self, param: ParamId, locate: impl Fn(&Piece) -> Option<Region>) -> Result<Vec<f32>> {
        self.executor.check().and(self.executor.check_between_passes())?;
        let (plan, (members, starts)) = (self.plan(), self.members_and_starts(param)?);
        let mut whole = vec![0.0; starts[members.len()]];
        for (&member, start) in members.iter().zip(starts) {
            let (spec, bucket) = (&plan.spec.params[member], plan.layout.params[member].bucket);
            let piece = plan.layout.piece(member, &plan.range(bucket, Cut::Owned));
            let mine = piece.and_then(|piece| Some((locate(&piece)?, piece.in_param)));
            for first in (0..spec.elements()).step_by(CHUNK) {
                let mut message = Vec::new();
                if let Some((region, held)) = &mine {
                    let part = held.start.max(first)..held.end.min(first + CHUNK);
                    if !part.is_empty() {
                        let values = self.read_floats(region.slice(part.start - held.start..part.end - held.start))?;
                        message.extend((part.start as u64).to_le_bytes());
                        message.extend(values.iter().flat_map(|value| value.to_le_bytes()));
                    }
                }
                let messages = self.world().exchange(&format!("reading {}", spec.name), &message)?;
                for (offset, values) in messages.iter().filter_map(|message| message.split_first_chunk()) {
                    let places = whole.iter_mut().skip(start + u64::from_le_bytes(*offset) as usize);
                    places.zip(values.as_chunks().0).for_each(|(place, value)| *place = f32::from_le_bytes(*value));
                }
            }
        }
        Ok(whole)
    }

    pub(super) fn read_floats(&self, region: Region) -> Result<Vec<f32>> {
        let (stream, view) = (self.executor.stream(Lane::Update), self.executor.view(region)?);
        Ok(match region.dtype {
            DType::BF16 => stream.read(view)?.into_iter().map(bf16::to_f32).collect(),
            DType::F16 => stream.read(view)?.into_iter().map(f16::to_f32).collect(),
            _ => stream.read(view)?,
        })
    }
}
