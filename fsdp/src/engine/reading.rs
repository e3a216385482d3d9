//! Whole parameters, put together from their owners' pieces.

use std::borrow::Cow;

use flatshard_kernels::Result;

use super::Fsdp;
use super::executor::Executor;
use super::memory::Views;
use crate::layout::Piece;
use crate::mesh::Axis;
use crate::plan::Region;
use crate::{Lane, ParamId};

/// Where a rank has its piece of what is read.
enum Part<'a> {
    OnDevice(Region),
    OnHost(&'a [f32]),
    Zeros,
}

impl Fsdp {
    /// One parameter's main weights, whole, on every rank. Collective.
    pub fn read_param(&self, param: ParamId) -> Result<Vec<f32>> {
        self.gather("the weights", param, |piece| Part::OnDevice(self.main_weights(piece)))
    }

    /// The same as a checkpoint holds it. That differs for a frozen parameter, which has no main weights: `read_param`
    /// gives it rounded to the compute type, and this as it was loaded, if the engine trains any other. Collective.
    pub fn read_unrounded_param(&self, param: ParamId) -> Result<Vec<f32>> {
        self.gather("the weights", param, |piece| match self.unrounded.get(&piece.param) {
            Some(values) => Part::OnHost(values),
            None => Part::OnDevice(self.main_weights(piece)),
        })
    }

    /// One parameter's `main_grad` from the last training step, whole, on every rank: the sum over all micro-batches,
    /// not yet divided by the token count or the loss scale. Collective.
    pub fn read_main_grad(&self, param: ParamId) -> Result<Vec<f32>> {
        self.gather("the gradient", param, |piece| {
            self.plan().buffers[piece.bucket].grad.map_or(Part::Zeros, |grad| Part::OnDevice(grad.at(&piece.in_bucket)))
        })
    }

    /// The optimizer's state of this name for one parameter, whole, on every rank. Collective.
    ///
    /// A frozen parameter has none, and gives what the state would start as: zeros, or for an average its weights. One
    /// that the optimizer gives [no such state](crate::Optimizer::has_state) gives zeros too.
    pub fn read_state(&self, param: ParamId, name: &str) -> Result<Vec<f32>> {
        let index = self.state_index(name)?;
        self.gather(name, param, |piece| {
            let buffers = &self.plan().buffers[piece.bucket];
            let is_its_weights = self.spec().params[piece.param].frozen && self.starts_from_weights(name);
            let state = buffers.states.get(index).and_then(|state| state.at(piece));
            let region = if is_its_weights { Some(self.main_weights(piece)) } else { state };
            region.map_or(Part::Zeros, Part::OnDevice)
        })
    }

    fn main_weights(&self, piece: &Piece) -> Region {
        self.plan().buffers[piece.bucket].main.at(&piece.in_bucket)
    }

    fn gather<'a>(&self, what: &str, param: ParamId, locate: impl Fn(&Piece) -> Part<'a>) -> Result<Vec<f32>> {
        self.executor.check()?;
        let views = self.executor.between_passes(Lane::Update)?;
        let plan = self.plan();
        let (members, starts) = self.members_and_starts(param)?;
        let mut whole = vec![0.0; starts[members.len()]];
        let what = format!("{what} of {}", plan.spec.params[members[0]].name);
        self.own_world().barrier(&format!("reading {what} ({} elements)", whole.len()))?;

        let mut read = || {
            for (&member, start) in members.iter().zip(&starts) {
                let Some(piece) = plan.owned_piece(member) else { continue };
                let values = match locate(&piece) {
                    Part::OnDevice(region) => Cow::Owned(views.read_floats(region)?),
                    Part::OnHost(values) => Cow::Borrowed(values),
                    Part::Zeros => continue,
                };
                for run in plan.layout.boxes[member].runs(piece.local) {
                    whole[*start..][run.in_tensor].copy_from_slice(&values[run.offsets]);
                }
            }
            self.executor.fill_in_from_other_ranks(views, &mut whole, &what)
        };
        read().map_err(|error| self.executor.abort(error))?;
        Ok(whole)
    }
}

impl Executor {
    /// Each element is zero on all ranks but its owner. So a sum of the bits, as integers, gives every rank the owner's.
    fn fill_in_from_other_ranks(&self, views: Views<'_>, values: &mut [f32], what: &str) -> Result<()> {
        let readout = self.plan.readout;
        if readout.len == 0 {
            return Ok(());
        }
        let stream = views.stream;
        let everyone = &self.groups[&Axis::WORLD];
        for chunk in values.chunks_mut(2 * readout.len) {
            let mut words = vec![0i64; chunk.len().div_ceil(2)];
            bytemuck::cast_slice_mut(&mut words)[..chunk.len()].copy_from_slice(chunk);
            let buffer = views.write(readout.slice(0..words.len()))?;
            stream.write(buffer, &words)?;
            everyone.all_reduce(stream, buffer, what)?;
            let sums: Vec<i64> = stream.read(buffer)?;
            chunk.copy_from_slice(&bytemuck::cast_slice(&sums)[..chunk.len()]);
        }
        Ok(())
    }
}
