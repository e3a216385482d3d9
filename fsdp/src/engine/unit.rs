//! What the caller's code can do during a visit. Everything borrows from the visit, so nothing outlives its bucket.

use std::fmt;
use std::ops::Deref;

use flatshard_kernels::{DType, Error, Result, Stream, View, ensure, ops};

use super::executor::Executor;
use super::fp8;
use super::main_grad::{MainGrad, Target};
use super::memory::Views;
use super::process_group::ProcessGroup;
use crate::layout::ParamInfo;
use crate::mesh::ParamKind;
use crate::plan::{BucketUse, Region, VisitPlan, totals};
use crate::{DeviceMesh, MeshAxis, ParamId, Plan};

/// A unit whose weights are gathered.
pub struct Unit<'a> {
    pub(super) executor: &'a Executor,
    pub(super) views: Views<'a>,
    pub(super) planned: &'a VisitPlan,
}

impl Unit<'_> {
    /// The stream on which all of the visit's work must be queued.
    pub fn stream(&self) -> &Stream {
        self.views.stream
    }

    /// A parameter's compute weights, read-only, as a matrix whose columns are its last dimension. If it is
    /// [split](crate::ModelSpec::split) or holds experts, that is this rank's share.
    pub fn weight(&self, param: ParamId) -> Result<View<'_>> {
        let plan = &self.executor.plan;
        let used = self.find(&self.planned.weights, param, "weights")?;
        lend_weight(self.views, plan.weights(used), plan.param_info(param)?)
    }

    /// The scale of a [weight](Self::weight) that is in FP8, for [`View::scaled`]. `None` for any other. For
    /// [experts](crate::ModelSpec::experts) it is a column, with a row for each of this rank's,
    /// unless they are padded or adjacent to others.
    pub fn weight_scale(&self, param: ParamId) -> Result<Option<View<'_>>> {
        let plan = &self.executor.plan;
        fp8::lend_scale(plan, self.views, plan.param_info(param)?)
    }

    /// The transpose of a [weight](Self::weight) that is in FP8, with the same scale: a GPU multiplies FP8 only as
    /// `a · bᵀ`. It is written to the start of `buffer`, which is contiguous and of the weight's type, unless the engine
    /// has kept one. It does so for a weight that is not sharded, until the next update.
    pub fn transposed_weight<'v>(&'v self, param: ParamId, buffer: View<'v>) -> Result<View<'v>> {
        let weight = self.weight(param)?;
        let name = self.name(param);
        ensure!(weight.dtype() == DType::F8E4M3, "{name} is {weight:?}, not FP8: multiply by `weight.t()` instead");
        let fits = buffer.dtype() == weight.dtype() && buffer.is_contiguous() && buffer.is_writable();
        ensure!(fits && buffer.len() >= weight.len(), "the transpose of {name}, {weight:?}, cannot go to {buffer:?}");
        if let Some(kept) = self.kept_transpose(self.executor.plan.param_info(param)?, weight)? {
            return Ok(kept.read_only());
        }
        let copy = buffer.slice(0..weight.len())?.reshape(weight.cols(), weight.rows())?;
        ops::transpose(self.stream(), weight, copy).map(|()| copy.read_only())
    }

    /// Whether equal runs must give equal bits: see [`Options::deterministic`](crate::Options::deterministic).
    pub fn is_deterministic(&self) -> bool {
        self.executor.plan.options.deterministic
    }

    /// Whether a gradient for it has any effect. If not, its computation can be left out.
    pub fn is_trained(&self, param: ParamId) -> Result<bool> {
        let spec = &self.executor.plan.spec;
        Ok(spec.members(param)?.iter().any(|&member| !spec.params[member].frozen))
    }

    /// As [`MicroBatch::add_loss`](crate::MicroBatch::add_loss).
    pub fn add_loss(&self, losses: View<'_>) -> Result<()> {
        if self.executor.plan.mesh.counts_replicated(ParamKind::Dense) { self.add_partial_loss(losses) } else { Ok(()) }
    }

    /// As [`MicroBatch::add_partial_loss`](crate::MicroBatch::add_partial_loss).
    pub fn add_partial_loss(&self, losses: View<'_>) -> Result<()> {
        add_loss(&self.executor.plan, self.views, losses)
    }

    /// As [`MicroBatch::add_host_loss`](crate::MicroBatch::add_host_loss).
    pub fn add_host_loss(&self, losses: &[impl Copy + Into<f64>]) {
        self.executor.host_loss.borrow_mut().add(losses);
    }

    /// This rank's place among all.
    pub fn mesh(&self) -> DeviceMesh {
        DeviceMesh(self.executor.plan.mesh)
    }

    /// The ranks along an axis for which the unit has [declared a collective](crate::ModelSpec::collective).
    pub fn group(&self, axis: MeshAxis) -> Result<ProcessGroup<'_>> {
        let unit = &self.executor.plan.spec.units[self.planned.visit.unit().0];
        ensure!(
            unit.communicates_along(axis),
            "{} runs a collective along the {axis} axis: declare that with `ModelSpec::collective`",
            unit.name
        );
        Ok(ProcessGroup { executor: self.executor, axis, unit_name: &unit.name })
    }

    /// Short for [`ProcessGroup::start_all_to_all`] along the expert axis, and the wait for it.
    pub fn all_to_all(&self, send: View<'_>, receive: View<'_>) -> Result<()> {
        self.group(MeshAxis::Expert)?.start_all_to_all(send, receive)?.wait()
    }

    /// The transpose of a `weight` that this rank holds whole, made once after each change. `None` for any other.
    fn kept_transpose(&self, info: ParamInfo, weight: View<'_>) -> Result<Option<View<'_>>> {
        let room = self.executor.plan.transposes[info.scale];
        if room.len != weight.len() {
            return Ok(None);
        }
        let kept = self.views.lend_mut(room)?.reshape(info.cols, info.rows)?;
        let is_current = &self.executor.transposed[info.scale];
        if !is_current.get() {
            ops::transpose(self.stream(), weight, kept)?;
            is_current.set(true);
        }
        Ok(Some(kept))
    }

    fn name(&self, param: ParamId) -> &str {
        let spec = &self.executor.plan.spec;
        spec.members(param).map_or("?", |members| &spec.params[members[0]].name)
    }

    fn find<'u>(&self, open: &'u [BucketUse], param: ParamId, what: &str) -> Result<&'u BucketUse> {
        let plan = &self.executor.plan;
        let bucket = plan.param_info(param)?.bucket;
        open.iter().find(|used| used.bucket == bucket).ok_or_else(|| {
            let name = self.name(param);
            let owner = plan.unit_name(bucket);
            let remedy = "see `ModelSpec::opens` and `ModelSpec::backward_without_weights`";
            Error::invalid(format_args!("it cannot reach the {what} of {name}, which is in {owner}: {remedy}"))
        })
    }
}

