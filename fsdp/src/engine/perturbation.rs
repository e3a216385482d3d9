//! Disturbances that a right engine and a right model do not notice.

use std::time::Duration;

use crate::Lane;
use crate::hash::mix;

/// Seeded pauses on streams, and NaN in every buffer that is given up. Each rank may have its own.
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Perturbation {
    seed: u64,
    longest: [Duration; Lane::ALL.len()],
    pub(crate) poison: bool,
    /// An operation that is held up for long, so that a test sees what does not wait for it.
    #[cfg(test)]
    pub(crate) stalled: Option<(usize, Duration)>,
}

impl Perturbation {
    /// No disturbance yet.
    pub fn new(seed: u64) -> Self {
        Self { seed, ..Self::default() }
    }

    /// Pauses a stream before about half of its operations, each time for up to `longest`.
    pub fn delay(mut self, lane: Lane, longest: Duration) -> Self {
        self.longest[lane as usize] = longest;
        self
    }

    /// Fills pooled buckets with NaN whenever they are released.
    pub fn poison(self, poison: bool) -> Self {
        Self { poison, ..self }
    }

    #[cfg(any(test, feature = "testing"))]
    pub(crate) fn has_delays(&self) -> bool {
        self.longest.iter().any(|longest| !longest.is_zero())
    }

    /// The pause before an operation of a step's schedule.
    pub(crate) fn pause(&self, lane: Lane, step: u64, op: usize) -> Duration {
        #[cfg(test)]
        if let Some((stalled, pause)) = self.stalled
            && stalled == op
        {
            return pause;
        }
        let draw = mix(mix(self.seed ^ mix(step)) ^ op as u64);
        self.longest[lane as usize].mul_f64((draw % 2048).saturating_sub(1024) as f64 / 1024.0)
    }
}
