//! Setting optimizer state. Each rank writes only the elements that it keeps.

use std::ops::Range;

use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::{Error, ErrorKind, Result, ensure};

use super::Fsdp;
use super::source::{Source, Target, check_same_values};
use super::weights::{RangeToSet, write_in_fp32};
use crate::{Lane, ParamId, StateInit};

/// Far above any real run, and below a count that has wrapped around.
const MAX_STEP_COUNT: u64 = 1 << 53;

impl Fsdp {
    /// Replaces the optimizer's state of this name, as [`load_weights`](Self::load_weights) replaces weights. `source` is
    /// not asked for parameters that lack it, and a NaN is an error. Collective.
    ///
    /// To carry over a state of AdamW, also [write the step counts](Self::write_step_count).
    pub fn load_state(
        &mut self,
        name: &str,
        source: impl FnMut(&str, Range<usize>, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        let state = self.state_index(name)?;
        self.guarded(|fsdp| {
            let stream = fsdp.executor.stream(Lane::Update).clone();
            let mut source = Source::start(fsdp.own_world(), Target::State(name), source)?;
            fsdp.set_state(state, &fsdp.all_params(), |part| source.set(&stream, part))?;
            source.finish()
        })
    }

    /// Replaces the optimizer's state of this name for one parameter, with the same values on every rank. Collective.
    pub fn write_state(&mut self, param: ParamId, name: &str, values: &[f32]) -> Result<()> {
        let state = self.state_index(name)?;
        let (members, starts) = self.members_and_starts(param)?;
        let param_name = self.name_if_trained(&members)?;
        self.executor.check()?;
        // First, so that all ranks find the same fault in the values.
        check_same_values(self.own_world(), &format!("the {name} of {param_name}"), values)?;
        let elements = starts[members.len()];
        ensure!(values.len() == elements, "{param_name} has {elements} elements, not {}", values.len());
        Target::State(name).check(param_name, 0, values)?;
        let stream = self.executor.stream(Lane::Update).clone();
        self.guarded(|fsdp| {
            members.iter().zip(starts).try_for_each(|(&member, start)| {
                fsdp.set_state(state, &[member], |part| part.pick_from(&stream, &values[start..]))
            })
        })
    }

    /// How many updates a parameter has had: PyTorch's `state["step"]`, from which AdamW takes its bias correction. Steps
    /// that were skipped, or gave it no gradient, do not count.
    pub fn read_step_count(&self, param: ParamId) -> Result<u64> {
        let members = self.spec().members(param)?;
        let mut trained = members.iter().filter(|&&member| !self.spec().params[member].frozen);
        let Some(&first) = trained.next() else { return Ok(0) };
        if let Some(&other) = trained.find(|&&other| self.updates[other] != self.updates[first]) {
            let [first, other] = [first, other].map(|member| &self.spec().params[member].name);
            return Err(Error::invalid(format_args!("{first} and {other} have different step counts: ask for each")));
        }
        Ok(self.updates[first])
    }

    /// Sets [that count](Self::read_step_count), to the same on every rank. [`steps`](Self::steps) stays. Collective.
    pub fn write_step_count(&mut self, param: ParamId, count: u64) -> Result<()> {
        let members = self.spec().members(param)?.to_vec();
        let name = self.name_if_trained(&members)?;
        self.executor.check()?;
        let what = format!("the step count of {name}");
        let odd_rank = self.own_world().reduce(&what, &count, |all| all.iter().position(|&other| other != all[0]))?;
        if let Some(rank) = odd_rank {
            let message = format!("ranks 0 and {rank} write different step counts to {name}: give all the same");
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        ensure!(count <= MAX_STEP_COUNT, "{what} is {count}, and the limit is 2^53: check where it comes from");
        for member in members {
            self.updates[member] = count;
        }
        Ok(())
    }

    pub(super) fn state_index(&self, name: &str) -> Result<usize> {
        let known = &self.state_names;
        let index = known.iter().position(|known| known == name);
        index.ok_or_else(|| Error::invalid(format_args!("the optimizer has no {name:?}, only {known:?}")))
    }

    pub(super) fn starts_from_weights(&self, state: &str) -> bool {
        self.optional_states.get(state) == Some(&StateInit::Weights)
    }

    fn name_if_trained(&self, members: &[usize]) -> Result<&str> {
        let params = &self.spec().params;
        let name = &params[members[0]].name;
        let is_trained = members.iter().any(|&member| !params[member].frozen);
        ensure!(is_trained, "{name} is frozen, so it has no optimizer state: leave it out");
        Ok(name)
    }

    /// Has `fill` write each range that this rank keeps of one state of these parameters, but for frozen ones.
    fn set_state(
        &mut self,
        state: usize,
        params: &[usize],
        mut fill: impl FnMut(RangeToSet<'_>) -> Result<()>,
    ) -> Result<()> {
        self.new_states.remove(&self.state_names[state]);
        self.saver.wait_for_offloaded();
        let plan = &self.executor.plan;
        let views = self.executor.between_passes(Lane::Update)?;
        for param in params.iter().map(|&param| &plan.spec.params[param]).filter(|param| !param.frozen) {
            let buffers = &plan.buffers[plan.layout.params[param.index].bucket];
            let Some(piece) = plan.layout.piece(param.index, &buffers.main.range()) else { continue };
            let Some(kept) = buffers.states[state].at(&piece) else { continue };
            write_in_fp32(plan, views, kept, |part, to| {
                let current = || views.read_floats(kept.slice(part.clone()));
                let local = piece.local.start + part.start..piece.local.start + part.end;
                fill(RangeToSet { param, boxes: &plan.layout.boxes[param.index], local, to, current: &current })
            })?;
        }
        views.stream.synchronize()
    }
}
