//! Losses beyond cross-entropy. Each is a function of the tokens' log-probabilities, whose gradient the host works out.

mod dpo;
mod grpo;
mod rollouts;

use flatshard_collectives::internal::WorldExchange;
use flatshard_fsdp::Fsdp;
use flatshard_kernels::{Result, ensure};
use flatshard_layers::internal::ModelOptionsInternals;

pub use self::dpo::{Dpo, DpoReport};
pub use self::grpo::{Grpo, GrpoReport};
use crate::{Batch, LanguageModel};

/// The frozen model that an objective compares with.
#[derive(Debug)]
#[non_exhaustive]
pub enum Reference<'a> {
    /// The trained model itself, without its adapters. It takes no memory.
    BaseModel,
    /// One on an engine of its own, with the same mesh and room for the same micro-batches.
    Frozen(&'a mut Fsdp, &'a LanguageModel),
}

impl Reference<'_> {
    /// For each of this rank's micro-batches. Collective.
    fn log_probabilities(self, fsdp: &mut Fsdp, model: &LanguageModel, batches: &[Batch]) -> Result<Vec<Vec<f32>>> {
        let (fsdp, model, adapts) = match self {
            Self::Frozen(fsdp, model) => (fsdp, model, true),
            Self::BaseModel => {
                ensure!(
                    model.options.has_only_adapters(),
                    "the base model is a reference only if nothing but adapters trains; use `Reference::Frozen`"
                );
                (fsdp, model, false)
            }
        };
        let mut evaluation = fsdp.evaluate(batches.len())?;
        let mut all = Vec::new();
        for &batch in batches {
            all.push(model.log_probabilities_with(&mut evaluation.micro_batch()?, batch, adapts)?);
        }
        evaluation.finish(0).map(|_| all)
    }
}

fn check_has_no_dropout(model: &LanguageModel) -> Result<()> {
    ensure!(
        !model.config().has_dropout(),
        "dropout would make the model differ from itself; declare it with `Config::hidden_dropout(0.0).attention_dropout(0.0)`"
    );
    Ok(())
}

/// A sum for a metric, in fixed point, so that its bits do not depend on the ranks.
#[derive(Clone, Copy, Default)]
struct Sum(i128);

impl Sum {
    const ONE: f64 = (1u64 << 40) as f64;

    fn add(&mut self, value: f64) {
        self.0 = self.0.saturating_add((value * Self::ONE) as i128);
    }

    /// Over the data-parallel ranks. Collective.
    fn total(self, fsdp: &Fsdp) -> Result<f64> {
        let together = fsdp.mesh().model_parallel_size();
        let add = |all: Vec<i128>| all.into_iter().step_by(together).fold(0, i128::saturating_add);
        Ok(fsdp.world().reduce("an objective's metrics", &self.0, add)? as f64 / Self::ONE)
    }
}
