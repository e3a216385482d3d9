//! Queues a schedule's operations on the device's streams. It decides nothing.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use flatshard_collectives::{Group, World};
use flatshard_kernels::{Activity, DType, Device, Error, ErrorKind, Event, Result, Stream, Tensor, View, ensure, ops};

use super::Perturbation;
use super::main_grad::Ledger;
use super::visit_timer::VisitTimer;
use crate::mesh::{Axis, Cut, Placement};
use crate::plan::{Pass, Region, totals};
use crate::schedule::{Action, Collective, Kind, Op, Schedule, Segment};
use crate::{Lane, MemoryKind, Plan};

pub(crate) struct Executor {
    pub(crate) plan: Plan,
    pub(crate) world: World,
    /// The same ranks, as this engine's own exchanges and collectives meet them.
    pub(super) own_world: World,
    pub(crate) device: Device,
    /// Holds every region of the plan but the activations.
    arena: Tensor,
    activations: Tensor,
    /// Whether a pass was started and not finished.
    in_pass: bool,
    streams: Vec<Stream>,
    pub(crate) groups: BTreeMap<Axis, Group>,
    events: Vec<Event>,
    /// The latest for each pass and each place in a step.
    schedules: Vec<Arc<Schedule>>,
    perturbation: Perturbation,
    pub(super) ledger: RefCell<Ledger>,
    pub(super) visit_timer: Option<VisitTimer>,
    /// Whether main weights changed since the other ranks' copies of the compute weights were refreshed.
    pub(super) stale: bool,
    /// Which of the plan's transposes hold the present weights.
    pub(super) transposed: Vec<Cell<bool>>,
    /// Counts training and evaluation passes, so that each gets other pauses.
    passes: u64,
    failure: OnceLock<Error>,
    /// Why the weights are a mix of old and new. Unlike a failure, it ends with the next load that succeeds.
    pub(crate) half_loaded: Option<Error>,
}

/// How far the host has come in a step.
pub(super) struct Cursor {
    pub(super) pass: Pass,
    pub(super) rounds: usize,
    /// One for each kind of segment that the step has.
    schedules: Vec<Arc<Schedule>>,
    /// The current one, the rounds before it, and its next operation.
    schedule: Arc<Schedule>,
    earlier_rounds: usize,
    next: usize,
}

impl Cursor {
    fn op(&self) -> &Op {
        &self.schedule.ops[self.next]
    }

    /// The round and the position on the route of the next visit, unless all are over.
    pub(super) fn next_visit(&self) -> Option<(usize, usize)> {
        let Action::Visit { round, position } = self.op().action else { return None };
        Some((self.earlier_rounds + round, position))
    }

    fn enter_next_segment(&mut self, plan: &Plan) {
        self.earlier_rounds += self.schedule.segment.rounds;
        let segment = Segment::at(self.earlier_rounds, self.rounds, plan.route(self.pass).stops.len());
        let schedule = self.schedules.iter().find(|schedule| schedule.segment == segment);
        self.schedule = schedule.expect("the step's start has made a schedule for each of its segments").clone();
        self.next = 0;
    }
}

