//! Queues a schedule's operations on the device's streams. It decides nothing.
//!
//! # Note [Updates overlap the next pass]
//!
//! A step's updates can be queued only once the host has the norm, and nothing waits for them until the next pass needs
//! a bucket. So they stand at the head of every pass's schedule, where its waits are derived from them, but are queued at
//! the end of the step before, by [`Executor::run_updates`]. Each records an event that no other operation
//! uses. After a skipped step or an evaluation that event is an old one, and the wait for it is over at once.
//!
//! # Note [Between passes]
//!
//! Loading, saving, reading weights and generation are in no schedule. They get their views from
//! [`Executor::between_passes`], which refuses while a pass is under way. A pass ends with the host's wait for all of it,
//! so only updates can still be running, and such work is queued behind them on [`Lane::Update`], or waits for all streams
//! first. Whatever writes waits for its stream before it returns. A GPU's kernels and copies reach offloaded memory as
//! they do its own.
//!
//! A checkpoint's snapshot does not wait: it reads only main weights and optimizer state, whose values nothing but a later
//! update on its own stream changes. What is offloaded is saved from where it lies, so that update waits for the save.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, OnceLock};

use flatshard_collectives::internal::{WorldExchange, WorldGroups, WorldInternals};
use flatshard_collectives::{Chain, Group, World};
use flatshard_kernels::internal::{DeviceInternals, StreamInternals, StreamSpans};
use flatshard_kernels::{Activity, DType, Device, Error, Event, Result, Stream, View, ensure, ops};

use super::cursor::Cursor;
use super::grad_tracker::GradTracker;
use super::host_loss::HostLoss;
use super::idle::IdleVisits;
use super::inputs::Inputs;
use super::memory::{Memory, Views};
use super::perturbation::Perturbation;
use super::transfer::Transfers;
use super::visit_timer::VisitTimer;
use crate::MeshAxis;
use crate::mesh::Axis;
use crate::plan::{PassKind, Plan, Region, Stage};
use crate::schedule::{Access, Action, Collective, Lane, Op, Schedule, Segment, UpdatePart};

pub(crate) struct Executor {
    pub(crate) plan: Plan,
    pub(crate) world: World,
    /// The same ranks, as this engine's own exchanges and collectives meet them.
    pub(super) own_world: World,
    pub(crate) device: Device,
    pub(super) memory: Memory,
    /// What work between passes may touch.
    everything: Access,
    of_exchanges: Access,
    /// Whether a pass was started and not finished.
    in_pass: bool,
    streams: Vec<Stream>,
    pub(crate) groups: BTreeMap<Axis, Group>,
    events: Vec<Event>,
    /// The latest for each pass and each place in a step.
    pub(crate) schedules: Vec<Arc<Schedule>>,
    pub(super) perturbation: Perturbation,
    pub(super) grad_tracker: RefCell<GradTracker>,
    pub(super) host_loss: RefCell<HostLoss>,
    pub(super) transfers: Transfers,
    pub(super) inputs: Inputs,
    /// By the unit's index.
    pub(super) idle_visits: RefCell<BTreeMap<usize, Arc<dyn IdleVisits>>>,
    pub(super) visit_timer: Option<VisitTimer>,
    /// Whether main weights changed since the other ranks' copies of the compute weights were refreshed.
    pub(super) stale: bool,
    /// Which of the plan's transposes hold the present weights.
    pub(super) transposed: Vec<Cell<bool>>,
    /// Counts training and evaluation passes.
    pub(super) passes: u64,
    /// How many elements of the plan's `local_grads` kernels are writing.
    pub(super) local_grads_in_use: Cell<usize>,
    failure: OnceLock<Error>,
    /// Why the weights are a mix of old and new. Unlike a failure, it ends with the next load that succeeds.
    pub(crate) half_loaded: Option<Error>,
}

