//! The bytes that a step moves, counted from its operations.

use super::build::operations;
use super::{Action, Collective, Segment, UpdatePart};
use crate::MeshAxis;
use crate::mesh::{Axis, CollectiveKind, Mesh};
use crate::plan::{PassKind, Plan};

impl Plan {
    /// What one rank sends in a training step of this many micro-batches per rank, with ring collectives.
    /// Under [`Transport::Peer`](crate::Transport::Peer), each visit is taken to add its whole gradient once.
    /// It includes the collectives that [visits declare](crate::ModelSpec::collective).
    pub fn bytes_sent(&self, micro_batches: usize) -> u64 {
        let of_engine = extrapolate(bytes_sent(self, 1), bytes_sent(self, 2), micro_batches);
        let of_visits = MeshAxis::IN_VISITS.map(|axis| self.bytes_sent_along(axis, micro_batches));
        of_visits.into_iter().fold(of_engine, u64::saturating_add)
    }

    /// What one rank copies from the host in such a step: for the update, and beside the visits. No more goes back.
    pub fn bytes_uploaded(&self, micro_batches: usize) -> [u64; 2] {
        if self.host_memory_bytes() == 0 {
            return [0; 2];
        }
        let [of_update, of_one_round] = bytes_uploaded(self, 1);
        let [_, of_two_rounds] = bytes_uploaded(self, 2);
        [of_update, extrapolate(of_one_round, of_two_rounds, micro_batches)]
    }

    /// The part of [`bytes_sent`](Self::bytes_sent) which visits declare along one axis.
    pub fn bytes_sent_along(&self, axis: MeshAxis, micro_batches: usize) -> u64 {
        let ranks = self.mesh.size(Axis::Along(axis)) as u128;
        let mut sent = 0;
        for planned in &self.route(PassKind::Training).visits {
            for collective in &self.spec.units[planned.visit.unit().0].collectives {
                if collective.visit == planned.visit && collective.axis == axis {
                    let bytes = collective.len * collective.element.dtype(self.options.precision).size();
                    sent += bytes as u128 * (ranks - 1) / ranks;
                }
            }
        }
        u64::try_from(sent.saturating_mul(micro_batches as u128)).unwrap_or(u64::MAX)
    }
}

/// Every round after the first adds the same.
fn extrapolate(of_one_round: u64, of_two_rounds: u64, rounds: usize) -> u64 {
    let more = rounds.saturating_sub(1) as u64;
    of_one_round.saturating_add(more.saturating_mul(of_two_rounds - of_one_round))
}

/// By the engine itself.
fn bytes_sent(plan: &Plan, rounds: usize) -> u64 {
    let mesh = &plan.mesh;
    let mut sent = 0;
    for op in operations(plan, PassKind::Training, Segment::whole(rounds)) {
        match op.action {
            Action::Collective(call) | Action::Refresh(call) => sent += bytes_on_ring(mesh, call),
            // A rank serves as many bytes of weights as it copies.
            Action::Pull(pull) => sent += pull.remote_bytes() as u64,
            _ => {}
        }
        for (peer, shard) in op.access.peer_adds {
            if peer != mesh.peer_index() {
                sent += shard.bytes().len() as u64;
            }
        }
    }
    let ranks = mesh.world_size() as u64;
    for wave in &plan.update.waves {
        let elements: usize = wave.jobs.iter().map(|job| job.elements().len()).sum();
        let own_bytes = (elements * plan.update.whole.dtype.size()) as u64 / ranks;
        // To the matrices' owners, and back.
        sent += 2 * own_bytes / ranks * (ranks - 1);
        sent += wave.spreading(plan).map(|call| bytes_on_ring(mesh, call)).sum::<u64>();
    }
    sent
}

fn bytes_on_ring(mesh: &Mesh, call: Collective) -> u64 {
    let ranks = mesh.size(call.axis) as u128;
    let passes = if call.kind == CollectiveKind::AllReduce { 2 } else { 1 };
    (passes * call.bytes() as u128 * (ranks - 1) / ranks) as u64
}

/// In the update, and in the rest of the pass.
fn bytes_uploaded(plan: &Plan, rounds: usize) -> [u64; 2] {
    let mut of_update = 0;
    let mut of_pass = 0;
    for op in operations(plan, PassKind::Training, Segment::whole(rounds)) {
        match op.action {
            Action::Update(stage, part @ UpdatePart::Upload) => {
                for [from, _] in part.copies(&plan.update.stages[stage]) {
                    of_update += from.bytes().len() as u64;
                }
            }
            Action::Copy(copy) if copy.from.is_on_host() => of_pass += copy.from.bytes().len() as u64,
            _ => {}
        }
    }
    [of_update, of_pass]
}
