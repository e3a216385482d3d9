//! The operations of a step, in the order that is right when they run one at a time.

use flatshard_kernels::Write;

use super::access::Access;
use super::action::Action;
use super::collective::Collective;
use super::op::{Lane, Op};
use super::segment::Segment;
use crate::Wire;
use crate::mesh::{Axis, CollectiveKind, ParamKind, Placement};
use crate::plan::{BucketSlice, BucketUse, PassKind, Plan, Reduction, Region, Route, VisitPlan, totals};

pub(super) fn operations(plan: &Plan, pass: PassKind, segment: Segment) -> Vec<Op> {
    let route = plan.route(pass);
    let Segment { rounds, is_first, is_last } = segment;
    let period = route.visits.len();
    // What a round keeps gathered for the next is still there at the start of a later segment.
    let mut builder = Builder { plan, pass, ops: Vec::new(), gathered: vec![!is_first; plan.layout.buckets.len()] };
    if is_first {
        builder.begin(route);
    }

    let mut prefetched = 0;
    for time in 0..rounds * period {
        while prefetched <= (time + route.prefetch).min(rounds * period - 1) {
            for used in &route.visits[prefetched % period].weights {
                builder.gather(used);
            }
            prefetched += 1;
        }
        let round = time / period;
        let position = time % period;
        builder.visit(&route.visits[position], round, position);
        for used in route.visits[position].grads.iter().filter(|used| used.releases) {
            builder.reduce(used, is_first && round == 0, is_last && round == rounds - 1);
        }
    }
    if !is_last {
        builder.push(Lane::Compute, Action::Synchronize);
        return builder.ops;
    }

    builder.push(Lane::Compute, Action::WriteTotals);
    // Even with one rank: the host waits for this, and so for everything.
    let axis = Axis::Dp(ParamKind::Dense);
    let totals = plan.totals;
    let call = Collective { kind: CollectiveKind::AllReduce, axis, send: totals, receive: totals, bucket: None };
    builder.push(Lane::Reduce, Action::Collective(call));
    builder.ops
}

struct Builder<'a> {
    plan: &'a Plan,
    pass: PassKind,
    ops: Vec<Op>,
    /// Whether each bucket was gathered yet in this step.
    gathered: Vec<bool>,
}

