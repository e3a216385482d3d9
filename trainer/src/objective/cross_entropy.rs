//! `--objective sft`.

use std::borrow::Cow;

use flatshard_data::{MicroBatchData, StepData};
use flatshard_kernels::Result;
use flatshard_loading::model_batch;
use flatshard_models::Batch;

use super::{Halt, Objective, Policy, StepOutcome, Sums};
use crate::Job;

pub(super) struct CrossEntropy;

impl Objective for CrossEntropy {
    fn step(
        &mut self,
        Policy { fsdp, model, job }: Policy,
        data: &StepData,
        _: u64,
    ) -> Result<Result<StepOutcome, Halt>> {
        let batches = &data.micro_batches;
        let mut step = fsdp.step(batches.len())?;
        for batch in batches {
            model.train(&mut step.micro_batch()?, model_batch(&as_simulated(job, batch), job.room().1))?;
        }
        let report = step.finish(batches.iter().map(MicroBatchData::counted).sum())?;
        Ok(Ok(StepOutcome {
            tokens: data.global_tokens,
            counted_tokens: report.tokens(),
            flops_per_token: job.flops_per_token(batches),
            metrics: Vec::new(),
            report,
        }))
    }

    fn evaluate(&mut self, Policy { fsdp, model, job }: Policy, data: &StepData) -> Result<Result<Sums, Halt>> {
        let batches = &data.micro_batches;
        let mut evaluation = fsdp.evaluate(batches.len())?;
        for batch in batches {
            model.evaluate(&mut evaluation.micro_batch()?, model_batch(&as_simulated(job, batch), job.room().1))?;
        }
        let report = evaluation.finish(batches.iter().map(MicroBatchData::counted).sum())?;
        Ok(Ok(Sums { loss: report.loss() * report.tokens() as f64, score: 0.0, count: report.tokens() }))
    }
}

/// Pretended tensor ranks seem to have this one's words. Any other would get an embedding of zeros, which multiply
/// faster, and an infinite loss.
pub(super) fn as_simulated<'a>(job: &Job, batch: &'a MicroBatchData) -> Cow<'a, MicroBatchData> {
    let engine = &job.settings.engine;
    let mut batch = Cow::Borrowed(batch);
    if engine.pretend_world.is_some() && engine.tensor_model_parallel_size > 1 {
        let words = job.config.vocab_size().div_ceil(engine.tensor_model_parallel_size) as u32;
        let MicroBatchData { tokens, targets, .. } = batch.to_mut();
        for token in tokens.iter_mut().chain(targets).filter(|token| **token != Batch::IGNORED) {
            *token %= words;
        }
    }
    batch
}
