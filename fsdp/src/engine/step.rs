//! The caller's walk through a step: micro-batches, and in each the visits of the route.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use flatshard_kernels::{Error, ErrorKind, Result, Stream, View, ensure, panic_message};

use super::executor::Cursor;
use super::{BackwardUnit, Executor, Fsdp, Report, Unit, unit};
use crate::optimizer::check_non_negative;
use crate::plan::Pass;
use crate::schedule::Action;
use crate::{Lane, UnitId, Visit};

/// The most visits in one step. Its schedule then takes about a gigabyte of host memory.
const MAX_VISITS: usize = 1 << 21;

/// A training step or an evaluation pass under way. Dropping it unfinished ends every rank with an error.
#[must_use = "a step does nothing until `finish`"]
pub struct Step<'a> {
    fsdp: &'a mut Fsdp,
    cursor: Cursor,
    micro_batches: usize,
    started: usize,
    finished: bool,
}

impl<'a> Step<'a> {
    pub(super) fn start(fsdp: &'a mut Fsdp, pass: Pass, micro_batches: usize) -> Result<Self> {
        let cursor = fsdp.guarded(|fsdp| {
            fsdp.world().set_step(fsdp.steps + 1);
            let rounds = fsdp.agree_on_start(pass, micro_batches)?;
            fsdp.executor.start(pass, rounds)
        })?;
        Ok(Self { fsdp, cursor, micro_batches, started: 0, finished: false })
    }

    /// Starts this rank's next micro-batch. What the one before left out of the route is skipped.
    pub fn micro_batch(&mut self) -> Result<MicroBatch<'_>> {
        let (round, announced, cursor) = (self.started, self.micro_batches, &mut self.cursor);
        self.fsdp.guarded(|fsdp| {
            ensure!(round < announced, "the step was started for {announced} micro-batches, and this is one more");
            skip_to(&fsdp.executor, cursor, (round, 0))
        })?;
        self.started += 1;
        let (executor, loss_scale) = (&self.fsdp.executor, self.fsdp.loss_scale.scale as f32);
        Ok(MicroBatch { executor, cursor: &mut self.cursor, round, loss_scale, previous: None })
    }

    /// Ends the step: divides by the counted tokens of all ranks, takes the norm, clips, and queues the update.
    ///
    /// `tokens` is how many this rank's micro-batches counted in their loss. It waits for the gradients, but not for
    /// the update, which overlaps the next step. After an evaluation it only sums the loss.
    ///
    /// After more skipped steps in a row than [`Options::max_skipped_steps`](crate::Options::max_skipped_steps), every
    /// rank gets an [`ErrorKind::NonFinite`] error with the cause. That step counts, and the engine can still save, or
    /// load an earlier checkpoint.
    pub fn finish(self, tokens: u64) -> Result<Report> {
        self.finish_unless(tokens, |_, _| Ok(false))
    }

    /// As [`finish`](Self::finish), but the update is made only if `accept`, having seen the loss and the norms,
    /// returns true on every rank. A declined step counts as a skipped one. If one rank calls this, all must.
    ///
    /// ```
    /// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
    /// # let (mut spec, device) = (ModelSpec::new(), Device::cpu());
    /// # let layer = spec.unit("layer");
    /// # let weight = spec.param(layer, "weight", [1, 2], Init::constant(1.0));
    /// # let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(&World::alone(), &device)?;
    /// let spike = device.tensor(&[300.0f32, 400.0], 1, 2)?;
    /// let mut step = fsdp.step(1)?;
    /// step.micro_batch()?.backward(layer, |unit| unit.main_grad(weight)?.accumulate(spike.view()))?;
    /// let report = step.finish_if(1, |report| report.grad_norm() < 10.0)?;
    /// assert!(report.skipped() && report.grad_norm() == 500.0);
    /// assert_eq!(fsdp.read_param(weight)?, [1.0, 1.0]);
    /// # Ok::<(), Error>(())
    /// ```
    pub fn finish_if(self, tokens: u64, accept: impl FnOnce(&Report) -> bool) -> Result<Report> {
        self.finish_unless(tokens, |fsdp, report| {
            let vote = [u8::from(accept(report))];
            let votes = fsdp.world().exchange("the decision on an update", &vote)?;
            Ok(votes.iter().any(|vote| vote[..] != [1]))
        })
    }

    /// Ends the step as if it had not been taken: the weights, the step count and the loss scale stay as they were.
    /// The report shows whether the model still computes finite numbers, such as before a save.
    pub fn discard(mut self, tokens: u64) -> Result<Report> {
        let (mut report, _) = self.reduce(tokens)?;
        report.skipped = self.cursor.schedule.pass == Pass::Training;
        Ok(report)
    }

    fn finish_unless(mut self, tokens: u64, declines: impl FnOnce(&Fsdp, &Report) -> Result<bool>) -> Result<Report> {
        let (mut report, sums) = self.reduce(tokens)?;
        if self.cursor.schedule.pass == Pass::Evaluation {
            return Ok(report);
        }
        self.fsdp.guarded(|fsdp| {
            report.skipped |= declines(fsdp, &report)?;
            fsdp.conclude(&report, &sums)
        })?;

        let skipped = self.fsdp.loss_scale.skipped_in_a_row;
        if skipped <= self.fsdp.plan().options.max_skipped_steps {
            return Ok(report);
        }
        let cause = self.fsdp.guarded(|fsdp| fsdp.diagnose(&report))?;
        let step = self.fsdp.steps;
        let message =
            format!("{skipped} steps in a row, up to step {step}, had a gradient that is not finite: {cause}");
        Err(Error::new(ErrorKind::NonFinite, message))
    }

    /// Runs the rest of the schedule, and returns what it found and the totals behind that.
    fn reduce(&mut self, tokens: u64) -> Result<(Report, Vec<i64>)> {
        self.finished = true;
        let cursor = &mut self.cursor;
        self.fsdp.guarded(|fsdp| {
            ensure!(tokens < 1 << 39, "{tokens} tokens pass the limit of 2^39 for one rank and step");
            skip_to(&fsdp.executor, cursor, (usize::MAX, 0))?;
            let sums = fsdp.executor.finish(cursor, tokens as i64)?;
            Ok((Report::new(fsdp.spec(), cursor.schedule.pass, &sums, fsdp.loss_scale.scale), sums))
        })
    }
}

