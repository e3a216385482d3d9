//! The learning rate of each step.

use std::f64::consts::PI;

use crate::settings::DecayStyle;

/// A linear warm-up, then a decay that ends at the minimum.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Schedule {
    /// The rate at the end of the warm-up.
    pub lr: f64,
    /// The rate at the end of the decay.
    pub min_lr: f64,
    /// The step at which the warm-up ends.
    pub warmup_iters: u64,
    /// The step at which the decay ends.
    pub decay_iters: u64,
    /// The decay's shape.
    pub style: DecayStyle,
}

impl Schedule {
    /// The rate of `step`, counted from 1.
    pub fn rate(&self, step: u64) -> f64 {
        if step <= self.warmup_iters {
            return self.lr * step as f64 / self.warmup_iters as f64;
        }
        let length = self.decay_iters.saturating_sub(self.warmup_iters).max(1);
        let done = ((step - self.warmup_iters) as f64 / length as f64).min(1.0);
        let left = match self.style {
            DecayStyle::Constant => 1.0,
            DecayStyle::Linear => 1.0 - done,
            DecayStyle::Cosine => (1.0 + (PI * done).cos()) / 2.0,
        };
        self.min_lr + (self.lr - self.min_lr) * left
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_rate_rises_falls_and_then_stays_at_the_minimum() {
        let schedule = Schedule { lr: 8.0, min_lr: 2.0, warmup_iters: 2, decay_iters: 5, style: DecayStyle::Linear };
        let rates = |style| [1, 2, 3, 4, 5, 6].map(|step| Schedule { style, ..schedule }.rate(step) as f32);
        assert_eq!(rates(DecayStyle::Linear), [4.0, 8.0, 6.0, 4.0, 2.0, 2.0]);
        assert_eq!(rates(DecayStyle::Cosine), [4.0, 8.0, 6.5, 3.5, 2.0, 2.0]);
        assert_eq!(rates(DecayStyle::Constant), [4.0, 8.0, 8.0, 8.0, 8.0, 8.0]);
    }
}