impl Executor {
    pub(super) fn new(plan: Plan, world: &World, device: &Device, perturbation: Perturbation) -> Result<Self> {
        let training = Arc::new(Schedule::new(&plan, PassKind::Training, Segment::whole(1)));
        let own_world = world.for_new_engine();
        let groups = open_groups(&plan, &training, &own_world, device)?;
        let memory = Memory::new(&plan, &own_world, device)?;
        let streams = open_streams(&plan, device)?;
        let executor = Self {
            world: world.clone(),
            own_world,
            device: device.clone(),
            memory,
            everything: Access {
                writes: vec![plan.engine_memory(), plan.activations.shared_with_generation, plan.host_memory()],
                ..Access::default()
            },
            of_exchanges: Access::of_exchanges(&plan),
            in_pass: false,
            streams,
            groups,
            events: Vec::new(),
            schedules: vec![training],
            perturbation,
            grad_tracker: RefCell::new(GradTracker::new(&plan)),
            host_loss: RefCell::new(HostLoss::ZERO),
            transfers: Transfers::default(),
            inputs: Inputs::default(),
            idle_visits: RefCell::default(),
            visit_timer: None,
            stale: false,
            transposed: vec![Cell::new(false); plan.transposes.len()],
            passes: 0,
            local_grads_in_use: Cell::new(0),
            failure: OnceLock::new(),
            half_loaded: None,
            plan,
        };
        if executor.perturbation.poison {
            // All bits set is a NaN in every float type.
            let pool = executor.between_passes(Lane::Compute)?.write(executor.plan.pool)?;
            device.stream().write(pool, &vec![u8::MAX; pool.len()])?;
            device.stream().synchronize()?;
        }
        Ok(executor)
    }

    fn views<'a>(&'a self, op: &'a Op) -> Views<'a> {
        self.memory.views(&op.access, self.stream(op.lane))
    }

    /// For what the caller queues between visits. That goes on the compute stream just ahead of the next operation, a
    /// visit or the writing of the totals, whose declaration covers it.
    pub(super) fn between_visits<'a>(&'a self, cursor: &'a Cursor) -> Views<'a> {
        self.views(cursor.op())
    }

