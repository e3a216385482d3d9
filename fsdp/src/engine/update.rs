//! The end of a step: from the totals to the report, and the optimizer's update.

use std::cell::Cell;

use flatshard_kernels::ops::ExactSum;
use flatshard_kernels::{Activity, Error, ErrorKind, Result, Write, ops};

use super::Fsdp;
use crate::mesh::Cut;
use crate::plan::{Pass, totals};
use crate::{Lane, Shard};

/// What a step or an evaluation found. It is the same on every rank.
#[derive(Clone, Debug, PartialEq)]
pub struct Report {
    loss: f64,
    tokens: u64,
    grad_norm: f64,
    loss_scale: f64,
    skipped: bool,
    untouched: Vec<String>,
}

impl Report {
    /// The mean over all counted tokens of all ranks, or 0 if there were none.
    pub fn loss(&self) -> f64 {
        self.loss
    }

    /// The counted tokens of all ranks.
    pub fn tokens(&self) -> u64 {
        self.tokens
    }

    /// The norm of the mean loss's gradient, before clipping. It is NaN if a gradient was not finite, and 0 after an
    /// evaluation.
    pub fn grad_norm(&self) -> f64 {
        self.grad_norm
    }

    /// The loss scale that the step ran with.
    pub fn loss_scale(&self) -> f64 {
        self.loss_scale
    }

    /// Whether a training step left the weights alone, because a gradient was not finite or no token counted.
    pub fn skipped(&self) -> bool {
        self.skipped
    }

    /// The trained parameters that got no gradient on any rank. The optimizer left them alone.
    pub fn untouched(&self) -> &[String] {
        &self.untouched
    }
}

impl Fsdp {
    pub(super) fn conclude(&mut self, pass: Pass, sums: &[i64]) -> Result<Report> {
        let (tokens, loss_scale) = (sums[totals::TOKENS] as u64, self.loss_scale.scale);
        let per_token = if tokens == 0 { 0.0 } else { 1.0 / tokens as f64 };
        let loss = ExactSum::value(&sums[totals::LOSS]) * per_token;
        let mut report = Report { loss, tokens, grad_norm: 0.0, loss_scale, skipped: false, untouched: Vec::new() };
        if pass == Pass::Evaluation {
            return Ok(report);
        }

        let (plan, touched) = (&self.executor.plan, &sums[totals::TOKENS + 1..]);
        let (touched, untouched): (Vec<_>, Vec<_>) =
            plan.spec.params.iter().filter(|param| !param.frozen).partition(|param| touched[param.index] > 0);
        report.untouched = untouched.into_iter().map(|param| param.name.clone()).collect();
        report.grad_norm = ExactSum::value(&sums[totals::NORM]).sqrt() * per_token / loss_scale;
        let finite = report.grad_norm.is_finite();
        report.skipped = !finite || tokens == 0;
        self.steps += 1;
        self.loss_scale.after_step(finite, &plan.options);
        if self.loss_scale.skipped_in_a_row > plan.options.max_skipped_steps {
            return Err(self.explain_skips()?);
        }
        if !report.skipped {
            let limit = plan.options.clip_grad;
            // The epsilon is that of PyTorch's `clip_grad_norm_`.
            let clip = if limit > 0.0 { (limit / (report.grad_norm + 1e-6)).min(1.0) } else { 1.0 };
            let mut due = vec![false; self.updates.len()];
            for param in touched {
                due[param.index] = true;
                self.updates[param.index] += 1;
            }
            self.update(&due, per_token / loss_scale * clip)?;
        }
        Ok(report)
    }

    fn update(&mut self, due: &[bool], grad_scale: f64) -> Result<()> {
        self.executor.stale = true;
        let (executor, plan) = (&self.executor, &self.executor.plan);
        let Some(optimizer) = &mut self.optimizer else { return Ok(()) };
        for (index, &bucket) in plan.update_order.iter().enumerate() {
            executor.pause_update(index)?;
            let name = || format!("the update of {}", plan.unit_name(bucket));
            let _span = executor.stream(Lane::Update).span(Activity::Unit, name);
            let buffers = &plan.buffers[bucket];
            for piece in plan.pieces(bucket, buffers.main.range()).filter(|piece| due[piece.param]) {
                let (param, at) = (&plan.spec.params[piece.param], &piece.in_bucket);
                let lend = |region| executor.lend(region, Lane::Update);
                let shard = Shard {
                    stream: executor.stream(Lane::Update),
                    param,
                    range: piece.in_param,
                    weights: lend(buffers.main.at(at))?,
                    grad: lend(plan.main_grad(bucket).at(at))?.read_only(),
                    states: buffers.states.iter().map(|state| lend(state.at(at))).collect::<Result<_>>()?,
                    compute_weights: Cell::new(buffers.rounded(at).map(lend).transpose()?),
                    grad_scale,
                    learning_rate: self.learning_rate,
                    step: self.updates[piece.param],
                };
                optimizer.update(&shard).map_err(|error| error.context(format_args!("updating {}", param.name)))?;
                if let Some(rounded) = shard.take_compute_weights() {
                    ops::convert(shard.stream, shard.weights, rounded, Write::Set)?;
                }
            }
            executor.record_update(bucket)?;
        }
        Ok(())
    }

    /// Looks for the first bad parameter. That reads every gradient, so only a run that is ending does it.
    fn explain_skips(&self) -> Result<Error> {
        // A block of larger values overflows the fp32 sum of its squares.
        const LARGEST: f32 = 1e18;
        let (executor, plan, mut first) = (&self.executor, self.plan(), u64::MAX);
        for &bucket in &plan.update_order {
            for piece in plan.pieces(bucket, plan.range(bucket, Cut::Owned)) {
                let grad = executor.view(plan.main_grad(bucket).at(&piece.in_bucket))?;
                if !executor.stream(Lane::Update).read::<f32>(grad)?.iter().all(|value| value.abs() < LARGEST) {
                    first = first.min(piece.param as u64);
                }
            }
        }
        let found = self.world().exchange("the search for a non-finite gradient", &first.to_le_bytes())?;
        let first = found.iter().filter_map(|index| index[..].try_into().ok().map(u64::from_le_bytes)).min();
        let name = first.and_then(|index| plan.spec.params.get(index as usize)).map_or("unknown", |param| &param.name);
        let (count, step) = (self.loss_scale.skipped_in_a_row, self.steps);
        let message = format!(
            "{count} steps in a row, up to step {step}, had a non-finite gradient, and the first bad parameter is \
             {name}: lower the learning rate, check the data, or use bf16 instead of fp16"
        );
        Ok(Error::new(ErrorKind::NonFinite, message))
    }
}