impl Builder<'_> {
    fn push(&mut self, lane: Lane, action: Action) {
        let lane = if self.plan.options.overlap { lane } else { Lane::Compute };
        let access = Access::of(self.plan, self.pass, &action);
        self.ops.push(Op { lane, action, access, waits: Vec::new(), event: None, releases: Vec::new() });
    }

    fn release(&mut self, region: Region) {
        if let Some(op) = self.ops.last_mut() {
            op.release(region);
        }
    }

    fn begin(&mut self, route: &Route) {
        let plan = self.plan;
        for &bucket in &plan.update_order {
            self.push(Lane::Update, Action::Update(bucket));
        }
        self.push(Lane::Compute, Action::ZeroTotals);
        if plan.layout.scales > 0 {
            self.quantize();
        }
        // A pooled bucket is refreshed just before its first gather instead, which then waits for no other.
        let mut waits_for_gather = vec![false; plan.layout.buckets.len()];
        for used in route.visits.iter().flat_map(|planned| &planned.weights) {
            waits_for_gather[used.bucket] = used.pooled.is_some();
        }
        for &bucket in plan.update_order.iter().filter(|&&bucket| !waits_for_gather[bucket]) {
            self.refresh(bucket);
        }
    }

    /// On the compute lane, which has nothing to do until the first weights are ready.
    fn quantize(&mut self) {
        self.push(Lane::Compute, Action::FitScales);
        if let Some(call) = Collective::of_scales(self.plan) {
            self.push(Lane::Compute, Action::Refresh(call));
        }
        self.push(Lane::Compute, Action::Quantize);
    }

    fn refresh(&mut self, bucket: usize) {
        if let Some(call) = Collective::refresh(self.plan, bucket) {
            self.push(Lane::Gather, Action::Refresh(call));
        }
    }

    fn gather(&mut self, used: &BucketUse) {
        let bucket = used.bucket;
        let first = !self.gathered[bucket];
        let is_kept = !first && !used.acquires;
        if used.pooled.is_none() || is_kept {
            return;
        }
        if first {
            self.gathered[bucket] = true;
            self.refresh(bucket);
        }
        self.communicate(Lane::Gather, Collective::unshard(self.plan, bucket, self.plan.weights(used)));
    }

    fn communicate(&mut self, lane: Lane, call: Option<Collective>) {
        if let Some(call) = call {
            self.push(lane, Action::Collective(call));
        }
    }

    fn visit(&mut self, planned: &VisitPlan, round: usize, position: usize) {
        self.push(Lane::Compute, Action::Visit { round, position });
        for used in planned.weights.iter().filter(|used| used.releases && used.pooled.is_some()) {
            self.release(self.plan.weights(used));
        }
    }

    /// After a round's last backward visit of a bucket.
    fn reduce(&mut self, used: &BucketUse, first_round: bool, last_round: bool) {
        let plan = self.plan;
        let bucket = used.bucket;
        let reduction = plan.placements[bucket].reduction;
        let grad = plan.grad(used);
        let main_grad = plan.main_grad(bucket);
        if reduction == Reduction::OncePerStep && !last_round {
            return;
        }
        self.push(Lane::Reduce, Action::FinalizeGrad { bucket, grad });
        match reduction {
            Reduction::AllToAll(placement) => {
                let write = if first_round { Write::Set } else { Write::Add };
                self.exchange(bucket, grad, placement, write);
            }
            Reduction::OncePerStep | Reduction::ReduceScatter => {
                let whole = BucketSlice::whole(grad);
                let adds = reduction == Reduction::ReduceScatter && !first_round;
                let target = if adds { whole } else { main_grad };
                let call =
                    Collective::redistribute(plan, bucket, (whole, Placement::Replicate), (target, Placement::Shard));
                self.communicate(Lane::Reduce, call);
                if adds {
                    let from = whole.at(&main_grad.range());
                    self.push(Lane::Reduce, Action::Convert { from, to: main_grad.region, write: Write::Add });
                }
                if reduction == Reduction::ReduceScatter {
                    self.release(grad);
                }
            }
        }
        if last_round {
            let summed = match reduction {
                Reduction::AllToAll(placement) => placement,
                Reduction::OncePerStep | Reduction::ReduceScatter => Placement::Shard,
            };
            self.complete(bucket, summed);
        }
    }

    fn exchange(&mut self, bucket: usize, grad: Region, placement: Placement, write: Write) {
        let plan = self.plan;
        let kind = plan.layout.buckets[bucket].kind;
        let mut slices = grad;
        let first_reader = self.ops.len();
        if plan.options.wire == Wire::Bf16 {
            slices = plan.send.slice(0..grad.len);
            self.push(Lane::Reduce, Action::Convert { from: grad, to: slices, write: Write::Set });
        }
        if let Some(axis) = plan.mesh.sharded_over(placement, kind) {
            let send = slices;
            let receive = plan.receive.slice(0..grad.len);
            let call = Collective { kind: CollectiveKind::AllToAll, axis, send, receive, bucket: Some(bucket) };
            self.push(Lane::Reduce, Action::Collective(call));
            slices = receive;
        }
        let to = plan.main_grad(bucket).at(&plan.range(bucket, placement));
        let dp_shard = plan.mesh.size(Axis::DpShard(kind));
        self.push(Lane::Reduce, Action::SumSlices { from: slices, to, write, dp_shard });
        self.ops[first_reader].release(grad);
    }

    /// Once a step: sums across replicas, takes the norm, and spreads the sum over all that the optimizer reads.
    fn complete(&mut self, bucket: usize, mut summed: Placement) {
        let plan = self.plan;
        let grad = plan.main_grad(bucket);
        let state = plan.placements[bucket].state;
        if summed == Placement::Shard
            && let Some(scatter) = Collective::redistribute(plan, bucket, (grad, summed), (grad, Placement::FullShard))
        {
            let all_reduce = Collective { kind: CollectiveKind::AllReduce, receive: scatter.send, ..scatter };
            let call = if state == Placement::FullShard { scatter } else { all_reduce };
            self.push(Lane::Reduce, Action::Collective(call));
            if state == Placement::FullShard {
                summed = state;
            }
        }
        let squares = plan.totals.slice(totals::squares(&plan.spec, plan.layout.buckets[bucket].unit));
        self.push(Lane::Reduce, Action::Norm { grad: grad.at(&plan.range(bucket, Placement::FullShard)), squares });
        if state < summed {
            self.communicate(Lane::Reduce, Collective::redistribute(plan, bucket, (grad, summed), (grad, state)));
        }
    }
}
