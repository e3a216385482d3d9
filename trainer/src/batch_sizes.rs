//! How many samples each step takes: the global batch, or fewer at the start of a run.

use flatshard_kernels::{Error, Result, ensure};

use crate::Job;
use crate::schedule::Position;

const MOST_INCREMENTS: u64 = 1 << 20;

/// Each size, after the count of the run's samples from which it holds. The first holds from 0.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct BatchSizes(Vec<(u64, u64)>);

impl BatchSizes {
    pub fn of(job: &Job) -> Result<Self> {
        let run = &job.settings.run;
        let full = job.global_batch_size() as u64;
        if !run.rampup_batch_size.is_empty() {
            return Self::ramp(&run.rampup_batch_size, full);
        }
        let in_samples = |&(tokens, size): &(u64, usize)| (tokens / job.seq_length() as u64, size as u64);
        let sizes = Vec::from_iter(run.step_batch_size_schedule.iter().map(in_samples));
        let Some(&(_, last)) = sizes.last() else { return Ok(Self(vec![(0, full)])) };
        ensure!(
            sizes[0].0 == 0 && sizes.is_sorted_by(|earlier, later| earlier.0 < later.0),
            "the tokens of --step-batch-size-schedule must start at 0, and rise by at least a sample each"
        );
        ensure!(last == full, "--step-batch-size-schedule ends at {last} samples, and --global-batch-size is {full}");
        Ok(Self(sizes))
    }

    fn ramp(numbers: &[u64], full: u64) -> Result<Self> {
        let wanted = "--rampup-batch-size takes the first size, the increment and the samples of the ramp";
        let &[first, increment, samples] = numbers else { return Err(Error::invalid(wanted)) };
        let increments = full.saturating_sub(first) / increment;
        ensure!(
            first + increments * increment == full && increments <= MOST_INCREMENTS,
            "{wanted}; up to {MOST_INCREMENTS} increments of {increment} must lead from {first} to the global batch of {full}"
        );
        let start = |count: u64| (u128::from(count) * u128::from(samples)).div_ceil(increments.max(1).into()) as u64;
        Ok(Self((0..=increments).map(|count| (start(count), first + count * increment)).collect()))
    }

    pub fn is_constant(&self) -> bool {
        self.0.len() == 1
    }

    pub fn largest(&self) -> u64 {
        self.0.iter().map(|&(_, size)| size).max().unwrap_or(0)
    }

    /// Takes whole steps from `position` on, until either the step or the samples of `end` are reached.
    pub fn walk(&self, mut position: Position, end: Position) -> Position {
        for (index, &(_, size)) in self.0.iter().enumerate() {
            let next = self.0.get(index + 1).map_or(u64::MAX, |&(first, _)| first);
            let samples_left = next.min(end.samples).saturating_sub(position.samples);
            let steps = samples_left.div_ceil(size).min(end.step.saturating_sub(position.step));
            position.step += steps;
            position.samples = position.samples.saturating_add(steps.saturating_mul(size));
        }
        position
    }

    /// The run's samples after `step`, which is not before `from`.
    pub fn samples_after(&self, from: Position, step: u64) -> u64 {
        self.walk(from, Position { step, samples: u64::MAX }).samples
    }
}
