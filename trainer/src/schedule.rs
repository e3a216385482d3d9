//! The schedule of a run: each step's samples and learning rate, and where it ends.

use std::ops::{Range, RangeInclusive};

use flatshard_data::{Data, Dataset, MAX_STEP_TOKENS, round_up};
use flatshard_fsdp::{LrSchedule, WsdDecay, rate_between_steps, with_fractional_iters};
use flatshard_kernels::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::Job;
use crate::batch_sizes::BatchSizes;
use crate::job::Length;
use crate::settings::{DecayStyle, WsdDecayStyle};

/// How far a run has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The steps that are done.
    pub step: u64,
    /// The samples that they took.
    pub samples: u64,
}

/// How a run that is counted in samples or epochs keeps its learning rate where it was when its steps change size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SchedulerState {
    /// How many samples are one step of the schedule: at first, the global batch.
    pub samples_per_step: f64,
    pub epoch_samples: u64,
    pub seq_length: usize,
    pub pack: bool,
    /// How many epochs the run had done when this was saved.
    pub epochs_done: f64,
    /// How many of those were lost to files that were edited, and are read again. They still count as done, so that
    /// neither the rate nor the end goes back.
    pub epochs_repeated: f64,
}

impl SchedulerState {
    /// The state to save after this many samples of the run.
    pub fn after(self, data: &Dataset, samples: u64) -> Self {
        Self { epochs_done: data.epochs_done(samples) + self.epochs_repeated, ..self }
    }
}

/// What a run will do from where this job starts it.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct TrainSchedule {
    /// Its last step.
    pub train_iters: u64,
    /// The learning rate.
    lr_schedule: LrSchedule,
    /// That of the embedding and the head, if they have their own.
    decoupled_schedule: Option<LrSchedule>,
    pub scheduler_state: SchedulerState,
    start: Position,
    pub batch_sizes: BatchSizes,
    /// The last step stops at this many samples of the run.
    last_sample: u64,
    /// The samples that the schedule counts as done at the start, unless it counts steps.
    samples_done: Option<u64>,
    skipped: Vec<RangeInclusive<u64>>,
}

impl TrainSchedule {
    /// The schedule of `job` on `data` from `start` on. `earlier` is the state of the run so far.
    pub fn new(
        job: &Job,
        batch_sizes: BatchSizes,
        data: &Data,
        start: Position,
        earlier: Option<SchedulerState>,
    ) -> Result<Self> {
        let has_edits = data.has_edits;
        let data = &data.train;
        let tokens =
            (batch_sizes.largest() as usize).div_ceil(job.data_parallel_size()).saturating_mul(job.seq_length());
        ensure!(
            tokens <= MAX_STEP_TOKENS,
            "a step has {tokens} tokens for each rank, and the most is {MAX_STEP_TOKENS}; lower --global-batch-size"
        );
        let flags = &job.settings.optimizer;
        let mut scheduler_state = scheduler_state(job, data, earlier);
        if has_edits {
            scheduler_state.epochs_repeated = data.epochs_lost(start.samples, scheduler_state.epochs_done);
        }
        let (samples_done, samples_left, schedule_steps) = match job.length() {
            Length::Steps(steps) => {
                let in_samples = [flags.lr_warmup_samples, flags.lr_decay_samples, flags.lr_wsd_decay_samples];
                // Megatron's rate always goes by the samples, and a step of its schedule is a full batch.
                let goes_by_samples = !batch_sizes.is_constant() || in_samples.iter().any(Option::is_some);
                let left = batch_sizes.samples_after(start, steps) - start.samples;
                (goes_by_samples.then_some(start.samples), left, steps as f64)
            }
            Length::Samples(samples) => (
                Some(start.samples),
                samples.saturating_sub(start.samples),
                samples as f64 / scheduler_state.samples_per_step,
            ),
            Length::Epochs(epochs) => {
                let samples = data.samples_in(epochs);
                let done = data.samples_done(start.samples, scheduler_state.epochs_repeated);
                // Transformers counts a short last step as a whole one.
                (
                    Some(done),
                    (samples as u64).saturating_sub(done),
                    round_up(samples / scheduler_state.samples_per_step),
                )
            }
        };
        let last_sample = start.samples.saturating_add(samples_left);
        let with_rates = |flag, lr, min_lr| {
            ensure!(min_lr <= lr, "--{flag}min-lr {min_lr} is above --{flag}lr {lr}");
            lr_schedule(job, [lr, min_lr], schedule_steps, scheduler_state.samples_per_step)
        };
        ensure!(
            flags.decoupled_min_lr.is_none() || flags.decoupled_lr.is_some(),
            "--decoupled-min-lr needs --decoupled-lr"
        );
        let decoupled = |lr| with_rates("decoupled-", lr, flags.decoupled_min_lr.unwrap_or(flags.min_lr));
        Ok(Self {
            train_iters: batch_sizes.walk(start, Position { step: u64::MAX, samples: last_sample }).step,
            lr_schedule: with_rates("", job.lr(), flags.min_lr)?,
            decoupled_schedule: flags.decoupled_lr.map(decoupled).transpose()?,
            scheduler_state,
            start,
            batch_sizes,
            last_sample,
            samples_done,
            skipped: job.settings.run.iterations_to_skip.clone(),
        })
    }

