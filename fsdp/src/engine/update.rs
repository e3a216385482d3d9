//! The end of a training step: the decision on its update, and the optimizer's work.

use std::cell::Cell;

use flatshard_kernels::{Activity, Result, Write, ops};

use super::{Fsdp, Report};
use crate::plan::totals;
use crate::{Lane, Shard};

impl Fsdp {
    /// Counts the step, and queues its update unless the report says that it is skipped.
    pub(super) fn conclude(&mut self, report: &Report, sums: &[i64]) -> Result<()> {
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
        self.update(&due, per_token / report.loss_scale() * clip)
    }

    fn update(&mut self, due: &[bool], grad_scale: f64) -> Result<()> {
        self.executor.stale = true;
        let (executor, plan) = (&self.executor, &self.executor.plan);
        let Some(optimizer) = &mut self.optimizer else { return Ok(()) };
        let _forbidden = executor.world.forbid_communication("`Optimizer::update`");
        for (index, &bucket) in plan.update_order.iter().enumerate() {
            executor.pause_update(index)?;
            let name = || format!("the update of {}", plan.unit_name(bucket));
            let _span = executor.stream(Lane::Update).span(Activity::Unit, name);
            let buffers = &plan.buffers[bucket];
            for piece in plan.pieces(bucket, buffers.main.range()).filter(|piece| due[piece.param]) {
                let (param, at) = (&plan.spec.params[piece.param], &piece.in_bucket);
                let lend = |region| executor.lend(region, Lane::Update);
                let compute_weights = buffers.rounded(at).map(lend).transpose()?;
                let shard = Shard {
                    stream: executor.stream(Lane::Update),
                    param,
                    range: piece.in_param,
                    weights: lend(buffers.main.at(at))?,
                    grad: lend(plan.main_grad(bucket).at(at))?.read_only(),
                    states: buffers.states.iter().map(|state| lend(state.at(at))).collect::<Result<_>>()?,
                    state_names: &self.state_names,
                    compute_weights: Cell::new(compute_weights),
                    grad_scale,
                    learning_rate: self.learning_rate,
                    step: self.updates[piece.param],
                };
                optimizer.update(&shard).map_err(|error| error.context(format_args!("updating {}", param.name)))?;
                let are_written = optimizer.writes_compute_weights() && shard.take_compute_weights().is_none();
                if let Some(rounded) = compute_weights.filter(|_| !are_written) {
                    ops::convert(shard.stream, shard.weights, rounded, Write::Set)?;
                }
            }
            executor.record_update(bucket)?;
        }
        Ok(())
    }
}