impl fmt::Debug for Unit<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Unit({})", self.executor.plan.spec.describe(self.planned.visit))
    }
}

/// A matrix in a whole bucket of compute weights.
pub(super) fn lend_weight(views: Views<'_>, bucket: Region, info: ParamInfo) -> Result<View<'_>> {
    views.lend(bucket.slice(info.range()))?.reshape(info.rows, info.cols)
}

pub(super) fn add_loss(plan: &Plan, views: Views<'_>, losses: View<'_>) -> Result<()> {
    ops::add_values(views.stream, losses, views.write(plan.totals.slice(totals::LOSS))?)
}

/// A unit in its backward visit: a [`Unit`] whose gradients can be written too.
#[derive(Debug)]
pub struct BackwardUnit<'a>(pub(super) Unit<'a>);

impl BackwardUnit<'_> {
    /// A parameter's gradient.
    pub fn main_grad(&self, param: ParamId) -> Result<MainGrad<'_>> {
        let executor = self.executor;
        let plan = &executor.plan;
        let info = plan.param_info(param)?;
        let members = plan.spec.members(param)?;
        let mut target = Target::Nowhere;
        if self.is_trained(param)? {
            let used = self.find(&self.planned.grads, param, "gradient")?;
            let kind = plan.layout.buckets[used.bucket].kind;
            let counts = plan.spec.params[members[0]].has_partial_gradient || plan.mesh.counts_replicated(kind);
            target = if !counts {
                Target::Nowhere
            } else if plan.goes_to_owners(used.bucket) {
                Target::Owners
            } else {
                Target::Bucket(self.views.lend_mut(plan.grad(used))?)
            };
        }
        Ok(MainGrad { executor, views: self.views, target, info, members, name: self.name(param) })
    }
}

impl<'a> Deref for BackwardUnit<'a> {
    type Target = Unit<'a>;

    fn deref(&self) -> &Unit<'a> {
        &self.0
    }
}