    /// Which of the run's samples a step takes, for any step after the start.
    pub fn samples(&self, step: u64) -> Range<u64> {
        let after = |step: u64| self.batch_sizes.samples_after(self.start, step);
        after(step - 1)..if step == self.train_iters { self.last_sample } else { after(step) }
    }

    /// The learning rate of such a step.
    pub fn rate(&self, step: u64) -> f64 {
        rate_between_steps(&self.lr_schedule, self.done_before(step))
    }

    /// That of `--decoupled-lr`.
    pub fn decoupled_rate(&self, step: u64) -> Option<f64> {
        self.decoupled_schedule.map(|schedule| rate_between_steps(&schedule, self.done_before(step)))
    }

    /// In steps of the schedule.
    fn done_before(&self, step: u64) -> f64 {
        match self.samples_done {
            None => (step - 1) as f64,
            Some(done) => {
                (done + self.samples(step).start - self.start.samples) as f64 / self.scheduler_state.samples_per_step
            }
        }
    }

    /// Whether `--iterations-to-skip` names the step.
    pub fn skips(&self, step: u64) -> bool {
        self.skipped.iter().any(|steps| steps.contains(&step))
    }
}

fn scheduler_state(job: &Job, data: &Dataset, earlier: Option<SchedulerState>) -> SchedulerState {
    let own = SchedulerState {
        samples_per_step: job.global_batch_size() as f64,
        epoch_samples: data.samples(),
        seq_length: job.settings.data.seq_length(job.config.max_positions()),
        pack: job.settings.data.pack,
        epochs_done: earlier.map_or(0.0, |earlier| earlier.epochs_done),
        epochs_repeated: earlier.map_or(0.0, |earlier| earlier.epochs_repeated),
    };
    let samples_per_step = match (job.length(), earlier) {
        (Length::Steps(_), _) | (_, None) => own.samples_per_step,
        (Length::Epochs(_), Some(earlier)) if earlier.seq_length != own.seq_length || earlier.pack != own.pack => {
            earlier.samples_per_step * own.epoch_samples as f64 / earlier.epoch_samples.max(1) as f64
        }
        (_, Some(earlier)) => earlier.samples_per_step,
    };
    SchedulerState { samples_per_step, ..own }
}

fn lr_schedule(job: &Job, [lr, min_lr]: [f64; 2], run_steps: f64, samples_per_step: f64) -> Result<LrSchedule> {
    let flags = &job.settings.optimizer;
    let steps = |iters: Option<u64>, samples: Option<u64>| {
        iters.map(|iters| iters as f64).or(samples.map(|samples| samples as f64 / samples_per_step))
    };
    let decay_iters =
        steps(flags.lr_decay_iters.map(|iters| iters as u64), flags.lr_decay_samples).unwrap_or(run_steps);
    let warmup_iters =
        steps(flags.lr_warmup_iters, flags.lr_warmup_samples).unwrap_or(job.warmup_fraction() * decay_iters);
    let wsd_iters = steps(flags.lr_wsd_decay_iters.map(|iters| iters as u64), flags.lr_wsd_decay_samples);
    ensure!(
        warmup_iters < decay_iters,
        "the warm-up of {warmup_iters} steps must end before the decay, which ends after {decay_iters}; lower \
         --lr-warmup-iters, or give a later --lr-decay-iters"
    );
    ensure!(
        wsd_iters.is_none()
            || flags.lr_decay_style == DecayStyle::Wsd
            || !job.settings.is_given("--lr-wsd-decay-iters"),
        "the length of WSD's decay would do nothing without --lr-decay-style WSD"
    );
    let shape = match flags.lr_decay_style {
        DecayStyle::Constant => LrSchedule::constant(lr),
        DecayStyle::Linear => LrSchedule::linear(lr, 1),
        DecayStyle::Cosine => LrSchedule::cosine(lr, 1),
        DecayStyle::Wsd => {
            ensure!(wsd_iters.is_some(), "--lr-decay-style WSD needs --lr-wsd-decay-iters or --lr-wsd-decay-samples");
            let style = match flags.lr_wsd_decay_style {
                WsdDecayStyle::Exponential => WsdDecay::Exponential,
                WsdDecayStyle::Linear => WsdDecay::Linear,
                WsdDecayStyle::Cosine => WsdDecay::Cosine,
                WsdDecayStyle::MinusSqrt => WsdDecay::MinusSqrt,
            };
            LrSchedule::wsd(lr, 1, 1, style)
        }
    };
    Ok(with_fractional_iters(shape.min_lr(min_lr), warmup_iters, decay_iters, wsd_iters.unwrap_or(0.0)))
}
