//! A step as a list of operations on streams. Prefetch, buffer reuse and overlap are all decided here, so they can be
//! checked without running anything.

mod access;
mod action;
mod build;
mod collective;
mod op;
mod peer;
mod segment;
mod traffic;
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
use crate::plan::{PassKind, Plan};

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

    pub(crate) fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.ops.iter().filter_map(|op| match &op.action {
            Action::Collective(call) | Action::Refresh(call) => Some(call),
            _ => None,
        })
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
