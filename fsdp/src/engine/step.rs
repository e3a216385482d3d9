//! The caller's walk through a step: its start, its micro-batches and its end.

use std::fmt;

use flatshard_collectives::internal::{WorldExchange, WorldInternals};
use flatshard_kernels::{Error, ErrorKind, Result, ensure};

use super::cursor::Cursor;
use super::learning_rates::LearningRates;
use super::micro_batch::{MicroBatch, Visited, skip_to};
use super::{Fsdp, Report, inputs};
use crate::plan::PassKind;

/// Far above any real step, and below a count that has wrapped around, which every rank would work off for ever.
const MAX_ROUNDS: usize = 1 << 24;

/// A training step or an evaluation pass under way. Dropping it unfinished ends every rank with an error.
#[must_use = "a step does nothing until `finish`"]
pub struct Step<'a> {
    fsdp: &'a mut Fsdp,
    cursor: Cursor,
    micro_batches: usize,
    started: usize,
    /// By the latest micro-batch.
    visited: Visited,
    finished: bool,
}

impl<'a> Step<'a> {
    pub(super) fn start(fsdp: &'a mut Fsdp, pass: PassKind, micro_batches: usize) -> Result<Self> {
        let cursor = fsdp.guarded(|fsdp| {
            fsdp.world().set_step(fsdp.steps + 1);
            let rounds = fsdp.agree_on_start(pass, micro_batches)?;
            fsdp.executor.start(pass, rounds)
        })?;
        Ok(Self { fsdp, cursor, micro_batches, started: 0, visited: Visited::default(), finished: false })
    }

