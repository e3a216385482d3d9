//! The work behind each of the engine's own actions.

use flatshard_kernels::internal::StreamSpans;
use flatshard_kernels::{Activity, Result, ops};

use super::executor::Executor;
use super::fp8;
use super::memory::Views;
use crate::mesh::CollectiveKind;
use crate::schedule::{Action, Collective};

impl Executor {
    pub(super) fn perform(&self, action: &Action, views: Views<'_>) -> Result<()> {
        let stream = views.stream;
        let plan = &self.plan;
        match *action {
            Action::Update(..) | Action::Visit { .. } | Action::WriteTotals | Action::Synchronize => Ok(()),
            Action::Copy(copy) => {
                let _span = stream.span(Activity::Peer, || copy.describe(plan));
                stream.copy(views.read(copy.from)?, views.write(copy.to)?)
            }
            Action::ZeroTotals => stream.write(views.write(plan.totals)?, &vec![0i64; plan.totals.len]),
            Action::FinalizeGrad { bucket, grad } => {
                self.grad_tracker.borrow_mut().finalize(plan, bucket, stream, views.write(grad)?)
            }
            Action::Refresh(_) | Action::FitScales | Action::Quantize if !self.stale => Ok(()),
            Action::FitScales => fp8::fit_scales(plan, views),
            Action::Quantize => {
                for is_current in &self.transposed {
                    is_current.set(false);
                }
                fp8::quantize(plan, views)
            }
            Action::Collective(call) | Action::Refresh(call) => self.communicate(call, views),
            Action::Pull(pull) if pull.is_refresh() && !self.stale => Ok(()),
            Action::Pull(pull) => self.pull(pull, views),
            Action::Signal(flag) => self.signal(flag, views),
            Action::Await(flag) => self.await_peers(flag, views),
            Action::Zero(region) => ops::fill(stream, views.write(region)?, 0.0),
            Action::Convert { from, to, write } => ops::convert(stream, views.read(from)?, views.write(to)?, write),
            Action::SumSlices { from, to, write, dp_shard } => {
                let slices = views.read(from)?.reshape(from.len / to.len, to.len)?;
                ops::sum_slices(stream, slices, views.write(to)?, write, dp_shard)
            }
            Action::Norm { grad, squares } => ops::add_squares(stream, views.read(grad)?, views.write(squares)?),
        }
    }

    pub(super) fn communicate(&self, call: Collective, views: Views<'_>) -> Result<()> {
        let group = &self.groups[&call.axis];
        let send = views.read(call.send)?;
        let receive = views.write(call.receive)?;
        let what = call.subject(&self.plan);
        match call.kind {
            CollectiveKind::AllGather => group.all_gather(views.stream, send, receive, what),
            CollectiveKind::ReduceScatter => group.reduce_scatter(views.stream, send, receive, what),
            CollectiveKind::AllReduce => group.all_reduce(views.stream, receive, what),
            CollectiveKind::AllToAll => group.all_to_all(views.stream, send, receive, what),
        }
    }
}
