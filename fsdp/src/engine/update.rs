//! The end of a training step: the decision on its update, and the optimizer's work.

use std::cell::Cell;
use std::collections::BTreeSet;

use flatshard_collectives::internal::WorldExchange;
use flatshard_kernels::ops::ExactSum;
use flatshard_kernels::{Result, Write, ops};

use super::cursor::Cursor;
use super::executor::Executor;
use super::learning_rates::LearningRates;
use super::memory::Views;
use super::{Fsdp, Report};
use crate::layout::Piece;
use crate::mesh::Placement;
use crate::optimizer::Sums;
use crate::plan::{Chunk, Stage, totals};
use crate::{Matrices, Optimizer, Shard};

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
        self.saver.wait_for_offloaded();
        self.executor.stale = true;
        let Some(optimizer) = &mut self.optimizer else { return Ok(()) };
        let executor = &self.executor;
        let mut update = Update {
            executor,
            optimizer: optimizer.as_mut(),
            state_names: &self.state_names,
            new_states: &self.new_states,
            steps: &self.updates,
            learning_rates: &self.learning_rates,
            due,
            grad_scale,
            sums: Vec::new(),
        };
        executor.run_updates(cursor, |stage, views| match stage {
            Stage::Prepare(chunk) => update.run(chunk, views, Phase::Prepare),
            Stage::Exchange(wave) => {
                update.sums = executor.take_sums(&executor.plan.update.waves[*wave], views)?;
                self.routes[*wave].transform(executor, views, |matrices| update.transform(matrices))
            }
            Stage::Update(chunk) => update.run(chunk, views, Phase::Update),
        })
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Phase {
    Prepare,
    Update,
}

/// One step's calls of the optimizer.
struct Update<'a> {
    executor: &'a Executor,
    optimizer: &'a mut dyn Optimizer,
    state_names: &'a [String],
    new_states: &'a BTreeSet<String>,
    /// By parameter: its updates so far, and whether it has a gradient.
    steps: &'a [u64],
    due: &'a [bool],
    learning_rates: &'a LearningRates,
    grad_scale: f64,
    /// Those of the latest wave.
    sums: Vec<f64>,
}

impl Update<'_> {
    fn run(&mut self, chunk: &Chunk, views: Views<'_>, phase: Phase) -> Result<()> {
        let plan = &self.executor.plan;
        let buffers = &plan.buffers[chunk.bucket];
        let _forbidden = self.executor.world.forbid_communication("`Optimizer::update`");
        for piece in plan.pieces(chunk.bucket, chunk.range.clone()) {
            let param = &plan.spec.params[piece.param];
            let is_prepared = self.due[piece.param] && plan.optimizer.of_param(piece.param).is_any();
            if !param.frozen && (phase == Phase::Update || is_prepared) {
                let outcome = self.run_piece(chunk, piece, views, phase);
                outcome.map_err(|error| error.context(format_args!("updating {}", param.name)))?;
            }
        }
        // All of a slot goes back to the host, and so also what no piece has written.
        match buffers.rounded(&chunk.range) {
            Some(rounded) if rounded.is_on_host() && phase == Phase::Update => {
                let main = views.read(chunk.on_device(buffers.main.at(&chunk.range)))?;
                ops::convert(views.stream, main, views.write(chunk.on_device(rounded))?, Write::Set)
            }
            _ => Ok(()),
        }
    }

    fn run_piece(&mut self, chunk: &Chunk, piece: Piece, views: Views<'_>, phase: Phase) -> Result<()> {
        let plan = &self.executor.plan;
        let buffers = &plan.buffers[chunk.bucket];
        let at = &piece.in_bucket;
        let lend = |region| views.lend(chunk.on_device(region));
        let lend_mut = |region| views.lend_mut(chunk.on_device(region));
        let is_due = self.due[piece.param];
        let changes_weights = is_due && phase == Phase::Update;
        let rounded = buffers.rounded(at).filter(|region| changes_weights && !region.is_on_host());
        let compute_weights = rounded.map(lend_mut).transpose()?;

        let wave = chunk.wave.map(|wave| &plan.update.waves[wave]);
        let wave = wave.filter(|_| is_due && plan.optimizer.of_param(piece.param).is_any());
        let sum_rows = wave.map_or(0..0, |wave| wave.sums_of(piece.param));
        let sums = match phase {
            Phase::Prepare => {
                let words = plan.update.sums.slice(sum_rows.start * ExactSum::LEN..sum_rows.end * ExactSum::LEN);
                let owned = plan.range(chunk.bucket, Placement::FullShard);
                let within = |edge: usize| edge.clamp(at.start, at.end) - at.start;
                let words = views.lend_mut(words)?.reshape(sum_rows.len(), ExactSum::LEN)?;
                Sums::Open { words, counted: within(owned.start)..within(owned.end) }
            }
            Phase::Update => Sums::Closed(&self.sums[sum_rows]),
        };
        let states = buffers.states.iter().map(|state| state.at(&piece).map(lend_mut).transpose());
        let direction = wave.and_then(|wave| wave.direction(chunk.bucket));
        let shard = Shard {
            stream: views.stream,
            param: &plan.spec.params[piece.param],
            boxes: &plan.layout.boxes[piece.param],
            weights: if changes_weights { lend_mut(buffers.main.at(at))? } else { lend(buffers.main.at(at))? },
            grad: lend(plan.main_grad(chunk.bucket).at(at))?,
            states: states.collect::<Result<_>>()?,
            direction: direction.map(|direction| lend_mut(direction.at(at))).transpose()?,
            sums,
            state_names: self.state_names,
            new_states: self.new_states,
            compute_weights: Cell::new(compute_weights),
            grad_scale: self.grad_scale,
            learning_rate: self.learning_rates.of_param(piece.param),
            step: self.steps[piece.param],
            seed: plan.options.seed,
            local: piece.local.clone(),
        };
        match phase {
            Phase::Prepare => self.optimizer.prepare(&shard)?,
            Phase::Update if is_due => self.optimizer.update(&shard)?,
            Phase::Update => self.optimizer.update_without_grad(&shard)?,
        }
        let are_written = self.optimizer.writes_compute_weights() && shard.take_compute_weights().is_none();
        match compute_weights {
            Some(rounded) if !are_written => ops::convert(shard.stream, shard.weights, rounded, Write::Set),
            _ => Ok(()),
        }
    }

    fn transform(&mut self, matrices: &Matrices<'_>) -> Result<()> {
        if !self.due[matrices.param.index] {
            return Ok(());
        }
        let _forbidden = self.executor.world.forbid_communication("`Optimizer::transform`");
        let outcome = self.optimizer.transform(matrices);
        outcome.map_err(|error| error.context(format_args!("transforming {}", matrices.param.name)))
    }
}
