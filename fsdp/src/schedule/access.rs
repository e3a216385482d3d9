//! The regions that each operation declares.
//!
//! # Note [Declared accesses]
//!
//! The waits between streams, and the checker's verdict on them, both follow from what operations say that they touch.
//! A region that was left out would be a race that neither sees. So a declaration is also the only key to the memory:
//! an operation's code gets a `Views`, which refuses any region outside its [`Access`], and a write to one that it only
//! reads. That holds for the executor's own work, for the caller's visits and for the optimizer's updates.
//!
//! Declaring too much is safe, but costs overlap, which `testing/overlap.rs` tests.
//!
//! Two things go by other rules. The caller keeps its activations as tensors, which only the compute stream accepts;
//! every visit declares all that are on the device, so a copy of one to or from the host is ordered against it.
//! And loading, saving and reading are in no schedule: see Note [Between passes].

use flatshard_kernels::DType;

use super::action::{Action, HostCopy};
use crate::MeshAxis;
use crate::mesh::Axis;
use crate::plan::{PassKind, Plan, Region, VisitPlan, totals};

/// What an operation may touch.
#[derive(Clone, Debug, Default)]
pub(crate) struct Access {
    pub(crate) reads: Vec<Region>,
    /// It may read these too.
    pub(crate) writes: Vec<Region>,
    /// What it reads of its peers' memory, each by its place among them. Flags order that, and no derived wait.
    pub(crate) peer_reads: Vec<(usize, Region)>,
    /// The same for what it adds into, as they may do at the same time. Its own shard is among its writes too.
    pub(crate) peer_adds: Vec<(usize, Region)>,
    /// See Note [One chain of collectives].
    pub(crate) communicates: bool,
}

impl Access {
    pub(super) fn of(plan: &Plan, pass: PassKind, action: &Action) -> Self {
        let mut access = Self::default();
        match *action {
            Action::Update(stage, part) => access.add_update(plan, &plan.update.stages[stage], part),
            Action::ZeroTotals => access.writes.push(plan.totals),
            Action::FitScales => {
                access.reads.extend(plan.fp8_buckets().map(|bucket| plan.buffers[bucket].main.region));
                access.writes.push(plan.own_candidate_scales());
            }
            Action::Quantize => {
                access.reads.push(plan.candidate_scales);
                access.writes.push(plan.scales);
                for bucket in plan.fp8_buckets() {
                    let buffers = &plan.buffers[bucket];
                    access.reads.push(buffers.main.region);
                    access.writes.push(buffers.weights.at(&buffers.main.range()));
                }
            }
            Action::Visit { position, .. } => access.add_visit(plan, &plan.route(pass).visits[position]),
            Action::FinalizeGrad { grad, .. } => access.writes.push(grad),
            Action::Collective(call) | Action::Refresh(call) => {
                access.reads.push(call.send);
                access.writes.push(call.receive);
                access.communicates = true;
            }
            Action::Pull(pull) => {
                access.reads.push(pull.own());
                for copy in pull.copies(plan) {
                    access.peer_reads.push((copy.peer, copy.from));
                    access.writes.push(copy.to);
                }
            }
            Action::Signal(flag) => access.reads.extend(flag.vouches_for(plan)),
            Action::Zero(region) => access.writes.push(region),
            Action::Copy(HostCopy { from, to, .. })
            | Action::Convert { from, to, .. }
            | Action::SumSlices { from, to, .. } => {
                access.reads.push(from);
                access.writes.push(to);
            }
            Action::Norm { grad, squares } => {
                access.reads.push(grad);
                access.writes.push(squares);
            }
            // It also stands for what the caller queues after the last visit, which may add to the loss.
            Action::WriteTotals => {
                access.writes.push(plan.totals.slice(0..totals::touched(&plan.spec).end));
                access.writes.push(plan.activations.resident);
            }
            Action::Await(_) | Action::Synchronize => {}
        }
        access.reads.retain(|region| region.len > 0);
        access.writes.retain(|region| region.len > 0);
        access
    }

    /// What the collectives within visits touch, besides their own buffers. Each ends before its visit does.
    pub(crate) fn of_exchanges(plan: &Plan) -> Self {
        let peers = plan.mesh.peers(Axis::Along(MeshAxis::Tensor));
        let peer_reads = peers.into_iter().map(|peer| (peer, plan.exchange)).collect();
        Self { writes: vec![plan.exchange], peer_reads, ..Self::default() }
    }

    fn add_visit(&mut self, plan: &Plan, planned: &VisitPlan) {
        for used in &planned.weights {
            self.reads.push(plan.weights(used));
            let bucket = &plan.layout.buckets[used.bucket];
            if bucket.dtype == DType::F8E4M3 {
                // Whichever visit first asks for a transpose makes it.
                self.writes.extend(bucket.params.iter().map(|&param| plan.transposes[plan.layout.params[param].scale]));
            }
        }
        // Adjacent parameters share one transpose.
        self.writes.dedup();
        self.reads.push(plan.scales);
        self.writes.extend(planned.grads.iter().map(|used| plan.grad(used)));
        if !planned.grads.is_empty() {
            self.writes.extend([plan.unfused, plan.local_grads]);
        }
        for used in planned.grads.iter().filter(|used| plan.goes_to_owners(used.bucket)) {
            let peers = plan.mesh.peers(Axis::DpShard(plan.layout.buckets[used.bucket].kind));
            self.peer_adds.extend(peers.into_iter().map(|peer| (peer, plan.grad(used))));
        }
        self.writes.push(plan.totals.slice(totals::LOSS));
        self.writes.push(plan.activations.resident);
        self.writes.extend(planned.activations.iter().map(|used| used.on_device));
    }

    pub(crate) fn may_read(&self, region: Region) -> bool {
        self.reads.iter().any(|declared| declared.contains(region)) || self.may_write(region)
    }

    pub(crate) fn may_write(&self, region: Region) -> bool {
        region.len == 0 || self.writes.iter().any(|declared| declared.contains(region))
    }
}
