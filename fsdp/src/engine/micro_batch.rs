//! One micro-batch's visits along the route.

use std::collections::BTreeMap;
use std::fmt;
use std::hash::Hash;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::{AtomicU64, Ordering};

use flatshard_collectives::internal::WorldInternals;
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Error, ErrorKind, Result, Stream, View, panic_message};

use super::cursor::Cursor;
use super::executor::Executor;
use super::unit::{self, BackwardUnit, Unit};
use crate::mesh::ParamKind;
use crate::plan::PassKind;
use crate::{DeviceMesh, Lane, MeshAxis, Plan, UnitId, Visit};

/// A number of visits to one unit.
#[derive(Clone, Copy, Default)]
struct VisitCount {
    forward: usize,
    backward: usize,
}

impl VisitCount {
    fn add(&mut self, visit: Visit) {
        match visit {
            Visit::Forward(_) => self.forward += 1,
            Visit::Backward(_) => self.backward += 1,
        }
    }

    /// Each forward visit owes a backward one, unless the route has fewer of those, as it does with recomputation.
    fn owes_backward(self, on_route: Self) -> bool {
        let owed = self.forward * on_route.backward.min(on_route.forward) / on_route.forward.max(1);
        self.forward > 0 && self.backward < owed.max(1)
    }
}

/// The visits that a micro-batch has made.
#[derive(Default)]
pub(super) struct Visited {
    /// By the unit's index.
    counts: BTreeMap<usize, VisitCount>,
    may_skip_backward: bool,
}

impl Visited {
    /// Refuses a micro-batch that used trained weights, and left out a visit that writes their gradient.
    pub(super) fn check_backward(&self, plan: &Plan, pass: PassKind) -> Result<()> {
        if self.may_skip_backward || self.counts.values().all(|count| count.backward >= count.forward) {
            return Ok(());
        }
        let route = &plan.route(pass).visits;
        let mut on_route = vec![VisitCount::default(); plan.spec.units.len()];
        for planned in route {
            on_route[planned.visit.unit().0].add(planned.visit);
        }
        let owes = |unit: usize| self.counts.get(&unit).is_some_and(|count| count.owes_backward(on_route[unit]));
        let forgotten = route.iter().find(|planned| !planned.grads.is_empty() && owes(planned.visit.unit().0));
        let Some(planned) = forgotten else { return Ok(()) };
        let message = format!(
            "a micro-batch used trained weights, and left out {}, so their gradient would lack it: make that visit, \
             or call `MicroBatch::skip_backward` if this is meant",
            plan.spec.describe(planned.visit)
        );
        Err(Error::new(ErrorKind::OffRoute, message))
    }
}

/// One micro-batch's way along the route. Visits that it leaves out contribute nothing.
pub struct MicroBatch<'a> {
    executor: &'a Executor,
    cursor: &'a mut Cursor,
    visited: &'a mut Visited,
    id: u64,
    step: u64,
    round: usize,
    loss_scale: f32,
    previous: Option<Visit>,
}

