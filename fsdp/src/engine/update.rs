//! The end of a training step: the decision on its update, and the optimizer's work.

use std::cell::Cell;

use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::{Result, Write, ops};

use super::executor::Cursor;
use super::{Fsdp, Report};
use crate::Shard;
use crate::plan::totals;

impl Fsdp {
    /// Counts the step, and queues its update unless the report says that it is skipped.
    pub(super) fn conclude(&mut self, cursor: &Cursor, report: &Report, sums: &[i64]) -> Result<()> {
        let plan = &self.executor.plan;
        self.steps += 1;
        self.loss_scale.after_step(report.grad_norm().is_finite(), &plan.options);
        if report.skipped() {
            return Ok(());
        }
        let limit = plan.options.clip_grad;
        // The epsilon is that of PyTorch's `clip_grad_norm_`.
        let clip = if limit > 0.0 { (limit / (report.grad_norm() + 1e-6)).min(1.0) } else { 1.0 };
        let touched = &sums[totals::touched(&plan.spec)];
        let due: Vec<bool> = plan.spec.params.iter().map(|param| !param.frozen && touched[param.index] > 0).collect();
        for (updates, &is_due) in self.updates.iter_mut().zip(&due) {
            *updates += u64::from(is_due);
        }
        let per_token = 1.0 / report.tokens() as f64;
        self.update(cursor, &due, per_token / report.loss_scale() * clip)?;
        self.new_states.clear();
        Ok(())
    }

    fn update(&mut self, cursor: &Cursor, due: &[bool], grad_scale: f64) -> Result<()> {
        self.executor.stale = true;
        let plan = &self.executor.plan;
        let Some(optimizer) = &mut self.optimizer else { return Ok(()) };
        let _forbidden = self.executor.world.forbid_communication("`Optimizer::update`");
        self.executor.run_updates(cursor, |bucket, views| {
            let buffers = &plan.buffers[bucket];
            for piece in plan.pieces(bucket, buffers.main.range()).filter(|piece| !plan.spec.params[piece.param].frozen)
            {
                let param = &plan.spec.params[piece.param];
                let at = &piece.in_bucket;
                let is_due = due[piece.param];
                let main = buffers.main.at(at);
                let compute_weights =
                    buffers.rounded(at).filter(|_| is_due).map(|region| views.lend_mut(region)).transpose()?;
                let shard = Shard {
                    stream: views.stream,
                    param,
                    boxes: &plan.layout.boxes[piece.param],
                    local: piece.local,
                    weights: if is_due { views.lend_mut(main)? } else { views.lend(main)? },
                    grad: views.lend(plan.main_grad(bucket).at(at))?,
                    states: buffers.states.iter().map(|state| views.lend_mut(state.at(at))).collect::<Result<_>>()?,
                    state_names: &self.state_names,
                    new_states: &self.new_states,
                    compute_weights: Cell::new(compute_weights),
                    grad_scale,
                    learning_rate: self.learning_rate,
                    step: self.updates[piece.param],
                };
                let outcome = if is_due { optimizer.update(&shard) } else { optimizer.update_without_grad(&shard) };
                outcome.map_err(|error| error.context(format_args!("updating {}", param.name)))?;
                let are_written = optimizer.writes_compute_weights() && shard.take_compute_weights().is_none();
                if !are_written && let Some(rounded) = compute_weights {
                    ops::convert(shard.stream, shard.weights, rounded, Write::Set)?;
                }
            }
            Ok(())
        })
    }
}
