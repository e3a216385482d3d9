//! The operations of a step, in the order that is right when they run one at a time.

use flatshard_kernels::Write;

use super::access::Access;
use super::action::{Action, HostCopy};
use super::collective::Collective;
use super::op::{Lane, Op};
use super::peer::{Flag, Pull, added_buckets};
use super::segment::Segment;
use super::update;
use crate::mesh::{Axis, CollectiveKind, Placement};
use crate::plan::{BucketSlice, BucketUse, PassKind, Plan, Reduction, Region, Route, VisitPlan, totals};
use crate::{Offload, Wire};

pub(super) fn operations(plan: &Plan, pass: PassKind, segment: Segment) -> Vec<Op> {
    let route = plan.route(pass);
    let Segment { rounds, is_first, is_last } = segment;
    let period = route.visits.len();
    // What a round keeps gathered for the next is still there at the start of a later segment.
    let gathered = vec![!is_first; plan.layout.buckets.len()];
    let mut builder = Builder {
        plan,
        pass,
        ops: Vec::new(),
        gathered,
        has_awaited_zeros: !is_first,
        is_staged: vec![false; plan.layout.buckets.len()],
    };
    if is_first {
        builder.begin(route);
    }

    let mut prefetched = 0;
    for time in 0..rounds * period {
        let ahead = (time + usize::from(plan.options.overlap)).min(rounds * period - 1);
        for soon in time..=ahead {
            builder.stage_grads(&route.visits[soon % period], is_first && soon < period);
        }
        if ahead > time || !plan.options.overlap {
            builder.upload_activations(&route.visits[ahead % period]);
        }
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
            builder.unstage_grad(used);
        }
    }
    if !is_last {
        builder.push(Lane::Compute, Action::Synchronize);
        return builder.ops;
    }

    builder.push(Lane::Compute, Action::WriteTotals);
    // Even with one rank: the host waits for this, and so for everything.
    let axis = Axis::WORLD;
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
    /// Whether this step has waited for its peers to zero their gradients.
    has_awaited_zeros: bool,
    /// Whether each bucket's offloaded `main_grad` is on the device.
    is_staged: Vec<bool>,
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
        for (stage, part) in update::parts(plan) {
            self.push(part.lane(), Action::Update(stage, part));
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
        if plan.has_peers() {
            self.signal_peers(&waits_for_gather);
        }
        for &bucket in plan.update_order.iter().filter(|&&bucket| !waits_for_gather[bucket]) {
            self.refresh(Lane::Gather, bucket);
        }
    }

    /// All at the start, so that no wait for these depends on how far this rank has come. They are on a lane that is
    /// idle until the backward pass, where they hold up no gather. See Note [Flags].
    fn signal_peers(&mut self, is_gathered: &[bool]) {
        let plan = self.plan;
        for &bucket in &plan.update_order {
            let is_refreshed_by_peers =
                Collective::refresh(plan, bucket).is_some_and(|call| Pull::instead_of(plan, call).is_some());
            if is_gathered[bucket] {
                self.refresh(Lane::Reduce, bucket);
            }
            if (is_gathered[bucket] && !plan.placements[bucket].has_weights_on_host) || is_refreshed_by_peers {
                self.push(Lane::Reduce, Action::Signal(Flag::Updated(bucket)));
            }
        }
        if self.pass == PassKind::Training && added_buckets(plan).next().is_some() {
            for bucket in added_buckets(plan) {
                self.push(Lane::Reduce, Action::Zero(plan.main_grad(bucket).region));
            }
            self.push(Lane::Reduce, Action::Signal(Flag::Zeroed));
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

    fn refresh(&mut self, lane: Lane, bucket: usize) {
        let Some(call) = Collective::refresh(self.plan, bucket) else { return };
        match Pull::instead_of(self.plan, call) {
            Some(pull) => {
                self.push(lane, Action::Await(Flag::Updated(bucket)));
                self.push(lane, Action::Pull(pull));
            }
            None => self.push(lane, Action::Refresh(call)),
        }
    }

    fn gather(&mut self, used: &BucketUse) {
        let bucket = used.bucket;
        let first = !self.gathered[bucket];
        let is_kept = !first && !used.acquires;
        if used.pooled.is_none() || is_kept {
            return;
        }
        self.gathered[bucket] = true;
        let plan = self.plan;
        if let Some(copy) = HostCopy::of_weights(plan, bucket, plan.weights(used)) {
            self.push(Lane::Upload, Action::Copy(copy));
        }
        let call = Collective::unshard(plan, bucket, plan.weights(used));
        let Some(pull) = call.and_then(|call| Pull::instead_of(plan, call)) else {
            if first {
                self.refresh(Lane::Gather, bucket);
            }
            return self.communicate(Lane::Gather, call);
        };
        if first && plan.layout.buckets[bucket].trained {
            self.push(Lane::Gather, Action::Await(Flag::Updated(bucket)));
        }
        self.push(Lane::Gather, Action::Pull(pull));
    }

    fn communicate(&mut self, lane: Lane, call: Option<Collective>) {
        if let Some(call) = call {
            self.push(lane, Action::Collective(call));
        }
    }

    fn visit(&mut self, planned: &VisitPlan, round: usize, position: usize) {
        if !self.has_awaited_zeros && planned.grads.iter().any(|used| self.plan.goes_to_owners(used.bucket)) {
            self.has_awaited_zeros = true;
            self.push(Lane::Compute, Action::Await(Flag::Zeroed));
        }
        self.push(Lane::Compute, Action::Visit { round, position });
        for used in planned.weights.iter().filter(|used| used.releases && used.pooled.is_some()) {
            self.release(self.plan.weights(used));
        }
        for used in planned.activations.iter().filter(|used| used.releases && used.download.is_none()) {
            self.release(used.on_device);
        }
        for used in &planned.activations {
            if let Some(to) = used.download {
                self.download(HostCopy {
                    from: used.on_device,
                    to,
                    of: Offload::Activations,
                    unit: planned.visit.unit(),
                });
            }
        }
    }

    fn download(&mut self, copy: HostCopy) {
        self.push(Lane::Download, Action::Copy(copy));
        self.release(copy.from);
    }

    fn upload_activations(&mut self, planned: &VisitPlan) {
        for used in &planned.activations {
            if let Some(from) = used.upload {
                let copy = HostCopy { from, to: used.on_device, of: Offload::Activations, unit: planned.visit.unit() };
                self.push(Lane::Upload, Action::Copy(copy));
            }
        }
    }

    /// Brings what earlier rounds have summed of a visit's offloaded gradients, unless that is still on the device. Adding to
    /// it there keeps the bits of a run without offload.
    fn stage_grads(&mut self, planned: &VisitPlan, is_first_round: bool) {
        for used in planned.grads.iter().filter(|used| used.acquires && used.staged.is_some()) {
            let was_staged = std::mem::replace(&mut self.is_staged[used.bucket], true);
            if !was_staged && !is_first_round {
                self.push(Lane::Upload, Action::Copy(self.upload_of_grad(used)));
            }
        }
    }

    fn upload_of_grad(&self, used: &BucketUse) -> HostCopy {
        let from = self.plan.main_grad(used.bucket).region;
        let to = self.plan.main_grad_on_device(used).region;
        HostCopy { from, to, of: Offload::Grads, unit: self.plan.layout.buckets[used.bucket].unit }
    }

    /// After the reduction.
    fn unstage_grad(&mut self, used: &BucketUse) {
        if std::mem::take(&mut self.is_staged[used.bucket]) {
            let upload = self.upload_of_grad(used);
            self.download(HostCopy { from: upload.to, to: upload.from, ..upload });
        }
    }

    /// After a round's last backward visit of a bucket.
    fn reduce(&mut self, used: &BucketUse, first_round: bool, last_round: bool) {
        let plan = self.plan;
        let bucket = used.bucket;
        let reduction = plan.placements[bucket].reduction;
        let grad = plan.grad(used);
        let write = if first_round { Write::Set } else { Write::Add };
        let summed = match reduction {
            Reduction::OncePerStep | Reduction::IntoOwners if !last_round => return,
            Reduction::IntoOwners => {
                self.await_adds(bucket);
                Placement::Shard
            }
            Reduction::AllToAll(placement) => {
                self.push(Lane::Reduce, Action::FinalizeGrad { bucket, grad });
                self.exchange(used, grad, placement, write);
                placement
            }
            Reduction::OncePerStep => {
                self.reduce_scatter(used, grad, Write::Set);
                Placement::Shard
            }
            Reduction::ReduceScatter => {
                self.reduce_scatter(used, grad, write);
                self.release(grad);
                Placement::Shard
            }
        };
        if last_round {
            self.complete(used, summed);
        }
    }

    fn reduce_scatter(&mut self, used: &BucketUse, grad: Region, write: Write) {
        let bucket = used.bucket;
        let main_grad = self.plan.main_grad_on_device(used);
        let whole = BucketSlice::whole(grad);
        let target = if write == Write::Add { whole } else { main_grad };
        self.push(Lane::Reduce, Action::FinalizeGrad { bucket, grad });
        let call =
            Collective::redistribute(self.plan, bucket, (whole, Placement::Replicate), (target, Placement::Shard));
        self.communicate(Lane::Reduce, call);
        if write == Write::Add {
            self.push(
                Lane::Reduce,
                Action::Convert { from: whole.at(&main_grad.range()), to: main_grad.region, write },
            );
        }
    }

    /// Waits until all peers have added into this rank's shard, and zeroes what they added for frozen parameters.
    fn await_adds(&mut self, bucket: usize) {
        let plan = self.plan;
        let main_grad = plan.main_grad(bucket);
        self.push(Lane::Reduce, Action::Signal(Flag::Added(bucket)));
        self.push(Lane::Reduce, Action::Await(Flag::Added(bucket)));
        for piece in plan.pieces(bucket, main_grad.range()).filter(|piece| plan.spec.params[piece.param].frozen) {
            self.push(Lane::Reduce, Action::Zero(main_grad.at(&piece.in_bucket)));
        }
    }

    fn exchange(&mut self, used: &BucketUse, grad: Region, placement: Placement, write: Write) {
        let bucket = used.bucket;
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
        let to = plan.main_grad_on_device(used).at(&plan.range(bucket, placement));
        let dp_shard = plan.mesh.size(Axis::DpShard(kind));
        self.push(Lane::Reduce, Action::SumSlices { from: slices, to, write, dp_shard });
        self.ops[first_reader].release(grad);
    }

    /// Once a step: sums across replicas, takes the norm, and spreads the sum over all that the optimizer reads.
    fn complete(&mut self, used: &BucketUse, mut summed: Placement) {
        let plan = self.plan;
        let bucket = used.bucket;
        let grad = plan.main_grad_on_device(used);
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
