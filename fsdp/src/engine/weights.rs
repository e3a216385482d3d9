//! Setting weights. Each rank makes or loads only the elements that it keeps.

use std::ops::Range;

use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::{DType, Error, ErrorKind, Result, View, Write, ensure, ops};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::Fsdp;
use super::perturbation::mix;
use crate::spec::{Fill, ParamSpec};
use crate::{Lane, ParamId};

/// The most elements that pass through the host at once.
pub(super) const CHUNK: usize = 1 << 22;

/// A NaN that no arithmetic or conversion gives. It marks what a source of weights has not written.
const UNFILLED: u32 = 0x7fd5_a7e1;

/// Some of the elements that this rank keeps of a parameter.
pub(crate) struct WeightsToSet<'a> {
    pub(crate) param: &'a ParamSpec,
    pub(crate) range: Range<usize>,
    /// In fp32, to be written on [`Lane::Update`].
    pub(crate) to: View<'a>,
    /// Reads the values that they have until then.
    current: &'a dyn Fn() -> Result<Vec<f32>>,
}

impl Fsdp {
    /// Replaces weights. `source` gets a parameter's name and a range of its elements, counted row by row, and fills the
    /// slice with them. Elements that it leaves alone keep their values, so it may pass over a parameter that it lacks.
    /// A value that is not finite is an error.
    ///
    /// Each rank is asked only for what it keeps. Ranks that keep the same elements must get the same values. Collective.
    pub fn load_weights(&mut self, mut source: impl FnMut(&str, Range<usize>, &mut [f32]) -> Result<()>) -> Result<()> {
        self.guarded(|fsdp| {
            let stream = fsdp.executor.stream(Lane::Update).clone();
            let world = fsdp.own_world().clone();
            world.barrier("loading weights")?;
            let forbidden = world.forbid_communication("the source of `load_weights`");
            let mut values = Vec::new();
            let mut ranges_digest = 0;
            let mut values_digest = 0;
            fsdp.set_weights(&fsdp.all_params(), |WeightsToSet { param, range, to, current }| {
                values.clear();
                values.resize(range.len(), f32::from_bits(UNFILLED));
                let busy = world.busy("reading weights");
                source(&param.name, range.clone(), &mut values)?;
                drop(busy);
                values_digest = digest(values_digest, &values);
                // `UNFILLED` is a NaN, so one pass shows that a source has filled all, and rightly.
                if values.iter().any(|value| !value.is_finite()) {
                    check_finite(&param.name, range.start, &values)?;
                    let unfilled = values.iter_mut().zip(current()?).filter(|(value, _)| value.to_bits() == UNFILLED);
                    for (value, current) in unfilled {
                        *value = current;
                    }
                }
                ranges_digest =
                    [param.index, range.start, range.end].iter().fold(ranges_digest, |sum, &n| mix(sum ^ n as u64));
                stream.write(to, &values)?;
                // A CPU stream keeps a copy of all that it has not written yet.
                if stream.cuda_handle().is_none() { stream.synchronize() } else { Ok(()) }
            })?;
            drop(forbidden);
            let pair =
                world.reduce_in_team("the loaded weights", ranges_digest.into(), &values_digest, first_to_differ)?;
            let pair =
                world.reduce("the check of the loaded weights", &pair, |all| all.into_iter().flatten().next())?;
            let Some((first, second)) = pair else { return Ok(()) };
            let message = format!("ranks {first} and {second} loaded different weights: give all the same source");
            Err(Error::new(ErrorKind::Mismatch, message))
        })
    }

    /// Replaces one parameter, with the same values on every rank. Collective.
    pub fn write_param(&mut self, param: ParamId, values: &[f32]) -> Result<()> {
        let (members, starts) = self.members_and_starts(param)?;
        let name = &self.spec().params[members[0]].name;
        let elements = starts[members.len()];
        ensure!(values.len() == elements, "{name} has {elements} elements, not {}", values.len());
        self.executor.check()?;
        // Each rank keeps only its own part, so values that differ would be mixed in silence.
        let what = format!("writing {name}");
        if let Some((first, second)) = self.own_world().reduce_in_team(&what, 0, &digest(0, values), first_to_differ)? {
            let message =
                format!("ranks {first} and {second} write different values to {name}: give all the whole parameter");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        let stream = self.executor.stream(Lane::Update).clone();
        self.guarded(|fsdp| {
            members.iter().zip(starts).try_for_each(|(&member, start)| {
                fsdp.set_weights(&[member], |part| stream.write(part.to, &values[start..][part.range]))
            })
        })
    }

    pub(super) fn initialise(&mut self) -> Result<()> {
        let stream = self.executor.stream(Lane::Update).clone();
        let seed = self.plan().options.seed;
        let mut params = self.all_params();
        params.retain(|&param| self.spec().params[param].init.0 != Fill::Constant(0.0));
        // Random values are as good rounded.
        self.write_weights(&params, false, |WeightsToSet { param, range, to, .. }| match param.init.0 {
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

    /// Has `fill` write each range that this rank keeps of these parameters.
    /// The compute weights follow: this rank's part at once, and the other ranks' copies before the next pass.
    pub(crate) fn set_weights(
        &mut self,
        params: &[usize],
        fill: impl FnMut(WeightsToSet<'_>) -> Result<()>,
    ) -> Result<()> {
        // An engine that trains nothing has nothing to save that its source does not hold.
        let trains = self.spec().params.iter().any(|param| !param.frozen);
        self.write_weights(params, trains, fill)
    }

    fn write_weights(
        &mut self,
        params: &[usize],
        keeps_unrounded: bool,
        mut fill: impl FnMut(WeightsToSet<'_>) -> Result<()>,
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
            let owned = plan.owned_piece(param).map_or(0..0, |owned| owned.in_param);
            let mut given = Vec::new();
            let main = buffers.main.at(&piece.in_bucket);
            let staged = buffers.main.region.dtype != DType::F32;
            let chunk = if staged { plan.staging.len } else { CHUNK };
            for part in (0..main.len).step_by(chunk).map(|first| first..main.len.min(first + chunk)) {
                let to = if staged { plan.staging.slice(0..part.len()) } else { main.slice(part.clone()) };
                let range = piece.in_param.start + part.start..piece.in_param.start + part.end;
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
                fill(WeightsToSet { param: spec, range: range.clone(), to: views.write(to)?, current: &current })?;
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

/// Of the values that a source has filled in, which begin at the parameter's element `start`.
fn check_finite(name: &str, start: usize, values: &[f32]) -> Result<()> {
    let is_bad = |value: &f32| !value.is_finite() && value.to_bits() != UNFILLED;
    let Some(at) = values.iter().position(is_bad) else { return Ok(()) };
    Err(Error::invalid(format_args!(
        "{name} is {} at element {}, and weights must be finite; check the file that they come from",
        values[at],
        start + at
    )))
}

fn digest(earlier: u64, values: &[f32]) -> u64 {
    xxh3_64_with_seed(bytemuck::cast_slice(values), earlier)
}

/// The first rank, and the first with another digest.
fn first_to_differ(digests: Vec<(usize, u64)>) -> Option<(usize, usize)> {
    let (first, expected) = digests[0];
    digests.iter().find(|(_, digest)| *digest != expected).map(|&(other, _)| (first, other))
}
