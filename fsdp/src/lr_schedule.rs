//! The learning rate of each step.

use std::f64::consts::PI;

use flatshard_kernels::{Result, ensure};

/// How the rate falls after the warm-up.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Decay {
    Constant,
    Linear,
    Cosine,
    /// In so many steps at the end.
    Wsd(f64, WsdDecay),
}

/// How the rate falls at the end of [`LrSchedule::wsd`], after the share x of that stretch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum WsdDecay {
    /// `2 · 0.5ˣ - 1`, which is Megatron's default.
    Exponential,
    /// `1 - x`
    Linear,
    /// Along half a cosine.
    Cosine,
    /// `1 - √x`
    MinusSqrt,
}

/// A linear warm-up from 0, then a decay that ends at a minimum: Megatron's and Transformers' schedules.
///
/// It has no state, so a resume needs only [`Fsdp::steps`](crate::Fsdp::steps).
///
/// ```
/// # use flatshard_fsdp::LrSchedule;
/// let schedule = LrSchedule::cosine(4.0, 30).warmup_iters(10).min_lr(1.0);
/// assert_eq!([schedule.rate(5)?, schedule.rate(10)?, schedule.rate(20)?, schedule.rate(99)?], [2.0, 4.0, 2.5, 1.0]);
/// # Ok::<(), flatshard_kernels::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct LrSchedule {
    lr: f64,
    min_lr: f64,
    warmup_iters: f64,
    decay_iters: f64,
    decay: Decay,
}

impl LrSchedule {
    /// Stays at `lr` after the warm-up.
    pub fn constant(lr: f64) -> Self {
        Self { lr, min_lr: 0.0, warmup_iters: 0.0, decay_iters: f64::INFINITY, decay: Decay::Constant }
    }

    /// Falls from `lr` in a straight line, until `decay_iters` steps are done, the warm-up included.
    pub fn linear(lr: f64, decay_iters: u64) -> Self {
        Self { decay_iters: decay_iters as f64, decay: Decay::Linear, ..Self::constant(lr) }
    }

    /// The same along half a cosine.
    pub fn cosine(lr: f64, decay_iters: u64) -> Self {
        Self { decay: Decay::Cosine, ..Self::linear(lr, decay_iters) }
    }

    /// Warm-up, stable, decay: it stays at `lr` until the last `wsd_decay_iters` of the `decay_iters` steps.
    pub fn wsd(lr: f64, decay_iters: u64, wsd_decay_iters: u64, style: WsdDecay) -> Self {
        Self { decay: Decay::Wsd(wsd_decay_iters as f64, style), ..Self::linear(lr, decay_iters) }
    }

    /// Rises from 0 during this many steps first. The default is none.
    pub fn warmup_iters(self, steps: u64) -> Self {
        Self { warmup_iters: steps as f64, ..self }
    }

    /// The rate at the end of the decay, and after it. The default is 0.
    pub fn min_lr(self, min_lr: f64) -> Self {
        Self { min_lr, ..self }
    }

    /// The rate of the step that follows `steps_done` others. It fails only if the settings contradict each other.
    pub fn rate(&self, steps_done: u64) -> Result<f64> {
        let Self { lr, min_lr, warmup_iters, decay_iters, .. } = *self;
        ensure!(lr.is_finite() && lr >= 0.0, "the learning rate is {lr}, and must be finite and at least 0");
        ensure!((0.0..=lr).contains(&min_lr), "`min_lr` is {min_lr}, and must be from 0 to the learning rate of {lr}");
        ensure!(
            warmup_iters < decay_iters,
            "the warm-up of {warmup_iters} steps must end before the decay, which ends after {decay_iters}; lower \
             `warmup_iters`, or raise `decay_iters`"
        );
        Ok(rate_between_steps(self, steps_done as f64))
    }
}

/// `schedule` with ends that need not be whole steps, as in a run that is counted in samples.
pub fn with_fractional_iters(schedule: LrSchedule, warmup_iters: f64, decay_iters: f64, wsd_iters: f64) -> LrSchedule {
    let decay = if let Decay::Wsd(_, style) = schedule.decay { Decay::Wsd(wsd_iters, style) } else { schedule.decay };
    LrSchedule { warmup_iters, decay_iters, decay, ..schedule }
}

/// The rate after `done` steps, which need not be whole. The caller has checked the settings.
pub fn rate_between_steps(schedule: &LrSchedule, done: f64) -> f64 {
    let LrSchedule { lr, min_lr, warmup_iters, decay_iters, decay } = *schedule;
    if done < warmup_iters {
        return lr * done / warmup_iters;
    }
    let start = if let Decay::Wsd(iters, _) = decay { decay_iters - iters } else { warmup_iters };
    let decayed = if done >= decay_iters { 1.0 } else { ((done - start) / (decay_iters - start)).max(0.0) };
    let left = match decay {
        Decay::Constant => 1.0,
        Decay::Linear | Decay::Wsd(_, WsdDecay::Linear) => 1.0 - decayed,
        Decay::Cosine | Decay::Wsd(_, WsdDecay::Cosine) => (1.0 + (PI * decayed).cos()) / 2.0,
        Decay::Wsd(_, WsdDecay::Exponential) => 2.0 * 0.5f64.powf(decayed) - 1.0,
        Decay::Wsd(_, WsdDecay::MinusSqrt) => 1.0 - decayed.sqrt(),
    };
    min_lr + (lr - min_lr) * left
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_that_contradict_each_other_are_refused() {
        let cases = [
            (LrSchedule::linear(1.0, 5).warmup_iters(5), "must end before the decay"),
            (LrSchedule::cosine(1.0, 5).min_lr(2.0), "`min_lr` is 2"),
            (LrSchedule::constant(f64::NAN), "the learning rate is NaN"),
        ];
        for (schedule, want) in cases {
            assert!(schedule.rate(0).unwrap_err().to_string().contains(want), "{want}");
        }
    }
}
