//! A step as a list of operations on streams. Prefetch, buffer reuse and overlap are all decided here, so they can be
//! checked without running anything.

mod access;
mod action;
mod build;
mod collective;
mod op;
mod peer;
mod segment;
mod waits;

pub(crate) use self::access::Access;
pub(crate) use self::action::Action;
pub(crate) use self::collective::Collective;
#[cfg(any(test, feature = "testing"))]
pub(crate) use self::op::LANES;
pub use self::op::Lane;
pub(crate) use self::op::Op;
pub(crate) use self::peer::{Flag, Pull};
pub(crate) use self::segment::Segment;
use crate::MeshAxis;
use crate::mesh::{Axis, CollectiveKind};
use crate::plan::{PassKind, Plan};

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) pass: PassKind,
    pub(crate) segment: Segment,
    /// In the order in which the host queues them.
    pub(crate) ops: Vec<Op>,
    /// How many events it needs. The first ones are the buckets' [`Action::Update`].
    pub(crate) events: usize,
}

impl Schedule {
    pub(crate) fn new(plan: &Plan, pass: PassKind, segment: Segment) -> Self {
        Self::from_ops(plan, pass, segment, build::operations(plan, pass, segment))
    }

    /// Derives the waits and events of operations that have none yet.
    pub(crate) fn from_ops(plan: &Plan, pass: PassKind, segment: Segment, mut ops: Vec<Op>) -> Self {
        waits::add_waits(&mut ops);
        let events = waits::assign_events(&mut ops, plan.layout.buckets.len());
        Self { pass, segment, ops, events }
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
        self.collectives().map(sent).chain(self.ops.iter().map(with_peers)).sum()
    }

    /// An operation in words, for errors and traces. `earlier_rounds` are those of the segments before.
    pub(crate) fn describe(&self, plan: &Plan, op: &Op, earlier_rounds: usize) -> String {
        match op.action {
            Action::Update(bucket) => format!("the update of {}", plan.unit_name(bucket)),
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
        let sent = |rounds| Schedule::new(self, PassKind::Training, Segment::whole(rounds)).bytes_sent(self);
        // Every round after the first adds the same.
        let first = sent(1);
        let more = micro_batches.saturating_sub(1) as u64;
        let of_engine = first.saturating_add(more.saturating_mul(sent(2) - first));
        let of_visits = MeshAxis::IN_VISITS.map(|axis| self.bytes_sent_along(axis, micro_batches));
        of_visits.into_iter().fold(of_engine, u64::saturating_add)
    }

    /// The part of that which visits declare along one axis.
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
