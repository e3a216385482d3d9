//! The training loop, which saves before any end that it can see coming.
//!
//! A signal, a deadline or a bad file may reach one rank only. So the ranks tell each other after every step, and all
//! stop at the same one with their engines whole. Only a failure of the engine or of a rank is an `Err` in here.

use std::time::Instant;

use flatshard_collectives::World;
use flatshard_collectives::internal::WorldExchange;
use flatshard_collectives::signals::signal_name;
use flatshard_data::{Loader, StepData};
use flatshard_kernels::{Error, ErrorKind, Result};
use serde::{Deserialize, Serialize};

use crate::Trainer;
use crate::metrics::{MetricsLogger, SlowestRank, StepMetrics};
use crate::objective::Halt;
use crate::ranks::{on_rank_zero, while_busy};
use crate::run::{self, Checkpointer, SaveKind, SaveStatus};
use crate::settings::Settings;
use crate::signals::{self, ExitOnSignal};
use crate::trace::Trace;
use crate::validation::Losses;

/// Trains as this rank of `world`, from where the command's run is, until its last step or a stop.
pub fn train(settings: &Settings, world: &World) -> Result<()> {
    let begun = Instant::now();
    let exit_on_signal = ExitOnSignal::start(world)?;
    let or_signal = |error| signals::caught().map_or(error, |signal| world.stop(signal));
    let (mut trainer, checkpointer) = run::start(settings, world).map_err(or_signal)?;
    let training = TrainingLoop::new(&mut trainer, checkpointer, begun).map_err(or_signal)?;
    // With nothing to save, there is no reason to finish a step.
    let saves_nothing = training.as_ref().is_some_and(|training| training.checkpointer.is_none());
    let _exit_on_signal = saves_nothing.then_some(exit_on_signal);
    let signal = training.map(TrainingLoop::run).transpose()?.flatten();
    signal.map_or(Ok(()), |signal| Err(world.stop(signal)))
}

impl Trainer {
    /// Trains to the last step, and saves nothing.
    pub fn run(&mut self) -> Result<()> {
        TrainingLoop::new(self, None, Instant::now())?.map(TrainingLoop::run).transpose().map(drop)
    }
}

/// Why the loop ends.
enum ExitReason {
    Finished,
    /// For this flag.
    Asked(&'static str),
    Signal(i32),
    /// The same on all ranks, with their engines whole.
    Failure(Error),
}

/// What one rank tells the others between two passes.
#[derive(Serialize, Deserialize)]
struct RankStatus {
    signal: Option<i32>,
    is_late: bool,
    /// Why it cannot read its next samples.
    failure: Option<String>,
    /// Of its own work in the last step.
    seconds: f64,
    save: SaveStatus,
}

impl RankStatus {
    /// That of the whole job.
    fn of_all(all: &[Self]) -> Self {
        Self {
            signal: all.iter().find_map(|status| status.signal),
            is_late: all.iter().any(|status| status.is_late),
            failure: all.iter().find_map(|status| status.failure.clone()),
            seconds: all[0].seconds,
            save: SaveStatus {
                is_writing: all.iter().any(|status| status.save.is_writing),
                timer_is_due: all[0].save.timer_is_due,
            },
        }
    }
}

/// What all ranks make of that.
struct JobStatus {
    stop: Option<ExitReason>,
    slowest: SlowestRank,
    save: SaveStatus,
}

struct TrainingLoop<'a> {
    trainer: &'a mut Trainer,
    checkpointer: Option<Checkpointer>,
    logger: MetricsLogger,
    trace: Option<Trace>,
    loader: Loader,
    begun: Instant,
}

impl<'a> TrainingLoop<'a> {
    /// `None` if no step is left. `begun` is when the job started.
    fn new(trainer: &'a mut Trainer, mut checkpointer: Option<Checkpointer>, begun: Instant) -> Result<Option<Self>> {
        let schedule = trainer.setup.schedule.clone();
        let last = schedule.train_iters;
        if trainer.position.step >= last {
            return Ok(None);
        }
        // A refusal must come before the run's folder changes, and logs change only once the folder is this job's.
        let flags = trainer.setup.job.settings.logging.clone();
        on_rank_zero(&trainer.world, "checking the logs", || MetricsLogger::check(&flags).and(Trace::check(&flags)))?;
        if let Some(checkpointer) = &mut checkpointer {
            checkpointer.begin(trainer)?;
        }
        let logger = MetricsLogger::new(&trainer.setup, &trainer.fsdp)?;
        let trace = Trace::new(&flags, last, &trainer.fsdp)?;
        let samples = move |step| if schedule.skips(step) { 0..0 } else { schedule.samples(step) };
        let steps = (trainer.position.step + 1..=last).map(samples);
        let loader = Loader::start(trainer.setup.data.train.clone(), trainer.share(), steps)?;
        Ok(Some(Self { trainer, checkpointer, logger, trace, loader, begun }))
    }

