//! A step as a list of operations on streams. Prefetch, buffer reuse and overlap are all decided here, so they can be
//! checked without running anything.

mod build;
mod segment;
mod waits;

use std::ops::Range;

use flatshard_kernels::Write;

pub(crate) use self::segment::Segment;
use crate::mesh::{Axis, Cut, Mesh, Placement};
use crate::plan::{Held, Pass, Plan, Region, totals};

/// One of the engine's streams.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Lane {
    /// The model's own work.
    Compute,
    /// All-gathers of weights.
    Gather,
    /// Gradient reduction, and the norm.
    Reduce,
    /// The optimizer.
    Update,
}

impl Lane {
    /// Every stream.
    pub const ALL: &[Self] = &[Self::Compute, Self::Gather, Self::Reduce, Self::Update];
}

pub(crate) const LANES: usize = Lane::ALL.len();

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) enum Kind {
    AllGather,
    ReduceScatter,
    AllReduce,
    AllToAll,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Collective {
    pub(crate) kind: Kind,
    pub(crate) axis: Axis,
    pub(crate) send: Region,
    pub(crate) receive: Region,
    /// None for the step's totals and the FP8 scales.
    pub(crate) bucket: Option<usize>,
}

impl Collective {
    /// The all-gather of every rank's candidate FP8 scales, unless this rank is alone.
    pub(crate) fn of_scales(plan: &Plan) -> Option<Self> {
        let axis = plan.mesh.between(Cut::Owned, Cut::Whole, Placement::Dense)?;
        let (send, receive) = (plan.own_candidate_scales(), plan.candidate_scales);
        Some(Self { kind: Kind::AllGather, axis, send, receive, bucket: None })
    }

    /// What it carries, in words.
    pub(crate) fn subject(self, plan: &Plan) -> &str {
        match self.bucket {
            Some(bucket) => plan.unit_name(bucket),
            None if self.receive == plan.totals => "the step's totals",
            None => "the FP8 scales",
        }
    }

    /// Between two cuts of a bucket, unless they are the same on this mesh.
    pub(crate) fn between(plan: &Plan, kind: Kind, bucket: usize, from: (Held, Cut), to: (Held, Cut)) -> Option<Self> {
        let axis = plan.mesh.between(from.1.max(to.1), from.1.min(to.1), plan.layout.buckets[bucket].placement)?;
        let [send, receive] = [from, to].map(|(held, cut)| held.at(&plan.range(bucket, cut)));
        Some(Self { kind, axis, send, receive, bucket: Some(bucket) })
    }

    /// Spreads updated compute weights to the ranks that keep them but do not update them, if there are any.
    pub(crate) fn refresh(plan: &Plan, bucket: usize) -> Option<Self> {
        let (weights, cuts) = (plan.buffers[bucket].weights, plan.cuts[bucket]);
        let call = Self::between(plan, Kind::AllGather, bucket, (weights, cuts.state), (weights, cuts.weights));
        call.filter(|_| plan.layout.buckets[bucket].trained)
    }

    pub(crate) fn bytes(&self) -> usize {
        self.send.bytes().len().max(self.receive.bytes().len())
    }
}

#[derive(Clone, Debug)]
pub(crate) enum Action {
    /// The previous step's update of a bucket. It was queued when that step ended, and is listed to be waited for.
    Updated(usize),
    /// Clears the totals.
    Begin,
    /// After main weights have changed: finds the FP8 scales that this rank's part of them needs.
    FitScales,
    /// Then, with every rank's scales: rounds them to FP8.
    Quantize,
    /// The caller's code, or nothing if this rank skips the visit.
    Visit {
        /// Counted from the segment's start.
        round: usize,
        position: usize,
    },
    /// Zeroes what no visit wrote of a gradient bucket.
    Seal {
        bucket: usize,
        grad: Region,
    },
    Collective(Collective),
    /// An all-gather of updated weights, left out when they have not changed.
    Refresh(Collective),
    Convert {
        from: Region,
        to: Region,
        write: Write,
    },
    /// Adds equal slices in rank order; `inner` undoes the order in which the holders of a bucket are listed.
    SumSlices {
        from: Region,
        to: Region,
        write: Write,
        inner: usize,
    },
    /// Adds the squares of `grad` to its unit's sum among the totals.
    Norm {
        grad: Region,
        squares: Region,
    },
    /// Writes the token count and the touched flags into the totals.
    Tally,
    /// Ends a segment that is not the step's last: the host waits for all streams.
    Drain,
}

#[derive(Clone, Debug)]
pub(crate) struct Op {
    pub(crate) lane: Lane,
    pub(crate) action: Action,
    /// Earlier operations on other lanes. None is implied by the rest.
    pub(crate) waits: Vec<usize>,
    /// The event to record after it, if a later operation waits for it.
    pub(crate) event: Option<usize>,
    /// Pool memory that holds nothing of use after it.
    pub(crate) releases: Vec<Region>,
}

/// The bytes that an operation touches.
pub(crate) struct Access {
    pub(crate) reads: Vec<Range<usize>>,
    pub(crate) writes: Vec<Range<usize>>,
    /// Collectives must not run at the same time, whatever they touch.
    pub(crate) communicates: bool,
}

#[derive(Clone, Debug)]
pub(crate) struct Schedule {
    pub(crate) pass: Pass,
    pub(crate) segment: Segment,
    /// In the order in which the host queues them.
    pub(crate) ops: Vec<Op>,
    /// How many events it needs. The first ones are the buckets' [`Action::Updated`].
    pub(crate) events: usize,
}

impl Schedule {
    pub(crate) fn new(plan: &Plan, pass: Pass, segment: Segment) -> Self {
        let mut schedule = Self { pass, segment, ops: build::operations(plan, pass, segment), events: 0 };
        waits::add_waits(&mut schedule, plan);
        waits::assign_events(&mut schedule, plan);
        schedule
    }

    pub(crate) fn access(&self, plan: &Plan, op: &Op) -> Access {
        let fp8 = || plan.fp8_buckets().map(|bucket| &plan.buffers[bucket]);
        let mains = || fp8().map(|buffers| buffers.main.region);
        let (reads, writes, communicates) = match op.action {
            Action::Updated(bucket) => {
                let buffers = &plan.buffers[bucket];
                let written = [buffers.main.region, buffers.weights.at(&buffers.main.range())];
                (vec![plan.main_grad(bucket).region], written.to_vec(), false)
            }
            Action::Begin => (vec![], vec![plan.totals], false),
            Action::Drain => (vec![], vec![], false),
            Action::FitScales => (mains().collect(), vec![plan.own_candidate_scales()], false),
            Action::Quantize => {
                let weights = fp8().map(|buffers| buffers.weights.at(&buffers.main.range()));
                (mains().chain([plan.candidate_scales]).collect(), weights.chain([plan.scales]).collect(), false)
            }
            Action::Visit { position, .. } => {
                let stop = &plan.route(self.pass).stops[position];
                let grads = stop.grads.iter().map(|used| plan.grad(used));
                let writes = grads.chain([plan.totals.slice(totals::LOSS)]).collect();
                let weights = stop.weights.iter().map(|used| plan.weights(used)).collect();
                (weights, writes, plan.spec.units[stop.visit.unit().0].communicates)
            }
            Action::Seal { grad, .. } => (vec![], vec![grad], false),
            Action::Collective(call) | Action::Refresh(call) => (vec![call.send], vec![call.receive], true),
            Action::Convert { from, to, .. } | Action::SumSlices { from, to, .. } => (vec![from], vec![to], false),
            Action::Norm { grad, squares } => (vec![grad], vec![squares], false),
            // The caller may add to the loss between visits too.
            Action::Tally => (vec![], vec![plan.totals.slice(0..totals::touched(&plan.spec).end)], false),
        };
        let bytes = |regions: Vec<Region>| regions.into_iter().map(Region::bytes).collect();
        // A release counts as a write, since it may poison.
        Access { reads: bytes(reads), writes: bytes([writes, op.releases.clone()].concat()), communicates }
    }

    pub(crate) fn collectives(&self) -> impl Iterator<Item = &Collective> {
        self.ops.iter().filter_map(|op| match &op.action {
            Action::Collective(call) | Action::Refresh(call) => Some(call),
            _ => None,
        })
    }

    pub(crate) fn bytes_sent(&self, mesh: &Mesh) -> u64 {
        let sent = |call: &Collective| {
            let (ranks, passes) = (mesh.size(call.axis), if call.kind == Kind::AllReduce { 2 } else { 1 });
            (passes * call.bytes() as u128 * (ranks as u128 - 1) / ranks as u128) as u64
        };
        self.collectives().map(sent).sum()
    }

    /// An operation in words, for errors and traces. `earlier_rounds` are those of the segments before.
    pub(crate) fn describe(&self, plan: &Plan, op: &Op, earlier_rounds: usize) -> String {
        match op.action {
            Action::Updated(bucket) => format!("the update of {}", plan.unit_name(bucket)),
            Action::Begin => "the start of the step".into(),
            Action::FitScales => "the search for the FP8 scales".into(),
            Action::Quantize => "the rounding of weights to FP8".into(),
            Action::Visit { round, position } => {
                let visit = plan.spec.describe(plan.route(self.pass).stops[position].visit);
                format!("{visit} in round {}", earlier_rounds + round)
            }
            Action::Seal { bucket, .. } => format!("the sealing of {}", plan.unit_name(bucket)),
            Action::Collective(call) | Action::Refresh(call) => {
                let kind = ["all-gather", "reduce-scatter", "all-reduce", "all-to-all"][call.kind as usize];
                format!("the {kind} of {}", call.subject(plan))
            }
            Action::Convert { .. } => "a gradient's rounding or addition".into(),
            Action::SumSlices { .. } => "the sum of a gradient's slices".into(),
            Action::Norm { .. } => "a gradient's norm".into(),
            Action::Tally => "the end of the step".into(),
            Action::Drain => "the end of a segment".into(),
        }
    }
}
