//! A step as a list of operations on streams. Prefetch, buffer reuse and overlap are all decided here, so they can be
//! checked without running anything.

mod access;
mod action;
mod build;
mod collective;
mod op;
mod peer;
mod segment;
mod update;
mod waits;

pub(crate) use self::access::Access;
pub(crate) use self::action::{Action, HostCopy, UpdatePart};
pub(crate) use self::collective::Collective;
#[cfg(any(test, feature = "testing"))]
pub(crate) use self::op::LANES;
pub use self::op::Lane;
pub(crate) use self::op::Op;
pub(crate) use self::peer::{Flag, Pull};
pub(crate) use self::segment::Segment;
use crate::MeshAxis;
use crate::mesh::{Axis, CollectiveKind, ParamKind};
use crate::plan::{PassKind, Plan, Wave};

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) pass: PassKind,
    pub(crate) segment: Segment,
    /// In the order in which the host queues them.
    pub(crate) ops: Vec<Op>,
    /// How many events it needs. The first ones belong to the operations of the update.
    pub(crate) events: usize,
}

impl Schedule {
    pub(crate) fn new(plan: &Plan, pass: PassKind, segment: Segment) -> Self {
        Self::from_ops(plan, pass, segment, build::operations(plan, pass, segment))
    }

    /// Derives the waits and events of operations that have none yet.
    pub(crate) fn from_ops(plan: &Plan, pass: PassKind, segment: Segment, mut ops: Vec<Op>) -> Self {
        waits::add_waits(&mut ops);
        let events = waits::assign_events(&mut ops, update::parts(plan).count());
        Self { pass, segment, ops, events }
    }

    /// A training step without its waits, which take most of the time to derive.
    fn only_to_count(plan: &Plan, rounds: usize) -> Self {
        let (pass, segment) = (PassKind::Training, Segment::whole(rounds));
        Self { pass, segment, ops: build::operations(plan, pass, segment), events: 0 }
    }

    pub(crate) fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.ops.iter().filter_map(|op| match &op.action {
            Action::Collective(call) | Action::Refresh(call) => Some(call),
            _ => None,
        })
    }

    fn bytes_sent(&self, plan: &Plan) -> u64 {
        let mesh = &plan.mesh;
        let sent = |call: &Collective| {
            let ranks = mesh.size(call.axis);
            let passes = if call.kind == CollectiveKind::AllReduce { 2 } else { 1 };
            (passes * call.bytes() as u128 * (ranks as u128 - 1) / ranks as u128) as u64
        };
        // A rank serves as many bytes of weights as it copies.
        let with_peers = |op: &Op| {
            let others = op.access.peer_adds.iter().filter(|(peer, _)| *peer != mesh.peer_index());
            let added: usize = others.map(|(_, shard)| shard.bytes().len()).sum();
            (added + if let Action::Pull(pull) = op.action { pull.remote_bytes() } else { 0 }) as u64
        };
        let of_wave = |wave: &Wave| {
            let ranks = mesh.size(Axis::Dp(ParamKind::Dense)) as u64;
            let bytes =
                wave.jobs.iter().map(|job| job.elements().len() * plan.update.whole.dtype.size()).sum::<usize>();
            2 * (bytes as u64 / ranks) / ranks * (ranks - 1) + wave.spreading(plan).map(|call| sent(&call)).sum::<u64>()
        };
        let of_ops = self.collectives().map(sent).chain(self.ops.iter().map(with_peers));
        of_ops.chain(plan.update.waves.iter().map(of_wave)).sum()
    }

    /// In the update, and in the rest of the pass.
    fn bytes_uploaded(&self, plan: &Plan) -> [u64; 2] {
        let mut bytes = [0; 2];
        for op in &self.ops {
            match op.action {
                Action::Update(stage, part @ UpdatePart::Upload) => {
                    bytes[0] += part
                        .copies(&plan.update.stages[stage])
                        .iter()
                        .map(|[from, _]| from.bytes().len() as u64)
                        .sum::<u64>();
                }
                Action::Copy(copy) if copy.from.is_on_host() => bytes[1] += copy.from.bytes().len() as u64,
                _ => {}
            }
        }
        bytes
    }

    /// An operation in words, for errors and traces. `earlier_rounds` are those of the segments before.
    pub(crate) fn describe(&self, plan: &Plan, op: &Op, earlier_rounds: usize) -> String {
        match op.action {
            Action::Update(stage, part) => part.describe(plan, &plan.update.stages[stage]),
            Action::Copy(copy) => copy.describe(plan),
            Action::ZeroTotals => "the start of the step".into(),
            Action::FitScales => "the search for the FP8 scales".into(),
            Action::Quantize => "the rounding of weights to FP8".into(),
            Action::Visit { round, position } => {
                let visit = plan.spec.describe(plan.route(self.pass).visits[position].visit);
                format!("{visit} in round {}", earlier_rounds + round)
            }
            Action::FinalizeGrad { bucket, .. } => {
                format!("the zeroing of gaps in the gradient of {}", plan.unit_name(bucket))
            }
            Action::Collective(call) | Action::Refresh(call) => {
                format!("the {} of {}", call.kind.name(), call.subject(plan))
            }
            Action::Pull(pull) => format!("the copy of {}", plan.unit_name(pull.bucket)),
            Action::Signal(flag) => format!("the signal of {}", flag.describe(plan)),
            Action::Await(flag) => format!("the wait for {}", flag.describe(plan)),
            Action::Zero(_) => "the zeroing of a gradient".into(),
            Action::Convert { .. } => "a gradient's rounding or addition".into(),
            Action::SumSlices { .. } => "the sum of a gradient's slices".into(),
            Action::Norm { .. } => "a gradient's norm".into(),
            Action::WriteTotals => "the end of the step".into(),
            Action::Synchronize => "the end of a segment".into(),
        }
    }
}