    /// Returns the signal that stopped it, if one did.
    fn run(mut self) -> Result<Option<i32>> {
        if self.checkpointer.is_some() && self.trainer.world.rank() == 0 {
            signals::acknowledge();
        }
        let stop = self.take_steps()?;
        self.logger.close();
        // The first cause is the one to report.
        let stop = match (self.save(SaveKind::Persistent, None)?, stop) {
            (_, stop @ ExitReason::Failure(_)) | (None, stop) => stop,
            (Some(divergence), _) => divergence,
        };
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.finish(self.trainer)?;
        }
        if let Some(trace) = &mut self.trace {
            trace.finish(&self.trainer.fsdp)?;
        }
        self.say_how_to_go_on(&stop);
        // No rank ends the job before the first has said and done all that.
        self.trainer.fsdp.synchronize()?;
        self.trainer.world.barrier("the end of the run")?;
        match stop {
            ExitReason::Finished | ExitReason::Asked(_) => Ok(None),
            ExitReason::Signal(signal) => Ok(Some(signal)),
            ExitReason::Failure(error) => Err(error),
        }
    }

    fn take_steps(&mut self) -> Result<ExitReason> {
        let waiting = Instant::now();
        let mut batches = self.loader.next();
        let mut data_seconds = waiting.elapsed().as_secs_f64();
        let first = self.trainer.position.step + 1;
        if let Some(stop @ (ExitReason::Signal(_) | ExitReason::Failure(_))) =
            self.exchange_status(failure(&batches, first), 0.0)?.stop
        {
            return Ok(stop);
        }
        loop {
            if let Some(trace) = &mut self.trace {
                trace.before_step(&self.trainer.fsdp)?;
            }
            let begun = Instant::now();
            let data = batches?;
            let outcome = match self.trainer.step(&data) {
                Ok(Ok(outcome)) => outcome,
                Ok(Err(halt)) => return self.reason_for(halt),
                Err(error) if error.kind() == ErrorKind::NonFinite => return Ok(ExitReason::Failure(error)),
                Err(error) => return Err(error),
            };
            let own_seconds = data_seconds + self.trainer.fsdp.visit_seconds()?;
            let position = self.trainer.position;
            let is_last = position.step == self.trainer.setup.schedule.train_iters;

            let waiting = Instant::now();
            batches = if is_last { Ok(StepData::default()) } else { self.loader.next() };
            data_seconds = waiting.elapsed().as_secs_f64();
            let status = self.exchange_status(failure(&batches, position.step + 1), own_seconds)?;
            let metrics = StepMetrics {
                position,
                seconds: begun.elapsed().as_secs_f64(),
                lr: self.trainer.fsdp.learning_rate(),
                iteration_skipped: self.trainer.setup.schedule.skips(position.step),
                slowest: status.slowest,
                validation: None,
                routing: self.trainer.take_routing()?,
                outcome,
            };
            if let Some(stop) = self.after_step(metrics, status, is_last)? {
                return Ok(stop);
            }
        }
    }

    /// Evaluates, reports and saves as is due, and says whether the loop ends.
    fn after_step(&mut self, mut metrics: StepMetrics, status: JobStatus, is_last: bool) -> Result<Option<ExitReason>> {
        let step = metrics.position.step;
        let settings = &self.trainer.setup.job.settings;
        let is_due = |interval: Option<usize>| interval.is_some_and(|interval| step.is_multiple_of(interval as u64));
        let evaluates =
            (is_last || is_due(settings.logging.eval_interval)) && self.trainer.setup.validation.samples() > 0;
        let mut stop = match status.stop {
            Some(ExitReason::Signal(signal)) if !is_last || evaluates => Some(ExitReason::Signal(signal)),
            _ if is_last => Some(ExitReason::Finished),
            None if is_due(settings.checkpoint.exit_interval) => Some(ExitReason::Asked("--exit-interval")),
            stop => stop,
        };

        // A scheduler that has signalled will not wait for an evaluation.
        if evaluates && !matches!(stop, Some(ExitReason::Signal(_))) {
            let saves_first =
                is_last && self.checkpointer.as_ref().is_some_and(|checkpointer| !checkpointer.needs_validation_loss());
            let divergence = if saves_first { self.save(SaveKind::Persistent, None)? } else { None };
            match divergence.map_or_else(|| self.evaluate(), |stop| Ok(Err(stop)))? {
                Ok(losses) => metrics.validation = Some(losses),
                Err(interruption) => stop = Some(interruption),
            }
        }
        // A terminal or a pipe may not take more for a while.
        while_busy(&self.trainer.world, "writing the log", || self.logger.record(&metrics))?;
        if let Some(trace) = &mut self.trace {
            trace.after_step(&self.trainer.fsdp)?;
        }

        let valid_loss = metrics.validation.map(|losses| losses.loss);
        let save_kind = match &mut self.checkpointer {
            Some(_) if stop.is_some() => Some(SaveKind::Persistent),
            Some(checkpointer) => checkpointer.save_kind(self.trainer, status.save, valid_loss.is_some())?,
            None => None,
        };
        let divergence = save_kind.map(|save_kind| self.save(save_kind, valid_loss)).transpose()?.flatten();
        Ok(divergence.or(stop))
    }

    /// Starts to save the last step if the run saves. Weights that have diverged are not saved, and end the run.
    fn save(&mut self, save_kind: SaveKind, valid_loss: Option<f64>) -> Result<Option<ExitReason>> {
        if let Some(cause) = self.trainer.find_divergence()? {
            let message = format!(
                "after step {}, the loss or its gradient is no longer finite: {cause}",
                self.trainer.position.step
            );
            return Ok(Some(ExitReason::Failure(Error::new(ErrorKind::NonFinite, message))));
        }
        if let Some(checkpointer) = &mut self.checkpointer {
            checkpointer.save(self.trainer, save_kind, valid_loss)?;
        }
        Ok(None)
    }

    /// The losses on the validation data, or what cut the evaluation short. It hears of a signal as soon as a step would.
    fn evaluate(&mut self) -> Result<Result<Losses, ExitReason>> {
        self.trainer.setup.validation.clone().run(self.trainer.share(), |data| {
            let failure = data.as_ref().err().map(|error| format!("the evaluation failed: {error}"));
            match self.exchange_status(failure, 0.0)?.stop {
                Some(stop @ (ExitReason::Signal(_) | ExitReason::Failure(_))) => Ok(Err(stop)),
                _ => match self.trainer.evaluate(&data?)? {
                    Ok(sums) => Ok(Ok(sums)),
                    Err(halt) => self.reason_for(halt).map(Err),
                },
            }
        })
    }

    /// A signal may be why the objective stopped waiting.
    fn reason_for(&mut self, Halt(error): Halt) -> Result<ExitReason> {
        Ok(match self.exchange_status(None, 0.0)?.stop {
            Some(signal @ ExitReason::Signal(_)) => signal,
            _ => ExitReason::Failure(error),
        })
    }

    fn exchange_status(&mut self, failure: Option<String>, seconds: f64) -> Result<JobStatus> {
        let minutes = self.trainer.setup.job.settings.checkpoint.exit_duration_in_mins;
        let own = RankStatus {
            signal: signals::caught(),
            is_late: minutes.is_some_and(|minutes| self.begun.elapsed().as_secs_f64() >= 60.0 * minutes),
            failure,
            seconds,
            save: self.checkpointer.as_mut().map(|checkpointer| checkpointer.status(self.trainer)).unwrap_or_default(),
        };
        let (job, slowest) = self.trainer.world.reduce("the end of a step", &own, |all| {
            (RankStatus::of_all(&all), SlowestRank::among(all.iter().map(|status| status.seconds).collect()))
        })?;
        let failure = job.failure.map(|why| ExitReason::Failure(Error::invalid(why)));
        let deadline = job.is_late.then_some(ExitReason::Asked("--exit-duration-in-mins"));
        Ok(JobStatus { stop: job.signal.map(ExitReason::Signal).or(failure).or(deadline), slowest, save: job.save })
    }

    fn say_how_to_go_on(&self, stop: &ExitReason) {
        let step = self.trainer.position.step;
        let last = self.trainer.setup.schedule.train_iters;
        let reason = match stop {
            ExitReason::Finished => return,
            ExitReason::Asked(flag) => (*flag).to_owned(),
            ExitReason::Signal(signal) => format!("a signal ({})", signal_name(*signal)),
            ExitReason::Failure(_) => "a failure".to_owned(),
        };
        let has_command = self.trainer.setup.job.settings.objective.reward_command.is_some();
        let command = if has_command { " with the --reward-command" } else { "" };
        let next = match &self.checkpointer {
            None => "nothing was saved".to_owned(),
            Some(checkpointer) if checkpointer.covers(self.trainer) => {
                format!(
                    "the same command, or --load {0} --save {0}{command}, goes on from here",
                    checkpointer.folder().display()
                )
            }
            Some(checkpointer) => match checkpointer.newest() {
                Some(path) => format!("the last good checkpoint is {}", path.display()),
                None => "this job has saved nothing, and earlier checkpoints are untouched".to_owned(),
            },
        };
        tracing::info!("stopped after step {step} of {last}, for {reason}; {next}");
    }
}

/// Why this rank cannot take `step`, if it cannot.
fn failure(batches: &Result<StepData>, step: u64) -> Option<String> {
    let error = batches.as_ref().err()?;
    Some(match error.kind() {
        ErrorKind::InvalidInput => format!("{error}, or pass over these samples with --iterations-to-skip {step}"),
        _ => format!("step {step} cannot read its samples: {error}"),
    })
}