impl fmt::Debug for Step<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Step")
            .field("micro_batches", &self.micro_batches)
            .field("started", &self.started)
            .finish_non_exhaustive()
    }
}

impl Drop for Step<'_> {
    fn drop(&mut self) {
        if !self.finished {
            let cause = if std::thread::panicking() { "the caller panicked" } else { "`finish` was not called" };
            self.fsdp.executor.abort(Error::caller(format_args!("a step was abandoned: {cause}")));
        }
    }
}

/// One micro-batch's way along the route. Visits that it leaves out contribute nothing.
pub struct MicroBatch<'a> {
    executor: &'a Executor,
    cursor: &'a mut Cursor,
    round: usize,
    loss_scale: f32,
    previous: Option<Visit>,
}

impl MicroBatch<'_> {
    /// Runs `work` with the unit's weights gathered.
    pub fn forward<T>(&mut self, unit: UnitId, work: impl FnOnce(&Unit<'_>) -> Result<T>) -> Result<T> {
        self.visit(Visit::Forward(unit), |unit| work(&unit))
    }

    /// Runs `work` with the unit's weights gathered and its gradients open.
    pub fn backward<T>(&mut self, unit: UnitId, work: impl FnOnce(&BackwardUnit<'_>) -> Result<T>) -> Result<T> {
        self.visit(Visit::Backward(unit), |unit| work(&BackwardUnit(unit)))
    }

    /// Adds a contiguous fp32 view of losses, one for each token, to the step's loss.
    pub fn add_loss(&self, losses: View<'_>) -> Result<()> {
        unit::add_loss(self.executor, losses)
    }

    /// What the loss's gradient must be multiplied by before it goes backward. It is 1, except in fp16.
    pub fn loss_scale(&self) -> f32 {
        self.loss_scale
    }

    /// Whether backward visits follow, which is not so in an evaluation.
    pub fn is_training(&self) -> bool {
        self.cursor.schedule.pass == Pass::Training
    }

    /// The compute stream, for work between visits.
    pub fn stream(&self) -> &Stream {
        self.executor.stream(Lane::Compute)
    }

    fn visit<T>(&mut self, visit: Visit, work: impl FnOnce(Unit<'_>) -> Result<T>) -> Result<T> {
        let executor = self.executor;
        executor.check()?;
        let place = || executor.plan.spec.describe(visit);
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            let position = self.find(visit)?;
            skip_to(executor, self.cursor, (self.round, position))?;
            let stop = &executor.plan.route(self.cursor.schedule.pass).stops[position];
            let output = executor.run(self.cursor, |_| work(Unit { executor, stop })).map_err(|error| {
                // Another rank's failure already says where it happened.
                if executor.device.check().as_ref() == Err(&error) { error } else { error.context(place()) }
            })?;
            self.previous = Some(visit);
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
        let (plan, stops) = (&self.executor.plan, &self.executor.plan.route(self.cursor.schedule.pass).stops);
        plan.spec.unit_spec(visit.unit())?;
        let from = match self.cursor.op().action {
            Action::Visit { round, position } if round == self.round => position,
            _ => stops.len(),
        };
        (from..stops.len()).find(|&position| stops[position].visit == visit).ok_or_else(|| {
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
fn skip_to(executor: &Executor, cursor: &mut Cursor, goal: (usize, usize)) -> Result<()> {
    while let Action::Visit { round, position } = cursor.op().action
        && (round, position) < goal
    {
        let (plan, visit) = (&executor.plan, executor.plan.route(cursor.schedule.pass).stops[position].visit);
        if plan.spec.units[visit.unit().0].communicates && plan.mesh.expert_groups > 1 {
            let (visit, remedy) = (plan.spec.describe(visit), "run it on every rank, with no tokens if need be");
            let message = format!("round {round} skips {visit}, whose collectives other ranks wait for: {remedy}");
            return Err(Error::new(ErrorKind::OffRoute, message));
        }
        executor.run(cursor, |_| Ok(()))?;
        executor.advance(cursor)?;
    }
    Ok(())
}

impl Fsdp {
    /// Settles the learning rate, and returns the most micro-batches of any rank.
    fn agree_on_start(&mut self, pass: Pass, micro_batches: usize) -> Result<usize> {
        let what = if pass == Pass::Training { "the start of a step" } else { "the start of an evaluation" };
        let own = [(micro_batches as u64).to_le_bytes(), self.learning_rate.to_le_bytes()];
        let decode = |message: &Vec<u8>| match message.as_chunks().0 {
            &[count, rate] => (u64::from_le_bytes(count), f64::from_le_bytes(rate)),
            _ => (u64::MAX, f64::NAN),
        };
        let (counts, rates): (Vec<_>, Vec<_>) =
            self.world().exchange(what, own.as_flattened())?.iter().map(decode).unzip();
        if pass == Pass::Training {
            self.learning_rate = common_rate(&rates)?;
        }
        // Even without any micro-batch there is one round, so that every gradient is defined.
        let (rounds, visits) = (counts.into_iter().fold(1, u64::max) as usize, self.plan().route(pass).stops.len());
        ensure!(
            rounds.saturating_mul(visits) <= MAX_VISITS,
            "{rounds} micro-batches of {visits} visits pass the limit of {MAX_VISITS} visits in a step: use fewer, larger ones"
        );
        Ok(rounds)
    }
}

/// Rank 0's rate. The others' may differ by rounding, as two machines' cosines do.
fn common_rate(rates: &[f64]) -> Result<f64> {
    rates.iter().try_for_each(|&rate| check_non_negative("learning rate", rate))?;
    let first = rates[0];
    let Some(rank) = rates.iter().position(|rate| (rate - first).abs() > 1e-6 * first) else { return Ok(first) };
    let remedy = "call `set_learning_rate` alike on every rank";
    let message = format!("the learning rate is {first} on rank 0, and {} on rank {rank}: {remedy}", rates[rank]);
    Err(Error::new(ErrorKind::Mismatch, message))
}