impl Executor {
    pub(super) fn new(plan: Plan, world: &World, device: &Device, perturbation: Perturbation) -> Result<Self> {
        let training = Arc::new(Schedule::new(&plan, Pass::Training, Segment::whole(1)));
        // One round uses every group, but for that of weights which no visit reads and which can still be streamed out.
        let mut axes: BTreeSet<_> = training.collectives().map(|call| call.axis).collect();
        let buckets = plan.layout.buckets.iter().zip(&plan.cuts);
        axes.extend(buckets.filter_map(|(bucket, cuts)| plan.mesh.between(cuts.weights, Cut::Whole, bucket.placement)));
        axes.extend(plan.spec.units.iter().any(|unit| unit.communicates).then_some(Axis::Expert));
        let own_world = world.for_new_engine();
        let groups = axes.into_iter().map(|axis| Ok((axis, own_world.group(device, &plan.mesh.members(axis))?)));
        let groups = groups.collect::<Result<_>>()?;

        let allocate = |bytes| device.zeros(DType::U8, 1, bytes).map_err(|error| explain(error, &plan));
        let arena = allocate(plan.peak_memory_bytes() - plan.activation_bytes)?;
        // SAFETY: the schedule's waits order the streams' work on it, and the caller's code gets views only from `lend`.
        let arena = unsafe { arena.for_all_streams() };
        // SAFETY: every view of it is lent to the compute stream.
        let activations = unsafe { allocate(plan.activation_bytes)?.for_all_streams() };
        let streams = Lane::ALL.iter().map(|&lane| match lane {
            _ if !plan.options.overlap => Ok(device.stream().clone()),
            Lane::Compute => Ok(device.stream().clone()),
            _ => device.new_stream(&format!("{lane:?}").to_lowercase()),
        });
        let executor = Self {
            world: world.clone(),
            own_world,
            device: device.clone(),
            arena,
            activations,
            in_pass: false,
            streams: streams.collect::<Result<_>>()?,
            groups,
            events: plan.layout.buckets.iter().map(|_| device.new_event()).collect::<Result<_>>()?,
            schedules: vec![training],
            perturbation,
            ledger: RefCell::new(Ledger::new(&plan)),
            visit_timer: None,
            stale: false,
            transposed: vec![Cell::new(false); plan.transposes.len()],
            passes: 0,
            failure: OnceLock::new(),
            half_loaded: None,
            plan,
        };
        if executor.perturbation.poison {
            // All bits set is a NaN in every float type.
            device.stream().write(executor.view(executor.plan.pool)?, &vec![u8::MAX; executor.plan.pool.len])?;
            device.stream().synchronize()?;
        }
        Ok(executor)
    }

