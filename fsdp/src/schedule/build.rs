//! The operations of a step, in the order that is right when they run one at a time.

use flatshard_kernels::Write;

use super::{Action, Collective, Kind, Lane, Op, Segment};
use crate::Wire;
use crate::mesh::{Axis, Cut, Placement};
use crate::plan::{Held, Pass, Path, Plan, Region, Route, Stop, Use, totals};

pub(super) fn operations(plan: &Plan, pass: Pass, segment: Segment) -> Vec<Op> {
    let route = plan.route(pass);
    let Segment { rounds, is_first, is_last } = segment;
    let period = route.stops.len();
    // What a round keeps gathered for the next is still there at the start of a later segment.
    let mut builder = Builder { plan, ops: Vec::new(), gathered: vec![!is_first; plan.layout.buckets.len()] };
    if is_first {
        builder.begin(route);
    }

    let mut prefetched = 0;
    for time in 0..rounds * period {
        while prefetched <= (time + route.prefetch).min(rounds * period - 1) {
            route.stops[prefetched % period].weights.iter().for_each(|used| builder.gather(used));
            prefetched += 1;
        }
        let (round, position) = (time / period, time % period);
        builder.visit(&route.stops[position], round, position);
        for used in route.stops[position].grads.iter().filter(|used| used.releases) {
            builder.reduce(used, is_first && round == 0, is_last && round == rounds - 1);
        }
    }
    if !is_last {
        builder.push(Lane::Compute, Action::Drain);
        return builder.ops;
    }

    builder.push(Lane::Compute, Action::Tally);
    // Even with one rank: the host waits for this, and so for everything.
    let (axis, totals) = (Axis::Holders(Placement::Dense), plan.totals);
    let call = Collective { kind: Kind::AllReduce, axis, send: totals, receive: totals, bucket: None };
    builder.push(Lane::Reduce, Action::Collective(call));
    builder.ops
}

struct Builder<'a> {
    plan: &'a Plan,
    ops: Vec<Op>,
    /// Whether each bucket was gathered yet in this step.
    gathered: Vec<bool>,
}

