//! The learning rate of each step.

use std::f64::consts::PI;

use crate::settings::DecayStyle;

/// A linear warm-up from 0, then a decay that ends at the minimum: Megatron's and Transformers' schedules.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LrSchedule {
    /// The rate at the end of the warm-up.
    pub lr: f64,
    /// The rate at the end of the decay.
    pub min_lr: f64,
    /// After how many steps the warm-up ends.
    pub warmup_iters: f64,
    /// After how many steps the decay ends, which is later.
    pub decay_iters: f64,
    /// The decay's shape.
    pub style: DecayStyle,
}

impl LrSchedule {
    /// The rate of the step that follows `done` others.
    pub fn rate(&self, done: f64) -> f64 {
        if done < self.warmup_iters {
            return self.lr * done / self.warmup_iters;
        }
        let decayed = ((done - self.warmup_iters) / (self.decay_iters - self.warmup_iters)).min(1.0);
        let left = match self.style {
            DecayStyle::Constant => 1.0,
            DecayStyle::Linear => 1.0 - decayed,
            DecayStyle::Cosine => (1.0 + (PI * decayed).cos()) / 2.0,
        };
        self.min_lr + (self.lr - self.min_lr) * left
    }
}