    /// For the collectives within a visit.
    pub(super) fn of_exchanges(&self) -> Views<'_> {
        self.memory.views(&self.of_exchanges, self.stream(Lane::Activations))
    }

    /// See Note [Between passes].
    pub(crate) fn between_passes(&self, lane: Lane) -> Result<Views<'_>> {
        self.check_between_passes()?;
        Ok(self.memory.views(&self.everything, self.stream(lane)))
    }

    pub(super) fn activation(&self, region: Region) -> Result<View<'_>> {
        self.memory.activation(region, self.stream(Lane::Compute))
    }

    pub(crate) fn stream(&self, lane: Lane) -> &Stream {
        &self.streams[lane as usize]
    }

    /// For the visits that follow, during which collectives may hold some SMs.
    pub(super) fn choose_matmuls(&self, is_beside_collectives: bool) {
        if let Some(cuda) = self.device.stream().cuda() {
            cuda.set_beside_collectives(is_beside_collectives);
            cuda.set_batch_invariant(self.plan.options.deterministic && !self.plan.activations.gathered.is_empty());
        }
    }

    pub(crate) fn synchronize(&self) -> Result<()> {
        self.check()?;
        self.streams.iter().try_for_each(Stream::synchronize)
    }

    pub(crate) fn check(&self) -> Result<()> {
        match self.failure.get().or(self.half_loaded.as_ref()) {
            Some(error) => Err(error.clone()),
            None => self.device.check(),
        }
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

    /// Queues the updates of the step that `cursor` has finished. See Note [Updates overlap the next pass].
    pub(super) fn run_updates(
        &self,
        cursor: &Cursor,
        mut work: impl FnMut(&Stage, Views<'_>) -> Result<()>,
    ) -> Result<()> {
        let schedule = &cursor.schedules[0];
        let mut last = None;
        for (index, op) in schedule.ops.iter().enumerate() {
            let Action::Update(stage, part) = op.action else { break };
            let stage = &self.plan.update.stages[stage];
            let views = self.views(op);
            op.waits.iter().try_for_each(|&earlier| views.stream.wait(&self.events[earlier]))?;
            self.pause(op.lane, index)?;
            let activity = if part == UpdatePart::Work { Activity::Unit } else { Activity::Peer };
            let _span = views.stream.span(activity, || schedule.describe(&self.plan, op, 0));
            for &[from, to] in part.copies(stage) {
                views.stream.copy(views.read(from)?, views.write(to)?)?;
            }
            if part == UpdatePart::Work {
                work(stage, views)?;
            }
            views.stream.record(&self.events[index])?;
            last = Some(index);
        }
        // See Note [Between passes].
        last.map_or(Ok(()), |last| self.stream(Lane::Update).wait(&self.events[last]))
    }

    pub(super) fn pause(&self, lane: Lane, index: usize) -> Result<()> {
        let pause = self.perturbation.pause(lane, self.passes, index);
        if pause.is_zero() { Ok(()) } else { self.stream(lane).delay(pause) }
    }

    pub(super) fn start(&mut self, pass: PassKind, rounds: usize) -> Result<Cursor> {
        self.check_between_passes()?;
        self.in_pass = true;
        let visits = self.plan.route(pass).visits.len();
        let mut schedules: Vec<_> =
            Segment::kinds(pass, rounds, visits).into_iter().map(|kind| self.schedule(pass, kind)).collect();
        if pass == PassKind::Evaluation && schedules.len() > 1 {
            schedules.push(Arc::new(Schedule::new(&self.plan, pass, Segment::AFTER_CANCEL)));
        }
        while schedules.iter().any(|schedule| self.events.len() < schedule.events) {
            self.events.push(self.device.new_event()?);
        }
        self.passes += 1;
        self.grad_tracker.get_mut().touched.fill(false);
        *self.host_loss.get_mut() = HostLoss::ZERO;
        if let Some(timer) = &mut self.visit_timer {
            timer.restart(&self.device, rounds.saturating_mul(visits))?;
        }
        let mut cursor = Cursor::new(pass, rounds, schedules);
        self.advance(&mut cursor)?;
        Ok(cursor)
    }

    fn schedule(&mut self, pass: PassKind, segment: Segment) -> Arc<Schedule> {
        let place = |segment: Segment| (segment.is_first, segment.is_last);
        self.schedules.retain(|old| old.pass != pass || place(old.segment) != place(segment) || old.segment == segment);
        let known = self.schedules.iter().find(|known| known.pass == pass && known.segment == segment);
        known.cloned().unwrap_or_else(|| {
            let schedule = Arc::new(Schedule::new(&self.plan, pass, segment));
            self.schedules.push(schedule.clone());
            schedule
        })
    }

    /// Queues operations up to the next one that needs the caller: a visit, or the writing of the totals.
    pub(super) fn advance(&self, cursor: &mut Cursor) -> Result<()> {
        loop {
            match cursor.op().action {
                Action::Visit { .. } | Action::WriteTotals => return Ok(()),
                Action::Synchronize => {
                    self.synchronize()?;
                    let cancels = cursor.pass == PassKind::Evaluation && self.vote_on_cancelling(cursor)?;
                    cursor.enter_next_segment(&self.plan, cancels);
                }
                // See Note [Updates overlap the next pass].
                Action::Update(..) => cursor.next += 1,
                _ => self.run(cursor, |action, views| self.perform(action, views))?,
            }
        }
    }

    /// See Note [Cancelling].
    fn vote_on_cancelling(&self, cursor: &Cursor) -> Result<bool> {
        self.own_world.reduce("going on with an evaluation", &cursor.wants_to_cancel, |votes| votes.contains(&true))
    }

    /// Queues the next operation: its waits, the `work` that it stands for, and its event.
    pub(super) fn run<T>(&self, cursor: &mut Cursor, work: impl FnOnce(&Action, Views<'_>) -> Result<T>) -> Result<T> {
        let op = cursor.op();
        let views = self.views(op);
        let stream = views.stream;
        for event in op.waits.iter().filter_map(|&earlier| cursor.schedule.ops[earlier].event) {
            stream.wait(&self.events[event])?;
        }
        self.pause(op.lane, cursor.next)?;
        let output = if matches!(op.action, Action::Visit { .. }) {
            let _span = stream.span(Activity::Unit, || cursor.schedule.describe(&self.plan, op, cursor.earlier_rounds));
            if let Some(peers) = views.peers {
                peers.report_progress(stream)?;
            }
            let output = match &self.visit_timer {
                Some(timer) => timer.time(stream, || work(&op.action, views))?,
                None => work(&op.action, views)?,
            };
            self.transfers.end_visit(stream)?;
            output
        } else {
            work(&op.action, views)?
        };
        if self.perturbation.poison {
            for &region in &op.releases {
                ops::fill(stream, views.write(region)?.reinterpret(DType::F32)?, f32::from_bits(u32::MAX))?;
            }
        }
        if let Some(event) = op.event {
            stream.record(&self.events[event])?;
        }
        cursor.next += 1;
        Ok(output)
    }

    /// Queues the writing of the totals and all that follows it, and waits for the sums over all ranks: a step's one wait.
    pub(super) fn finish(&mut self, cursor: &mut Cursor, tokens: i64) -> Result<Vec<i64>> {
        let wants_to_cancel = cursor.wants_to_cancel;
        self.run(cursor, |_, views| self.write_totals(views, tokens, wants_to_cancel))?;
        while cursor.next < cursor.schedule.ops.len() {
            self.run(cursor, |action, views| self.perform(action, views))?;
        }
        self.stale = false;
        self.in_pass = false;
        let all_reduce = self.views(&cursor.schedule.ops[cursor.next - 1]);
        let sums: Vec<i64> = all_reduce.stream.read(all_reduce.read(self.plan.totals)?)?;
        self.check_totals(&sums)?;
        Ok(sums)
    }
}

/// Those along which any unit runs collectives.
fn axes_of_visits(plan: &Plan) -> impl Iterator<Item = MeshAxis> {
    MeshAxis::IN_VISITS.into_iter().filter(|&axis| plan.spec.units.iter().any(|unit| unit.communicates_along(axis)))
}

/// Collective.
fn open_groups(plan: &Plan, training: &Schedule, world: &World, device: &Device) -> Result<BTreeMap<Axis, Group>> {
    let mut axes: BTreeSet<_> = training.collectives().map(|call| call.axis).collect();
    // Weights are streamed out by collectives, even where no visit gathers them so.
    for (index, bucket) in plan.layout.buckets.iter().enumerate() {
        axes.extend(plan.mesh.sharded_over(plan.placements[index].weights, bucket.kind));
        axes.extend(Collective::refresh(plan, index).map(|call| call.axis));
    }
    axes.extend(axes_of_visits(plan).map(Axis::Along));
    axes.extend(plan.update.waves.iter().flat_map(|wave| wave.spreading(plan)).map(|call| call.axis));

    let mut groups = BTreeMap::new();
    for axis in axes {
        let chain = if matches!(axis, Axis::Along(_)) { Chain::Activations } else { Chain::Sharding };
        groups.insert(axis, world.group_in(chain, device, &plan.mesh.members(axis))?);
    }
    Ok(groups)
}

/// One for each lane. That is the device's own wherever nothing would overlap.
fn open_streams(plan: &Plan, device: &Device) -> Result<Vec<Stream>> {
    let mut streams = Vec::new();
    for &lane in Lane::ALL {
        let has_work_to_overlap = match lane {
            Lane::Compute => false,
            Lane::Gather | Lane::Reduce | Lane::Update => true,
            Lane::Activations => axes_of_visits(plan).next().is_some(),
            Lane::Upload | Lane::Download => !plan.options.offload.is_empty(),
        };
        let overlaps = plan.options.overlap && has_work_to_overlap;
        streams.push(if overlaps { device.new_stream(lane.name())? } else { device.stream().clone() });
    }
    Ok(streams)
}