    pub(crate) fn view(&self, region: Region) -> Result<View<'_>> {
        self.arena.view().slice_cols(region.bytes())?.reinterpret(region.dtype)
    }

    /// A view for the caller's code, which no other stream than the lane's accepts.
    pub(super) fn lend(&self, region: Region, lane: Lane) -> Result<View<'_>> {
        Ok(self.view(region)?.lent_to(self.stream(lane)))
    }

    pub(super) fn activation(&self, region: Region) -> Result<View<'_>> {
        let view = self.activations.view().slice_cols(region.bytes())?.reinterpret(region.dtype)?;
        Ok(view.lent_to(self.stream(Lane::Compute)))
    }

    /// Between steps, whatever reads or writes weights and optimizer state goes on [`Lane::Update`], behind the update.
    pub(crate) fn stream(&self, lane: Lane) -> &Stream {
        &self.streams[lane as usize]
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.check()?;
        self.streams.iter().try_for_each(Stream::synchronize)
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().or(self.half_loaded.as_ref()).map_or_else(|| self.device.check(), |error| Err(error.clone()))
    }

    /// A step's borrow keeps other calls out, unless it was leaked. They would race with what it has queued.
    pub(super) fn check_between_passes(&self) -> Result<()> {
        ensure!(!self.in_pass, "the last step was forgotten instead of finished: end each with `Step::finish`");
        Ok(())
    }

    /// Ends this engine and every rank's waits, and returns the error to pass on.
    pub(crate) fn abort(&self, error: Error) -> Error {
        self.failure.get_or_init(|| {
            self.world.abort(&error);
            error.clone()
        });
        error
    }

    /// Ends this engine, and then the job, unless an error that explains it is on its way up the stack.
    pub(super) fn abandon(&self, symptom: Error) {
        self.failure.get_or_init(|| {
            match self.device.check() {
                Ok(()) => _ = self.world.abort_unless_explained(&symptom),
                Err(cause) => self.world.abort(&cause),
            }
            symptom
        });
    }

    /// Marks the end of a bucket's update, for the next pass's [`Action::Updated`].
    pub(super) fn record_update(&self, bucket: usize) -> Result<()> {
        self.stream(Lane::Update).record(&self.events[bucket])
    }

    /// The pause that belongs before a bucket's update, which is the operation at `index` of the next schedule.
    pub(super) fn pause_update(&self, index: usize) -> Result<()> {
        self.pause(Lane::Update, index)
    }

    fn pause(&self, lane: Lane, index: usize) -> Result<()> {
        let pause = self.perturbation.pause(lane, self.passes, index);
        if pause.is_zero() { Ok(()) } else { self.stream(lane).delay(pause) }
    }

    pub(super) fn start(&mut self, pass: Pass, rounds: usize) -> Result<Cursor> {
        self.check_between_passes()?;
        self.in_pass = true;
        let visits = self.plan.route(pass).stops.len();
        let schedules: Vec<_> =
            Segment::kinds(rounds, visits).into_iter().map(|kind| self.schedule(pass, kind)).collect();
        while schedules.iter().any(|schedule| self.events.len() < schedule.events) {
            self.events.push(self.device.new_event()?);
        }
        self.passes += 1;
        self.ledger.get_mut().touched.fill(false);
        if let Some(timer) = &mut self.visit_timer {
            timer.restart(&self.device, rounds.saturating_mul(visits))?;
        }
        let schedule = schedules[0].clone();
        let mut cursor = Cursor { pass, rounds, schedules, schedule, earlier_rounds: 0, next: 0 };
        self.advance(&mut cursor)?;
        Ok(cursor)
    }

    fn schedule(&mut self, pass: Pass, segment: Segment) -> Arc<Schedule> {
        let place = |segment: Segment| (segment.is_first, segment.is_last);
        self.schedules.retain(|old| old.pass != pass || place(old.segment) != place(segment) || old.segment == segment);
        let known = self.schedules.iter().find(|known| known.pass == pass && known.segment == segment);
        known.cloned().unwrap_or_else(|| {
            let schedule = Arc::new(Schedule::new(&self.plan, pass, segment));
            self.schedules.push(schedule.clone());
            schedule
        })
    }

    /// Queues operations up to the next one that needs the caller: a visit, or the tally.
    pub(super) fn advance(&self, cursor: &mut Cursor) -> Result<()> {
        loop {
            match cursor.op().action {
                Action::Visit { .. } | Action::Tally => return Ok(()),
                Action::Drain => {
                    self.synchronize()?;
                    cursor.enter_next_segment(&self.plan);
                }
                _ => self.run(cursor, |op| self.perform(op))?,
            }
        }
    }

    /// Queues the next operation: its waits, the `work` that it stands for, and its event.
    pub(super) fn run<T>(&self, cursor: &mut Cursor, work: impl FnOnce(&Op) -> Result<T>) -> Result<T> {
        let (index, op) = (cursor.next, cursor.op());
        let (stream, queued_earlier) = (self.stream(op.lane), matches!(op.action, Action::Updated(_)));
        let waits = op.waits.iter().filter(|&&earlier| self.perturbation.deleted_wait != Some((index, earlier)));
        for event in waits.filter_map(|&earlier| cursor.schedule.ops[earlier].event) {
            stream.wait(&self.events[event])?;
        }
        if !queued_earlier {
            self.pause(op.lane, index)?;
        }
        let is_visit = matches!(op.action, Action::Visit { .. });
        let span = is_visit
            .then(|| stream.span(Activity::Unit, || cursor.schedule.describe(&self.plan, op, cursor.earlier_rounds)));
        let output = match &self.visit_timer {
            Some(timer) if is_visit => timer.time(stream, || work(op))?,
            _ => work(op)?,
        };
        drop(span);
        for &region in op.releases.iter().filter(|_| self.perturbation.poison) {
            ops::fill(stream, self.view(region)?.reinterpret(DType::F32)?, f32::from_bits(u32::MAX))?;
        }
        if let Some(event) = op.event.filter(|_| !queued_earlier) {
            stream.record(&self.events[event])?;
        }
        cursor.next += 1;
        Ok(output)
    }

    fn perform(&self, op: &Op) -> Result<()> {
        let (stream, sums) = (self.stream(op.lane), self.plan.totals);
        match op.action {
            Action::Updated(_) | Action::Visit { .. } | Action::Tally | Action::Drain => Ok(()),
            Action::Begin => stream.write(self.view(sums)?, &vec![0i64; sums.len]),
            Action::Seal { bucket, grad } => {
                self.ledger.borrow_mut().seal(&self.plan, bucket, stream, self.view(grad)?)
            }
            Action::Refresh(_) | Action::FitScales | Action::Quantize if !self.stale => Ok(()),
            Action::FitScales => self.fit_scales(stream),
            Action::Quantize => self.quantize(stream),
            Action::Collective(call) | Action::Refresh(call) => self.communicate(stream, call),
            Action::Convert { from, to, write } => ops::convert(stream, self.view(from)?, self.view(to)?, write),
            Action::SumSlices { from, to, write, inner } => {
                let slices = self.view(from)?.reshape(from.len / to.len, to.len)?;
                ops::sum_slices(stream, slices, self.view(to)?, write, inner)
            }
            Action::Norm { grad, squares } => ops::add_squares(stream, self.view(grad)?, self.view(squares)?),
        }
    }

    pub(super) fn communicate(&self, stream: &Stream, call: Collective) -> Result<()> {
        let (group, send, receive) = (&self.groups[&call.axis], self.view(call.send)?, self.view(call.receive)?);
        let what = call.subject(&self.plan);
        match call.kind {
            Kind::AllGather => group.all_gather(stream, send, receive, what),
            Kind::ReduceScatter => group.reduce_scatter(stream, send, receive, what),
            Kind::AllReduce => group.all_reduce(stream, receive, what),
            Kind::AllToAll => group.all_to_all(stream, send, receive, what),
        }
    }

    /// Queues the tally and all that follows it, and waits for the sums over all ranks: a step's one wait.
    pub(super) fn finish(&mut self, cursor: &mut Cursor, tokens: i64) -> Result<Vec<i64>> {
        let sums = self.plan.totals;
        self.run(cursor, |op| {
            let touched = &self.ledger.borrow().touched;
            let checksum = self.groups.get(&Axis::Expert).map_or(0, Group::checksum);
            let tally: Vec<_> =
                [tokens, checksum].into_iter().chain(touched.iter().map(|&flag| i64::from(flag))).collect();
            self.stream(op.lane).write(self.view(sums.slice(totals::TOKENS..totals::TOKENS + tally.len()))?, &tally)
        })?;
        while cursor.next < cursor.schedule.ops.len() {
            self.run(cursor, |op| self.perform(op))?;
        }
        (self.stale, self.in_pass) = (false, false);
        let sums: Vec<i64> = self.stream(Lane::Reduce).read(self.view(sums)?)?;
        if sums[totals::CHECKSUM] != 0 {
            let message =
                "ranks ran different collectives inside their visits: give all the same kinds and sizes, in one order";
            return Err(Error::new(ErrorKind::Mismatch, message));
        }
        Ok(sums)
    }
}

/// Adds to a failed allocation what it was for, and what would make it smaller.
fn explain(error: Error, plan: &Plan) -> Error {
    if error.kind() != ErrorKind::OutOfMemory {
        return error;
    }
    let gib = |bytes: usize| format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30));
    let kinds = MemoryKind::ALL.iter().map(|&kind| format!("{} {}", kind.name(), gib(plan.memory_bytes(kind))));
    let (total, kinds) = (gib(plan.peak_memory_bytes()), kinds.collect::<Vec<_>>().join(", "));
    let ranks = plan.mesh.size(Axis::Holders(Placement::Dense));
    let remedy = "use more ranks, a smaller micro-batch or recomputation";
    Error::new(error.kind(), format_args!("each of {ranks} ranks needs {total} ({kinds}): {remedy} ({error})"))
}