impl Plan {
    /// What one rank sends in a training step of this many micro-batches per rank, with ring collectives.
    /// Under [`Transport::Peer`](crate::Transport::Peer), each visit is taken to add its whole gradient once.
    /// It includes the collectives that [visits declare](crate::ModelSpec::collective).
    pub fn bytes_sent(&self, micro_batches: usize) -> u64 {
        let sent = |rounds| Schedule::only_to_count(self, rounds).bytes_sent(self);
        // Every round after the first adds the same.
        let first = sent(1);
        let more = micro_batches.saturating_sub(1) as u64;
        let of_engine = first.saturating_add(more.saturating_mul(sent(2) - first));
        let of_visits = MeshAxis::IN_VISITS.map(|axis| self.bytes_sent_along(axis, micro_batches));
        of_visits.into_iter().fold(of_engine, u64::saturating_add)
    }

    /// What one rank copies from the host in such a step: for the update, and beside the visits. No more goes back.
    pub fn bytes_uploaded(&self, micro_batches: usize) -> [u64; 2] {
        if self.host_memory_bytes() == 0 {
            return [0; 2];
        }
        let uploaded = |rounds| Schedule::only_to_count(self, rounds).bytes_uploaded(self);
        let [of_update, first] = uploaded(1);
        let [_, both] = uploaded(2);
        [of_update, first.saturating_add((micro_batches.saturating_sub(1) as u64).saturating_mul(both - first))]
    }

    /// The part of [`bytes_sent`](Self::bytes_sent) which visits declare along one axis.
    pub fn bytes_sent_along(&self, axis: MeshAxis, micro_batches: usize) -> u64 {
        let ranks = self.mesh.size(Axis::Along(axis)) as u128;
        let mut sent = 0;
        for planned in &self.route(PassKind::Training).visits {
            let declared = &self.spec.units[planned.visit.unit().0].collectives;
            for collective in
                declared.iter().filter(|declared| (declared.visit, declared.axis) == (planned.visit, axis))
            {
                let bytes = collective.len * collective.element.dtype(self.options.precision).size();
                sent += bytes as u128 * (ranks - 1) / ranks;
            }
        }
        u64::try_from(sent.saturating_mul(micro_batches as u128)).unwrap_or(u64::MAX)
    }
}
