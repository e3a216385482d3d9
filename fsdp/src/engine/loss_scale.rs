//! Dynamic loss scaling, and the count of skipped steps.

use crate::{Options, Precision};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct LossScale {
    /// Always 1 outside fp16.
    pub(crate) scale: f64,
    /// Since the scale last changed.
    pub(crate) good_steps: u64,
    pub(crate) skipped_in_a_row: u64,
}

/// Far beyond any useful scale, and still finite in fp32.
const LARGEST: f64 = (1u64 << 48) as f64;

impl LossScale {
    pub(crate) fn new(options: &Options) -> Self {
        let scale = if options.precision == Precision::Fp16 { options.initial_loss_scale } else { 1.0 };
        Self { scale, good_steps: 0, skipped_in_a_row: 0 }
    }

    pub(super) fn after_step(&mut self, finite: bool, options: &Options) {
        if finite {
            self.good_steps += 1;
            self.skipped_in_a_row = 0;
        } else {
            self.good_steps = 0;
            self.skipped_in_a_row += 1;
        }
        if options.precision != Precision::Fp16 {
            return;
        }
        if !finite {
            self.scale = (self.scale / 2.0).max(1.0 / LARGEST);
        } else if self.good_steps >= options.loss_scale_window {
            self.scale = (self.scale * 2.0).min(LARGEST);
            self.good_steps = 0;
        }
    }
}
