//! The engine's counters and rates, on their way into a checkpoint and out of it.

use super::{Fsdp, LossScale};
use crate::Precision;
use crate::checkpoint::EngineState;

impl Fsdp {
    pub(super) fn state_to_save(&self) -> EngineState {
        let trained = self.spec().params.iter().filter(|param| !param.frozen);
        let LossScale { scale, good_steps, skipped_in_a_row } = self.loss_scale;
        EngineState {
            updates: trained.map(|param| (param.name.clone(), self.updates[param.index])).collect(),
            optimizer_states: self.state_names.clone(),
            new_states: self.new_states.clone(),
            learning_rate: Some(self.learning_rate()),
            loss_scale: (self.plan().options.precision == Precision::Fp16).then_some(scale),
            good_steps,
            skipped_in_a_row,
        }
    }

    pub(super) fn restore(&mut self, saved: &EngineState) {
        let updates = self.spec().params.iter().map(|param| saved.updates.get(&param.name).copied().unwrap_or(0));
        self.updates = updates.collect();
        let is_new = |name: &&String| !saved.optimizer_states.contains(name) || saved.new_states.contains(*name);
        self.new_states = self.state_names.iter().filter(is_new).cloned().collect();
        // An engine without an optimizer trains nothing, and saves a rate of 0.
        let had_optimizer = !saved.updates.is_empty() || saved.learning_rate != Some(0.0);
        if had_optimizer && let Some(learning_rate) = saved.learning_rate {
            self.set_learning_rate(learning_rate);
        }
        let options = &self.plan().options;
        let scale = saved.loss_scale.filter(|&scale| scale > 0.0 && options.precision == Precision::Fp16);
        let first = LossScale::new(options);
        let good_steps = saved.good_steps;
        let skipped_in_a_row = saved.skipped_in_a_row;
        self.loss_scale = match scale {
            Some(scale) => LossScale { scale, good_steps, skipped_in_a_row },
            None => LossScale { skipped_in_a_row, ..first },
        };
    }
}