impl Builder<'_> {
    fn push(&mut self, lane: Lane, action: Action) {
        let lane = if self.plan.options.overlap { lane } else { Lane::Compute };
        self.ops.push(Op { lane, action, waits: Vec::new(), event: None, releases: Vec::new() });
    }

    fn release(&mut self, region: Region) {
        self.ops.last_mut().into_iter().for_each(|op| op.releases.push(region));
    }

    fn begin(&mut self, route: &Route) {
        let plan = self.plan;
        for &bucket in &plan.update_order {
            self.push(Lane::Update, Action::Updated(bucket));
        }
        self.push(Lane::Compute, Action::Begin);
        if plan.layout.scales > 0 {
            self.quantize();
        }
        // A pooled bucket is refreshed just before its first gather instead, which then waits for no other.
        let mut waits_for_gather = vec![false; plan.layout.buckets.len()];
        for used in route.stops.iter().flat_map(|stop| &stop.weights) {
            waits_for_gather[used.bucket] = used.pooled.is_some();
        }
        for &bucket in plan.update_order.iter().filter(|&&bucket| !waits_for_gather[bucket]) {
            self.refresh(bucket);
        }
    }

    /// On the compute lane, which has nothing to do until the first weights are ready.
    fn quantize(&mut self) {
        self.push(Lane::Compute, Action::FitScales);
        Collective::of_scales(self.plan).into_iter().for_each(|call| self.push(Lane::Compute, Action::Refresh(call)));
        self.push(Lane::Compute, Action::Quantize);
    }

    fn refresh(&mut self, bucket: usize) {
        Collective::refresh(self.plan, bucket)
            .into_iter()
            .for_each(|call| self.push(Lane::Gather, Action::Refresh(call)));
    }

    fn gather(&mut self, used: &Use) {
        let (bucket, first) = (used.bucket, !self.gathered[used.bucket]);
        if used.pooled.is_none() || !(first || used.acquires) {
            return;
        }
        if first {
            self.gathered[bucket] = true;
            self.refresh(bucket);
        }
        let (shard, whole) = (self.plan.buffers[bucket].weights, Held::whole(self.plan.weights(used)));
        self.communicate(
            Lane::Gather,
            Collective::between(self.plan, Kind::AllGather, bucket, (shard, Cut::Shard), (whole, Cut::Whole)),
        );
    }

    fn communicate(&mut self, lane: Lane, call: Option<Collective>) {
        call.into_iter().for_each(|call| self.push(lane, Action::Collective(call)));
    }

    fn visit(&mut self, stop: &Stop, round: usize, position: usize) {
        self.push(Lane::Compute, Action::Visit { round, position });
        for used in stop.weights.iter().filter(|used| used.releases && used.pooled.is_some()) {
            self.release(self.plan.weights(used));
        }
    }

    /// After a round's last backward visit of a bucket.
    fn reduce(&mut self, used: &Use, first_round: bool, last_round: bool) {
        let (plan, bucket) = (self.plan, used.bucket);
        let (path, grad, main_grad) = (plan.cuts[bucket].path, plan.grad(used), plan.main_grad(bucket));
        if path == Path::Direct && !last_round {
            return;
        }
        self.push(Lane::Reduce, Action::Seal { bucket, grad });
        match path {
            Path::Exchange(cut) => self.exchange(bucket, grad, cut, if first_round { Write::Set } else { Write::Add }),
            Path::Direct | Path::Scatter => {
                let (whole, adds) = (Held::whole(grad), path == Path::Scatter && !first_round);
                let target = if adds { whole } else { main_grad };
                let call = Collective::between(
                    self.plan,
                    Kind::ReduceScatter,
                    bucket,
                    (whole, Cut::Whole),
                    (target, Cut::Shard),
                );
                self.communicate(Lane::Reduce, call);
                if adds {
                    let from = whole.at(&main_grad.range());
                    self.push(Lane::Reduce, Action::Convert { from, to: main_grad.region, write: Write::Add });
                }
                if path == Path::Scatter {
                    self.release(grad);
                }
            }
        }
        if last_round {
            self.complete(bucket, if let Path::Exchange(cut) = path { cut } else { Cut::Shard });
        }
    }

    fn exchange(&mut self, bucket: usize, grad: Region, cut: Cut, write: Write) {
        let (plan, placement) = (self.plan, self.plan.layout.buckets[bucket].placement);
        let (mut slices, first_reader) = (grad, self.ops.len());
        if plan.options.wire == Wire::Bf16 {
            slices = plan.send.slice(0..grad.len);
            self.push(Lane::Reduce, Action::Convert { from: grad, to: slices, write: Write::Set });
        }
        if let Some(axis) = plan.mesh.between(cut, Cut::Whole, placement) {
            let (send, receive) = (slices, plan.receive.slice(0..grad.len));
            self.communicate(
                Lane::Reduce,
                Some(Collective { kind: Kind::AllToAll, axis, send, receive, bucket: Some(bucket) }),
            );
            slices = receive;
        }
        let (to, inner) = (plan.main_grad(bucket).at(&plan.range(bucket, cut)), plan.mesh.size(Axis::Inner(placement)));
        self.push(Lane::Reduce, Action::SumSlices { from: slices, to, write, inner });
        self.ops[first_reader].releases.push(grad);
    }

    /// Once a step: sums across replicas, takes the norm, and spreads the sum over all that the optimizer reads.
    fn complete(&mut self, bucket: usize, mut summed: Cut) {
        let (plan, grad, state) = (self.plan, self.plan.main_grad(bucket), self.plan.cuts[bucket].state);
        if summed == Cut::Shard
            && let Some(scatter) =
                Collective::between(self.plan, Kind::ReduceScatter, bucket, (grad, summed), (grad, Cut::Owned))
        {
            let everywhere = Collective { kind: Kind::AllReduce, receive: scatter.send, ..scatter };
            self.communicate(Lane::Reduce, Some(if state == Cut::Owned { scatter } else { everywhere }));
            summed = summed.max(state);
        }
        let squares = plan.totals.slice(totals::squares(&plan.spec, plan.layout.buckets[bucket].unit));
        self.push(Lane::Reduce, Action::Norm { grad: grad.at(&plan.range(bucket, Cut::Owned)), squares });
        if state < summed {
            self.communicate(
                Lane::Reduce,
                Collective::between(self.plan, Kind::AllGather, bucket, (grad, summed), (grad, state)),
            );
        }
    }
}
