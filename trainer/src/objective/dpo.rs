//! `--objective dpo`.

use flatshard_data::{MicroBatchData, StepData};
use flatshard_kernels::Result;
use flatshard_loading::model_batch;
use flatshard_models::{Dpo, DpoReport};

use super::cross_entropy::as_simulated;
use super::{Halt, Metric, Objective, Policy, ReferenceModel, ReferenceWeights, StepOutcome, Sums};

pub(super) struct Preferences {
    pub reference: ReferenceModel,
}

impl Preferences {
    fn run(&mut self, Policy { fsdp, model, job }: &mut Policy, data: &StepData, trains: bool) -> Result<DpoReport> {
        let batches = Vec::from_iter(data.micro_batches.iter().map(|batch| as_simulated(job, batch)));
        let batches = Vec::from_iter(batches.iter().map(|batch| model_batch(batch, job.room().1)));
        let run = if trains { Dpo::step } else { Dpo::evaluate };
        run(Dpo::new(job.settings.objective.dpo_beta), fsdp, model, self.reference.lend(), &batches)
    }
}

impl Objective for Preferences {
    fn step(&mut self, mut policy: Policy, data: &StepData, _: u64) -> Result<Result<StepOutcome, Halt>> {
        let DpoReport { report, accuracy, margin, .. } = self.run(&mut policy, data, true)?;
        let Policy { fsdp, job, .. } = policy;
        let [counted] =
            fsdp.world().sum([data.micro_batches.iter().map(MicroBatchData::counted).sum::<u64>() as f64])?;
        Ok(Ok(StepOutcome {
            report,
            tokens: data.global_tokens,
            counted_tokens: counted as u64 / fsdp.mesh().model_parallel_size() as u64,
            flops_per_token: job.flops_per_token(&data.micro_batches) + job.forward_flops_per_token(1),
            metrics: vec![
                Metric { key: "accuracy", value: accuracy, is_shown: true },
                Metric { key: "margin", value: margin, is_shown: false },
            ],
        }))
    }

    fn evaluate(&mut self, mut policy: Policy, data: &StepData) -> Result<Result<Sums, Halt>> {
        let DpoReport { report, accuracy, .. } = self.run(&mut policy, data, false)?;
        let pairs = report.tokens() as f64;
        Ok(Ok(Sums { loss: report.loss() * pairs, score: accuracy * pairs, count: report.tokens() }))
    }

    fn load_reference(&mut self, weights: &ReferenceWeights) -> Result<()> {
        self.reference.load(weights)
    }
}