impl<'a> MicroBatch<'a> {
    pub(super) fn new(
        executor: &'a Executor,
        cursor: &'a mut Cursor,
        visited: &'a mut Visited,
        step: u64,
        round: usize,
        loss_scale: f32,
    ) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        Self {
            executor,
            cursor,
            visited,
            id: NEXT_ID.fetch_add(1, Ordering::Relaxed),
            step,
            round,
            loss_scale,
            previous: None,
        }
    }

    /// Runs `work` with the unit's weights gathered.
    pub fn forward<T>(&mut self, unit: UnitId, work: impl FnOnce(&Unit<'_>) -> Result<T>) -> Result<T> {
        self.visit(Visit::Forward(unit), |unit| work(&unit))
    }

    /// Runs `work` with the unit's weights gathered and its gradients open.
    pub fn backward<T>(&mut self, unit: UnitId, work: impl FnOnce(&BackwardUnit<'_>) -> Result<T>) -> Result<T> {
        self.visit(Visit::Backward(unit), |unit| work(&BackwardUnit(unit)))
    }

    /// Says that this micro-batch means to leave out backward visits of trained units that it has visited forward, as
    /// for a sample that is filtered out, or a branch that the loss does not use. Otherwise that is an error.
    pub fn skip_backward(&mut self) {
        self.visited.may_skip_backward = true;
    }

    /// A number that no other micro-batch of this process has, for telling whose activations a buffer holds.
    pub fn id(&self) -> u64 {
        self.id
    }

    /// How many training steps came before this one: [`Fsdp::steps`](crate::Fsdp::steps), which a checkpoint restores.
    pub fn step(&self) -> u64 {
        self.step
    }

    /// Its number among all micro-batches of the step, if they are dealt out in turn to the data-parallel ranks.
    pub fn index(&self) -> usize {
        let mesh = self.mesh();
        self.round * mesh.data_parallel_size() + mesh.data_parallel_rank()
    }

    /// This rank's place among all.
    pub fn mesh(&self) -> DeviceMesh {
        DeviceMesh(self.executor.plan.mesh)
    }

    /// Has the step fail unless all ranks that work on this micro-batch give the same `inputs`. It costs no wait.
    pub fn compare_inputs(&self, inputs: &(impl Hash + ?Sized)) {
        if self.executor.plan.mesh.model_parallel_size() > 1 {
            self.executor.inputs.add(inputs);
        }
    }

    /// The engine's [seed](crate::Options::seed).
    pub fn seed(&self) -> u64 {
        self.executor.plan.options.seed
    }

    /// Adds a contiguous fp32 view of losses, one for each token, to the step's loss. Ranks that work on one micro-batch
    /// all give the same, which counts once.
    pub fn add_loss(&self, losses: View<'_>) -> Result<()> {
        if self.executor.plan.mesh.counts_replicated(ParamKind::Dense) { self.add_partial_loss(losses) } else { Ok(()) }
    }

    /// The same where each of those ranks has the losses of its own tokens. They are summed.
    pub fn add_partial_loss(&self, losses: View<'_>) -> Result<()> {
        unit::add_loss(&self.executor.plan, self.executor.between_visits(self.cursor), losses)
    }

    /// Adds `f32` or `f64` losses from the host to the step's loss. The sum is exact, so neither their order nor their
    /// ranks change a bit. One that is not finite in fp32 makes the loss NaN, as on the device. They count once, as
    /// in [`add_loss`](Self::add_loss).
    pub fn add_host_loss(&self, losses: &[impl Copy + Into<f64>]) {
        self.executor.host_loss.borrow_mut().add(losses);
    }

    /// What the loss's gradient must be multiplied by before it goes backward. It is 1, except in fp16.
    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    /// Whether backward visits follow, which is not so in an evaluation.
    pub fn is_training(&self) -> bool {
        self.cursor.pass == PassKind::Training
    }

    /// The compute stream, for work between visits.
    pub fn stream(&self) -> &Stream {
        self.executor.stream(Lane::Compute)
    }

    fn visit<T>(&mut self, visit: Visit, work: impl FnOnce(Unit<'_>) -> Result<T>) -> Result<T> {
        let executor = self.executor;
        executor.check()?;
        executor.choose_matmuls(
            executor.world.collectives_take_time() && executor.plan.has_collectives_beside_matmuls(visit),
        );
        let place = || executor.plan.spec.describe(visit);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let position = self.find(visit)?;
            skip_to(executor, self.cursor, (self.round, position))?;
            let planned = &executor.plan.route(self.cursor.pass).visits[position];
            let output =
                executor.run(self.cursor, |_, views| work(Unit { executor, views, planned })).map_err(|error| {
                    // Another rank's failure already says where it happened.
                    let is_from_a_peer = executor.device.check().as_ref() == Err(&error);
                    if is_from_a_peer { error } else { error.context(place()) }
                })?;
            self.previous = Some(visit);
            self.visited.counts.entry(visit.unit().0).or_default().add(visit);
            executor.advance(self.cursor).map(|()| output)
        }));
        let outcome = outcome.unwrap_or_else(|panic| {
            executor.abort(Error::caller(format_args!("{} panicked: {}", place(), panic_message(&*panic))));
            resume_unwind(panic)
        });
        outcome.map_err(|error| executor.abort(error))
    }

    /// The next place on the route with this visit.
    fn find(&self, visit: Visit) -> Result<usize> {
        let plan = &self.executor.plan;
        let visits = &plan.route(self.cursor.pass).visits;
        plan.spec.unit_spec(visit.unit())?;
        let from = match self.cursor.next_visit() {
            Some((round, position)) if round == self.round => position,
            _ => visits.len(),
        };
        (from..visits.len()).find(|&position| visits[position].visit == visit).ok_or_else(|| {
            let previous = self.previous.map_or("the micro-batch's start".into(), |visit| plan.spec.describe(visit));
            let remedy = match (self.is_training(), visit) {
                (false, Visit::Backward(_)) => "an evaluation has only forward visits",
                _ => "declare the order of visits with `ModelSpec::route`",
            };
            let message = format!("the route does not lead from {previous} to {}: {remedy}", plan.spec.describe(visit));
            Error::new(ErrorKind::OffRoute, message)
        })
    }
}

impl fmt::Debug for MicroBatch<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("MicroBatch")
            .field("round", &self.round)
            .field("previous", &self.previous)
            .finish_non_exhaustive()
    }
}

/// Takes part in all that comes before a (round, position), without contributing.
pub(super) fn skip_to(executor: &Executor, cursor: &mut Cursor, goal: (usize, usize)) -> Result<()> {
    while let Some((round, position)) = cursor.next_visit()
        && (round, position) < goal
    {
        let plan = &executor.plan;
        let planned = &plan.route(cursor.pass).visits[position];
        let visit = planned.visit;
        if plan.axes_of(visit).any(|axis| axis == MeshAxis::Expert) {
            let Some(idle) = executor.idle_visits.borrow().get(&visit.unit().0).cloned() else {
                let visit = plan.spec.describe(visit);
                let remedy = "run it on every rank, with no tokens if need be, or see `Fsdp::when_idle`";
                let message = format!("round {round} skips {visit}, whose collectives other ranks wait for: {remedy}");
                return Err(Error::new(ErrorKind::OffRoute, message));
            };
            executor.run(cursor, |_, views| {
                let unit = Unit { executor, views, planned };
                match visit {
                    Visit::Forward(_) => idle.forward(&unit),
                    Visit::Backward(_) => idle.backward(&BackwardUnit(unit)),
                }
            })?;
        } else {
            executor.run(cursor, |_, _| Ok(()))?;
        }
        executor.advance(cursor)?;
    }
    Ok(())
}