    /// Starts this rank's next micro-batch. What the one before left out of the route is skipped.
    pub fn micro_batch(&mut self) -> Result<MicroBatch<'_>> {
        let round = self.started;
        let announced = self.micro_batches;
        self.fsdp.guarded(|_| {
            ensure!(round < announced, "the step was started for {announced} micro-batches, and this is one more");
            Ok(())
        })?;
        self.skip_to_round(round)?;
        let remedy = "call `Step::cancel_if` before each micro-batch on every rank, and `finish` once it returns true";
        ensure!(!self.cursor.is_cancelled(), "a rank has cancelled the evaluation: {remedy}");
        self.started += 1;
        let loss_scale = self.fsdp.loss_scale.scale as f32;
        let step = self.fsdp.steps;
        Ok(MicroBatch::new(&self.fsdp.executor, &mut self.cursor, &mut self.visited, step, round, loss_scale))
    }

    /// Joins the collectives of the visits that this rank has left out: those of its current micro-batch, and after its
    /// last also those of the micro-batches that only other ranks have.
    ///
    /// The step's next call would do that too. So this is needed only before the ranks meet elsewhere in the middle of
    /// the step, as in [`World::sum`](flatshard_collectives::World::sum) or in another engine. All must then be at one
    /// place: either each has started all the micro-batches that it gave to [`Fsdp::step`], or none has and all have
    /// started equally many. To get there, a rank may start micro-batches in which it makes no visit.
    ///
    /// It ends the current micro-batch, so it cannot stand between a forward and a backward pass.
    ///
    /// ```
    /// # use {flatshard_collectives::*, flatshard_fsdp::*, flatshard_kernels::*};
    /// let totals = World::run_threads(2, |world| {
    /// #   let mut spec = ModelSpec::new();
    /// #   let device = Device::cpu();
    /// #   let layer = spec.unit("layer");
    /// #   spec.param(layer, "weight", [8, 8], Init::constant(1.0));
    /// #   let mut fsdp = Fsdp::builder(spec).build(world, &device)?;
    ///     let micro_batches = 3 * world.rank();
    ///     let mut step = fsdp.evaluate(micro_batches)?;
    ///     for _ in 0..micro_batches {
    ///         step.micro_batch()?.forward(layer, |_| Ok(()))?;
    ///     }
    ///     step.catch_up()?;
    ///     let [total] = world.sum([micro_batches as f64])?;
    ///     step.finish(0).map(|_| total)
    /// });
    /// assert_eq!(totals, [Ok(3.0), Ok(3.0)]);
    /// ```
    pub fn catch_up(&mut self) -> Result<()> {
        let is_past_its_own = self.started == self.micro_batches;
        let round = if is_past_its_own { self.cursor.rounds } else { self.started };
        self.skip_to_round(round)
    }

    /// Asks all ranks to end an evaluation early if `condition` holds, and returns whether they have. Call it before each
    /// micro-batch, and [`finish`](Self::finish) once it returns true, with the tokens that this rank has run.
    ///
    /// One rank's request is enough. All stop at the same round, at most 16 rounds later, or reach the end before that.
    /// Either way, each learns of it from [`Report::cancelled`]. It ends the current micro-batch.
    pub fn cancel_if(&mut self, condition: bool) -> Result<bool> {
        let pass = self.cursor.pass;
        self.fsdp.guarded(|_| {
            ensure!(pass == PassKind::Evaluation, "only an evaluation can be cancelled: end a step with `discard`");
            Ok(())
        })?;
        self.cursor.wants_to_cancel |= condition;
        // The vote may lie behind visits that the last micro-batch left out.
        self.skip_to_round(self.started)?;
        Ok(self.cursor.is_cancelled())
    }

    /// Ends the current micro-batch.
    fn skip_to_round(&mut self, round: usize) -> Result<()> {
        let visited = std::mem::take(&mut self.visited);
        let cursor = &mut self.cursor;
        self.fsdp.guarded(|fsdp| {
            visited.check_backward(fsdp.plan(), cursor.pass)?;
            skip_to(&fsdp.executor, cursor, (round, 0))
        })
    }

    /// Ends the step: divides by the counted tokens of all ranks, takes the norm, clips, and queues the update.
    ///
    /// `tokens` is how many this rank's micro-batches counted in their loss. Ranks that work on the same ones all
    /// give the whole count, which is taken once. If all give 0, the step is skipped, and any gradient is an error.
    ///
    /// It waits for the gradients, but not for the update, which overlaps the next step. After an evaluation it only
    /// sums the loss.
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
    /// # let mut spec = ModelSpec::new();
    /// # let device = Device::cpu();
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
            fsdp.own_world().reduce("the decision on an update", &accept(report), |votes| votes.contains(&false))
        })
    }

    /// Ends the step as if it had not been taken: the weights, the step count and the loss scale stay as they were.
    /// The report shows whether the model still computes finite numbers, such as before a save. It joins the collectives
    /// of all remaining rounds, which [`cancel_if`](Self::cancel_if) spares an evaluation.
    pub fn discard(mut self, tokens: u64) -> Result<Report> {
        // No gradient is used, so none is missed.
        self.visited = Visited::default();
        let (mut report, _) = self.reduce(tokens)?;
        report.skipped = self.cursor.pass == PassKind::Training;
        Ok(report)
    }

    fn finish_unless(mut self, tokens: u64, declines: impl FnOnce(&Fsdp, &Report) -> Result<bool>) -> Result<Report> {
        let (mut report, sums) = self.reduce(tokens)?;
        if self.cursor.pass == PassKind::Evaluation {
            return Ok(report);
        }
        let is_declined = self.fsdp.guarded(|fsdp| {
            let is_declined = declines(fsdp, &report)?;
            report.skipped |= is_declined;
            fsdp.conclude(&self.cursor, &report, &sums).map(|()| is_declined)
        })?;
        ensure!(
            is_declined || !report.lacks_count,
            "step {} has a gradient, and no rank has counted a token to divide it by; give `Step::finish` that count",
            self.fsdp.steps
        );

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
        self.skip_to_round(self.cursor.rounds)?;
        let cursor = &mut self.cursor;
        self.fsdp.guarded(|fsdp| {
            ensure!(tokens < 1 << 39, "{tokens} tokens pass the limit of 2^39 for one rank and step");
            let sums = fsdp.executor.finish(cursor, tokens as i64)?;
            Ok((Report::new(fsdp.spec(), cursor.pass, &sums, fsdp.loss_scale.scale), sums))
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
            self.fsdp.executor.abandon(Error::caller(format_args!("a step was abandoned: {cause}")));
        }
    }
}

impl Fsdp {
    /// Settles the learning rates, and returns the most micro-batches of any rank.
    fn agree_on_start(&mut self, pass: PassKind, micro_batches: usize) -> Result<usize> {
        let what = if pass == PassKind::Training { "the start of a step" } else { "the start of an evaluation" };
        let together = self.plan().mesh.model_parallel_size();
        let own = (micro_batches, self.learning_rates.clone());
        let (rounds, uneven, rates) = self.own_world().reduce(what, &own, |all| {
            let (counts, rates): (Vec<_>, Vec<_>) = all.into_iter().unzip();
            let uneven = counts.chunks(together).find(|group| group.iter().any(|&count| count != group[0]));
            let uneven = uneven.map(<[usize]>::to_vec);
            // Even without any micro-batch there is one round, so that every gradient is defined.
            (counts.into_iter().fold(1, usize::max), uneven, LearningRates::settle(&rates, self.spec()))
        })?;
        if let Some(counts) = uneven {
            return Err(inputs::differ(format_args!("have {counts:?} micro-batches")));
        }
        if pass == PassKind::Training {
            self.learning_rates = rates?;
        }
        ensure!(
            rounds <= MAX_ROUNDS,
            "{rounds} micro-batches in a step pass the limit of {MAX_ROUNDS}: use fewer, larger ones"
        );
        Ok(rounds)
    }
}
